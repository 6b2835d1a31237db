"""`ppo_gym.compare`: sets runs side by side, as a table, a CSV file and a plot."""

import os
from collections.abc import Iterable, Mapping

from ppo_gym.analysis import plots
from ppo_gym.analysis.comparison import Comparison
from ppo_gym.config.fields import checked
from ppo_gym.errors import InputError
from ppo_gym.runs.history import read_runs
from ppo_gym.runs.paths import check_new_file


def compare(
    run_dirs: Iterable[str | os.PathLike] | str | os.PathLike,
    *,
    threshold: float | None = None,
    csv: str | os.PathLike | None = None,
    plot: str | os.PathLike | None = None,
    ranges: Mapping[str, tuple[float, float]] | None = None,
) -> Comparison:
    """Compare runs, ours or CleanRL's, as `ppo-gym compare` does. The result prints as a table.

    `run_dirs` are runs or folders of runs, and those that differ only in seed form a group.
    `threshold` is the return whose arrival is timed: by default each env has its own. `csv` and
    `plot` are new files to write. Over several envs, `ranges` has the returns that count as 0 and
    as 1 on each, by its id. Left out, they are the lowest and the highest among the runs.
    """
    folders = [run_dirs] if isinstance(run_dirs, str | os.PathLike) else list(run_dirs)
    if not folders:
        raise InputError("There is nothing to compare. Name runs, or a folder of runs.")
    threshold = checked("threshold", threshold, float | None)
    csv_file = check_new_file(csv, "--csv", (".csv",)) if csv else None
    plot_file = check_new_file(plot, "--plot", (".png", ".svg", ".pdf")) if plot else None
    if plot_file:
        plots.check_installed()

    bounds = {env: checked("ranges", x, tuple[float, ...]) for env, x in (ranges or {}).items()}
    if odd := [env for env, x in bounds.items() if len(x) != 2 or x[0] >= x[1]]:
        raise InputError(f"The range of {odd[0]} must be a lower return and a higher one.")
    runs, others = read_runs(folders)
    comparison = Comparison(runs, threshold, others, bounds)
    if csv_file:
        comparison.write_csv(csv_file)
    if plot_file:
        plots.draw(comparison, plot_file)
    return comparison
