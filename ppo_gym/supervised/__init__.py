"""The stages before PPO: fine-tuning on demonstrations, a reward model, and DPO."""

from typing import TYPE_CHECKING

from ppo_gym.lazy import lazy_exports

if TYPE_CHECKING:
    from ppo_gym.supervised.commands import dpo, reward_model, sft
    from ppo_gym.supervised.losses import bradley_terry_loss, dpo_loss

__all__ = ["bradley_terry_loss", "dpo", "dpo_loss", "reward_model", "sft"]
__getattr__ = lazy_exports(
    __name__,
    {"commands": ["dpo", "reward_model", "sft"], "losses": ["bradley_terry_loss", "dpo_loss"]},
)
