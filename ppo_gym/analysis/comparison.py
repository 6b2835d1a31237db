"""Groups runs that differ only in seed, and says how well and how fast each group learned."""

import csv
import json
import math
import warnings
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import gymnasium as gym
import numpy as np
from tabulate import tabulate

from ppo_gym.analysis.statistics import mean_and_margin
from ppo_gym.errors import InputWarning
from ppo_gym.escapes import for_one_line, for_spreadsheet
from ppo_gym.runs.history import RETURN, Curve, History
from ppo_gym.settings import Values
from ppo_gym.writing import new_file

_HELD_OUT = "eval/episodic_return"
_OPTIONAL = ("changes", "init_from", "stop_at_return")  # any run may have these, or lack them


@dataclass(frozen=True)
class Group:
    settings: Values
    """Those in which the groups differ."""
    runs: list[History]

    @property
    def label(self) -> str:
        named = ", ".join(f"{name}={value}" for name, value in self.settings.items())
        return named or str(self.runs[0].settings.get("env_id", self.runs[0].path))


class Comparison:
    """Prints as a table. `rows` is that table as dicts, and `runs` have their `curves` by tag."""

    def __init__(self, runs: list[History], threshold: float | None) -> None:
        _warn_of_the_unlike(runs)
        self.runs = runs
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
        self.threshold = self._usual_threshold() if threshold is None else threshold
        self.rows = [group.settings | self._results(group) for group in self.groups]

    def __repr__(self) -> str:
        settings = map(for_one_line, self.groups[0].settings)
        names = [*settings, "runs", "final return", "reached", "steps", "seconds"]
        cells = [_cells(*pair) for pair in zip(self.groups, self.rows, strict=True)]
        source = "held-out episodes" if self.held_out else "the last tenth of training"
        return (
            f"{tabulate([names, *cells], tablefmt='plain', disable_numparse=True)}\n\n"
            f"The final return is of {source}, with a 95% interval over runs. Steps and seconds\n"
            f"are medians, until the training return reached {self.threshold:g}."
        )

    def write_csv(self, path: Path) -> None:
        lines = [[*row.values(), self.threshold] for row in self.rows]
        lines.insert(0, [*self.rows[0], "threshold"])
        with new_file(path) as partial, partial.open("x", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows(
                [for_spreadsheet(x) if isinstance(x, str) else x for x in line] for line in lines
            )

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

    def _usual_threshold(self) -> float:
        """The env's own mark of "solved", or else nine tenths of the way from the lowest start to
        the best that a whole group reached."""
        env_ids = _env_ids(self.runs)
        spec = gym.registry.get(min(env_ids)) if len(env_ids) == 1 else None
        if spec and spec.reward_threshold is not None:
            return spec.reward_threshold
        curves = [[self.smoothed(run).values for run in group.runs] for group in self.groups]
        start = min(values[0] for group in curves for values in group)
        best = max(min(values.max() for values in group) for group in curves)
        return float(f"{start + 0.9 * (best - start):.3g}")

    def _results(self, group: Group) -> Values:
        mean, margin = mean_and_margin([self.final_return(run) for run in group.runs])
        arrivals = np.array([self._arrival(run) for run in group.runs])
        steps, seconds = np.median(arrivals, 0)
        return {
            "runs": len(group.runs),
            "final_return": float(mean),
            "ci95": float(margin) if len(group.runs) > 1 else None,
            "reached": int(np.isfinite(arrivals[:, 0]).sum()),
            "steps_to_threshold": int(steps) if np.isfinite(steps) else None,
            "seconds_to_threshold": float(seconds) if np.isfinite(seconds) else None,
        }

    def _arrival(self, run: History) -> tuple[float, float]:
        curve, clock = self.smoothed(run), run.curves["time/total"]
        reached = curve.steps[curve.values >= self.threshold]
        if not len(reached):
            return math.inf, math.inf
        return reached[0], float(np.interp(reached[0], clock.steps, clock.values))


def _differing(settings: list[Values]) -> list[str]:
    """A setting that only some kinds of run have counts only if it differs among those."""
    names = dict.fromkeys(name for one in settings for name in one)
    values = {
        name: {json.dumps(one.get(name)) for one in settings if name in one or name in _OPTIONAL}
        for name in names
    }
    if differing := [name for name in names if len(values[name]) > 1]:
        return differing
    return [name for name in names if not all(name in one for one in settings)]


def _ends_evaluated(run: History) -> bool:
    curves = run.curves
    return _HELD_OUT in curves and curves[_HELD_OUT].steps[-1] >= curves[RETURN].steps[-1]


def _cells(group: Group, row: Values) -> list[str]:
    margin, steps, seconds = row["ci95"], row["steps_to_threshold"], row["seconds_to_threshold"]
    return [
        *(for_one_line(str(value)) for value in group.settings.values()),
        str(row["runs"]),
        f"{row['final_return']:.4g}" + ("" if margin is None else f" +/- {margin:.3g}"),
        f"{row['reached']} of {row['runs']}",
        "-" if steps is None else f"{steps:,}",
        "-" if seconds is None else f"{seconds:.1f}",
    ]


def _env_ids(runs: list[History]) -> set[str]:
    return {str(run.settings.get("env_id")) for run in runs}


def _warn_of_the_unlike(runs: list[History]) -> None:
    if unfinished := [str(run.path) for run in runs if not run.is_finished]:
        message = f"Not finished, and counted as far as they got: {', '.join(unfinished)}"
        warnings.warn(message, InputWarning, stacklevel=1)
    if len(_env_ids(runs)) > 1:
        message = "These runs are of different envs, whose returns may not compare."
        warnings.warn(message, InputWarning, stacklevel=1)
