"""Settings are dataclass fields that declare their type, default and range once."""

import ast
import json
import operator
import sys
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import Field, dataclass, field, fields
from numbers import Real
from types import NoneType, UnionType
from typing import Any, Literal, Self, TypeVar, Union, cast, get_args, get_origin

from ppo_gym import limits
from ppo_gym.errors import InputError, excerpt, flag, name_and_flag, nearest_name
from ppo_gym.secrets import HOLD_SECRETS, redacted

T = TypeVar("T")

Values = dict[str, Any]
"""Settings by name, as plain values."""

KEYS_AND_VALUES = {"env_kwargs": "g=3.7", "chat_template_kwargs": "enable_thinking=false"}
"""The settings that are dicts, each with an example."""

_BOUNDS = {
    "at_least": operator.ge,
    "above": operator.gt,
    "at_most": operator.le,
    "below": operator.lt,
}
_MOST_LISTED = 25
_NOUNS = {int: "a whole number", float: "a number", bool: "True or False", str: "text"}


class Unset:
    """The default of a setting that was left out. It computes, compares and prints as that
    default, and survives `dataclasses.replace`, so that a lower layer can still fill it."""

    default: object

    def __bool__(self) -> bool:
        return bool(self.default)

    def __eq__(self, other: object) -> bool:
        return self.default == other

    def __hash__(self) -> int:
        return hash(self.default)

    def __repr__(self) -> str:
        return repr(self.default)

    def __reduce__(self) -> tuple[object, ...]:
        return _unset, (self.default,)


class _UnsetInt(Unset, int): ...


class _UnsetFloat(Unset, float): ...


class _UnsetStr(Unset, str): ...


def _unset(default: object) -> Unset:
    marked: Unset
    match default:
        case int():  # a bool too, which cannot be subclassed
            marked = _UnsetInt(default)
        case float():
            marked = _UnsetFloat(default)
        case str():
            marked = _UnsetStr(default)
        case _:
            marked = Unset()
    marked.default = default
    return marked


def setting(default: T, **bounds: float) -> T:
    """A field with a range: any of `at_least`, `above`, `at_most` and `below`."""
    return field(default=default, metadata=bounds)


def overridable(default: T, **bounds: float) -> T:
    """A `setting` that remembers having been left out, so that a preset or an agent can fill it."""
    return setting(cast(T, _unset(default)), **bounds)


@dataclass(frozen=True)
class Settings:
    """Base of the settings dataclasses: checks every field against its type and range."""

    @classmethod
    def of(cls, values: Mapping[str, object]) -> Self:
        """From keywords, of which an unknown one is refused with the nearest right one."""
        check_names(values, cls.names())
        return cls(**values)

    @classmethod
    def names(cls) -> list[str]:
        return [declared.name for declared in fields(cls)]

    @classmethod
    def among(cls, values: Mapping[str, object]) -> Values:
        """Those of `values` that are this class's settings."""
        return {name: values[name] for name in cls.names() if name in values}

    def __post_init__(self) -> None:
        for declared in fields(self):
            value = vars(self)[declared.name]
            if isinstance(value, Unset):
                if isinstance(declared.default, Unset) and value == declared.default:
                    continue
                value = value.default  # it was copied from another setting
            object.__setattr__(self, declared.name, checked_setting(declared, value))


def check_names(given: Collection[str], known: Collection[str]) -> None:
    unknown = [name for name in given if name not in known]
    if not unknown:
        return
    if nearest := nearest_name(str(unknown[0]), known):
        advice = f"Did you mean {nearest}?"
    elif len(known) <= _MOST_LISTED:
        advice = f"Use: {', '.join(known)}."
    else:
        advice = "The settings are the flags that --help lists, with underscores."
    raise InputError(f'There is no setting "{unknown[0]}" here. {advice}')


def checked_setting(declared: Field, value: object) -> Any:
    """As on the command line, one item will do for a list, and KEY=VALUE words for a dict."""
    if declared.name in KEYS_AND_VALUES and isinstance(value, str | list | tuple):
        words = [value] if isinstance(value, str) else value
        value = dict(_key_and_value(declared.name, str(word)) for word in words)
    if declared.name in HOLD_SECRETS:
        redacted(value)  # so that no message shows the secrets in it
    if any(get_origin(kind) is tuple for kind in alternatives(declared.type)):
        if isinstance(value, range):
            value = tuple(value[: limits.SEEDS.most + 1])
        elif not isinstance(value, list | tuple | None):
            value = (value,)
    return checked(declared.name, value, declared.type, **declared.metadata)


def checked(name: str, value: Any, annotation: object, **bounds: float) -> Any:
    """`value` as the annotated type (1e6 becomes an int), or an error that says what is allowed."""
    kinds = alternatives(annotation)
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


def alternatives(annotation: object) -> tuple[Any, ...]:
    """The types of a union, or the one type that is none."""
    is_union = get_origin(annotation) in (Union, UnionType)
    return get_args(annotation) if is_union else (annotation,)


def _key_and_value(name: str, word: str) -> tuple[str, object]:
    key, equals, text = word.partition("=")
    if not equals or not key.isidentifier():
        example = KEYS_AND_VALUES[name]
        raise InputError(f"{flag(name)} takes KEY=VALUE, as in {example}, not {excerpt(word)}.")
    for parse in (ast.literal_eval, json.loads):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return key, parse(text)
    return key, text


def _is_number(value: object, kind: type) -> bool:
    if isinstance(value, bool) or not isinstance(value, Real):
        return False
    if not abs(value) < sys.float_info.max:  # type: ignore[operator]  # a huge int has no float
        return False
    return kind is float or float(value).is_integer()


def _describe(kind: type, bounds: dict[str, float]) -> str:
    if kind is NoneType:
        return "None"
    if get_origin(kind) is Literal:
        return " or ".join(map(repr, get_args(kind)))
    if get_origin(kind) is tuple:
        return "a list"
    limits = " and ".join(f"{bound.replace('_', ' ')} {x}" for bound, x in bounds.items())
    noun = _NOUNS.get(kind, f"a {kind.__name__}")
    return f"{noun} ({limits})" if limits else noun
