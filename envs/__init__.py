"""Text generation as a Gymnasium environment: tokens are actions, and the score comes last."""

from typing import TYPE_CHECKING

from ppo_gym.lazy import lazy_exports

if TYPE_CHECKING:
    from ppo_gym.envs.classifier import ClassifierReward
    from ppo_gym.envs.dialogue import Dialogue
    from ppo_gym.envs.text_env import TextEnv
    from ppo_gym.envs.text_vector_env import TextVectorEnv

__all__ = ["ClassifierReward", "Dialogue", "TextEnv", "TextVectorEnv"]
__getattr__ = lazy_exports(
    __name__,
    {
        "classifier": ["ClassifierReward"],
        "dialogue": ["Dialogue"],
        "text_env": ["TextEnv"],
        "text_vector_env": ["TextVectorEnv"],
    },
)
