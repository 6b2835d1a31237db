"""One reward function: where it comes from, which keywords it takes, and what it may return."""

import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Protocol, runtime_checkable

from ppo_gym.config.envs import TextSettings
from ppo_gym.data.columns import normalized_name
from ppo_gym.envs import user_code
from ppo_gym.envs.text.classifier import ClassifierReward
from ppo_gym.errors import InputError, excerpt

RewardFunction = Callable[..., object]
# A function, `file.py:function`, or a classifier as `NAME` or `NAME#LABEL`.
RewardSource = RewardFunction | str | os.PathLike

_LARGEST_FLOAT32 = 3.4e38


@runtime_checkable
class _Array(Protocol):
    """Of NumPy, torch, pandas or the like. One of no dimensions gives a number for a list."""

    def tolist(self) -> object: ...


def load_function(source: RewardSource, settings: TextSettings) -> RewardFunction:
    if isinstance(source, str) and user_code.names_code(source):
        return user_code.import_named(source)
    if isinstance(source, str | os.PathLike):
        model, _, label = str(source).partition("#")
        if model.endswith(".py"):
            raise InputError(f"Name the reward function in {model} too, as in {model}:score")
        return ClassifierReward(model, label or None, settings.reward_device, settings.fast_paths)
    is_model = hasattr(source, "save_pretrained")  # callable, but not on text
    if is_model or not callable(source):
        raise InputError(
            "A reward must be a function, file.py:function, or the name or folder of a "
            f"classifier, not {excerpt(source)}."
        )
    return source


def accepted_keywords(
    name: str, function: RewardFunction, offered: Mapping[str, object]
) -> dict[str, object]:
    """What `function` takes of `offered`. A column answers to its name in any letter case.

    `name` begins a message about the function.
    """
    exact = {str(key): value for key, value in offered.items()}
    folded = {normalized_name(key): value for key, value in exact.items()}
    keywords: dict[str, object] = {}
    for key, parameter in inspect.signature(function).parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            keywords = folded | exact | keywords
        elif key in exact:
            keywords[key] = exact[key]
        elif key.casefold() in folded:
            keywords[key] = folded[key.casefold()]
        elif parameter.default is parameter.empty and parameter.kind != parameter.VAR_POSITIONAL:
            raise InputError(
                f'{name} takes "{key}", which is not on offer (found: '
                f"{', '.join(exact)}). Take one of those, or add a column to the prompts."
            )
    return keywords


def checked_scores(
    name: str, result: object, prompts: Sequence[object], replies: Sequence[object]
) -> list[float | None]:
    """What the function returned, as a number or None for each reply."""
    if isinstance(result, _Array):
        result = result.tolist()
    if not isinstance(result, list | tuple) or len(result) != len(replies):
        raise InputError(
            f'The reward "{name}" gave {excerpt(result)} for {len(replies)} replies, the first '
            f"being {excerpt(replies[0])}. Return a list with one number each."
        )
    scores = []
    for value, prompt, reply in zip(result, prompts, replies, strict=True):
        score = as_number(value)
        if score is None and value is not None:
            raise InputError(
                f'The reward "{name}" gave {excerpt(value)} for the reply {excerpt(reply)} to '
                f"{excerpt(prompt)}. Return a finite number, or None to leave the reply out."
            )
        scores.append(score)
    return scores


def as_number(value: object) -> float | None:
    """A finite number of any library as a float, and anything else as None."""
    if isinstance(value, _Array):
        value = value.tolist()
    # Compared before it is converted, because `float` overflows on a huge int. NaN fails too.
    if isinstance(value, Real) and abs(value) <= _LARGEST_FLOAT32:  # type: ignore[operator]
        return float(value)
    return None
