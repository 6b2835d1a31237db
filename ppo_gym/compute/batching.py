"""Splits steps into minibatches and micro-batches, keeping together those that belong together.

A unit is a set of steps that is never split: a whole episode, a sequence, or a single step.
"""

import numpy as np


def minibatches(units: np.ndarray, count: int, rng: np.random.Generator) -> list[np.ndarray]:
    """Deal the units at random into `count` sets of steps, or fewer if there are fewer units.

    `units` gives each step's unit, numbered from 0 without gaps.
    """
    total = units.max() + 1
    part_of_unit = rng.permutation(total) * min(count, total) // total
    return _split(np.arange(len(units)), part_of_unit[units])


def micro_batches(
    steps: np.ndarray, units: np.ndarray, size: int | None, in_order: bool = False
) -> list[np.ndarray]:
    """Positions within `steps`, in sets of at most `size` units. `in_order` keeps neighbours
    together, such as the episodes of a group, whose common start an agent may compute once."""
    positions = np.arange(len(steps))
    if size is None:
        return [positions]
    _, unit, lengths = np.unique(units[steps], return_inverse=True, return_counts=True)
    if in_order:
        return _split(positions, unit // size)
    rank = lengths.argsort(kind="stable").argsort()  # like with like, so that little is padding
    return _split(positions, rank[unit] // size)


def renumber(labels: np.ndarray) -> np.ndarray:
    """The same grouping, numbered from 0 without gaps."""
    return np.unique(labels, return_inverse=True)[1]


def _split(items: np.ndarray, part: np.ndarray) -> list[np.ndarray]:
    return np.split(items[part.argsort(kind="stable")], np.bincount(part).cumsum()[:-1])
