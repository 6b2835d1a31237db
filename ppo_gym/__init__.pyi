from .algorithm.config import PPOConfig as PPOConfig
from .errors import InputError as InputError
from .errors import InputWarning as InputWarning
from .errors import TrainingWarning as TrainingWarning
from .ppo import PPO as PPO
from .recipes.loading import load as load
from .recipes.presets import preset as preset

__version__: str
