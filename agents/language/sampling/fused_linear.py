"""Inference-only copies of linear layers, cast and prepacked once per rollout."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from transformers.pytorch_utils import Conv1D

from ppo_gym.models import lora
from ppo_gym.models.causal_lm import replacing_forward
from ppo_gym.models.fast_layers import MIN_ONEDNN_WIDTH, is_linear
from ppo_gym.tensors import is_hooked

_TYPICAL_BATCH_SIZE = 32  # a hint for oneDNN's layout


def can_copy(layer: nn.Module) -> bool:
    is_known = is_linear(layer) or lora.adapter_weights(layer) is not None
    return is_known and not any(map(is_hooked, layer.children()))


class FusedLinear:
    """Linear layers that share an input, as one matmul in `dtype`, without gradients.

    LoRA adapters are not merged, because bf16 would round most of the update away. A single
    weight that needs no conversion is shared with its layer.
    """

    @torch.no_grad()
    def __init__(self, layers: Sequence[nn.Module], dtype: torch.dtype) -> None:
        adapters = [lora.adapter_weights(layer) for layer in layers]
        bases: list[Any] = [
            layer.base_layer if adapter else layer
            for layer, adapter in zip(layers, adapters, strict=True)
        ]
        weights = [x.weight.T if isinstance(x, Conv1D) else x.weight for x in bases]
        cast_weights = [weight.detach().to(dtype) for weight in weights]
        self._weight = (
            torch.cat(cast_weights) if len(cast_weights) > 1 else cast_weights[0]
        ).contiguous()
        self._dtype = dtype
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
        if self._weight.is_cpu and min(self._weight.shape) >= MIN_ONEDNN_WIDTH:
            with suppress(AttributeError, RuntimeError):  # this torch or CPU cannot prepack
                packed = torch.ops.mkldnn._reorder_linear_weight(self._weight, _TYPICAL_BATCH_SIZE)
                _packed_linear(self._weight[:1], packed, self._bias)  # raises if unsupported
                self._weight = packed

    def __call__(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, x.shape[-1]).to(self._dtype)
        matmul = _packed_linear if self._weight.is_mkldnn else linear
        output = matmul(rows, self._weight, self._bias)
        if self._adapter is not None:
            output.addmm_(rows @ self._adapter[0], self._adapter[1])
        return output.view(*x.shape[:-1], -1)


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


def _packed_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
