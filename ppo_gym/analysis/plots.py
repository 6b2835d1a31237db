"""Draws a row for each env: returns with a band over seeds and, given a reference, score by KL."""

import importlib.util
import textwrap
from pathlib import Path

import numpy as np

from ppo_gym.analysis.comparison import Comparison
from ppo_gym.analysis.grouping import Group
from ppo_gym.analysis.statistics import mean_and_margin
from ppo_gym.errors import InputError
from ppo_gym.escapes import for_plot
from ppo_gym.runs.history import RETURN
from ppo_gym.writing import new_file

_KL = "objective/kl"


def check_installed() -> None:
    if importlib.util.find_spec("matplotlib") is None:
        raise InputError("--plot needs matplotlib: pip install matplotlib")


def draw(comparison: Comparison, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(layout="constrained", dpi=110)
    has_kl = any(_KL in run.curves for run in comparison.runs)
    envs, count = list(comparison.by_env.values()), len(comparison.groups)
    figure.set_size_inches(10 if has_kl else 6.5, 3.8 * len(envs) + 0.35 * count)
    grid = figure.subplots(len(envs), 1 + has_kl, squeeze=False)
    colours = (f"C{number}" for number in range(count))
    for panels, groups in zip(grid, envs, strict=True):
        for group in groups:
            colour = next(colours)
            label = textwrap.fill(f"n={len(group.runs)}: {group.label(groups)}", 72, max_lines=2)
            steps, mean, margin = _band(comparison, group, RETURN)
            panels[0].plot(steps, mean, color=colour, label=for_plot(label))
            panels[0].fill_between(
                steps, mean - margin, mean + margin, color=colour, alpha=0.2, lw=0
            )
            if len(steps) and group.runs_with(_KL) == group.runs:
                panels[1].plot(_band(comparison, group, _KL)[1], mean, color=colour)
        title = for_plot(str(groups[0].runs[0].settings.get("env_id") or ""))
        panels[0].set(title=title, xlabel="steps", ylabel="training return (mean, 95% band)")
        for panel in panels[1:]:
            panel.set(xlabel="KL from the starting policy, per episode", ylabel="score")
    for panel in grid.flat:
        panel.spines[["top", "right"]].set_visible(False)
        panel.grid(alpha=0.25)
    figure.legend(loc="outside lower center", frameon=False)
    with new_file(path) as partial:
        figure.savefig(partial)


def _band(comparison: Comparison, group: Group, tag: str) -> tuple[np.ndarray, ...]:
    """Over the steps that all of the group's runs have."""
    if group.runs_with(tag) != group.runs:
        return (np.empty(0),) * 3
    curves = [comparison.smoothed(run, tag) for run in group.runs]
    first, last = max(c.steps[0] for c in curves), min(c.steps[-1] for c in curves)
    steps = np.linspace(min(first, last), last, 300)
    return steps, *mean_and_margin([np.interp(steps, c.steps, c.values) for c in curves])
