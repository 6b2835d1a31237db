"""Settings are dataclass fields that declare their type, default and range once."""

import math
import operator
from dataclasses import dataclass, field, fields
from numbers import Real
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Self, TypeVar, Union, get_args, get_origin

from ppo_gym.errors import InputError, excerpt

T = TypeVar("T")

_BOUNDS = {
    "at_least": operator.ge,
    "above": operator.gt,
    "at_most": operator.le,
    "below": operator.lt,
}
_KINDS = {int: "a whole number", float: "a number", bool: "True or False", str: "text"}


@dataclass(frozen=True)
class Unset:
    """Marks a setting that was left out. It becomes `fallback` unless something else fills it."""

    fallback: Any


def setting(default: T, **bounds: float) -> T:
    """A field with a range: any of `at_least`, `above`, `at_most` and `below`."""
    return field(default=default, metadata=bounds)


def overridable(fallback: T, **bounds: float) -> T:
    """A `setting` that remembers having been left out, so that an agent's default can fill it."""
    unset: Any = Unset(fallback)
    return setting(unset, **bounds)


class Settings:
    """Base of the settings dataclasses: checks every field against its type and range."""

    @classmethod
    def of(cls, keywords: dict[str, Any]) -> Self:
        """From the keywords of the class that these settings belong to."""
        names = [declared.name for declared in fields(cls)]  # type: ignore[arg-type]
        for name in keywords.keys() - names:
            raise InputError(f'There is no setting "{name}" here. Use: {", ".join(names)}.')
        return cls(**keywords)

    def __post_init__(self) -> None:
        for declared in fields(self):  # type: ignore[arg-type]
            value = getattr(self, declared.name)
            if not isinstance(value, Unset):
                value = checked(declared.name, value, declared.type, **declared.metadata)
                object.__setattr__(self, declared.name, value)


def checked(name: str, value: Any, annotation: Any, **bounds: float) -> Any:
    """`value` as the annotated type (1e6 becomes an int), or an error that says what is allowed."""
    if get_origin(annotation) is Annotated:
        annotation = get_args(annotation)[0]
    is_union = get_origin(annotation) in (Union, UnionType)
    kinds = get_args(annotation) if is_union else (annotation,)
    for kind in kinds:
        if kind in (int, float):
            if _is_number(value, kind) and all(_BOUNDS[b](value, x) for b, x in bounds.items()):
                return kind(value)
        elif get_origin(kind) is Literal:
            if value in get_args(kind):
                return value
        elif get_origin(kind) is tuple:
            if isinstance(value, list | tuple):
                return tuple(checked(name, item, get_args(kind)[0], **bounds) for item in value)
        elif isinstance(value, kind):
            return value
    allowed = " or ".join(_describe(kind, bounds) for kind in kinds)
    raise InputError(f"{name_and_flag(name)} must be {allowed}, not {excerpt(value)}.")


def name_and_flag(name: str) -> str:
    """A setting's name in both spellings, for a message that scripts and commands share."""
    return f"{name} (--{name.replace('_', '-')})"


def _is_number(value: Any, kind: type) -> bool:
    if isinstance(value, bool) or not isinstance(value, Real) or not math.isfinite(value):
        return False
    return kind is float or float(value).is_integer()


def _describe(kind: Any, bounds: dict[str, float]) -> str:
    if kind is NoneType:
        return "None"
    if get_origin(kind) is Literal:
        return " or ".join(map(repr, get_args(kind)))
    if get_origin(kind) is tuple:
        return "a list"
    limits = " and ".join(f"{bound.replace('_', ' ')} {x}" for bound, x in bounds.items())
    noun = _KINDS.get(kind, f"a {kind.__name__}")
    return f"{noun} ({limits})" if limits else noun
