"""Wrappers by name, as in `module:Wrapper(4, key="value")`, so that a run can record them."""

import ast
import inspect
import os
import re
from collections.abc import Callable
from dataclasses import dataclass

import gymnasium as gym

from ppo_gym.envs.control.families import MINIGRID_FEATURES
from ppo_gym.envs.user_code import import_named
from ppo_gym.errors import InputError, brief, excerpt
from ppo_gym.secrets import is_secret

ACTION_MASK = "ppo_gym.envs:ActionMask"
NO_WRAPPER = "none"
_FORM = re.compile(r"(?:(?P<location>.+?):)?(?P<name>\w+)(?P<call>\(.*\))?", re.DOTALL)
_OURS, _GYMNASIUMS = "ppo_gym.envs", "gymnasium.wrappers"
_WRITE_OR_SHOW = ("RecordVideo", "HumanRendering")


@dataclass(frozen=True)
class NamedWrapper:
    location: str
    name: str
    call: str

    @classmethod
    def parse(cls, text: object) -> "NamedWrapper":
        parts = _FORM.fullmatch(text.strip()) if isinstance(text, str) else None
        if parts is None:
            raise InputError(
                f"{excerpt(text)} names no wrapper. Write module:Wrapper or file.py:Wrapper, with "
                'any arguments in brackets, as in "gymnasium.wrappers:FrameStackObservation(4)".'
            )
        location = parts["location"] or _GYMNASIUMS
        if location.endswith(".py"):
            location = os.path.abspath(os.path.expanduser(location))
        return cls(location, parts["name"], parts["call"] or "")

    def __str__(self) -> str:
        return f"{self.location}:{self.name}{self.call}"

    @property
    def is_trusted(self) -> bool:
        """Whether a stranger's run may name it."""
        if str(self) == MINIGRID_FEATURES:
            return True
        if self.location not in (_OURS, _GYMNASIUMS) or self.name in _WRITE_OR_SHOW:
            return False
        named = self._named()
        return isinstance(named, type) and issubclass(named, gym.Wrapper)

    def __call__(self, env: gym.Env) -> gym.Env:
        args, kwargs = self._arguments()
        try:
            self._check_names_its_secrets(args)
            wrapped = self._named()(env, *args, **kwargs)
        except InputError:
            raise
        except Exception as error:
            message = f"The wrapper {self.name} failed ({brief(error)}). Check its arguments."
            raise InputError(message) from error
        if not isinstance(wrapped, gym.Env):
            raise InputError(
                f"The wrapper {self.name} gave {excerpt(wrapped)}. Make it give an env."
            )
        return wrapped

    def _check_names_its_secrets(self, args: list[object]) -> None:
        """A run records this text, and tells a secret in it by its name."""
        names = list(inspect.signature(self._named()).parameters)[1:] if args else []
        for name, value in zip(names, args, strict=False):
            if is_secret(name, value):
                raise InputError(
                    f"{self.name} takes a secret, which would be recorded. Give it by its name, as "
                    f"in {self.name}({name}=...)."
                )

    def _named(self) -> Callable[..., object]:
        return import_named(f"{self.location}:{self.name}")

    def _arguments(self) -> tuple[list[object], dict[str, object]]:
        try:
            call = ast.parse(f"wrapper{self.call or '()'}", mode="eval").body
            if not (isinstance(call, ast.Call) and isinstance(call.func, ast.Name)):
                raise ValueError(self.call)
            kwargs = {str(x.arg): ast.literal_eval(x.value) for x in call.keywords}
            return list(map(ast.literal_eval, call.args)), kwargs
        except (SyntaxError, ValueError, TypeError) as error:
            raise InputError(
                f"The arguments of {self.name}{self.call} must be Python literals, with text in "
                "quotes. For anything else, write a function in a file that wraps an env."
            ) from error
