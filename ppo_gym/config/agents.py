"""`MLPAgent`'s settings, free of torch so that the command line can read them quickly."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from ppo_gym import limits
from ppo_gym.config.fields import Settings, setting
from ppo_gym.errors import InputError, name_and_flag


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


LoraTargets = Literal["all", "all-linear"]


@dataclass(frozen=True, kw_only=True)
class LanguageSettings(Settings):
    """The network of a text task."""

    revision: str | None = None
    """A branch, tag or commit of a model on the hub. The run records the commit either way."""
    temperature: float = setting(1.0, above=0)
    """Divides the logits, in sampling and training alike."""
    top_k: int | None = setting(None, at_least=1)
    """Sample among this many of the likeliest tokens. The update uses the same ones."""
    top_p: float = setting(1.0, above=0, at_most=1)
    """Sample among the fewest tokens that have this much of the probability, likewise."""
    critic: Literal["shared", "separate", "none"] = "shared"
    """Put the value head on the policy's trunk, or on one of its own. grpo and rloo need none."""
    critic_model: str | Path | None = None
    """Start a separate critic from this reward model, which must have the policy's tokenizer."""
    train_blocks: int | Literal["all"] = setting("all", at_least=1)
    """Train only this many transformer blocks, from the top, or all weights."""
    lora_rank: int | None = setting(None, at_least=1, at_most=limits.LORA_RANK.most)
    """Train LoRA adapters of this rank on linear layers and experts, in place of their weights."""
    lora_alpha: float | None = setting(None, above=0)
    """The adapters are scaled by alpha / rank. None takes twice the rank."""
    lora_targets: LoraTargets = "all"
    """all-linear is peft's own choice of layers, which leaves the experts of some mixtures out."""
    frozen_dtype: Literal["fp32", "bf16"] = "fp32"
    """Of the weights that LoRA or train_blocks leaves frozen. bf16 halves their memory."""
    gradient_checkpointing: bool = False
    """Compute each block again in the backward pass: less memory, more time."""
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """Of the arithmetic; trained weights and logits stay in fp32. auto takes bf16 where the device
    has it and a trial shows that the probability ratio survives it."""
    fast_paths: bool = True
    """Use a key-value cache, faster layers and other shortcuts that compute the same. Off, the
    model is left unpatched, and every pass is its own forward pass over whole sequences."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.critic_model is not None:
            if self.critic == "none":
                raise InputError(
                    f"There is no critic here. Leave out {name_and_flag('critic_model')}."
                )
            object.__setattr__(self, "critic", "separate")
        if self.lora_alpha is not None and self.lora_rank is None:
            raise InputError(
                f"lora_alpha scales an adapter, so set {name_and_flag('lora_rank')} too."
            )

    def ppo_defaults(self) -> dict[str, object]:
        """The `PPOConfig` settings that suit a language model with these settings."""
        trains_all_weights = self.train_blocks == "all" and not self.lora_rank
        return {
            "num_iterations": 50,
            "num_steps": None,
            "gamma": 1.0,
            "ent_coef": 0.0,
            "vf_coef": 0.1,
            "clip_vloss": False,
            "update_epochs": 1,
            "num_minibatches": 2,
            "micro_batch_size": 8,
            "learning_rate": 3e-5 if trains_all_weights else 3e-4,
            "max_grad_norm": 1.0,
            "kl_coef": 0.02,
            "log_kl": True,
        }
