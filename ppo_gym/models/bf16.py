"""Two shortcuts for bf16 on the CPU, beyond what autocast does."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from transformers.pytorch_utils import Conv1D

from ppo_gym.models.causal_lm import replacing_forward
from ppo_gym.models.fast_layers import is_linear

_TOKENS_AT_ONCE = 4096  # of the vocabulary, so that what is rounded stays in the CPU's cache


class RoundedWeights:
    """A trunk's linear weights in bf16. Autocast would round them all again for every token."""

    def __init__(self, trunk: nn.Module) -> None:
        self._forwards = {x: _rounded_forward(x) for x in trunk.modules() if is_linear(x)}

    def in_use(self) -> AbstractContextManager[None]:
        return replacing_forward(self._forwards, self._forwards.__getitem__)


def _rounded_forward(layer: Any) -> Callable[[Tensor], Tensor]:
    plain, weight = layer.forward, layer.weight.detach().bfloat16()
    weight = weight.T if isinstance(layer, Conv1D) else weight
    # A model may turn autocast off around a layer that needs fp32.
    return lambda x: linear(x, weight, layer.bias) if torch.is_autocast_enabled("cpu") else plain(x)


def with_bf16_backward(head: nn.Module) -> AbstractContextManager[None]:
    """Around a forward pass. The ratio needs logits in fp32, but their gradient can be rounded."""

    def forward(plain: Any, x: Tensor) -> Tensor:
        logits = _Head.apply(plain, x.reshape(-1, x.shape[-1]), head.weight, head.bias)
        return logits.view(*x.shape[:-1], logits.shape[1])

    is_plain = isinstance(head, nn.Linear) and is_linear(head)
    return replacing_forward([head] if is_plain else [], lambda x: partial(forward, x.forward))


class _Head(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plain: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return plain(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (*_, for_weight, for_bias) = ctx.saved_tensors, ctx.needs_input_grad
        of_x, of_weight = torch.zeros_like(x), torch.empty_like(weight) if for_weight else None
        for start in range(0, len(weight), _TOKENS_AT_ONCE):
            tokens = slice(start, start + _TOKENS_AT_ONCE)
            part = gradient[:, tokens].bfloat16()
            of_x += part @ weight[tokens].bfloat16()
            if of_weight is not None:
                of_weight[tokens] = part.T @ x.bfloat16()
        return None, of_x, of_weight, gradient.sum(0) if for_bias else None
