"""Linear layers that share an input, as one product on a copy of their weights."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ppo_gym.models import lora
from ppo_gym.models.causal_lm import replacing_forward
from ppo_gym.models.onednn import is_linear, linear
from ppo_gym.tensors import is_hooked

FrozenCopies = dict[int, tuple[object, Tensor]]
"""By the id of the first of some weights: the state that they were in, and their copy."""


def can_copy(layer: nn.Module) -> bool:
    is_known = is_linear(layer) or lora.adapter_weights(layer) is not None
    return is_known and not any(map(is_hooked, layer.children()))


class FusedLinear:
    """It computes in `dtype`, with the weights as they are now. Gradients reach them.

    LoRA adapters are not merged, because bf16 would round most of the update away. A single
    weight that needs no conversion is shared with its layer.
    """

    def __init__(
        self, layers: Sequence[nn.Module], dtype: torch.dtype, frozen: FrozenCopies | None = None
    ) -> None:
        adapters = [lora.adapter_weights(layer) for layer in layers]
        bases: list[Any] = [
            layer.base_layer if adapter else layer
            for layer, adapter in zip(layers, adapters, strict=True)
        ]
        weights = [x.weight.T if isinstance(x, Conv1D) else x.weight for x in bases]
        is_trained = any(x.weight.requires_grad for x in bases)
        if frozen is None or is_trained or torch.is_inference_mode_enabled():
            frozen = {}
        key, state = id(bases[0].weight), [(x.data_ptr(), x._version, dtype) for x in weights]
        if key not in frozen or frozen[key][0] != state:
            copies = [weight.to(dtype) for weight in weights]
            frozen[key] = state, (torch.cat(copies) if copies[1:] else copies[0]).contiguous()
        self._weight = frozen[key][1]
        self._bias = self._adapter = None
        if any(x.bias is not None for x in bases):
            pairs = zip(bases, weights, strict=True)
            biases = [w.new_zeros(len(w)) if x.bias is None else x.bias for x, w in pairs]
            self._bias = torch.cat(biases).to(dtype)
        if any(adapters):
            # A layer without an adapter gets one of rank 0.
            matrices = [x or (w[:0], w[:, :0]) for x, w in zip(adapters, weights, strict=True)]
            downs, ups = zip(*matrices, strict=True)
            self._adapter = torch.cat(downs).T.to(dtype), torch.block_diag(*ups).T.to(dtype)

    def __call__(self, x: Tensor) -> Tensor:
        rows = (x if x.ndim == 2 else x.reshape(-1, x.shape[-1])).to(self._weight.dtype)
        output = linear(rows, self._weight, self._bias)
        if self._adapter is not None:
            output.addmm_(rows @ self._adapter[0], self._adapter[1])
        return output if x.ndim == 2 else output.view(*x.shape[:-1], -1)


def sampling_copies(
    model: nn.Module, dtype: torch.dtype | None
) -> Callable[[], AbstractContextManager[None]]:
    """Copies the model's linear layers, and returns a reusable context in which the copies run.

    Without `dtype`, the context does nothing.
    """
    forwards: dict[nn.Module, Callable[[Tensor], Tensor]] = {}

    def visit(module: nn.Module) -> None:
        if can_copy(module):
            fused = FusedLinear([module], cast(torch.dtype, dtype))
            forwards[module] = partial(_copy_or_original, fused, module.forward, dtype)
        else:
            for child in module.children():
                visit(child)

    if dtype is not None:
        visit(model)
    return partial(replacing_forward, forwards, forwards.__getitem__)


def _copy_or_original(
    fused: FusedLinear, original: Callable[[Tensor], Tensor], dtype: torch.dtype | None, x: Tensor
) -> Tensor:
    """Uses the original where the model has turned autocast off, or an expert has no tokens."""
    use_copy = x.numel() and torch.is_autocast_enabled(x.device.type) == (dtype == torch.bfloat16)
    return fused(x) if use_copy else original(x)
