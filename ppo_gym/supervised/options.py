"""The stages' keywords, for an editor to show. `settings.py` says what each means."""

from collections.abc import Sequence
from typing import Literal, TypedDict

from ppo_gym.config.ppo import LoggerName
from ppo_gym.data.sources import DataSource
from ppo_gym.supervised.trainer import Report
from ppo_gym.training.callbacks import Callback


class Options(TypedDict, total=False):
    eval_data: DataSource | float | None
    """Rows as `data` gives them, or a share or count of `data`."""
    resume: bool
    allow_changes: bool
    callbacks: Sequence[Callback[Report]]
    preview: bool
    """Print a few rows as the model will read them, and train nothing."""

    revision: str | None
    prompt_column: str | None
    encoding: str | None
    chat_template_kwargs: dict[str, object] | None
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
    shard: bool
    fast_paths: bool
    log_to: Sequence[LoggerName]
    quiet: bool


class PolicyOptions(Options, total=False):
    chat_template: bool
    lora_rank: int | None
    frozen_dtype: Literal["fp32", "bf16"]
    gradient_checkpointing: bool
    precision: Literal["auto", "fp32", "bf16"]


class SFTOptions(PolicyOptions, total=False):
    completion_column: str | None


class PairOptions(Options, total=False):
    chosen_column: str | None
    rejected_column: str | None


class DPOOptions(PolicyOptions, PairOptions, total=False):
    beta: float


class RewardModelOptions(PairOptions, total=False):
    center_coef: float
    precision: Literal["auto", "fp32", "bf16"]
