"""`ppo-gym compare`."""

from dataclasses import dataclass
from pathlib import Path

import ppo_gym
from ppo_gym.cli.flags import REQUIRED, Group, parse
from ppo_gym.config.fields import Settings, setting

_DESCRIPTION = "Compare runs, ours or CleanRL's. Those that differ only in seed form a group."


@dataclass(frozen=True, kw_only=True)
class _Flags(Settings):
    run_dirs: tuple[Path, ...] = setting(REQUIRED, metavar="RUN_DIR...")
    """Runs, or folders of runs."""
    threshold: float | None = None
    """Time how long the training return takes to reach this. None takes each env's own mark of
    "solved", or else nine tenths of the best gain."""
    csv: Path | None = setting(None, metavar="FILE")
    """Write the table to this .csv file too."""
    plot: Path | None = setting(None, metavar="FILE")
    """Draw the curves to this .png, .svg or .pdf file."""


def run(args: list[str]) -> None:
    typed = parse("compare", args, _DESCRIPTION, [Group("comparison", _Flags)], ["run_dirs"])
    print(ppo_gym.compare(**typed))
