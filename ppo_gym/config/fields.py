"""A setting is a dataclass field that says all about itself: its type, default and range, its flag,
and what a resumed run may do with it. Everything else reads that."""

import ast
import inspect
import json
import os
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from functools import cache
from numbers import Real
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Self, TypeVar, Union, get_args, get_origin

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError

from ppo_gym import limits
from ppo_gym.errors import InputError, excerpt, flag, name_and_flag, nearest_name
from ppo_gym.secrets import redacted

T = TypeVar("T")

Values = dict[str, Any]
"""Settings by name, as plain values."""

_BOUNDS = {"at_least": "ge", "above": "gt", "at_most": "le", "below": "lt"}  # pydantic's names
_LARGEST = 10**308  # a larger int has no float
_NOUNS = {int: "a whole number", float: "a number", bool: "True or False", str: "text"}
_MOST_LISTED = 25


@dataclass(frozen=True)
class Unset:
    """Marks a setting that was left out, so that a lower layer can still fill it."""

    default: object

    def __bool__(self) -> bool:
        raise TypeError("This setting was left out, and has no value yet. Read it from ppo.config.")


@dataclass(frozen=True, kw_only=True)
class Setting:
    """What is declared of one field."""

    default: Any
    name: str = ""
    type: Any = None
    bounds: Mapping[str, float] = field(default_factory=dict)

    resume: Literal["fixed", "budget", "tunable", "incidental", "implied"] = "fixed"
    """A resumed run keeps what is `fixed`. It may change its `budget` and what is `tunable`, and
    records that. What is `incidental` changes no result, so it is neither recorded nor compared.
    Nor is what is `implied`: other entries of the run show what it came to."""
    shapes_policy: bool = False
    """With another value, the same weights would be another policy."""
    inherited: bool = True
    """For an agent's: a run takes it from the run that it starts from."""
    alias_of: str | None = None
    """It is another way to give that setting, which alone is stored."""
    needs: str | None = None
    """For a text env's: the part of the task without which it would be ignored."""

    may_follow_progress: bool = False
    """A script may give a function from the share of the budget that is spent to its value."""

    is_flag: bool = True
    """If not, it is an argument of its class alone."""
    metavar: str | None = None
    repeats: bool = False
    """Each use of the flag gives one item of the list."""
    flag_type: Any = None
    """For one that a script may give as an object, which is not checked here: its type as text."""
    names: Literal["code", "path", "data"] | None = None
    """What its text stands for. Code is imported from a stored run only if that is trusted."""
    may_hold_secret: bool = False
    """A run stores no secret, so `resume` and `evaluate` take this setting again."""
    verbatim: bool = False
    """The model reads it, so it is no secret, whatever it looks like."""

    @property
    def is_mapping(self) -> bool:
        return self.type == dict | None

    @property
    def may_change(self) -> bool:
        return self.resume in ("budget", "tunable", "incidental")

    def checked(self, value: Any) -> Any:
        """As on the command line, one item will do for a list, and KEY=VALUE words for a dict."""
        if self.may_follow_progress and callable(value):
            try:
                with suppress(ValueError):  # it has no signature to ask
                    inspect.signature(value).bind(0.0)
            except TypeError:
                raise InputError(
                    f"{self.name} takes a function of one number: the progress."
                ) from None
            return value
        if self.flag_type is not None:
            if isinstance(value, os.PathLike):  # unlike text, it cannot be a name on a hub
                value = os.path.abspath(value) if self.names else os.fspath(value)
            is_number = isinstance(value, Real) and float in alternatives(self.flag_type)
            if not (isinstance(value, str) or is_number):
                return value
        if self.is_mapping and isinstance(value, str | list | tuple):
            words = [value] if isinstance(value, str) else value
            value = dict(_key_and_value(self.name, str(word)) for word in words)
        if self.may_hold_secret:
            redacted(value)  # so that no message shows the secrets in it
        annotation = self.flag_type or self.type
        if any(get_origin(kind) is tuple for kind in alternatives(annotation)):
            if isinstance(value, range):
                value = tuple(value[: limits.SEEDS.most + 1])
            elif not isinstance(value, list | tuple | None):
                value = (value,)
        return checked(self.name, value, annotation, **self.bounds)


def setting(default: T, **declared: Any) -> T:
    """A field with a range (`at_least`, `above`, `at_most`, `below`), or any more of `Setting`."""
    return field(default=default, metadata=_metadata(default, declared))


def overridable(default: T, **declared: Any) -> T:
    """A `setting` that is `Unset` until its layers are resolved, of which `default` is the last."""
    marker: Any = Unset(default)
    return field(default=marker, metadata=_metadata(default, declared))


def scheduled(default: T, **declared: Any) -> T:
    """An `overridable` that a script may give as a function of the progress."""
    return overridable(default, resume="tunable", may_follow_progress=True, **declared)


def _metadata(default: object, declared: Values) -> dict[type, Setting]:
    bounds = {name: declared.pop(name) for name in _BOUNDS if name in declared}
    return {Setting: Setting(default=default, bounds=bounds, **declared)}


@dataclass(frozen=True)
class Settings:
    """Base of the settings dataclasses: checks every field against its type and range."""

    @classmethod
    @cache
    def declared(cls) -> dict[str, Setting]:
        plain = {x: x.metadata.get(Setting, Setting(default=x.default)) for x in fields(cls)}
        return {x.name: replace(own, name=x.name, type=x.type) for x, own in plain.items()}

    @classmethod
    def of(cls, values: Mapping[str, object]) -> Self:
        """From keywords, of which an unknown one is refused with the nearest right one."""
        check_names(values, cls.declared())
        return cls(**values)

    @classmethod
    def among(cls, values: Mapping[str, object]) -> Values:
        """Those of `values` that are this class's settings."""
        return {name: values[name] for name in cls.declared() if name in values}

    @classmethod
    def defaults(cls) -> Values:
        return {name: declared.default for name, declared in cls.declared().items()}

    def given(self) -> Values:
        """The settings that were not left out."""
        return {name: value for name, value in vars(self).items() if not isinstance(value, Unset)}

    def __post_init__(self) -> None:
        for name, declared in self.declared().items():
            value = getattr(self, name)
            if isinstance(value, Unset):
                if value == getattr(type(self), name):
                    continue
                value = value.default  # it was copied from another setting
            object.__setattr__(self, name, declared.checked(value))


def keywords_of(settings: type[Settings]) -> Callable[[T], T]:
    """For a function that takes `**settings`: `help` and `inspect` show each by its name."""

    def decorate(function: Any) -> Any:
        signature = inspect.signature(function)
        *own, _ = signature.parameters.values()
        keywords = [
            inspect.Parameter(x.name, inspect.Parameter.KEYWORD_ONLY, default=x.default)
            for x in settings.declared().values()
            if x.name not in signature.parameters
        ]
        function.__signature__ = signature.replace(parameters=[*own, *keywords])
        return function

    return decorate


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


def checked(name: str, value: Any, annotation: object, **bounds: float) -> Any:
    """`value` as the annotated type (1e6 becomes an int), or an error that says what is allowed."""
    try:
        return _validator(annotation, **bounds).validate_python(_plain(value))
    except ValidationError:
        allowed = " or ".join(_describe(kind, bounds) for kind in alternatives(annotation))
        raise InputError(
            f"{name_and_flag(name)} must be {allowed}, not {excerpt(value)}."
        ) from None


def alternatives(annotation: object) -> tuple[Any, ...]:
    """The types of a union, or the one type that is none."""
    is_union = get_origin(annotation) in (Union, UnionType)
    return get_args(annotation) if is_union else (annotation,)


@cache
def _validator(annotation: object, **bounds: float) -> TypeAdapter:
    """Strict, or pydantic would take True for a number and "yes" for True."""
    rules: Values = {_BOUNDS[name]: bound for name, bound in bounds.items()}

    def bounded(kind: Any) -> Any:
        if kind is int:
            return Annotated[int, Field(lt=_LARGEST), Field(**rules)]
        if kind is float:
            return Annotated[float, Field(allow_inf_nan=False, **rules)]
        if get_origin(kind) is tuple:
            return tuple[bounded(get_args(kind)[0]), ...]  # type: ignore[misc]
        return kind

    union: Any = Union[tuple(map(bounded, alternatives(annotation)))]  # noqa: UP007
    return TypeAdapter(union, config=ConfigDict(strict=True))


def _plain(value: Any) -> object:
    """Lists as tuples, and the numbers of any library as Python's."""
    if isinstance(value, list | tuple):
        return tuple(map(_plain, value))
    if isinstance(value, Real) and not isinstance(value, int):
        return int(value) if float(value).is_integer() else float(value)  # type: ignore[call-overload]
    return value


def _describe(kind: type, bounds: dict[str, float]) -> str:
    if kind is NoneType:
        return "None"
    if get_origin(kind) is Literal:
        return " or ".join(map(repr, get_args(kind)))
    if get_origin(kind) is tuple:
        return f"{_describe(get_args(kind)[0], bounds)}, or a list of those"
    within = " and ".join(f"{bound.replace('_', ' ')} {x}" for bound, x in bounds.items())
    noun = _NOUNS.get(kind, f"a {kind.__name__}")
    return f"{noun} ({within})" if within else noun


def _key_and_value(name: str, word: str) -> tuple[str, object]:
    key, equals, text = word.partition("=")
    if not equals or not key.isidentifier():
        raise InputError(f"{flag(name)} takes KEY=VALUE, as in size=3, not {excerpt(word)}.")
    for parse in (ast.literal_eval, json.loads):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return key, parse(text)
    return key, text
