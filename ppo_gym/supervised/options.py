"""The stages' keywords, for an editor to show. `settings.py` says what each means."""

from collections.abc import Sequence
from typing import Literal, TypedDict

from ppo_gym.algorithm.config import LoggerName
from ppo_gym.data.sources import DataSource
from ppo_gym.supervised.loop import Report
from ppo_gym.training.callbacks import Callback


class Options(TypedDict, total=False):
    eval_data: DataSource | float | None
    """Rows as `data` gives them, or a share or count of `data`."""
    resume: bool
    allow_changes: bool
    callbacks: Sequence[Callback[Report]]

    epochs: int
    batch_size: int
    micro_batch_size: int
    learning_rate: float | None
    max_grad_norm: float
    max_tokens: int
    train_blocks: int | Literal["all"]
    eval_every: int | None
    checkpoint_every: int | None
    keep_checkpoints: int
    seed: int
    device: str
    fast_paths: bool
    log_to: Sequence[LoggerName]
    quiet: bool


class SFTOptions(Options, total=False):
    chat_template: bool
    lora_rank: int | None
    gradient_checkpointing: bool
    precision: Literal["auto", "fp32", "bf16"]


class DPOOptions(SFTOptions, total=False):
    beta: float


class RewardModelOptions(Options, total=False):
    center_coef: float
