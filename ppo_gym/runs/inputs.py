"""The files outside a run that its `config.json` names: their checksums, and where they went."""

import hashlib
import os
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from ppo_gym.config.fields import Setting, Settings, Values
from ppo_gym.data.locations import is_collection, is_pattern
from ppo_gym.writing import user_path

_NAME_OR_LABEL = re.compile(r"(?<=\.py):[^\\]+$|#[^/\\]*$")  # of `file.py:name` and `model#label`
_ROWS = ("prompts", "eval_prompts")  # a list there is the data itself, and names nothing


def describe_inputs(parts: Iterable[Settings]) -> list[Any]:
    paths = filter(os.path.isfile, _files_named(parts))
    return [{"path": x, "size": os.path.getsize(x), "sha256": _sha256(x)} for x in paths]


def unknown_files(parts: Collection[Settings], recorded: list[Any]) -> list[str]:
    """Those that the run cannot show to be its own: it has no checksum of them, or another."""
    known = {x["path"] for x in recorded if _is_unchanged(x)}
    sources = [x for declared, x in _values(parts) if declared.names == "data"]
    collections = [x for x in sources if isinstance(x, str) and is_collection(x)]
    return [path for path in (*_files_named(parts), *collections) if path not in known]


def changed_files(parts: Collection[Settings], recorded: list[Any]) -> list[str]:
    paths = {x["path"] for x in recorded}
    return [path for path in unknown_files(parts, recorded) if path in paths]


def relocated(config: Values, run_dir: Path) -> Values:
    """If the run was moved or copied, so were the files that now stand in the same place to it."""
    then, now = config.get("location"), os.path.abspath(run_dir)
    if then in (None, now):
        return config

    def moved(value: object) -> object:
        if isinstance(value, dict):
            return {k: x if _is_data(k, x) else moved(x) for k, x in value.items()}
        if isinstance(value, list):
            return list(map(moved, value))
        if not isinstance(value, str) or not os.path.isabs(value):
            return value
        if Path(value).drive != Path(str(then)).drive:
            return value
        beside = os.path.normpath(os.path.join(now, os.path.relpath(value, then)))
        return beside if os.path.exists(_path_in(beside)) else value

    return {name: x if name == "location" else moved(x) for name, x in config.items()}


def _files_named(parts: Iterable[Settings]) -> list[str]:
    """The files that these settings name, and that are there."""
    named = {
        declared.name: value
        for declared, value in _values(parts)
        if declared.names
        or declared.may_hold_secret
        or (declared.name == "env_id" and ".py:" in str(value))
    }
    return [x for x in paths_in(named) if os.path.exists(x) and not os.path.isdir(x)]


def paths_in(values: Values) -> list[str]:
    """Each text, as the path that it would name."""
    return list(dict.fromkeys(map(_path_in, _texts(values))))


def _values(parts: Iterable[Settings]) -> list[tuple[Setting, object]]:
    return [(part.declared()[k], x) for part in parts for k, x in part.given().items()]


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, dict):
        value = [item for key, item in value.items() if not _is_data(key, item)]
    if isinstance(value, list | tuple):
        for item in value:
            yield from _texts(item)
    elif isinstance(value, str) and value:
        yield value


def _is_data(key: str, value: object) -> bool:
    return key in _ROWS and not isinstance(value, str)


def _path_in(text: str) -> str:
    path = text if os.path.exists(text) else _NAME_OR_LABEL.sub("", text)
    while os.path.isabs(path) and is_pattern(path):  # shards stand where their folder does
        path = os.path.dirname(path)
    return str(user_path(path)) if path.startswith("~") else path


def _is_unchanged(recorded: Values) -> bool:
    path = recorded["path"]
    if not os.path.isfile(path) or os.path.getsize(path) != recorded["size"]:
        return False
    return _sha256(path) == recorded["sha256"]


def _sha256(path: str) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
