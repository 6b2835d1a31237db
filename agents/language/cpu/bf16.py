"""Runs the LM head's backward pass in bf16 on the CPU, while its logits stay in fp32."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from ppo_gym.models.causal_lm import replacing_forward
from ppo_gym.models.fast_layers import is_linear

_VOCABULARY_CHUNK = 4096  # tokens rounded at once, few enough to stay in the CPU's cache


def with_bf16_backward(head: nn.Module) -> AbstractContextManager[None]:
    """A context for the forward pass. PPO's ratio needs fp32 logits, but no fp32 gradient."""
    if not (is_linear(head) and isinstance(head, nn.Linear)):
        return nullcontext()
    fp32_forward = head.forward

    def forward(x: Tensor) -> Tensor:
        rows = x.reshape(-1, x.shape[-1])
        logits = _Bf16Backward.apply(fp32_forward, rows, head.weight, head.bias)
        return logits.view(*x.shape[:-1], logits.shape[1])

    return replacing_forward([head], lambda _: forward)


class _Bf16Backward(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        fp32_forward: Callable[[Tensor], Tensor],
        x: Tensor,  # [rows, hidden]
        weight: Tensor,  # [vocabulary, hidden]
        bias: Tensor | None,
    ) -> Tensor:
        ctx.save_for_backward(x, weight)
        return fp32_forward(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        _, _, needs_weight, needs_bias = ctx.needs_input_grad
        grad_x = torch.zeros_like(x)
        grad_weight = torch.empty_like(weight) if needs_weight else None
        grad_bias = gradient.sum(0) if needs_bias else None
        for start in range(0, len(weight), _VOCABULARY_CHUNK):
            tokens = slice(start, start + _VOCABULARY_CHUNK)
            chunk = gradient[:, tokens].bfloat16()
            grad_x += chunk @ weight[tokens].bfloat16()
            if grad_weight is not None:
                grad_weight[tokens] = chunk.T @ x.bfloat16()
        return None, grad_x, grad_weight, grad_bias
