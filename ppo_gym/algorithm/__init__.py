"""PPO itself, and the pure functions that it is made of. Nothing here knows what text is."""

from typing import TYPE_CHECKING

from ppo_gym.lazy import lazy_exports

if TYPE_CHECKING:
    from ppo_gym.algorithm.advantages import Rollout, gae, grpo, normalize, rloo
    from ppo_gym.algorithm.agent import Agent, Store
    from ppo_gym.algorithm.losses import (
        PolicyBatch,
        clipped_loss,
        clipped_objective,
        kl_loss,
        step_weights,
        value_loss,
    )
    from ppo_gym.algorithm.reference import shape_rewards

__all__ = [
    "Agent",
    "PolicyBatch",
    "Rollout",
    "Store",
    "clipped_loss",
    "clipped_objective",
    "gae",
    "grpo",
    "kl_loss",
    "normalize",
    "rloo",
    "shape_rewards",
    "step_weights",
    "value_loss",
]
__getattr__ = lazy_exports(
    __name__,
    {
        "advantages": ["Rollout", "gae", "grpo", "normalize", "rloo"],
        "agent": ["Agent", "Store"],
        "losses": [
            "PolicyBatch",
            "clipped_loss",
            "clipped_objective",
            "kl_loss",
            "step_weights",
            "value_loss",
        ],
        "reference": ["shape_rewards"],
    },
)
