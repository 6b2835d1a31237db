"""The parts of PPO. Nothing here knows what text is."""

from ppo_gym.algorithm.advantages import Rollout, dr_grpo, gae, grpo, normalize, reinforce, rloo
from ppo_gym.algorithm.agent import Agent
from ppo_gym.algorithm.losses import (
    PolicyBatch,
    clipped_loss,
    clipped_objective,
    kl_loss,
    step_weights,
    value_loss,
)
from ppo_gym.algorithm.reference import shape_rewards
from ppo_gym.config.needs import needs
from ppo_gym.rollout.recurrent import Sequences
from ppo_gym.rollout.stores import Store

__all__ = [
    "Agent",
    "PolicyBatch",
    "Rollout",
    "Sequences",
    "Store",
    "clipped_loss",
    "clipped_objective",
    "dr_grpo",
    "gae",
    "grpo",
    "kl_loss",
    "needs",
    "normalize",
    "reinforce",
    "rloo",
    "shape_rewards",
    "step_weights",
    "value_loss",
]
