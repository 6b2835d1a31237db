"""Settings from a TOML or YAML file, whose keys are the flags with underscores."""

import os
import tomllib
from collections.abc import Callable, Mapping
from dataclasses import Field
from pathlib import Path
from types import NoneType

from ppo_gym import limits
from ppo_gym.config.fields import Values, alternatives, check_names, checked_setting
from ppo_gym.data.text_files import TextFile
from ppo_gym.errors import InputError, brief, excerpt
from ppo_gym.secrets import redacted
from ppo_gym.writing import user_path


def with_config_file(
    keywords: Mapping[str, object],
    declared: Mapping[str, Field],
    check: Callable[[Field, object], object] = checked_setting,
) -> list[Values]:
    """Two layers of checked settings: the file that the keyword `config` names, and the others."""
    own = dict(keywords)
    source = own.pop("config", None)
    if not isinstance(source, str | os.PathLike | None):
        raise InputError(
            f"config names a TOML or YAML file, and is not {excerpt(source, 40)}. Pass settings "
            "as keywords, or a PPOConfig to PPO."
        )
    from_file: Values = {}
    if source is not None:
        settings = _read(user_path(source))
        try:
            check_settings_exist(settings, declared)
            for name, value in settings.items():
                # TOML has no null, so the word stands for it, as on the command line.
                if value == "None" and NoneType in alternatives(declared[name].type):
                    value = None
                from_file[name] = check(declared[name], value)
        except InputError as error:
            raise InputError(f"In {source}: {error}") from None
    check_settings_exist(own, declared)
    return [from_file, {name: check(declared[name], value) for name, value in own.items()}]


def check_settings_exist(given: Values, declared: Mapping[str, Field]) -> None:
    for name, value in given.items():
        if name not in declared and isinstance(value, dict):
            raise InputError(f'There is no section "{name}". Put its settings at the top level.')
    check_names(given, declared)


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
