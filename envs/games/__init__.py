"""Other people's envs, each as a `Dialogue`."""

import importlib
from types import ModuleType

from ppo_gym.errors import InputError


def suite(module: str, package: str) -> ModuleType:
    """Each is an extra, imported only when it is played."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(f"This env needs {package} ({error}): pip install {package}") from error
