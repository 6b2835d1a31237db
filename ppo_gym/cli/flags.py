"""Turns settings dataclasses into flat flags, and tells which of them the user typed."""

import io
import sys
from contextlib import redirect_stderr
from dataclasses import fields, is_dataclass
from typing import Any, TypeVar

import tyro
from tyro.constructors import ConstructorRegistry, PrimitiveConstructorSpec, PrimitiveTypeInfo

from ppo_gym.errors import InputError

T = TypeVar("T")

_registry = ConstructorRegistry()


@_registry.primitive_rule
def _whole_numbers(info: PrimitiveTypeInfo) -> PrimitiveConstructorSpec | None:
    """Accepts 1e6 for an int."""
    if info.type is not int:
        return None
    return PrimitiveConstructorSpec(
        nargs=1,
        metavar="INT",
        instance_from_str=lambda words: _whole_number(words[0]),
        is_instance=lambda value: isinstance(value, int),
        str_from_instance=lambda value: [str(value)],
    )


def _whole_number(word: str) -> int:
    try:
        return int(word)
    except ValueError:
        if not float(word).is_integer():
            raise ValueError(f"{word} is not a whole number") from None
        return int(float(word))


def parse(kind: type[T], command: str, args: list[str], default: Any = tyro.MISSING_NONPROP) -> T:
    complaint = io.StringIO()
    try:
        with redirect_stderr(complaint):
            return tyro.cli(
                kind,
                prog=f"ppo-gym {command}",
                args=args,
                default=default,
                config=(tyro.conf.OmitArgPrefixes,),
                registry=_registry,
            )
    except SystemExit as stop:
        # tyro draws a box around whatever a dataclass raises. Ours go out like all our errors.
        cause = stop.__context__
        while cause is not None and not isinstance(cause, InputError):
            cause = cause.__context__
        if cause is not None:
            raise cause from None
        sys.stderr.write(complaint.getvalue())
        raise


def typed(settings: Any, args: list[str]) -> dict[str, Any]:
    """The fields of `settings` that have a flag in `args`."""
    names = {arg[2:].partition("=")[0].replace("-", "_") for arg in args if arg.startswith("--")}
    values = {field.name: getattr(settings, field.name) for field in fields(settings)}
    return {
        name: value
        for name, value in values.items()
        if not is_dataclass(value) and (name in names or f"no_{name}" in names)
    }


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
