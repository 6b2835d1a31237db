"""Makes the gradient of the embeddings sparse, so that no table of zeros is built for it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel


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
