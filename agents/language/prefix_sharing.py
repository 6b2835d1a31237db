"""Computes a prefix that all sequences share, such as a system prompt, once."""

import torch
from torch import Tensor, nn


def shared_prefix_pass(trunk: nn.Module, ids: Tensor, prefix_length: int) -> Tensor:
    """The trunk's output after the prefix, `[rows, length - prefix_length, hidden]`.

    Gradients reach the prefix through its keys and values.
    """
    mask = torch.ones_like(ids)
    prefix = trunk(
        input_ids=ids[:1, :prefix_length], attention_mask=mask[:1, :prefix_length], use_cache=True
    )
    prefix.cache.reorder_cache(ids.new_zeros(len(ids)))  # its one row, repeated for each sequence
    return trunk(
        input_ids=ids[:, prefix_length:],
        attention_mask=mask,
        position_ids=mask.cumsum(1)[:, prefix_length:] - 1,
        cache=prefix.cache,
        use_cache=True,
    )[0]
