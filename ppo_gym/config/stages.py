"""The settings of the supervised stages. A stage's run stores them as its spec."""

from dataclasses import dataclass
from typing import Any, Literal

from ppo_gym import limits
from ppo_gym.config.agents import LoraTargets
from ppo_gym.config.fields import setting
from ppo_gym.config.runner import RunnerSettings
from ppo_gym.data.options import DATA_VERSION


@dataclass(frozen=True, kw_only=True)
class StageSettings(RunnerSettings):
    """How to train."""

    model: Any = setting(None, flag_type=str | None, metavar="MODEL")
    """The model to start from: a name on huggingface.co, or a folder."""
    data: Any = setting(None, flag_type=str | None, names="data", metavar="FILE", verbatim=True)
    """A .jsonl, .json, .csv, .tsv, .xlsx, .parquet or .txt file, a pattern or a folder of such
    files, or a dataset on huggingface.co as OWNER/NAME#SPLIT."""
    eval_data: Any = setting(
        0.05, flag_type=float | str, names="data", metavar="SHARE_OR_FILE", verbatim=True
    )
    """Held-out rows: a share or a count of --data, or a file, or 0 for none."""
    data_version: int = setting(DATA_VERSION, resume="implied", is_flag=False)
    """Of the rules that read and split the rows. A resumed stage keeps its own."""
    revision: str | None = None
    """A branch, tag or commit of a model on the hub. The run records the commit either way."""
    prompt_column: str | None = None
    """The column that holds the prompts, if it has none of the usual names."""
    encoding: str | None = setting(None, metavar="NAME")
    """Of the data's text files, such as cp1251 or shift_jis. None detects it."""
    chat_template_kwargs: dict | None = setting(None, verbatim=True)
    """Keywords for the chat template, as in enable_thinking=false."""

    epochs: int = setting(1, at_least=1, resume="budget")
    """Passes over the data."""
    batch_size: int = setting(16, at_least=1)
    """Rows in an optimiser step, over all ranks."""
    micro_batch_size: int = setting(8, at_least=1, resume="incidental")
    """Most rows in memory at once. Changes no gradient."""
    micro_batch_tokens: int = setting(4096, at_least=1, resume="incidental")
    """Most tokens in memory at once, though a row is never split. Changes no gradient."""
    learning_rate: float | None = setting(None, above=0, resume="tunable")
    """Adam's largest step size: it rises over a twentieth of the run, then falls to 0. None
    takes 5e-5, or 1e-5 for DPO, and six times that for LoRA or top blocks."""
    max_grad_norm: float = setting(1.0, above=0, resume="tunable")
    """A gradient longer than this is scaled down to it."""
    max_tokens: int | None = setting(None, at_least=2)
    """A longer row loses its oldest turns, then the beginning of its prompt, and then its end. None
    cuts only plain documents, and leaves out any other row that the model cannot read."""
    train_blocks: int | Literal["all"] = setting("all", at_least=1)
    """Train only this many transformer blocks, from the top, or all weights."""

    eval_every: int | None = setting(None, at_least=1, resume="incidental")
    """Steps between evaluations, besides the last."""
    seed: int = setting(1, at_least=0, below=2**63)
    """Fixes the order of the rows, and any new weights."""
    fast_paths: bool = setting(True, resume="incidental")
    """Use faster layers and passes that compute the same. Off, the model runs as it was loaded."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, value in (self.defaults() | self.given()).items():  # a stage has no other layers
            object.__setattr__(self, name, value)


@dataclass(frozen=True, kw_only=True)
class PolicySettings(StageSettings):
    """How to train."""

    chat_template: bool = True
    """Put a prompt and its completion in the tokenizer's chat template, if it has one."""
    lora_rank: int | None = setting(None, at_least=1, at_most=limits.LORA_RANK.most)
    """Train LoRA adapters of this rank, and merge them in at the end."""
    lora_targets: LoraTargets = setting("all", resume="implied", is_flag=False)
    """As for `LanguageAgent`. A resumed stage keeps its own."""
    frozen_dtype: Literal["fp32", "bf16"] = "fp32"
    """Of the weights that LoRA or train_blocks leaves frozen. bf16 halves their memory."""
    gradient_checkpointing: bool = False
    """Compute each block again in the backward pass: less memory, more time."""
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """Of the trunk's arithmetic."""


@dataclass(frozen=True, kw_only=True)
class SFTSettings(PolicySettings):
    """How to train."""

    completion_column: str | None = None
    """The column that holds what is learned, if it has none of the usual names."""


@dataclass(frozen=True, kw_only=True)
class PairSettings(StageSettings):
    """How to train."""

    chosen_column: str | None = None
    """The column of the better replies, if it has none of the usual names."""
    rejected_column: str | None = None
    """The column of the worse replies, likewise."""


@dataclass(frozen=True, kw_only=True)
class DPOSettings(PolicySettings, PairSettings):
    """How to train."""

    beta: float = setting(0.1, above=0)
    """The weight of the KL penalty that DPO stands for. Higher stays nearer the starting model."""


@dataclass(frozen=True, kw_only=True)
class RewardModelSettings(PairSettings):
    """How to train."""

    center_coef: float = setting(0.01, at_least=0)
    """Weight of the penalty on (chosen score + rejected score)^2, which holds scores near 0."""
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """Of the arithmetic. auto takes fp32, in which the finished model will score."""


STAGES: dict[str, type[StageSettings]] = {
    "sft": SFTSettings,
    "reward-model": RewardModelSettings,
    "dpo": DPOSettings,
}
