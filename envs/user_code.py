"""Finds the code that a user names as `file.py:name` or `module:name`."""

import importlib
import importlib.util
import os
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import ModuleType

from ppo_gym.errors import InputError, brief, nearest_name


def names_code(source: object) -> bool:
    """Whether it has the form `file.py:name` or `module:name`."""
    if not isinstance(source, str):
        return False
    _, colon, name = source.rpartition(":")
    return bool(colon) and name.isidentifier()


def import_location(location: str) -> ModuleType:
    """A module by its name, or a `file.py`."""
    return _import_file(Path(location)) if location.endswith(".py") else import_module(location)


def import_named(source: str) -> Callable[..., object]:
    location, _, name = source.rpartition(":")
    try:
        module = import_location(location)
    except (Exception, SystemExit) as error:
        raise InputError(
            f"Cannot import {location} ({brief(error)}). Check that it is there and that it runs."
        ) from error
    named = getattr(module, name, None)
    if not callable(named):
        nearest = nearest_name(name, dir(module))
        found = ", ".join(x for x in _defined_in(module) if x[:2] != "__") or nearest or "none"
        raise InputError(
            f'{location} has no function or class "{name}" (found: {found}). '
            "Name one after the colon."
        )
    return named


def import_module(name: str) -> ModuleType:
    """An installed module, or one in the working folder."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    return importlib.import_module(name)


def name_of(function: object, otherwise: str | None = None) -> str:
    """Of a function or a class. A callable object goes by `otherwise`, or else by its class."""
    function = getattr(function, "func", function)  # a functools.partial has no name of its own
    return getattr(function, "__name__", otherwise or type(function).__name__)


def _defined_in(module: ModuleType) -> list[str]:
    """Its own functions and classes, without those that it imports."""
    return [
        name
        for name, value in vars(module).items()
        if getattr(value, "__module__", None) == module.__name__
    ]


def _import_file(path: Path) -> ModuleType:
    path = Path(os.path.expanduser(path)).resolve(strict=True)
    return _run_file(path, path.stat().st_mtime_ns)


@cache
def _run_file(path: Path, modified: int) -> ModuleType:
    """Once for each version of the file, however many envs and rewards name it."""
    spec = importlib.util.spec_from_file_location(f"ppo_gym_user_{path.stem}", path)
    assert spec is not None
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module
    sys.path.append(str(path.parent))  # so that it can import its neighbours
    # Not through the loader, whose bytecode would miss an edit within the same second.
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module


def import_suite(module: str, package: str) -> ModuleType:
    """Imports an optional dependency, with an error that says how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(f"This env needs {package} ({error}): pip install {package}") from error
