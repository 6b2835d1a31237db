"""One PPO for classic control and language models. Importing it registers the `ppo_gym/` envs."""

import os

import lazy_loader

if not os.path.isdir(os.path.join(__path__[0], "envs")):  # a clone without symbolic links
    __path__.append(os.path.dirname(__path__[0]))

from ppo_gym.envs.registration import register_envs
from ppo_gym.version import __version__ as __version__

# The names in __init__.pyi load on first use, so that `--help` imports no torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

register_envs()
