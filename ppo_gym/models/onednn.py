"""Sends fp32 products to oneDNN on AMD's processors.

It comes with torch, which has no public call for it. The default is Intel's MKL, which takes up to
2.5 times as long there.
"""

from functools import cache
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

_NARROWEST = 256  # below this, a call to oneDNN costs more than it saves


@cache
def onednn_pays() -> bool:
    is_amd = "AMD" in str(torch.cpu.get_capabilities().get("cpu_name"))
    return is_amd and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def use_onednn(model: nn.Module) -> None:
    """Swaps linear layers in place. Call it after freezing weights. Their names and values stay."""
    for layer in model.modules() if onednn_pays() else ():
        kind = _ONEDNN_LAYERS.get(type(layer))
        if kind and is_linear(layer) and min(layer.weight.shape) >= _NARROWEST:
            if isinstance(layer, Conv1D) and layer.weight.is_cpu and not layer.weight.requires_grad:
                layer.weight.data = layer.weight.data.T.contiguous().T  # as oneDNN reads it
            layer.__class__ = kind


def is_linear(module: nn.Module) -> TypeGuard[nn.Linear | Conv1D]:
    """Whether it is known to compute x W + b and no more."""
    is_known = type(module) in (*_ONEDNN_LAYERS, *_ONEDNN_LAYERS.values())
    return is_known and "forward" not in vars(module)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """torch's `linear`, by the quicker library."""
    if (
        x.dtype == weight.dtype == torch.float32
        and x.is_cpu
        and onednn_pays()
        and not torch.is_autocast_enabled("cpu")
        and weight.is_contiguous()
        and min(weight.shape) >= _NARROWEST
        and x.numel()
    ):
        return _Product.apply(x, weight, bias)
    return nn.functional.linear(x, weight, bias)


class _OneDNNLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


class _OneDNNConv1D(Conv1D):
    """GPT-2's linear layer, whose weight is stored transposed."""

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight.T, self.bias)


_ONEDNN_LAYERS: dict[type, type] = {nn.Linear: _OneDNNLinear, Conv1D: _OneDNNConv1D}


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        weight_is_trained = ctx.needs_input_grad[1]  # only its gradient needs x
        ctx.save_for_backward(x if weight_is_trained else None, weight)
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad
        rows = gradient.reshape(-1, len(weight))
        grad_x = grad_weight = grad_bias = None
        if needs_x:
            grad_x = gradient @ weight
        if needs_weight:
            grad_weight = rows.T @ x.reshape(len(rows), -1)
        if needs_bias:
            grad_bias = rows.sum(0)
        return grad_x, grad_weight, grad_bias
