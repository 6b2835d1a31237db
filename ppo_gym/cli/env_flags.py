"""The flags that say how a control env is made, and the keyword arguments that they come to."""

import ast
import json
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import tyro

from ppo_gym.errors import InputError, excerpt

_AUTORESET_MODES = {"next-step": "NextStep", "same-step": "SameStep", "disabled": "Disabled"}


@dataclass(frozen=True, kw_only=True)
class EnvFlags:
    """How the envs of a control task are made."""

    env_kwargs: Annotated[
        tuple[tuple[str, ...], ...],
        tyro.conf.UseAppendAction,
        tyro.conf.arg(metavar="KEY=VALUE [KEY=VALUE ...]"),
    ] = ()
    """Arguments for the env, as in g=3.7 max_episode_steps=100. A value is a Python or JSON
    literal, or else text."""
    vectorization_mode: Literal["native", "sync", "async"] | None = None
    """The env's own batched version, copies in this process, or a process for each. None takes
    native where there is one that will do, and else sync."""
    autoreset_mode: Literal["next-step", "same-step", "disabled"] | None = None
    """When a sync or async env restarts. What is learned from is the same in all three."""

    def kwargs(self, needs_own_seeds: bool) -> dict[str, Any]:
        """For `gymnasium.make_vec`."""
        kwargs = dict(_pair(word) for words in self.env_kwargs for word in words)
        for name in kwargs.keys() & {"num_envs", "vectorization_mode", "vector_kwargs", "wrappers"}:
            raise InputError(
                f'"{name}" is no argument of the env itself. Leave it out: see --help.'
            )
        mode: str | None = self.vectorization_mode
        if needs_own_seeds or self.autoreset_mode not in (None, "next-step"):
            if mode == "native":
                raise InputError(
                    "A native vector env has one seed and its own way to restart, so it takes no "
                    "groups and no --autoreset-mode. Use --vectorization-mode sync."
                )
            mode = mode or "sync"
        if mode is not None:
            kwargs["vectorization_mode"] = "vector_entry_point" if mode == "native" else mode
        if self.autoreset_mode is not None and mode in ("sync", "async"):
            kwargs["vector_kwargs"] = {"autoreset_mode": _AUTORESET_MODES[self.autoreset_mode]}
        return kwargs


def _pair(word: str) -> tuple[str, Any]:
    key, equals, text = word.partition("=")
    if not equals or not key.isidentifier():
        raise InputError(f"--env-kwargs takes KEY=VALUE, as in g=3.7, not {excerpt(word)}.")
    for parse in (ast.literal_eval, json.loads):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return key, parse(text)
    return key, text
