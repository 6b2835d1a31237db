"""One figure for an arm over several envs, as Agarwal et al. (2021) advise, and rliable gives.

Scores are a list with an array for each env, which has a number for each run.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

Scores = Sequence[np.ndarray]

_RESAMPLES = 10_000


class Interval(NamedTuple):
    """An estimate, and the bounds of its 95% interval."""

    value: float
    low: float
    high: float


def interquartile_mean(scores: Scores) -> Interval:
    """The mean of the middle half of all runs. Its interval is by a stratified bootstrap: the runs
    of each env are drawn anew, and the envs stay."""
    rng = np.random.default_rng(0)
    drawn = np.concatenate([rng.choice(x, (_RESAMPLES, len(x))) for x in scores], 1)
    return _interval(_middle_mean(np.concatenate(scores)), _middle_mean(drawn))


def probability_of_improvement(ours: Scores, theirs: Scores) -> Interval:
    """That a run of ours beats one of theirs, on an env drawn at random. A tie counts half."""
    rng = np.random.default_rng(0)
    values, drawn = [], []
    for x, y in zip(ours, theirs, strict=True):
        wins = (1 + np.sign(np.subtract.outer(x, y))) / 2
        rows, columns = (rng.multinomial(n, [1 / n] * n, _RESAMPLES) / n for n in wins.shape)
        values.append(wins.mean())
        drawn.append((rows @ wins * columns).sum(1))
    return _interval(np.mean(values), np.mean(drawn, 0))


def _middle_mean(scores: np.ndarray) -> np.ndarray:
    """Along the last axis."""
    count = scores.shape[-1]
    return np.sort(scores)[..., count // 4 : count - count // 4].mean(-1)


def _interval(value: float | np.ndarray, drawn: np.ndarray) -> Interval:
    return Interval(float(value), *map(float, np.percentile(drawn, [2.5, 97.5])))
