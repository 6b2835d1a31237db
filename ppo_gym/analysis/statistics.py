"""Means with their errors, and the best of several tries."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Estimate(NamedTuple):
    """A mean over prompts or starts. With only one of those, its errors are NaN."""

    mean: float
    standard_error: float
    low: float  # of the 95% interval
    high: float


def estimate(values: Sequence[float]) -> Estimate:
    mean, margin = map(float, mean_and_margin(values))
    if len(values) == 1:
        return Estimate(mean, math.nan, math.nan, math.nan)
    error = float(np.std(values, ddof=1)) / math.sqrt(len(values))
    return Estimate(mean, error, mean - margin, mean + margin)


def expected_best(values: Sequence[float], k: int) -> float:
    """The mean, over all ways to take `k` of them, of the highest."""
    ways = math.comb(len(values), k)
    # The value with i others below it is the highest in comb(i, k - 1) of the ways.
    return sum(math.comb(i, k - 1) / ways * value for i, value in enumerate(sorted(values)))


def mean_and_margin(
    samples: Sequence[float] | Sequence[np.ndarray],
) -> tuple[np.ndarray, np.ndarray]:
    """Along the first axis: the mean, and half of its 95% interval by Student's t."""
    values, count = np.array(samples), len(samples)
    if count == 1:
        return values[0], np.zeros_like(values[0])
    return values.mean(0), _t_quantile(count - 1) * values.std(0, ddof=1) / math.sqrt(count)


def _t_quantile(freedom: int) -> float:
    """With t = sqrt(freedom) tan(a), the density of a is proportional to cos(a)^(freedom - 1)."""
    angles = np.linspace(0, math.pi / 2, 100_000)
    mass = (np.cos(angles) ** (freedom - 1)).cumsum()
    return math.sqrt(freedom) * math.tan(np.interp(0.95 * mass[-1], mass, angles))
