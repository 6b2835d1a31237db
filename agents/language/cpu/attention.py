"""Replaces torch's attention in bf16 on the CPU with two batched products, which are quicker."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

_MOST_KEYS = 512  # with more queries than one, since the scores are held for the backward pass
_is_allowed = ContextVar("is_allowed", default=True)


def suits_products(q: Tensor, keys: int = 0) -> bool:
    return q.is_cpu and q.dtype == torch.bfloat16 and keys <= _MOST_KEYS and _is_allowed.get()


@contextmanager
def without_products() -> Iterator[None]:
    """The products round their scores to bf16, which torch's attention does not."""
    token = _is_allowed.set(False)
    try:
        yield
    finally:
        _is_allowed.reset(token)


def attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float) -> Tensor:
    """Each is `[rows, heads, tokens, head_dim]`, and `mask` is `[rows, 1, queries, keys]`."""
    rows, heads, queries, _ = q.shape
    grouped = (q * scale).reshape(rows, k.shape[1], -1, q.shape[3])  # a key's heads, end to end
    scores = (grouped @ k.transpose(2, 3)).view(rows, heads, queries, -1).add_(mask)
    weights = scores.softmax(-1).view(*grouped.shape[:3], -1)
    return (weights @ v).view(rows, heads, queries, -1)
