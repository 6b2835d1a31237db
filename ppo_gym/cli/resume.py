"""`ppo-gym resume`."""

from dataclasses import dataclass
from pathlib import Path

import ppo_gym
from ppo_gym.cli.flags import Group, parse
from ppo_gym.config.envs import TextSettings
from ppo_gym.config.ppo import PPOConfig
from ppo_gym.config.spec import DECLARED, EnvSettings, RunSettings
from ppo_gym.runs.recorded import CHANGEABLE, ENDS, INCIDENTAL, OF_CALLS, check_may_change

_DESCRIPTION = """\
Continue a run from its last whole checkpoint. What is left out stays as the run had it, and a \
change to its budget or its learning is recorded. A new budget counts from the run's start.

examples:
  ppo-gym resume runs/a
  ppo-gym resume runs/a --total-timesteps 2e5 --learning-rate 1e-4
  ppo-gym resume runs/a --env-kwargs api_key=$KEY"""
_SECRETS = ("env_kwargs", "wrap")


@dataclass(frozen=True, kw_only=True)
class _Flags:
    run_dir: Path
    """The folder that training printed, or one with a run for each seed."""
    epochs: int | None = None
    """A new budget for sft, reward-model or dpo."""
    trust_code: bool = False
    """Run the code that the run or its task names, and read files that may not be its own."""


def run(args: list[str]) -> None:
    groups = [
        Group("resume", _Flags, defaults=None),
        Group("budget", PPOConfig, ENDS, defaults=None),
        Group("learning", PPOConfig, CHANGEABLE, defaults=None),
        Group("run", PPOConfig, INCIDENTAL, defaults=None),
        Group("rewards and dialogues", TextSettings, OF_CALLS, defaults=None),
        Group("secrets, which a run does not store", EnvSettings, _SECRETS, None, {"wrap": str}),
        Group("secrets of a text task", TextSettings, ["task"], defaults=None),
        Group("speed", RunSettings, ("jobs", "fast_paths"), defaults=None),
    ]
    typed = parse("resume", args, _DESCRIPTION, groups, ["run_dir"], explain_unknown=_explain)
    ppo_gym.resume(**typed)


def _explain(name: str) -> None:
    if name in DECLARED:
        check_may_change(name)
