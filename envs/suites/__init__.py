"""Third-party env suites, each adapted to the `Dialogue` protocol, and what the adapters share."""

import importlib
import io
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any

from ppo_gym.config.fields import checked
from ppo_gym.envs.randomness import OwnRandomness
from ppo_gym.errors import InputError, brief, excerpt, in_users_code, name_and_flag, nearest_name

# What a suite's parser raises on a reply that its authors did not foresee.
PARSE_ERRORS = (ValueError, LookupError, TypeError, ArithmeticError, UnboundLocalError)


def check_is_known(task: str, known: Collection[str], name: str, listing: str) -> None:
    if task not in known:
        nearest = nearest_name(task, known)
        advice = f"Did you mean {nearest}?" if nearest else f"{listing} lists the tasks."
        raise InputError(f"{name} has no task {excerpt(task)}. {advice}")


def checked_kwarg(name: str, value: object, kind: object, **bounds: float) -> Any:
    """Validates one of ppo-gym's own `env_kwargs`. The error names no flag, as it has none."""
    try:
        return checked(name, value, kind, **bounds)
    except InputError as error:
        raise InputError(str(error).replace(name_and_flag(name), f"{name} in env_kwargs")) from None


def entry_point(spec: Any) -> Any:
    """The class, or function, that makes the env of a suite's registry."""
    if not isinstance(spec.entry_point, str):
        return spec.entry_point
    module, _, name = spec.entry_point.partition(":")
    return getattr(importlib.import_module(module), name)


def class_names(env: object) -> set[str]:
    """The names of its class and bases. Importing the classes to compare them may download."""
    return {kind.__name__ for kind in type(env).__mro__}


def with_instruction(question: str, instruction: str) -> str:
    return f"{question.rstrip()}\n\n{instruction}" if instruction else question


@contextmanager
def isolated(randomness: OwnRandomness) -> Iterator[None]:
    """Runs suite code with its own global RNG state, and with stdout silenced."""
    with randomness.in_use(), redirect_stdout(io.StringIO()):
        yield


@contextmanager
def explaining_failure(task: str) -> Iterator[None]:
    """Turns any error in making an env into an `InputError` with advice."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(f'"{task}" {_why_not_made(error)}') from error


def _why_not_made(error: Exception) -> str:
    cause = in_users_code(error) or brief(error)
    if wanted := re.search(r"nltk\.download\('(\w+)'\)", str(error)):
        return (
            f'must download NLTK\'s "{wanted[1]}", and could not. With access to the internet, '
            f"run: python -m nltk.downloader {wanted[1]}"
        )
    if isinstance(error, ConnectionError):
        return f"must download its data, and could not ({cause}). Check access to the internet."
    if isinstance(error, ImportError):
        return f"cannot be imported ({cause}). Install what it lacks, or name another task."
    if isinstance(error, SyntaxError) and not in_users_code(error):
        return f"is not written for this version of Python ({cause}). Use a newer one."
    return f"cannot be made ({cause}). Check --env-kwargs, or name another task."
