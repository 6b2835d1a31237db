"""Turns settings dataclasses into flat flags. Parsing gives only those that were typed."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import MISSING, Field, dataclass, field, fields, make_dataclass
from functools import cache, partial
from pathlib import Path
from types import NoneType
from typing import Annotated, Any, Literal, NoReturn, TypedDict, get_args, get_origin

import docstring_parser
import tyro
from tyro.constructors import ConstructorRegistry, PrimitiveConstructorSpec, PrimitiveTypeInfo

from ppo_gym.config.fields import KEYS_AND_VALUES, Values, alternatives
from ppo_gym.config.ppo import LoggerName
from ppo_gym.errors import InputError, excerpt, flag, nearest_name

_METAVARS = {int: "INT", float: "NUMBER", str: "TEXT", Path: "PATH"}
_MAY_BE_OBJECTS = ("wording", "response_template")  # in a script
_OWN_METAVARS = {
    **dict.fromkeys(("run_dir", "init_from"), "RUN_DIR"),
    **dict.fromkeys(("config", "prompts", "data", "csv", "plot", "video"), "FILE"),
    "response_template": "FILE",
    **dict.fromkeys(("model", "critic_model"), "MODEL"),
    **dict.fromkeys(("eval_prompts", "eval_data"), "SHARE_OR_FILE"),
    **dict.fromkeys(KEYS_AND_VALUES, "KEY=VALUE..."),
    **dict.fromkeys(("dialogue", "environment_factory"), "FILE:CLASS"),
    **dict.fromkeys(("tools", "wording"), "FILE:FUNCTION"),
    **dict.fromkeys(("out", "out_dir"), "OUT_DIR"),
    **{"env_id": "ENV_ID", "run_dirs": "RUN_DIR...", "seed": "INT"},
    **{"source": "RUN_DIR_OR_MODEL", "replies": "FILE", "against": "CHECKPOINT_RUN_OR_MODEL"},
    **{"reward": "REWARD", "wrap": "WRAPPER", "device": "DEVICE"},
    **dict.fromkeys(("preset", "encoding"), "NAME"),
}


@dataclass(frozen=True)
class Group:
    """The flags of one settings dataclass, under one heading of the help."""

    title: str
    settings: type
    only: Collection[str] | None = None
    defaults: Mapping[str, object] | None = field(default_factory=dict)
    """What the help shows in place of the dataclass's own. None shows no defaults."""
    repeated: Mapping[str, object] = field(default_factory=dict)
    """The flags that may be given several times, each with the type of one occurrence."""

    @property
    def all_repeated(self) -> Mapping[str, object]:
        words = dict.fromkeys(KEYS_AND_VALUES, tuple[str, ...])
        return {"log_to": tuple[LoggerName, ...], **words, **self.repeated}


def parse(
    command: str,
    args: Sequence[str],
    description: str,
    groups: Sequence[Group],
    positional: Collection[str] = (),
    *,
    help_is_a_flag: bool = False,
    explain_unknown: Callable[[str], None] | None = None,
) -> Values:
    """With `help_is_a_flag`, `--help` prints nothing and is given back as `help`.

    `explain_unknown` gets the name of a flag that the command lacks, and may raise a better error.
    """
    parts: list[Any] = []
    taken: set[str] = set()
    for group in groups:
        flags, repeated = {}, []
        for declared in fields(group.settings):
            if declared.name in taken or not (group.only is None or declared.name in group.only):
                continue
            taken.add(declared.name)
            annotation = _annotation(declared, group)
            if declared.name in positional:
                default = field(default=declared.default)
                parts.append((declared.name, Annotated[annotation, tyro.conf.Positional], default))
            elif declared.name in group.all_repeated:
                repeated.append((declared.name, annotation, field(default=())))
            else:
                flags[declared.name] = annotation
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
        _refuse(command, unknown, taken - set(positional), explain_unknown)
    values: Values = {}
    for name, value in vars(parsed).items():
        if not name.startswith("group_"):
            values[name] = value
        elif isinstance(value, dict):
            values |= value
        else:
            values |= {name: uses for name, uses in vars(value).items() if uses}
    for name in values.keys() & {"log_to", *KEYS_AND_VALUES}:  # each use adds to the others
        values[name] = [word for words in values[name] for word in words]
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


def _annotation(declared: Field, group: Group) -> object:
    name, hint = declared.name, _default_hint(declared, group.defaults)
    options: Values = {"help": partial(_help, group.settings, name), "help_behavior_hint": hint}
    own_type = str | None if name in _MAY_BE_OBJECTS else declared.type
    if declared.type is not bool:
        options["metavar"] = _metavar(name, declared.type)
    if name in group.all_repeated:
        kind = tuple[group.all_repeated[name], ...]  # type: ignore[name-defined]
        return Annotated[kind, tyro.conf.UseAppendAction, tyro.conf.arg(**options)]
    return Annotated[own_type, tyro.conf.arg(**options)]


def _metavar(name: str, annotation: object) -> str:
    """None is left out: a flag's help says where it means something."""
    words: list[str] = []
    for kind in alternatives(annotation):
        if get_origin(kind) is Literal:
            words += get_args(kind)
        elif get_origin(kind) is tuple and name not in ("reward", "tools", "wrap", "run_dirs"):
            return f"{_metavar(name, get_args(kind)[0])}..."
        elif name in _OWN_METAVARS:
            return _OWN_METAVARS[name]
        elif kind is not NoneType:
            words.append(_METAVARS[kind])
    return words[0] if len(words) == 1 else f"{{{','.join(words)}}}"


def _default_hint(declared: Field, defaults: Mapping[str, object] | None) -> str:
    if defaults is None or declared.default is MISSING:
        return ""
    default = defaults.get(declared.name, declared.default)
    if str(default) == str(declared.default) == "None":  # the help says what is done without it
        return ""
    if isinstance(default, list | tuple):
        return f"(default: {' '.join(map(str, default))})" if default else ""
    return f"(default: {default})"


def _help(settings: type, name: str) -> str:
    docs = {
        key: doc for kind in reversed(settings.__mro__[:-1]) for key, doc in _docs(kind).items()
    }
    return " ".join(docs[name].split())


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


@dataclass(frozen=True, kw_only=True)
class ConfigFile:
    config: str | None = None
    """A TOML or YAML file of settings, named as the flags are but with underscores. Flags
    override it."""
