"""`MLPAgent`'s settings, free of torch so that the command line can read them quickly."""

from dataclasses import dataclass
from typing import Literal

from ppo_gym.settings import Settings, setting


@dataclass(frozen=True, kw_only=True)
class MLPSettings(Settings):
    """The network of a control task."""

    hidden_sizes: tuple[int, ...] = setting((64, 64), at_least=1)
    """Widths of the hidden layers, in the actor and in the critic."""
    activation: Literal["tanh", "relu"] = "tanh"
    """What follows each hidden layer."""
    norm_obs: bool = False
    """Normalise Box observations by their running mean and variance. Images are only scaled."""
    log_std_init: float = setting(0.0, at_least=-20, at_most=20)
    """For Box actions: the log of their first standard deviation."""
    fast_paths: bool = True
    """Sample actions in NumPy where that is quicker. Off, every pass is in torch."""
