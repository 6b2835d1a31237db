"""The two layers that a user gives: a TOML or YAML file, and flags or keywords over it."""

import os
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from types import NoneType

from ppo_gym import limits
from ppo_gym.config.envs import WEIGHT
from ppo_gym.config.fields import Setting, Values, alternatives, check_names, checked
from ppo_gym.config.ppo import merge_layers
from ppo_gym.config.spec import FLAGS
from ppo_gym.data.text_files import TextFile
from ppo_gym.errors import InputError, brief, excerpt
from ppo_gym.secrets import redacted
from ppo_gym.writing import user_path


def given_settings(keywords: Mapping[str, object], flags: Mapping[str, Setting]) -> Values:
    """Those in the file that the keyword `config` names, and over them the others, each checked."""
    own = dict(keywords)
    source = own.pop("config", None)
    if not isinstance(source, str | os.PathLike | None):
        raise InputError(
            f"config names a TOML or YAML file, and is not {excerpt(source, 40)}. Pass settings "
            "as keywords, or a PPOConfig to PPO."
        )
    from_file: Values = {}
    if source is not None:
        written = _read(user_path(source))
        try:
            from_file = checked_settings(_with_nulls(written, flags), flags)
        except InputError as error:
            raise InputError(f"In {source}: {error}") from None
    given = merge_layers([from_file, checked_settings(own, flags)])
    for name, value in given.items():
        if flags[name].is_mapping and value:  # a flag overrides only the keys that it names
            given[name] = (from_file.get(name) or {}) | value
    return given


def checked_settings(values: Values, flags: Mapping[str, Setting]) -> Values:
    for name, value in values.items():
        if name not in flags and isinstance(value, dict):
            raise InputError(f'There is no section "{name}". Put its settings at the top level.')
    check_names(values, flags)
    if callable(estimator := values.get("advantage")) or ":" in str(estimator):  # as PPO takes it
        values = {"estimator": estimator} | {k: x for k, x in values.items() if k != "advantage"}
        check_names(values, flags)
    as_text = {name: os.fspath(x) if isinstance(x, Path) else x for name, x in values.items()}
    return {name: flags[name].checked(value) for name, value in as_text.items()}


def task_settings(name: str, values: object, flags: Mapping[str, Setting]) -> tuple[float, Values]:
    """The weight of one task of a mix, and its other settings."""
    if not (isinstance(name, str) and re.fullmatch(r"[\w-]+", name)):
        raise InputError(f"A task's name is in its curves' tags. Make {excerpt(name)} one word.")
    own = {"env_id": values} if isinstance(values, str) else values
    if not isinstance(own, dict) or "env_id" not in own:
        raise InputError(f"A task is a dict with an env_id, and not {excerpt(values)}.")
    weight = checked(WEIGHT, own.get(WEIGHT, 1), float, at_least=0)
    others = {key: x for key, x in own.items() if key != WEIGHT}
    if foreign := others.keys() & FLAGS.keys() - flags.keys():
        raise InputError(f"All tasks share their {min(foreign)}. Give it outside tasks.")
    return weight, checked_settings(_with_nulls(others, flags), flags)


def _with_nulls(values: Values, flags: Mapping[str, Setting]) -> Values:
    """TOML has no null, so the word None stands for it, as on the command line."""
    may_be_none = {
        name for name, x in flags.items() if NoneType in alternatives(x.flag_type or x.type)
    }
    return {name: None if name in may_be_none and x == "None" else x for name, x in values.items()}


def _read(path: Path) -> Values:
    from ruamel.yaml import YAML
    from ruamel.yaml.error import MarkedYAMLError, YAMLError

    # YAML 1.2, in which 3e-4 is a number and "no" is a word. PyYAML reads 1.1.
    yaml, suffix = YAML(typ="safe", pure=True), path.suffix.lower()
    if suffix not in (".toml", ".yaml", ".yml"):
        raise InputError(f"Cannot read settings from {path}. Name a .toml, .yaml or .yml file.")
    try:
        limits.SETTINGS_FILE.check(path.stat().st_size, f"{path} has", "Name a file of settings.")
        text = TextFile(path).read()
        redacted(text)  # a parser's error may quote it
        settings = tomllib.loads(text) if suffix == ".toml" else yaml.load(text)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except MarkedYAMLError as error:
        place = f"line {error.problem_mark.line + 1}"
        raise InputError(f"{path} cannot be parsed: {error.problem}. Fix {place}.") from error
    except (tomllib.TOMLDecodeError, YAMLError, RecursionError) as error:
        raise InputError(f"{path} cannot be parsed ({brief(error)}). Fix that place.") from error
    if not settings or not isinstance(settings, dict):
        found = excerpt(settings) if settings else "no settings"
        raise InputError(f"{path} holds {found}. Give it a setting on each line.")
    return settings
