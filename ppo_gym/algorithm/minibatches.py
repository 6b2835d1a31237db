"""Splits steps into minibatches and micro-batches, keeping together those that belong together.

A sequence is never split. It is a whole episode, what a store keeps together, or a single step.
"""

import numpy as np


def minibatches(sequence_ids: np.ndarray, count: int, rng: np.random.Generator) -> list[np.ndarray]:
    """Deal the sequences at random into `count` sets of steps, or fewer if there are fewer.

    `sequence_ids` gives each step's sequence, numbered from 0 without gaps.
    """
    total = sequence_ids.max() + 1
    part_of_sequence = rng.permutation(total) * min(count, total) // total
    return _split(np.arange(len(sequence_ids)), part_of_sequence[sequence_ids])


def micro_batches(
    steps: np.ndarray, sequence_ids: np.ndarray, size: int | None, in_order: bool = False
) -> list[np.ndarray]:
    """Positions within `steps`, in sets of at most `size` sequences. `in_order` keeps neighbours
    together, such as the episodes of a group, whose common start an agent may compute once."""
    positions = np.arange(len(steps))
    if size is None:
        return [positions]
    _, sequence, lengths = np.unique(sequence_ids[steps], return_inverse=True, return_counts=True)
    if in_order:
        return _split(positions, sequence // size)
    rank = lengths.argsort(kind="stable").argsort()  # like with like, so that little is padding
    return _split(positions, rank[sequence] // size)


def _split(items: np.ndarray, part: np.ndarray) -> list[np.ndarray]:
    return np.split(items[part.argsort(kind="stable")], np.bincount(part).cumsum()[:-1])
