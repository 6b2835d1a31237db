"""`ppo-gym compare`: sets runs side by side, as a table, a CSV file and a plot."""

import csv
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import gymnasium as gym
import tyro

from ppo_gym.cli import flags
from ppo_gym.errors import InputError, InputWarning
from ppo_gym.runs.paths import check_new_file
from ppo_gym.settings import Settings


@dataclass(frozen=True, kw_only=True)
class Compare(Settings):
    """Compare runs, ours or CleanRL's. Those that differ only in seed form a group."""

    run_dirs: Annotated[tyro.conf.Positional[tuple[Path, ...]], tyro.conf.arg(metavar="RUN_DIR...")]
    """Runs, or folders of runs."""
    threshold: float | None = None
    """Time how long the training return takes to reach this. None takes the env's own mark of
    "solved", or else nine tenths of the best gain."""
    csv: Path | None = None
    """Write the table to this .csv file too."""
    plot: Path | None = None
    """Draw the curves to this .png, .svg or .pdf file."""


def run(args: list[str]) -> None:
    command = flags.parse(Compare, "compare", args)
    if not command.run_dirs:
        raise InputError("There is nothing to compare. Name runs, or a folder of runs.")
    csv_file = command.csv and check_new_file(command.csv, "--csv", (".csv",))
    plot_file = command.plot and check_new_file(command.plot, "--plot", (".png", ".svg", ".pdf"))

    from ppo_gym.analysis import plots
    from ppo_gym.analysis.comparison import Comparison
    from ppo_gym.runs.history import read_runs

    figure = plot_file and plots.new_figure()
    runs = read_runs(command.run_dirs)
    comparison = Comparison(runs)
    threshold, env_ids = command.threshold, {str(run.settings.get("env_id")) for run in runs}
    if unfinished := [str(run.path) for run in runs if not run.is_finished]:
        message = f"Not finished, and counted as far as they got: {', '.join(unfinished)}"
        warnings.warn(message, InputWarning, stacklevel=1)
    if len(env_ids) > 1:
        message = "These runs are of different envs, whose returns may not compare."
        warnings.warn(message, InputWarning, stacklevel=1)
    if threshold is None:
        threshold = _solved_at(env_ids)
    if threshold is None:
        threshold = comparison.usual_threshold()
    rows = comparison.rows(threshold)
    print(_table(rows))
    source = "held-out episodes" if comparison.held_out else "the last tenth of training"
    print(
        f"\nThe final return is of {source}, with a 95% interval over runs. Steps and seconds\n"
        f"are medians, until the training return reached {threshold:g}."
    )
    if csv_file:
        _write_csv([row | {"threshold": threshold} for row in rows], csv_file)
    if plot_file:
        plots.draw(comparison, figure, plot_file)


def _solved_at(env_ids: set[str]) -> float | None:
    spec = gym.registry.get(min(env_ids)) if len(env_ids) == 1 else None
    return spec.reward_threshold if spec else None


def _table(rows: list[dict[str, Any]]) -> str:
    lines = []
    for row in rows:
        *settings, runs, final, margin, reached, steps, seconds = row.values()
        lines.append(
            [
                *(repr(str(value))[1:-1] for value in settings),
                str(runs),
                f"{final:.4g}" + ("" if margin is None else f" +/- {margin:.3g}"),
                f"{reached} of {runs}",
                "-" if steps is None else f"{steps:,}",
                "-" if seconds is None else f"{seconds:.1f}",
            ]
        )
    names = list(rows[0])[:-6]
    lines.insert(0, [*names, "runs", "final return", "reached", "steps", "seconds"])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def _write_csv(rows: list[dict[str, Any]], path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("x", newline="", encoding="utf-8", errors="replace") as file:
        writer = csv.writer(file)
        writer.writerows([list(rows[0]), *(map(_as_text, row.values()) for row in rows)])


def _as_text(value: Any) -> Any:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first."""
    is_formula = isinstance(value, str) and value != "-" and value.startswith(tuple("=+-@\t\r"))
    return f"'{value}" if is_formula else value
