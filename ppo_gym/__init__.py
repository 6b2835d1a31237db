"""One PPO for classic control and language models. Importing it registers the `ppo_gym/` envs."""

from typing import TYPE_CHECKING

from ppo_gym.envs.registration import register_envs
from ppo_gym.lazy import lazy_exports

if TYPE_CHECKING:
    from ppo_gym.algorithm.config import PPOConfig
    from ppo_gym.algorithm.ppo import PPO
    from ppo_gym.cli.presets import preset
    from ppo_gym.errors import InputError, InputWarning, TrainingWarning
    from ppo_gym.loading import load

__version__ = "0.1.0"
__all__ = ["PPO", "InputError", "InputWarning", "PPOConfig", "TrainingWarning", "load", "preset"]
__getattr__ = lazy_exports(
    __name__,
    {
        "algorithm.config": ["PPOConfig"],
        "algorithm.ppo": ["PPO"],
        "cli.presets": ["preset"],
        "errors": ["InputError", "InputWarning", "TrainingWarning"],
        "loading": ["load"],
    },
)

register_envs()
