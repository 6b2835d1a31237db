"""Calls reward functions by keyword, as TRL does, checks what they give, and adds them up."""

import inspect
import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from numbers import Real
from typing import Any

import numpy as np

from ppo_gym.envs import user_code
from ppo_gym.envs.classifier import ClassifierReward
from ppo_gym.envs.settings import TextSettings
from ppo_gym.errors import InputError, InputWarning, excerpt

_PER_REPLY = ("prompts", "completions", "completion_ids", "conversations")
_STAND_INS = ("trainer_state", "log_metric", "log_extra")
_LARGEST_FLOAT32 = 3.4e38


@dataclass
class TrainerState:
    """Stands in for TRL's. The steps are iterations."""

    global_step: int = 0
    max_steps: int = 1


@dataclass
class Score:
    """Of one reply. `total` is None if no reward scored it."""

    total: float | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    extra: dict[str, str] = field(default_factory=dict)


class Rewards:
    """One reward, a list of them, or a dict of them by name."""

    def __init__(self, sources: Any, settings: TextSettings) -> None:
        function_of = partial(_function_of, device=settings.reward_device)
        if isinstance(sources, Mapping):
            self.functions = {str(name): function_of(source) for name, source in sources.items()}
        else:
            listed = sources if isinstance(sources, list | tuple) else [sources]
            self.functions = _by_name(map(function_of, listed))
        weights = settings.reward_weights or (1.0,) * len(self.functions)
        if len(weights) != len(self.functions):
            raise InputError(
                f"There are {len(self.functions)} rewards and {len(weights)} reward_weights "
                "(--reward-weights). Give one weight for each."
            )
        self.state = TrainerState()
        self._weights = dict(zip(self.functions, weights, strict=True))
        self._settings = settings
        self._warned = False

    def fingerprints(self) -> list[int]:
        """Of the reward models that are folders."""
        models = [x for x in self.functions.values() if isinstance(x, ClassifierReward)]
        return [model.fingerprint for model in models if model.fingerprint is not None]

    def check_columns(self, names: Iterable[str]) -> None:
        """Refuse now what would fail at the first call, after the models have loaded."""
        names = list(names)
        for name in set(names) & {*_PER_REPLY, *_STAND_INS}:
            if any(name in _parameters(function) for function in self.functions.values()):
                message = f'Rewards get our "{name}", not the column of that name. Rename it.'
                warnings.warn(message, InputWarning, stacklevel=1)
        for name, function in self.functions.items():
            _accepted(name, function, dict.fromkeys([*names, *_PER_REPLY, *_STAND_INS]))

    def __call__(self, columns: dict[str, list[Any]]) -> list[Score]:
        scores = [Score() for _ in columns["completions"]]
        jobs = []
        for name, function in self.functions.items():
            workers = 1 if isinstance(function, ClassifierReward) else self._settings.reward_workers
            for rows in np.array_split(np.arange(len(scores)), min(workers, len(scores))):
                share = {key: [values[row] for row in rows] for key, values in columns.items()}
                jobs.append((name, share, [scores[row] for row in rows]))
        calls = [partial(self._call, *job) for job in jobs]
        results = user_code.side_by_side(calls, self._settings.reward_workers)
        for (name, share, some_scores), result in zip(jobs, results, strict=True):
            for score, number in zip(some_scores, _numbers(name, result, share), strict=True):
                if number is not None:
                    score.metrics[f"rewards/{name}"] = number
                    score.total = (score.total or 0.0) + self._weights[name] * number
        for score in scores:
            self._finish(score)
        return scores

    def _call(self, name: str, columns: dict[str, list[Any]], scores: list[Score]) -> Any:
        def log_metric(name: str, value: float) -> None:
            for score in scores:
                score.metrics[f"logged/{name}"] = float(value)

        def log_extra(column: str, values: list[Any]) -> None:
            for score, value in zip(scores, values, strict=True):
                score.extra[column] = str(value)

        function, replies = self.functions[name], columns["completions"]
        stand_ins = {"trainer_state": self.state, "log_metric": log_metric, "log_extra": log_extra}
        offered = {key: _copied(values) for key, values in columns.items()} | stand_ins
        expects_chat = isinstance(replies[0], str) and "trl." in str(
            getattr(function, "__module__", "")
        )
        advice = (
            "It needs prompts that are message lists."
            if expects_chat
            else "Make it handle any reply."
        )
        return user_code.guarded(
            partial(function, **_accepted(name, function, offered)),
            lambda error: (
                f'The reward "{name}" raised {user_code.where_raised(error)}, on {len(replies)} '
                f"replies, the first being {excerpt(replies[0])}. {advice}"
            ),
        )

    def _finish(self, score: Score) -> None:
        limit = self._settings.clip_reward
        if score.total is not None and limit is not None:
            score.total = min(max(score.total, -limit), limit)
        if score.total is None and not self._warned:
            self._warned = True
            message = "Every reward gave None for a reply. Such replies stay out of the update."
            warnings.warn(message, InputWarning, stacklevel=1)


def as_number(value: Any) -> float | None:
    """A finite number of any library as a float, and anything else as None."""
    value = value.item() if getattr(value, "ndim", None) == 0 else value
    is_finite = isinstance(value, Real) and -_LARGEST_FLOAT32 <= value <= _LARGEST_FLOAT32  # type: ignore[operator]
    return float(value) if is_finite else None


def _function_of(source: Any, device: str | None) -> Callable[..., Any]:
    if user_code.names_code(source):
        return user_code.import_named(source)
    if isinstance(source, str | os.PathLike):
        model, _, label = str(source).partition("#")
        if model.endswith(".py"):
            raise InputError(f"Name the reward function in {model} too, as in {model}:score")
        return ClassifierReward(model, label or None, device)
    if not callable(source) or hasattr(source, "save_pretrained"):
        raise InputError(
            "A reward must be a function, file.py:function, or the name or folder of a "
            f"classifier, not {excerpt(source)}."
        )
    return source


def _by_name(functions: Iterable[Callable[..., Any]]) -> dict[str, Callable[..., Any]]:
    named: dict[str, Callable[..., Any]] = {}
    for function in functions:
        inner = getattr(function, "func", function)  # a functools.partial has no name of its own
        name = getattr(inner, "__name__", type(inner).__name__).strip("<>")
        named[f"{name}_{len(named) + 1}" if name in named else name] = function
    return named


def _copied(value: Any) -> Any:
    """Lists and dicts anew, so that a reward that edits its arguments cannot edit the prompts."""
    if type(value) is list:
        return [_copied(item) for item in value]
    return {key: _copied(item) for key, item in value.items()} if type(value) is dict else value


def _parameters(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(function).parameters


def _accepted(name: str, function: Callable[..., Any], offered: dict[str, Any]) -> dict[str, Any]:
    """What `function` takes of `offered`. A column answers to its name in any letter case."""
    offered = {str(key): value for key, value in offered.items()}
    folded = {key.strip().casefold(): value for key, value in offered.items()}
    arguments: dict[str, Any] = {}
    for key, parameter in _parameters(function).items():
        if parameter.kind is parameter.VAR_KEYWORD:
            arguments = folded | offered | arguments
        elif key in offered or key.casefold() in folded:
            arguments[key] = offered.get(key, folded[key.casefold()])
        elif parameter.default is parameter.empty and parameter.kind != parameter.VAR_POSITIONAL:
            raise InputError(
                f'The reward "{name}" takes "{key}", which is not on offer (found: '
                f"{', '.join(offered)}). Take one of those, or add a column to the prompts."
            )
    return arguments


def _numbers(name: str, result: Any, columns: dict[str, list[Any]]) -> list[float | None]:
    prompts, replies = columns["prompts"], columns["completions"]
    result = result.tolist() if hasattr(result, "tolist") else result
    if not isinstance(result, list | tuple) or len(result) != len(replies):
        raise InputError(
            f'The reward "{name}" gave {excerpt(result)} for {len(replies)} replies, the first '
            f"being {excerpt(replies[0])}. Return a list with one number each."
        )
    for value, prompt, reply in zip(result, prompts, replies, strict=True):
        if value is not None and as_number(value) is None:
            raise InputError(
                f'The reward "{name}" gave {excerpt(value)} for the reply {excerpt(reply)} to '
                f"{excerpt(prompt)}. Return a finite number, or None to leave the reply out."
            )
    return [as_number(value) for value in result]
