"""Tuned settings for the envs that we know."""

import copy
from dataclasses import dataclass, field, replace
from typing import Any

from gymnasium import Space, spaces

from ppo_gym.config.agents import MLPSettings
from ppo_gym.config.fields import Values
from ppo_gym.config.ppo import PPOConfig
from ppo_gym.errors import InputError

CLEANRL = ("cleanrl", "cleanrl-continuous")


@dataclass(frozen=True, kw_only=True)
class Preset:
    """What `ppo-gym train` starts from."""

    num_envs: int | None = None
    """None leaves it to the kind of env."""
    agent: Values = field(default_factory=dict)
    """Keyword arguments for the agent."""
    config: PPOConfig = field(default_factory=PPOConfig)


# fmt: off
_COLUMNS = (
    "total_timesteps", "num_steps", "update_epochs", "num_minibatches", "learning_rate",
    "gamma", "gae_lambda", "ent_coef",
)
NEITHER, REWARD, BOTH = set[str](), {"reward"}, {"reward", "obs"}
_CONTROL = {
    #                  envs   budget  steps epochs minib. rate  gamma lambda entropy  std  normalise
    "CartPole-v1":    (64,   100_000,   32,    8,    4,   2e-3, 0.99,  0.9,   0.0,    0.0, REWARD),
    "Acrobot-v1":     (32,   490_000,   64,    8,    4,   3e-3, 0.99,  0.94,  0.0,    0.0, BOTH),
    "MountainCar-v0": (32,   500_000,   64,    8,    4,   3e-3, 0.99,  0.9,   0.03,   0.0, BOTH),
    "MountainCarContinuous-v0":
                      (16,   100_000,  128,   10,    8,   6e-4, 0.99,  0.95,  0.01,   0.5, BOTH),
    "Pendulum-v1":    (16,   280_000,  128,   10,    8,   2e-3, 0.95,  0.9,   0.0,   -0.7, BOTH),
    "LunarLander-v3": (32,   500_000,  128,    8,    8,   2e-3, 0.997, 0.97,  0.005,  0.0, BOTH),
    "HalfCheetah-v5": (16,   997_000,  128,   10,   16,   4e-4, 0.98,  0.92,  0.0,   -1.2, BOTH),
    "Hopper-v5":      (16,   997_000,  128,   10,    8,   5e-4, 0.994, 0.96,  0.0,   -0.3, BOTH),
    "Walker2d-v5":    (16,   997_000,  128,   10,    8,   6e-4, 0.99,  0.95,  0.0,   -0.5, BOTH),
    "Taxi-v4":        (32,   300_000,   64,    4,    4,   3e-3, 0.99,  0.9,   0.03,   0.0, REWARD),
    # For the suites:
    "atari":          (16, 1_000_000,   64,    3,    4,   1e-3, 0.99,  0.9,   0.01,   0.0, NEITHER),
    "minigrid":       (16,   150_000,   64,    8,    4,   1e-3, 0.99,  0.95,  0.01,   0.0, REWARD),
    "minatar":        (32, 3_000_000,   64,    4,    4,   1e-3, 0.99,  0.95,  0.01,   0.0, REWARD),
    "popgym":         (32, 1_000_000,   64,    4,    4,   2e-3, 0.99,  0.9,   0.003,  0.0, BOTH),
    # For any other env, by its kind of action:
    "discrete":       (16,   500_000,  128,    8,    4,   1e-3, 0.99,  0.95,  0.01,   0.0, BOTH),
    "continuous":     (16, 1_000_000,  128,   10,    8,   6e-4, 0.99,  0.95,  0.0,   -0.5, BOTH),
}
# fmt: on
_RECOMPUTE: Values = {"recompute_advantages": True}
_FURTHER: dict[str, Values] = {
    "HalfCheetah-v5": _RECOMPUTE | {"activation": "relu"},
    "Hopper-v5": _RECOMPUTE,
    "Walker2d-v5": _RECOMPUTE,
    "atari": {
        **{"shared_trunk": True, "hidden_sizes": (), "cnn": "a3c", "cnn_precision": "auto"},
        "norm_pixels": True,
        **{"reward_bound": 1.0, "vf_coef": 1.0, "eval_episodes": 20, "episode_step_limit": 27_000},
        "eval_every": 10**9,  # a game takes thousands of steps, so only the first and the last
    },
    "minigrid": {"shared_trunk": True},
    "minatar": {"shared_trunk": True, "hidden_sizes": ()},
    "popgym": {"recurrent": "gru"},
}


def _control(further: Values, num_envs: int, *row: Any) -> Preset:
    *values, log_std, normalised = row
    settings: Values = dict(zip(_COLUMNS, values, strict=True)) | PPOConfig.among(further)
    return Preset(
        num_envs=num_envs,
        agent={"norm_obs": "obs" in normalised, "log_std_init": log_std}
        | MLPSettings.among(further),
        config=PPOConfig(norm_reward="reward" in normalised, clip_vloss=False, **settings),
    )


PRESETS = {
    **{name: _control(_FURTHER.get(name, {}), *row) for name, row in _CONTROL.items()},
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
            num_iterations=26,
            num_minibatches=4,
            learning_rate=1e-3,
            kl_coef=0.01,
            eval_every=26,
            eval_episodes=96,
        ),
    ),
    "ppo_gym/Lookup-v0": Preset(
        agent={"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "lora_rank": 8},
        config=PPOConfig(
            num_iterations=12, num_minibatches=4, learning_rate=1e-3, eval_episodes=64
        ),
    ),
    # A language model that plays a Gymnasium env by naming its actions. Its first preferences
    # are strong and mean nothing, and at a temperature of 1 it would never try the others.
    "few-replies": Preset(
        num_envs=128,
        agent={"train_blocks": 2, "temperature": 8.0},
        config=PPOConfig(
            num_iterations=150,
            learning_rate=3e-4,
            micro_batch_tokens=8192,
            ent_coef=0.08,
            kl_coef=0.0,
            log_kl=False,
            eval_episodes=1024,
        ),
    ),
    "ppo_gym/PettingZoo-v0": Preset(
        num_envs=240,  # which games of two to six divide
        agent={"norm_obs": True, "hidden_sizes": (128, 128), "activation": "relu"},
        config=PPOConfig(
            total_timesteps=300_000,
            num_steps=None,
            learning_rate=2e-3,
            ent_coef=0.05,
            clip_vloss=False,
            norm_reward=True,
            eval_episodes=1200,
        ),
    ),
    "ppo_gym/PettingZooText-v0": Preset(  # as few-replies, with less left to chance at the end
        num_envs=120,
        agent={"train_blocks": 2, "temperature": 8.0},
        config=PPOConfig(
            num_iterations=60,
            learning_rate=5e-4,
            micro_batch_tokens=8192,
            ent_coef=0.02,
            kl_coef=0.0,
            log_kl=False,
            eval_every=60,
            eval_episodes=600,
        ),
    ),
    "cleanrl": Preset(num_envs=4),  # its ppo.py, whose defaults are PPOConfig's
    "cleanrl-continuous": Preset(  # its ppo_continuous_action.py
        num_envs=1,
        agent={"norm_obs": True},
        config=PPOConfig(
            total_timesteps=1_000_000,
            num_steps=2048,
            update_epochs=10,
            num_minibatches=32,
            learning_rate=3e-4,
            ent_coef=0.0,
            norm_reward=True,
        ),
    ),
    "none": Preset(),
}


def preset(name: str) -> Preset:
    """The settings that `ppo-gym train` starts from, by env id or by kind."""
    if name not in PRESETS:
        raise InputError(f'There is no preset "{name}". Choose one of: {", ".join(PRESETS)}.')
    return copy.deepcopy(PRESETS[name])


def suits_cleanrl(action_space: Space) -> bool:
    """CleanRL does not scale actions. It starts from N(0, 1), which needs some room around 0."""
    return isinstance(action_space, spaces.Box) and bool(
        (action_space.low <= -0.25).all() and (action_space.high >= 0.25).all()
    )


def with_memory(tuned: Preset) -> Preset:
    """Under `recurrent`. A memory has to find small changes, so it needs its inputs at full scale,
    and more steps of the optimiser."""
    if tuned.agent.get("recurrent") or tuned.agent.get("shared_trunk"):
        return tuned
    config = replace(tuned.config, num_steps=32, learning_rate=2e-3)
    return Preset(num_envs=16, agent=tuned.agent | {"norm_obs": True}, config=config)
