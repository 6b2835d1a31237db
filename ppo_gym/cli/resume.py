"""`ppo-gym resume`."""

from dataclasses import dataclass
from pathlib import Path

import ppo_gym
from ppo_gym.cli.flags import REQUIRED, Group, parse
from ppo_gym.config.fields import Settings, setting
from ppo_gym.config.spec import (
    FOR_CONTROL,
    FOR_TEXT,
    RESUME_FLAGS,
    SHARED,
    check_may_change,
)
from ppo_gym.config.stages import StageSettings

_DESCRIPTION = """\
Continue a run from its last whole checkpoint. What is left out stays as the run had it, and a \
change to its budget or its learning is recorded. A new budget counts from the run's start.

examples:
  ppo-gym resume runs/a
  ppo-gym resume runs/a --total-timesteps 2e5 --learning-rate 1e-4
  ppo-gym resume runs/a --env-kwargs api_key=$KEY"""


@dataclass(frozen=True, kw_only=True)
class _Flags(Settings):
    run_dir: Path = setting(REQUIRED, metavar="RUN_DIR")
    """The folder that training printed, or one with a run for each seed."""
    jobs: int = 1
    """For a folder of seeds: resume this many side by side."""
    trust_code: bool = False
    """Run the code that the run or its task names, and read files that may not be its own."""


def run(args: list[str]) -> None:
    kinds = {
        "budget": lambda x: x.resume == "budget",
        "learning": lambda x: x.resume == "tunable",
        "running": lambda x: x.resume == "incidental",
        "secrets, which a run does not store": lambda x: x.may_hold_secret,
    }
    groups = [Group("resume", _Flags)]
    for title, only in kinds.items():
        groups += [Group(title, x, only) for x in (*SHARED, *FOR_CONTROL, *FOR_TEXT, StageSettings)]
    typed = parse(
        "resume", args, _DESCRIPTION, groups, ["run_dir"], defaults={}, explain_unknown=_explain
    )
    ppo_gym.resume(**typed)


def _explain(name: str) -> None:
    if name in RESUME_FLAGS:
        check_may_change(name)
