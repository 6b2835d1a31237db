"""Tuned settings for the envs that we know."""

import copy
from dataclasses import dataclass, field
from typing import Any

from ppo_gym.algorithm.config import PPOConfig
from ppo_gym.errors import InputError


@dataclass(frozen=True, kw_only=True)
class Preset:
    num_envs: int | None = None
    """None leaves it to the kind of env."""
    agent: dict[str, Any] = field(default_factory=dict)
    """Keyword arguments for the agent."""
    config: PPOConfig = field(default_factory=PPOConfig)


PRESETS = {
    "CartPole-v1": Preset(
        num_envs=64,
        config=PPOConfig(
            total_timesteps=100_000,
            num_steps=32,
            update_epochs=8,
            learning_rate=3e-3,
            gamma=0.98,
            gae_lambda=0.8,
            ent_coef=0.0,
            clip_vloss=False,
        ),
    ),
    "ppo_gym/Sentiment-v0": Preset(
        num_envs=32,
        agent={"model": "distilbert/distilgpt2", "train_blocks": 2},
        config=PPOConfig(
            num_iterations=32,
            learning_rate=3.5e-4,
            kl_coef=0.007,
            eval_episodes=64,
        ),
    ),
    "ppo_gym/Fields-v0": Preset(
        agent={"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "lora_rank": 8},
        config=PPOConfig(
            num_iterations=16,
            micro_batch_size=4,
            num_minibatches=4,
            learning_rate=1e-3,
            eval_episodes=96,
        ),
    ),
    "ppo_gym/Lookup-v0": Preset(
        agent={"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "lora_rank": 8},
        config=PPOConfig(
            num_iterations=12, num_minibatches=4, learning_rate=1e-3, eval_episodes=64
        ),
    ),
    "none": Preset(),
}


def preset(name: str) -> Preset:
    """The settings that `ppo-gym train` starts from, by env id."""
    if name not in PRESETS:
        raise InputError(f'There is no preset "{name}". Choose one of: {", ".join(PRESETS)}.')
    return copy.deepcopy(PRESETS[name])
