"""Splits steps into minibatches and micro-batches, keeping together those that belong together.

A sequence is never split. It is a whole episode, what a store keeps together, or a single step.
"""

from collections.abc import Sequence
from itertools import pairwise
from math import inf

import numpy as np


def minibatches(sequence_ids: np.ndarray, count: int, rng: np.random.Generator) -> list[np.ndarray]:
    """Deal the sequences at random into `count` sets of steps, or fewer if there are fewer.

    `sequence_ids` gives each step's sequence, numbered from 0 without gaps.
    """
    total = sequence_ids.max() + 1
    part_of_sequence = rng.permutation(total) * min(count, total) // total
    return _split(np.arange(len(sequence_ids)), part_of_sequence[sequence_ids])


def micro_batches(
    sequence_ids: np.ndarray,
    size: int | None,
    tokens: np.ndarray | None = None,
    most_tokens: int | None = None,
    in_order: bool = False,
) -> list[np.ndarray]:
    """Positions within `sequence_ids`, in sets of at most `size` sequences and, given each step's
    `tokens`, of at most `most_tokens` with their padding. `in_order` keeps neighbours together,
    such as the episodes of a group, whose common start an agent may compute once."""
    positions = np.arange(len(sequence_ids))
    most_tokens = None if tokens is None else most_tokens
    if most_tokens is None and len(positions) <= (size or inf):
        return [positions]
    sequence = np.unique(sequence_ids, return_inverse=True)[1]
    lengths = np.bincount(sequence, tokens)
    # Like goes with like, so that little is padding.
    order = np.arange(len(lengths)) if in_order else lengths.argsort(kind="stable")
    if size is not None and most_tokens is None:
        return _split(positions, order.argsort()[sequence] // size)
    parts = fill(lengths[order].tolist(), size, most_tokens)
    return _split(positions, np.array(parts)[order.argsort()[sequence]])


def fill(lengths: Sequence[float], size: int | None, most_tokens: int | None) -> list[int]:
    """The number of each sequence's micro-batch, when they are filled in this order."""
    parts, part, count, longest = [], 0, 0, 0.0
    for length in lengths:
        count, longest = count + 1, max(longest, length)
        if count > 1 and (count > (size or inf) or count * longest > (most_tokens or inf)):
            part, count, longest = part + 1, 1, length
        parts.append(part)
    return parts


def _split(items: np.ndarray, part: np.ndarray) -> list[np.ndarray]:
    ends = np.bincount(part).cumsum().tolist()
    # NumPy sorts integers of up to 16 bits by radix, which is far quicker.
    ordered = items[part.astype(np.min_scalar_type(len(ends))).argsort(kind="stable")]
    return [ordered[start:end] for start, end in pairwise([0, *ends])]
