"""Turns settings dataclasses into flat flags. Parsing gives only those that were typed."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import MISSING, dataclass, field, make_dataclass
from functools import cache, partial
from pathlib import Path
from types import NoneType
from typing import Annotated, Any, Literal, NoReturn, TypedDict, get_args, get_origin

import docstring_parser
import tyro
from tyro.constructors import ConstructorRegistry, PrimitiveConstructorSpec, PrimitiveTypeInfo

from ppo_gym.config.fields import Setting, Settings, Values, alternatives, setting
from ppo_gym.config.spec import flags_of
from ppo_gym.errors import InputError, excerpt, flag, nearest_name
from ppo_gym.secrets import hidden, redacted

_METAVARS = {int: "INT", float: "NUMBER", str: "TEXT", Path: "PATH"}


REQUIRED: Any = MISSING
"""The default of a positional argument that has none."""


@dataclass(frozen=True)
class Group:
    """The flags of one settings class, under one heading of the help."""

    title: str
    settings: type[Settings]
    only: Callable[[Setting], bool] = lambda declared: True


@dataclass(frozen=True, kw_only=True)
class ConfigFile(Settings):
    config: str | None = setting(None, metavar="FILE")
    """A TOML or YAML file of settings, named as the flags are but with underscores. Flags
    override it."""


def parse(
    command: str,
    args: Sequence[str],
    description: str,
    groups: Sequence[Group],
    positional: Collection[str] = (),
    *,
    defaults: Mapping[str, object] | None = None,
    help_is_a_flag: bool = False,
    explain_unknown: Callable[[str], None] | None = None,
) -> Values:
    """The help shows `defaults`, or else each setting's own.

    With `help_is_a_flag`, `--help` prints nothing and is given back as `help`.
    `explain_unknown` gets the name of a flag that the command lacks, and may raise a better error.
    """
    parts: list[Any] = []
    taken: dict[str, Setting] = {}
    # tyro takes a millisecond for each flag that it is told of, so only the help is told of all.
    words = {word.partition("=")[0].lstrip("-").replace("-", "_") for word in args}
    shows_help = bool(words & {"h", "help"}) and not help_is_a_flag
    for group in groups:
        flags, repeated = {}, []
        for name, declared in flags_of(group.settings).items():
            if name in taken or not group.only(declared):
                continue
            taken[name] = declared
            if not (shows_help or name in positional or words & {name, f"no_{name}"}):
                continue
            default = declared.default if defaults is None else defaults.get(name, MISSING)
            annotation = _annotation(declared, group.settings, default)
            if name in positional:
                own = field(default=declared.default)
                parts.append((name, Annotated[annotation, tyro.conf.Positional], own))
            elif _one_use(declared):
                repeated.append((name, annotation, field(default=())))
            else:
                flags[name] = annotation
        # tyro leaves out of such a dict the flags that were not typed, but cannot repeat one there.
        typed = TypedDict("Typed", flags, total=False)  # type: ignore[misc]
        for kind in (make_dataclass("Repeated", repeated, namespace={"__doc__": " "}), typed):
            parts.append((f"group_{len(parts)}", Annotated[kind, tyro.conf.arg(name=group.title)]))
    if help_is_a_flag:
        parts.append(("help", Annotated[bool, tyro.conf.arg(aliases=["-h"])], False))

    parsed: object
    parsed, unknown = tyro.cli(
        make_dataclass("Command", parts, kw_only=True),
        prog=f"ppo-gym {command}",
        description=description,
        args=args,
        add_help=not help_is_a_flag,
        config=(tyro.conf.OmitArgPrefixes, tyro.conf.HelptextFromCommentsOff),
        registry=_registry,
        return_unknown_args=True,
    )
    if unknown:
        _refuse(command, unknown, taken.keys() - set(positional), explain_unknown)
    values: Values = {}
    for name, value in vars(parsed).items():
        if not name.startswith("group_"):
            values[name] = value
        elif isinstance(value, dict):
            values |= value
        else:
            values |= {name: uses for name, uses in vars(value).items() if uses}
    for name in values.keys() & taken.keys():
        if taken[name].is_mapping or name == "log_to":  # each use adds to the others
            values[name] = [word for words in values[name] for word in words]
    if "stop_strings" in values:  # a shell hands over \n as two characters
        values["stop_strings"] = [stop.replace("\\n", "\n") for stop in values["stop_strings"]]
    return values


def _refuse(
    command: str, words: list[str], known: set[str], explain: Callable[[str], None] | None
) -> NoReturn:
    flags = [word.partition("=")[0] for word in words if word.startswith("--")]
    if not flags:
        advice = "Put a pattern of files in quotes." if Path(words[0]).is_file() else "See --help."
        raise InputError(f"{command} has no use for {excerpt(words[0])}. {advice}")
    name = flags[0].removeprefix("--").replace("-", "_")
    if explain:
        explain(name)
    nearest = nearest_name(name, known)
    advice = f"Did you mean {flag(nearest)}?" if nearest else "See --help."
    raise InputError(f"{command} has no flag {flags[0]}. {advice}")


def _one_use(declared: Setting) -> object:
    """For a flag that may be repeated: the type of what follows it each time."""
    if declared.repeats:
        return str
    if declared.is_mapping:
        return tuple[str, ...]
    if declared.name == "log_to":
        return declared.type
    return tuple[int | str, ...] if declared.name == "seed" and declared.type is not int else None


def _annotation(declared: Setting, settings: type, default: object) -> object:
    options: Values = {
        "help": partial(meaning, settings, declared.name),
        "help_behavior_hint": _default_hint(declared, default),
    }
    if declared.type is not bool:
        options["metavar"] = _metavar(declared, declared.flag_type or declared.type)
    if one_use := _one_use(declared):
        return Annotated[tuple[one_use, ...], tyro.conf.UseAppendAction, tyro.conf.arg(**options)]  # type: ignore[valid-type]
    return Annotated[declared.flag_type or declared.type, tyro.conf.arg(**options)]


def _metavar(declared: Setting, annotation: object) -> str:
    """None is left out: a flag's help says where it means something."""
    if declared.metavar or declared.is_mapping:
        return declared.metavar or "KEY=VALUE..."
    words: list[str] = []
    for kind in alternatives(annotation):
        if get_origin(kind) is Literal:
            words += get_args(kind)
        elif get_origin(kind) is tuple:
            return f"{_metavar(declared, get_args(kind)[0])}..."
        elif kind is not NoneType:
            words.append(_METAVARS[kind])
    return words[0] if len(words) == 1 else f"{{{','.join(words)}}}"


def _default_hint(declared: Setting, default: object) -> str:
    """Where there is none, the flag's help says what is done without it."""
    if default in (MISSING, (), []) or (default is None and declared.default is None):
        return ""
    if isinstance(default, dict):
        default = [f"{key}={value}" for key, value in redacted(default).items()]
    words = default if isinstance(default, list | tuple) else [default]
    return f"(default: {hidden(' '.join(map(str, words)))})"


def meaning(settings: type, name: str) -> str:
    """The docstring under a field."""
    text = next(_docs(kind)[name] for kind in settings.__mro__[:-1] if name in _docs(kind))
    return " ".join(text.split())


@cache
def _docs(kind: type) -> dict[str, str]:
    """The docstring under each field."""
    parsed = docstring_parser.parse_from_object(kind)
    return {param.arg_name: param.description or "" for param in parsed.params}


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
