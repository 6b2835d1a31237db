from .algorithm.config import PPOConfig as PPOConfig
from .errors import InputError as InputError
from .errors import InputWarning as InputWarning
from .errors import TrainingWarning as TrainingWarning
from .ppo import PPO as PPO
from .recipes.comparing import compare as compare
from .recipes.evaluating import evaluate as evaluate
from .recipes.loading import load as load
from .recipes.making import make as make
from .recipes.presets import preset as preset
from .recipes.resuming import resume as resume

__version__: str
