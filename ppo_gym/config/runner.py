"""The settings of the runner, which PPO and the supervised stages share."""

from dataclasses import dataclass
from typing import Literal

from ppo_gym.config.fields import Settings, overridable, setting

LoggerName = Literal["csv", "wandb", "mlflow"]


@dataclass(frozen=True, kw_only=True)
class RunnerSettings(Settings):
    """Where a run is computed, and how it is saved and shown."""

    device: str = setting("auto", resume="incidental", metavar="DEVICE")
    """A torch device. auto takes CUDA, then MPS, then the CPU. A small MLP stays on the CPU."""
    shard: bool = setting(False, resume="incidental")
    """Under torchrun, split the weights, gradients and optimiser state over the ranks."""
    checkpoint_every: int | None = overridable(None, at_least=1, resume="incidental")
    """Iterations between checkpoints. None: each tenth of the budget (in a stage, each quarter), or
    ten minutes if sooner. An evaluation saves one too."""
    keep_checkpoints: int = overridable(3, at_least=1, resume="incidental")
    """How many of the newest to keep, besides the best by evaluation."""
    log_to: tuple[LoggerName, ...] = setting((), resume="incidental")
    """Where the curves go besides TensorBoard: csv, wandb or mlflow."""
    quiet: bool = setting(False, resume="incidental")
    """Print no progress bar and no summary."""
