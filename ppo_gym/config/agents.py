"""The settings of the two built-in agents, and the PPO settings that suit each."""

from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from gymnasium import Space

from ppo_gym import limits
from ppo_gym.config.fields import Settings, Values, overridable, setting
from ppo_gym.config.ppo import BETWEEN_TURNS
from ppo_gym.errors import InputError, name_and_flag
from ppo_gym.spaces import has_images

usual_seed = ContextVar("usual_seed", default=1)
"""Of an agent that is given none. It is the run's while `make` builds an agent of the user's."""


@dataclass(frozen=True, kw_only=True)
class MLPSettings(Settings):
    """The network of a control task."""

    seed: int = setting(1, inherited=False, is_flag=False)
    """Fixes the first weights."""
    critic: Literal["separate", "none"] = setting("separate", inherited=False, is_flag=False)
    """none builds no critic, which suits grpo and rloo."""
    hidden_sizes: tuple[int, ...] = setting((64, 64), at_least=1, shapes_policy=True)
    """Widths of the hidden layers, in the actor and in the critic."""
    activation: Literal["tanh", "relu"] = setting("tanh", shapes_policy=True)
    """What follows each hidden layer."""
    norm_obs: bool = setting(False, shapes_policy=True)
    """Normalise Box observations by their running mean and variance. Images are only scaled."""
    norm_pixels: bool = setting(False, shapes_policy=True)
    """Do the same for each pixel of an image, so that what moves stands out from the background."""
    scale_actions: bool = setting(True, shapes_policy=True)
    """For Box actions: the network's -1 to 1 spans the env's bounds. Off, it is in their units."""
    log_std_init: float = setting(0.0, at_least=-20, at_most=20)
    """For Box actions: the log of their first standard deviation, in the network's units."""
    recurrent: Literal["lstm", "gru"] | None = setting(None, shapes_policy=True)
    """Give the policy and the critic a memory of the episode."""
    memory_size: int = setting(64, at_least=1, at_most=4096, shapes_policy=True)
    """The width of that memory."""
    action_mask: bool = True
    """Choose among the legal actions alone, if the env says which: in info["action_mask"], in that
    key of its observation, or by action_masks(). Off, a mask is ignored."""
    shared_trunk: bool = setting(False, shapes_policy=True)
    """The actor and the critic share their CNN and their memory."""
    critic_keys: tuple[str, ...] = setting((), shapes_policy=True, metavar="KEY...")
    """Keys of a Dict observation that only the critic reads. The policy is used without them."""
    cnn: Literal["dqn", "a3c"] = setting("dqn", shapes_policy=True)
    """For images from 36 pixels a side. The second has under half of the arithmetic."""
    cnn_precision: Literal["fp32", "auto"] = "fp32"
    """auto runs the CNN in bf16 on a device that has the instructions."""
    grids: bool = overridable(True, shapes_policy=True)
    """Read a small grid of integers as codes, with a CNN. Left out, it is on if there is one."""
    fast_paths: bool = setting(True, resume="incidental", inherited=False)
    """Act and take steps in compiled code where that is quicker. Off, every pass is in torch."""

    def ppo_defaults(self, observation_space: Space) -> Values:
        """Threads cost an MLP more than they save, but not a CNN."""
        grids = self.given().get("grids", True)
        return {} if has_images(observation_space, grids) else {"num_threads": 1}


LoraTargets = Literal["all", "all-linear"]


@dataclass(frozen=True, kw_only=True)
class SamplingSettings(Settings):
    """How a language model is run. An evaluation plays another model with the same ones."""

    temperature: float = setting(1.0, above=0)
    """Divides the logits, in sampling and training alike."""
    top_k: int | None = setting(None, at_least=1)
    """Sample among this many of the likeliest tokens. The update uses the same ones."""
    top_p: float = setting(1.0, above=0, at_most=1)
    """Sample among the fewest tokens that have this much of the probability, likewise."""
    precision: Literal["auto", "fp32", "bf16"] = setting("auto", inherited=False)
    """Of the arithmetic; trained weights and logits stay in fp32. auto takes bf16 where the device
    has it and a trial shows that the probability ratio survives it."""
    fast_paths: bool = setting(True, resume="incidental", inherited=False)
    """Use a key-value cache, faster layers and other shortcuts that compute the same. Off, the
    model is left unpatched, and every pass is its own forward pass over whole sequences."""


@dataclass(frozen=True, kw_only=True)
class LanguageSettings(SamplingSettings):
    """The network of a text task."""

    model: Any = setting(None, flag_type=str | None, metavar="MODEL")
    """A causal language model or a LoRA adapter: a name on huggingface.co, or a folder. Given
    one, a Gymnasium env is played through text."""
    revision: str | None = None
    """A branch, tag or commit of a model on the hub. The run records the commit either way."""
    tokenizer: Any = setting(None, flag_type=str | None, is_flag=False, inherited=False)
    """A name or a folder. None takes the one beside the model."""
    seed: int = setting(1, inherited=False, is_flag=False)
    """Fixes the first weights of a new adapter."""
    critic: Literal["shared", "separate", "none"] = "shared"
    """Put the value head on the policy's trunk, or on one of its own. grpo and rloo need none."""
    critic_model: str | Path | None = setting(None, metavar="MODEL")
    """Start a separate critic from this reward model, which must have the policy's tokenizer."""
    train_blocks: int | Literal["all"] = setting("all", at_least=1, shapes_policy=True)
    """Train only this many transformer blocks, from the top, or all weights."""
    lora_rank: int | None = setting(
        None, at_least=1, at_most=limits.LORA_RANK.most, shapes_policy=True
    )
    """Train LoRA adapters of this rank on linear layers and experts, in place of their weights."""
    lora_alpha: float | None = setting(None, above=0, shapes_policy=True)
    """The adapters are scaled by alpha / rank. None takes twice the rank."""
    lora_targets: LoraTargets = "all"
    """all-linear is peft's own choice of layers, which leaves the experts of some mixtures out."""
    frozen_dtype: Literal["fp32", "bf16"] = "fp32"
    """Of the weights that LoRA or train_blocks leaves frozen. bf16 halves their memory."""
    gradient_checkpointing: bool = setting(False, inherited=False)
    """Compute each block again in the backward pass: less memory, more time."""
    sampler: tuple[str, ...] = setting(
        (), resume="incidental", inherited=False, repeats=True, metavar="URL"
    )
    """Sample on this vLLM server, which serves the same model. Repeat it to share the work among
    several. "none" samples here. A key is read from VLLM_API_KEY."""
    sampler_folder: str | Path | None = setting(
        None, resume="incidental", inherited=False, metavar="DIR"
    )
    """Where weights are put for the server to read, under the same path. None takes the working
    folder."""
    sampler_timeout: float = setting(300.0, above=0, resume="incidental", inherited=False)
    """Seconds for which a server that does not answer is tried again. Then the run stops."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.critic_model is not None:
            if self.critic == "none":
                raise InputError(
                    f"There is no critic here. Leave out {name_and_flag('critic_model')}."
                )
            object.__setattr__(self, "critic", "separate")
        if self.sampler == ("none",):
            object.__setattr__(self, "sampler", ())
        if self.sampler and (self.top_k or self.top_p < 1):
            name = name_and_flag("top_k" if self.top_k else "top_p")
            raise InputError(
                f"A server does not say which tokens {name} kept, so the ratio would be wrong. "
                f"Leave out that, or {name_and_flag('sampler')}."
            )
        if self.sampler and not 0.01 <= self.temperature <= 2:
            raise InputError(
                f"vLLM samples at a {name_and_flag('temperature')} from 0.01 to 2, and this is "
                f"{self.temperature:g}. Change it, or leave out {name_and_flag('sampler')}."
            )
        if self.lora_alpha is not None and self.lora_rank is None:
            raise InputError(
                f"lora_alpha scales an adapter, so set {name_and_flag('lora_rank')} too."
            )

    def ppo_defaults(self) -> Values:
        """The `PPOConfig` settings that suit a language model with these settings."""
        trains_all_weights = self.train_blocks == "all" and not self.lora_rank
        return {
            "num_iterations": 50,
            "num_steps": None,
            "gamma": 1.0,
            BETWEEN_TURNS: {"gae_lambda": 0.4},
            # On the policy's trunk, a slower head took fewer episodes over many turns.
            "critic_rate_factor": 0.3 if self.critic == "shared" else 1.0,
            "ent_coef": 0.0,
            "vf_coef": 0.1,
            "clip_vloss": False,
            "update_epochs": 1,
            "num_minibatches": 2,
            "micro_batch_tokens": 2048,
            "adam_epsilon": 1e-8,
            "learning_rate": 3e-5 if trains_all_weights else 3e-4,
            "max_grad_norm": 1.0,
            "kl_coef": 0.02,
            "log_kl": True,
        }
