"""PPO's settings. Where CleanRL has a setting, ours has its name, meaning and default."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from ppo_gym.errors import InputError
from ppo_gym.settings import Settings, Unset, name_and_flag, overridable, setting

BUDGETS = ("total_timesteps", "num_iterations")
_GROUP_DEFAULTS = {
    "num_steps": None,
    "group_size": 4,
    "norm_adv": False,
    "norm_reward": False,
    "critic_warmup": 0,
}


@dataclass(frozen=True, kw_only=True)
class PPOConfig(Settings):
    """How to train. A setting left out comes from the agent's `defaults`, or else from here."""

    total_timesteps: int | None = overridable(500_000, at_least=1)
    """Stop after the iteration that reaches this many environment steps."""
    num_iterations: int | None = overridable(None, at_least=1)
    """Stop after this many iterations: the easier budget when episodes change length."""

    num_steps: int | None = overridable(128, at_least=1)
    """Steps per env in a rollout. None collects one whole episode from every env."""
    group_size: int = overridable(1, at_least=1)
    """Whole episodes that share one start."""
    episode_step_limit: int = overridable(10_000, at_least=1)
    """A whole episode, in training or evaluation, is truncated after this many steps."""

    advantage: Literal["gae", "grpo", "rloo"] = overridable("gae")
    """What a return is compared with: a critic's value, or the rest of its group. The last two
    default to whole episodes in groups of 4, and ignore gamma."""
    gamma: float = overridable(0.99, at_least=0, at_most=1)
    """The discount per step."""
    gae_lambda: float = overridable(0.95, at_least=0, at_most=1)
    """GAE's trade between trusting the critic (0) and trusting the rewards (1)."""
    norm_adv: bool = overridable(True)
    """Normalise advantages: per minibatch, or per rollout if minibatches hold whole episodes."""
    norm_reward: bool = overridable(False)
    """Divide rewards by the running standard deviation of their discounted sum."""

    clip_coef: float = overridable(0.2, above=0, below=1)
    """Epsilon: how far the probability ratio may leave 1 and still be rewarded."""
    clip_coef_high: float | None = overridable(None, above=0)
    """A separate epsilon for the upper bound, as in DAPO. None takes clip_coef."""
    clip_vloss: bool = overridable(True)
    """Clip the change in value by clip_coef too."""
    ent_coef: float = overridable(0.01, at_least=0)
    """Weight of the entropy bonus."""
    vf_coef: float = overridable(0.5, at_least=0)
    """Weight of the value loss, which is half the squared error."""
    loss_reduction: Literal["step", "episode"] = overridable("step")
    """What counts equally in the loss: each step, or each episode."""

    update_epochs: int = overridable(4, at_least=1)
    """Passes over each rollout."""
    num_minibatches: int = overridable(4, at_least=1)
    """Optimiser steps per pass."""
    micro_batch_size: int | None = overridable(None, at_least=1)
    """Most episodes (or steps, in a minibatch of single steps) in memory at once. Changes no
    gradient."""
    learning_rate: float = overridable(2.5e-4, above=0)
    """Adam's step size."""
    anneal_lr: bool = overridable(True)
    """Lower the learning rate linearly to 0 over the budget."""
    max_grad_norm: float = overridable(0.5, above=0)
    """A gradient longer than this is scaled down to it."""
    target_kl: float | None = overridable(None, above=0)
    """Skip the remaining epochs once the KL per step from the rollout's policy exceeds this."""
    critic_warmup: int = overridable(0, at_least=0)
    """Iterations at the start that train the critic alone."""

    kl_coef: float = overridable(0.0, at_least=0)
    """Beta: the penalty per nat of KL from the starting policy."""
    kl_in: Literal["reward", "loss"] = overridable("reward")
    """Where that penalty goes. grpo defaults to the loss, as its paper does."""
    adaptive_kl: float | None = overridable(None, above=0)
    """Adjust kl_coef as training goes, aiming at this KL per episode."""
    log_kl: bool = overridable(False)
    """Measure the KL from the starting policy even if kl_coef is 0."""

    eval_episodes: int = overridable(100, at_least=0)
    """Held-out episodes in an evaluation. 0 skips evaluation."""
    eval_every: int | None = overridable(None, at_least=1)
    """Iterations between evaluations, besides the first and the last. None: each quarter of the
    budget."""
    eval_deterministic: bool = overridable(False)
    """Evaluate the most likely action instead of sampling."""
    checkpoint_every: int | None = overridable(None, at_least=1)
    """Iterations between checkpoints. None: each tenth of the budget, or ten minutes if sooner.
    An evaluation saves one too."""
    keep_checkpoints: int = overridable(3, at_least=1)
    """How many of the newest to keep, besides the best by evaluation."""
    num_threads: int | None = overridable(None, at_least=1)
    """CPU threads for torch. None leaves torch's choice."""

    seed: int = setting(1, at_least=0, below=2**63)
    """Fixes the episodes, the sampled actions and the minibatches. On the command line, several
    (--seed 1 2 3) make a run each."""
    device: str = "auto"
    """A torch device. auto takes CUDA, then MPS, then the CPU."""
    shard: bool = False
    """Under torchrun, split the weights, gradients and optimiser state over the ranks."""
    run_dir: str | Path | None = None
    """Where the run is written. None picks a new folder under runs/."""
    quiet: bool = False
    """Print no progress bar and no summary."""

    @property
    def uses_critic(self) -> bool:
        return self.advantage not in ("grpo", "rloo")

    def filled(self, defaults: Mapping[str, Any]) -> "PPOConfig":
        """A copy in which `defaults` fill the settings that were left out."""
        given = self.given()
        if (advantage := given.get("advantage", defaults.get("advantage", "gae"))) != "gae":
            # In a group of like scores, grpo would scale a KL in the reward up to full size.
            kl_in = "loss" if advantage == "grpo" else "reward"
            defaults = {"kl_in": kl_in, **defaults, **_GROUP_DEFAULTS}
        if any(given.get(budget) for budget in BUDGETS):  # one budget replaces the other
            given = dict.fromkeys(BUDGETS) | given
        elif any(defaults.get(budget) for budget in BUDGETS):
            defaults = {**dict.fromkeys(BUDGETS), **defaults}
        return PPOConfig(**{**defaults, **given})

    def resolved(self, defaults: Mapping[str, Any]) -> "PPOConfig":
        """A copy with nothing left out, checked for settings that contradict each other."""
        config = self.filled(defaults)
        left_out = {k: v.fallback for k, v in vars(config).items() if isinstance(v, Unset)}
        config = replace(config, **left_out)
        if config.total_timesteps is None and config.num_iterations is None:
            raise InputError(
                f"Training needs a budget: set {' or '.join(map(name_and_flag, BUDGETS))}."
            )
        if config.adaptive_kl is not None and config.kl_coef == 0:
            raise InputError(f"adaptive_kl scales {name_and_flag('kl_coef')}, so set that above 0.")
        if config.group_size > 1 and config.num_steps is not None:
            raise InputError(
                f"Groups are of whole episodes: set {name_and_flag('num_steps')} to None."
            )
        if not config.uses_critic and (config.group_size == 1 or config.critic_warmup):
            raise InputError(
                f"{config.advantage} compares episodes that share a start, and has no critic. Set "
                f"{name_and_flag('group_size')} above 1 and {name_and_flag('critic_warmup')} to 0."
            )
        if config.num_iterations is not None and config.critic_warmup >= config.num_iterations:
            raise InputError(
                f"{name_and_flag('critic_warmup')} is {config.critic_warmup}, which leaves none of the "
                f"{config.num_iterations} iterations for the policy. Lower it."
            )
        return config

    def given(self) -> dict[str, Any]:
        """The settings that have a value."""
        return {name: value for name, value in vars(self).items() if not isinstance(value, Unset)}
