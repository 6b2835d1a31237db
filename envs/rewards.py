"""Calls reward functions by keyword, as TRL does, and checks what they give."""

import asyncio
import inspect
import os
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from numbers import Real
from typing import Any

from ppo_gym.envs.classifier import ClassifierReward
from ppo_gym.errors import InputError, InputWarning, brief, excerpt

_LARGEST_FLOAT32 = 3.4e38


class Reward:
    """One source of scores: a function, or a classifier as `NAME` or `NAME#LABEL`."""

    def __init__(self, source: Any) -> None:
        if isinstance(source, str | os.PathLike):
            model, _, label = str(source).partition("#")
            source = ClassifierReward(model, label or None)
        if not callable(source):
            raise InputError(
                f"A reward must be a function or a classifier's name, not {excerpt(source)}."
            )
        self._function: Callable[..., Any] = source
        named = getattr(source, "func", source)  # a functools.partial goes by its function's name
        self.name: str = getattr(named, "__name__", type(named).__name__)
        self._parameters = inspect.signature(source).parameters.values()
        self._warned = False

    def __call__(self, columns: dict[str, list[Any]]) -> list[float | None]:
        """A score for each of `columns["completions"]`, or None where the function gave none."""
        completions = columns["completions"]
        arguments = self._accepted(columns)
        try:
            scores = self._function(**arguments)
            if inspect.isawaitable(scores):
                scores = _wait_for(scores)
        except InputError:
            raise
        except Exception as error:
            raise InputError(
                f'The reward "{self.name}" raised {brief(error)}, on {len(completions)} replies, '
                f"the first being {excerpt(completions[0])}. Make it handle any text."
            ) from error
        scores = scores.tolist() if hasattr(scores, "tolist") else scores
        if not isinstance(scores, list | tuple) or len(scores) != len(completions):
            raise InputError(
                f'The reward "{self.name}" gave {excerpt(scores)} for {len(completions)} replies, '
                f"the first being {excerpt(completions[0])}. Return a list with one number each."
            )
        if None in scores and not self._warned:
            self._warned = True
            message = f'The reward "{self.name}" gave None: such replies stay out of the update.'
            warnings.warn(message, InputWarning, stacklevel=1)
        return [self._number(score, columns, i) for i, score in enumerate(scores)]

    def _accepted(self, columns: dict[str, Any]) -> dict[str, Any]:
        named = [p for p in self._parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
        for parameter in named:
            if parameter.default is parameter.empty and parameter.name not in columns:
                raise InputError(
                    f'The reward "{self.name}" takes "{parameter.name}", which is not on offer '
                    f"(found: {', '.join(columns)}). Rename it, or add that column to the prompts."
                )
        if any(p.kind is p.VAR_KEYWORD for p in self._parameters):
            return columns
        return {p.name: columns[p.name] for p in named if p.name in columns}

    def _number(self, score: Any, columns: dict[str, list[Any]], i: int) -> float | None:
        score = score.item() if getattr(score, "ndim", None) == 0 else score
        if score is None:
            return None
        if not isinstance(score, Real) or not abs(float(score)) <= _LARGEST_FLOAT32:
            raise InputError(
                f'The reward "{self.name}" gave {excerpt(score)} for the reply '
                f"{excerpt(columns['completions'][i])} to {excerpt(columns['prompts'][i])}. "
                "Return a finite number, or None to leave the reply out."
            )
        return float(score)


def _wait_for(awaitable: Any) -> Any:
    with ThreadPoolExecutor(1) as thread:  # a notebook already runs an event loop in this one
        return thread.submit(asyncio.run, awaitable).result()
