"""Replaces layers of a transformers model with ones that compute the same, faster.

GELU becomes one kernel, fp32 matmuls on AMD processors go to oneDNN, frozen weights get the memory
layout that suits the matrix library, and the embeddings' gradient becomes sparse.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

MIN_ONEDNN_WIDTH = 256  # below this, a call to oneDNN costs more than it saves


def speed_up(model: nn.Module) -> None:
    """Swaps layers in place. Call it after freezing weights. Their names and values stay."""
    for module in model.modules():
        for name, child in module.named_children():
            if isinstance(child, NewGELUActivation):  # eight operations, which torch has as one
                setattr(module, name, nn.GELU(approximate="tanh"))
        if _is_stock_linear(module) and onednn_pays():
            _use_onednn(module)


def is_linear(module: nn.Module) -> TypeGuard[nn.Linear | Conv1D]:
    """Whether it is known to compute x W + b and no more."""
    is_known = type(module) in (*_ONEDNN_LAYERS, *_ONEDNN_LAYERS.values())
    return is_known and "forward" not in vars(module)


def uses_onednn(module: nn.Module) -> bool:
    return type(module) in _ONEDNN_LAYERS.values()


def transpose_frozen_weights(model: nn.Module) -> None:
    """Stores frozen linear weights column-major: up to twice as fast in MKL at few rows."""
    embeddings = {id(x.weight) for x in model.modules() if isinstance(x, nn.Embedding)}
    for module in model.modules():
        if type(module) is not nn.Linear or module.weight.requires_grad:
            continue
        if id(module.weight) not in embeddings:  # a lookup reads rows
            _store_column_major(module.weight)


def restore_layout(model: nn.Module) -> None:
    """Off the CPU, weights go back to the row-major layout that other libraries are tuned for."""
    for module in model.modules():
        if isinstance(module, nn.Linear | Conv1D) and not module.weight.is_cpu:
            module.weight.data = module.weight.data.contiguous()


def _is_stock_linear(module: nn.Module) -> TypeGuard[nn.Linear | Conv1D]:
    return type(module) in _ONEDNN_LAYERS


def _use_onednn(layer: nn.Linear | Conv1D) -> None:
    if min(layer.weight.shape) < MIN_ONEDNN_WIDTH:
        return
    if isinstance(layer, Conv1D) and not layer.weight.requires_grad:
        _store_column_major(layer.weight)  # oneDNN wants [outputs, inputs] to be contiguous
    layer.__class__ = _ONEDNN_LAYERS[type(layer)]


def _store_column_major(weight: Tensor) -> None:
    weight.data = weight.data.T.contiguous().T


@contextmanager
def sparse_embedding_gradient(trunk: PreTrainedModel) -> Iterator[None]:
    """A context for a forward pass, whose backward pass then skips a dense table of zeros."""
    table = trunk.get_input_embeddings()
    if type(table) is not nn.Embedding or not table.weight.is_cpu or table.sparse:
        yield
        return
    table.sparse = True
    try:
        yield
    finally:
        table.sparse = False


@contextmanager
def tied_head_gradient_last(model: PreTrainedModel) -> Iterator[bool]:
    """A context for the trunk's and head's forward pass. It delays a tied head's dense gradient,
    and says whether there is one.

    Autograd adds a dense gradient to a sparse one in place only if the sparse one came first.
    It runs last what was recorded first, so the head's weight is recorded before the trunk runs.
    """
    head = model.get_output_embeddings()
    table = model.get_input_embeddings().weight
    is_tied = isinstance(head, nn.Linear) and head.weight is table
    if not (is_tied and table.is_cpu and table.requires_grad and torch.is_grad_enabled()):
        yield False
        return
    # This shadows the parameter, which stays registered. `setattr` would refuse a plain tensor.
    vars(head)["weight"] = _Identity.apply(table)
    try:
        yield True
    finally:
        del vars(head)["weight"]


class _Identity(torch.autograd.Function):
    """Unlike a view, it passes on the gradient itself, to which autograd can add in place."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


@cache
def onednn_pays() -> bool:
    """Whether oneDNN, which comes with torch, is quicker here than torch's default.

    The default for fp32 is Intel's MKL, which takes up to 2.5 times as long on AMD's processors.
    """
    is_amd = "AMD" in str(torch.cpu.get_capabilities().get("cpu_name"))
    return is_amd and hasattr(torch.ops.mkldnn, "_linear_pointwise")


class _OneDNNLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        if _suits_onednn(input, self.weight):
            return _OneDNNMatmul.apply(input, self.weight, self.bias)
        return super().forward(input)


class _OneDNNConv1D(Conv1D):
    """GPT-2's linear layer, whose weight is stored transposed."""

    def forward(self, x: Tensor) -> Tensor:
        if _suits_onednn(x, self.weight.T):
            return _OneDNNMatmul.apply(x, self.weight.T, self.bias)
        return super().forward(x)


_ONEDNN_LAYERS: dict[type, type] = {nn.Linear: _OneDNNLinear, Conv1D: _OneDNNConv1D}


def _suits_onednn(x: Tensor, weight: Tensor) -> bool:
    is_fp32 = x.dtype == weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return x.is_cpu and is_fp32 and weight.is_contiguous() and x.numel() > 0


class _OneDNNMatmul(torch.autograd.Function):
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
