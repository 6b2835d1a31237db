"""Swaps layers of a transformers model for ones that compute the same, sooner."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

_NARROWEST = 256  # below this width a call costs more than it saves


def speed_up(model: nn.Module) -> None:
    """In place, once it is settled which weights are frozen. No name or value changes."""
    module: Any
    for module in model.modules():
        for name, child in module.named_children():
            if isinstance(child, NewGELUActivation):  # eight operations, which torch has as one
                setattr(module, name, nn.GELU(approximate="tanh"))
        if type(module) in _FASTER and onednn_pays() and min(module.weight.shape) >= _NARROWEST:
            if isinstance(module, Conv1D) and not module.weight.requires_grad:
                module.weight.data = module.weight.data.T.contiguous().T  # as oneDNN wants it
            module.__class__ = _FASTER[type(module)]


def is_linear(module: nn.Module) -> bool:
    """Whether it is known to compute x W + b and no more."""
    return type(module) in (*_FASTER, *_FASTER.values()) and "forward" not in vars(module)


def lay_out_for_decoding(model: nn.Module) -> None:
    """Stores frozen linear weights transposed: for a few rows, MKL is up to twice as fast so."""
    embeddings = {id(x.weight) for x in model.modules() if isinstance(x, nn.Embedding)}
    module: Any
    for module in model.modules():
        is_frozen = type(module) is nn.Linear and not module.weight.requires_grad
        if is_frozen and id(module.weight) not in embeddings:
            module.weight.data = module.weight.data.T.contiguous().T


@contextmanager
def sparse_embedding_gradient(trunk: Any) -> Iterator[None]:
    """Around a forward pass. Otherwise its backward pass fills and adds a whole table of zeros."""
    table = trunk.get_input_embeddings()
    if not (type(table) is nn.Embedding and table.weight.is_cpu and not table.sparse):
        yield
        return
    table.sparse = True
    try:
        yield
    finally:
        table.sparse = False


@contextmanager
def tied_head_gradient_last(model: Any) -> Iterator[None]:
    """Around the trunk's pass and the head's. Autograd adds a dense gradient to a sparse one in
    place only if the sparse one came first, and it runs last what was recorded first."""
    head, table = model.get_output_embeddings(), model.get_input_embeddings().weight
    is_trained = table.requires_grad and torch.is_grad_enabled()
    if not (is_trained and table.is_cpu and getattr(head, "weight", None) is table):
        yield
        return
    vars(head)["weight"] = _Identity.apply(table)
    try:
        yield
    finally:
        del vars(head)["weight"]


class _Identity(torch.autograd.Function):
    """A plain view would hand on a view of the gradient, which autograd does not write to."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


@cache
def onednn_pays() -> bool:
    """Torch multiplies fp32 matrices with Intel's MKL, which on AMD's processors takes up to 2.5
    times as long as oneDNN, the other library that torch comes with."""
    is_amd = "AMD" in str(torch.cpu.get_capabilities().get("cpu_name"))
    return is_amd and hasattr(torch.ops.mkldnn, "_linear_pointwise")


class _Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        if _suits(input, self.weight):
            return _OneDNNLinear.apply(input, self.weight, self.bias)
        return super().forward(input)


class _Conv1D(Conv1D):
    """GPT-2's linear layer, whose weight is stored the other way round."""

    def forward(self, x: Tensor) -> Tensor:
        if _suits(x, self.weight.T):
            return _OneDNNLinear.apply(x, self.weight.T, self.bias)
        return super().forward(x)


_FASTER: dict[type, Any] = {nn.Linear: _Linear, Conv1D: _Conv1D}


def _suits(x: Tensor, weight: Tensor) -> bool:
    is_fp32 = x.dtype == weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return x.is_cpu and is_fp32 and weight.is_contiguous() and x.numel() > 0


class _OneDNNLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (for_x, for_weight, for_bias) = ctx.saved_tensors, ctx.needs_input_grad
        rows = gradient.reshape(-1, len(weight))
        return (
            gradient @ weight if for_x else None,
            rows.T @ x.reshape(len(rows), -1) if for_weight else None,
            rows.sum(0) if for_bias else None,
        )
