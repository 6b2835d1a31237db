"""Groups runs that differ only in seed, and says how well and how fast each group learned."""

import json
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ppo_gym.runs.history import RETURN, Curve, History

_HELD_OUT = "eval/episodic_return"


@dataclass(frozen=True)
class Group:
    settings: dict[str, Any]
    """Those in which the groups differ."""
    runs: list[History]

    @property
    def label(self) -> str:
        named = ", ".join(f"{name}={value}" for name, value in self.settings.items())
        return named or str(self.runs[0].settings.get("env_id", self.runs[0].path))


class Comparison:
    def __init__(self, runs: list[History]) -> None:
        alike: dict[str, list[History]] = defaultdict(list)
        for run in runs:
            alike[json.dumps(run.settings, sort_keys=True)].append(run)
        names = _differing([run.settings for run in runs])
        self.groups = [
            Group({name: same[0].settings.get(name, "-") for name in names}, same)
            for same in alike.values()
        ]
        # One measure for all, or the table would set unlike things side by side.
        self.held_out = all(map(_ends_evaluated, runs))
        self._window = 0.05 * min(run.curves[RETURN].steps[-1] for run in runs)

    def final_return(self, run: History) -> float:
        if self.held_out:
            return float(run.curves[_HELD_OUT].values[-1])
        curve = run.curves[RETURN]
        return float(curve.values[curve.steps >= 0.9 * curve.steps[-1]].mean())

    def smoothed(self, run: History, tag: str = RETURN) -> Curve:
        """At each point, the mean over a twentieth of the shortest run's steps before it."""
        curve = run.curves[tag]
        starts = np.searchsorted(curve.steps, curve.steps - self._window)
        totals, ends = np.append(0, curve.values.cumsum()), np.arange(1, len(starts) + 1)
        return Curve(curve.steps, (totals[ends] - totals[starts]) / (ends - starts))

    def usual_threshold(self) -> float:
        """Nine tenths of the way from the lowest start to the best that a whole group reached."""
        curves = [[self.smoothed(run).values for run in group.runs] for group in self.groups]
        start = min(values[0] for group in curves for values in group)
        best = max(min(values.max() for values in group) for group in curves)
        return float(f"{start + 0.9 * (best - start):.3g}")

    def rows(self, threshold: float) -> list[dict[str, Any]]:
        rows = []
        for group in self.groups:
            mean, margin = mean_and_margin([self.final_return(run) for run in group.runs])
            arrivals = np.array([self._arrival(run, threshold) for run in group.runs])
            steps, seconds = np.median(arrivals, 0)
            results = {
                "runs": len(group.runs),
                "final_return": float(mean),
                "ci95": float(margin) if len(group.runs) > 1 else None,
                "reached": int(np.isfinite(arrivals[:, 0]).sum()),
                "steps_to_threshold": int(steps) if np.isfinite(steps) else None,
                "seconds_to_threshold": float(seconds) if np.isfinite(seconds) else None,
            }
            rows.append(group.settings | results)
        return rows

    def _arrival(self, run: History, threshold: float) -> tuple[float, float]:
        curve, clock = self.smoothed(run), run.curves["time/total"]
        for steps in curve.steps[curve.values >= threshold]:
            return steps, float(np.interp(steps, clock.steps, clock.values))
        return math.inf, math.inf


def mean_and_margin(samples: Sequence[Any]) -> tuple[np.ndarray, np.ndarray]:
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


def _differing(settings: list[dict[str, Any]]) -> list[str]:
    """A setting that only some kinds of run have counts only if it differs among those."""
    names = dict.fromkeys(name for one in settings for name in one)
    values = {name: {json.dumps(one[name]) for one in settings if name in one} for name in names}
    if differing := [name for name in names if len(values[name]) > 1]:
        return differing
    return [name for name in names if not all(name in one for one in settings)]


def _ends_evaluated(run: History) -> bool:
    curves = run.curves
    return _HELD_OUT in curves and curves[_HELD_OUT].steps[-1] >= curves[RETURN].steps[-1]
