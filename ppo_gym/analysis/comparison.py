"""Says how well and how fast each group of runs learned, as a table."""

import csv
import math
import re
from pathlib import Path

import gymnasium as gym
import numpy as np
from tabulate import tabulate

from ppo_gym.analysis import grouping
from ppo_gym.analysis.arms import Ranges, Result, arms_table, find_arms
from ppo_gym.analysis.grouping import Group, group_runs
from ppo_gym.analysis.statistics import mean_and_margin
from ppo_gym.config.fields import Values
from ppo_gym.escapes import for_one_line, for_spreadsheet
from ppo_gym.runs.history import CLOCK, RETURN, Curve, History
from ppo_gym.writing import new_file

_HELD_OUT = "eval/episodic_return"
# Runs that differ in one of these are paid on different scales.
_OF_THE_ENV = ("env_id", "task", "rewards", "dialogue", "built.env.training_fingerprint")


class Comparison:
    """Prints as a table. `rows` is that table as dicts, and `runs` have their `curves` by tag.
    Over several envs, each of `arms` has its `iqm`, and the probability that it `beats` another."""

    def __init__(
        self, runs: list[History], threshold: float | None, others: list[Path], ranges: Ranges
    ) -> None:
        self.runs = runs
        self.groups, self.notes = group_runs(runs)
        self.notes += [f"{path} is no PPO run, and compares in TensorBoard." for path in others]
        self.by_env: dict[tuple[str, ...], list[Group]] = {}
        for group in self.groups:
            self.by_env.setdefault(_env_of(group.runs[0]), []).append(group)
        self._windows = {env: _window(groups) for env, groups in self.by_env.items()}
        self.rows: list[Values] = []
        results = []
        for groups in self.by_env.values():
            # One measure for an env, or the table would set unlike things side by side.
            played = [run for group in groups for run in group.runs if RETURN in run.curves]
            held_out = all(map(_ends_evaluated, played))
            mark = self._usual_threshold(groups) if threshold is None else threshold
            self.rows += [self._row(group, held_out, mark) for group in groups]
            results.append(
                [Result(x, [_final_return(r, held_out) for r in x.runs]) for x in groups]
            )
        self.arms, notes = find_arms(results, ranges)
        self.notes, self._ranges = self.notes + notes, ranges
        self.groups = [group for groups in self.by_env.values() for group in groups]

    def __repr__(self) -> str:
        settings = map(for_one_line, self.groups[0].settings)
        names = [*settings, "runs", "final return", "of", "threshold", "reached"]
        cells = [_cells(*pair) for pair in zip(self.groups, self.rows, strict=True)]
        lines = [
            tabulate(
                [[*names, "steps", "seconds"], *cells], tablefmt="plain", disable_numparse=True
            ),
            "",
            "The final return has a 95% interval over runs. Steps and seconds are medians, until",
            "the training return reached the threshold.",
            *arms_table(self.arms, self._ranges),
            *map(for_one_line, self.notes),
        ]
        return "\n".join(lines)

    def write_csv(self, path: Path) -> None:
        lines = [list(self.rows[0]), *(list(row.values()) for row in self.rows)]
        with new_file(path) as partial, partial.open("x", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows(
                [for_spreadsheet(x) if isinstance(x, str) else x for x in line] for line in lines
            )

    def smoothed(self, run: History, tag: str = RETURN) -> Curve:
        """At each point, the mean over a twentieth of the env's shortest run before it."""
        curve = run.curves[tag]
        starts = np.searchsorted(curve.steps, curve.steps - self._windows.get(_env_of(run), 0))
        totals, ends = np.append(0, curve.values.cumsum()), np.arange(1, len(starts) + 1)
        return Curve(curve.steps, (totals[ends] - totals[starts]) / (ends - starts))

    def _usual_threshold(self, groups: list[Group]) -> float | None:
        """The env's own mark of "solved", or else nine tenths of the way from the lowest start to
        the best that a whole group reached."""
        spec = gym.registry.get(str(groups[0].runs[0].settings.get("env_id")))
        if spec and spec.reward_threshold is not None:
            return spec.reward_threshold
        curves = [[self.smoothed(x).values for x in group.runs_with(RETURN)] for group in groups]
        if not any(curves):
            return None
        start = min(values[0] for group in curves for values in group)
        best = max(min(values.max() for values in group) for group in curves if group)
        return min(float(f"{start + 0.9 * (best - start):.3g}"), float(best))

    def _row(self, group: Group, held_out: bool, threshold: float | None) -> Values:
        finals = [_final_return(run, held_out) for run in group.runs]
        # A mean of only the runs that have a return would favour those that ended episodes.
        mean, margin = map(float, mean_and_margin(finals))
        for run, final in zip(group.runs, finals, strict=True):
            if math.isnan(final):
                self.notes.append(f"{run.path} ended no episode in training.")
        arrivals = np.array([self._arrival(run, threshold) for run in group.runs])
        steps, seconds = np.median(arrivals, 0)
        results = {
            "runs": len(group.runs),
            "final_return": None if math.isnan(mean) else mean,
            "ci95": None if math.isnan(mean) or len(group.runs) == 1 else margin,
            "reached": int(np.isfinite(arrivals[:, 0]).sum()),
            "steps_to_threshold": int(steps) if np.isfinite(steps) else None,
            "seconds_to_threshold": float(seconds) if np.isfinite(seconds) else None,
            "threshold": threshold,
            "final_return_of": "held-out episodes" if held_out else "last tenth of training",
        }
        settings = {f"settings.{k}" if k in results else k: x for k, x in group.settings.items()}
        return settings | results

    def _arrival(self, run: History, threshold: float | None) -> tuple[float, float]:
        if threshold is None or not {RETURN, CLOCK} <= run.curves.keys():
            return math.inf, math.inf
        curve, clock = self.smoothed(run), run.curves[CLOCK]
        reached = curve.steps[curve.values >= threshold]
        if not len(reached):
            return math.inf, math.inf
        return reached[0], float(np.interp(reached[0], clock.steps, clock.values))


def _env_of(run: History) -> tuple[str, ...]:
    """An env that a script built has no id, and goes by its class."""
    known = run.settings | run.details
    layers = [name for name in known if re.fullmatch(r"envs(\.envs?)*", name)]
    innermost = [max(layers, key=len)] if layers and known.get("env_id") is None else []
    return tuple(str(known.get(name)) for name in (*_OF_THE_ENV, *innermost))


def _window(groups: list[Group]) -> float:
    """In steps. A run that has only begun does not narrow it for the finished ones."""
    runs = [run for group in groups for run in group.runs_with(RETURN)]
    runs = [run for run in runs if run.is_finished] or runs
    return 0.05 * min((run.curves[RETURN].steps[-1] for run in runs), default=0)


def _ends_evaluated(run: History) -> bool:
    curves = run.curves
    last = curves[RETURN].steps[-1] if RETURN in curves else run.steps
    return _HELD_OUT in curves and curves[_HELD_OUT].steps[-1] >= last


def _final_return(run: History, held_out: bool) -> float:
    if held_out and _ends_evaluated(run):
        return float(run.curves[_HELD_OUT].values[-1])
    if RETURN not in run.curves:
        return math.nan
    curve = run.curves[RETURN]
    return float(curve.values[curve.steps >= 0.9 * curve.steps[-1]].mean())


def _cells(group: Group, row: Values) -> list[str]:
    def shown(name: str, form: str) -> str:
        return "-" if row[name] is None else format(row[name], form)

    margin = "" if row["ci95"] is None else f" +/- {row['ci95']:.3g}"
    return [
        *(for_one_line(grouping.shown(value)) for value in group.settings.values()),
        str(row["runs"]),
        shown("final_return", ".4g") + margin,
        "-" if row["final_return"] is None else row["final_return_of"],
        shown("threshold", "g"),
        f"{row['reached']} of {row['runs']}",
        shown("steps_to_threshold", ","),
        shown("seconds_to_threshold", ".1f"),
    ]
