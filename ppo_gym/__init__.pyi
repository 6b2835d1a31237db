from .api.compare import compare as compare
from .api.evaluate import evaluate as evaluate
from .api.export import export as export
from .api.load import load as load
from .api.make import make as make
from .api.resume import resume as resume
from .config.ppo import PPOConfig as PPOConfig
from .config.presets import preset as preset
from .errors import InputError as InputError
from .errors import InputWarning as InputWarning
from .errors import TrainingWarning as TrainingWarning
from .ppo import PPO as PPO

__version__: str
