"""`ppo-gym sft`, `reward-model` and `dpo`: the stages before PPO."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ppo_gym.cli import flags
from ppo_gym.runs.paths import check_empty, user_path
from ppo_gym.supervised.settings import DPOSettings, RewardModelSettings, SFTSettings


@dataclass(frozen=True, kw_only=True)
class _Stage:
    model: str
    """The model to start from: a name on huggingface.co, or a folder."""
    data: str
    """A .jsonl, .json, .csv, .tsv or .parquet file or, for sft, a .txt with a text a line."""
    out: Path
    """A new or empty folder for the model. Curves and checkpoints go in its folder "run"."""
    eval_data: float | str = 0.05
    """Held-out rows: a share or a count of --data, or a file. 0 skips evaluation."""


@dataclass(frozen=True, kw_only=True)
class SFT(_Stage):
    """Fine-tune a causal model on the columns "prompt" and "completion", "messages" or "text"."""

    settings: SFTSettings = field(default_factory=SFTSettings)


@dataclass(frozen=True, kw_only=True)
class RewardModel(_Stage):
    """Train a reward model on the columns "chosen" and "rejected", with or without "prompt"."""

    settings: RewardModelSettings = field(default_factory=RewardModelSettings)


@dataclass(frozen=True, kw_only=True)
class DPO(_Stage):
    """Train a causal model on the columns "chosen" and "rejected", with or without "prompt"."""

    settings: DPOSettings = field(default_factory=DPOSettings)


_COMMANDS = {"sft": SFT, "reward-model": RewardModel, "dpo": DPO}


def run(args: list[str], stage: str) -> None:
    command: Any = flags.parse(_COMMANDS[stage], stage, args)
    check_empty(user_path(command.out))

    from ppo_gym.supervised.commands import run_stage

    sources = command.model, command.data, command.out
    run_stage(stage, *sources, eval_data=command.eval_data, **vars(command.settings))
