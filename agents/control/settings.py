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
    norm_pixels: bool = False
    """Do the same for each pixel of an image, so that what moves stands out from the background."""
    scale_actions: bool = True
    """For Box actions: the network's -1 to 1 spans the env's bounds. Off, it is in their units."""
    log_std_init: float = setting(0.0, at_least=-20, at_most=20)
    """For Box actions: the log of their first standard deviation, in the network's units."""
    recurrent: Literal["lstm", "gru"] | None = None
    """Give the policy and the critic a memory of the episode."""
    memory_size: int = setting(64, at_least=1, at_most=4096)
    """The width of that memory."""
    action_mask: bool = True
    """Choose among the legal actions alone, if the env says which: in info["action_mask"], in that
    key of its observation, or by action_masks(). Off, a mask is ignored."""
    shared_trunk: bool = False
    """The actor and the critic share their CNN and their memory."""
    cnn: Literal["dqn", "a3c"] = "dqn"
    """For images from 36 pixels a side. The second has under half of the arithmetic."""
    cnn_precision: Literal["fp32", "auto"] = "fp32"
    """auto runs the CNN in bf16 on a device that has the instructions."""
    grids: bool = True
    """Read a small grid of integers as codes, with a CNN. Off, it is a picture or a vector."""
    fast_paths: bool = True
    """Sample and take gradients in NumPy where that is quicker. Off, every pass is in torch."""
