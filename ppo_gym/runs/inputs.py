"""The files outside a run that its `config.json` names: their checksums, and where they went."""

import hashlib
import os
import re
from collections.abc import Iterator
from itertools import product
from pathlib import Path

from ppo_gym.config.fields import Values
from ppo_gym.data.locations import is_collection, is_pattern
from ppo_gym.writing import user_path

_NAME_OR_LABEL = re.compile(r"(?<=\.py):[^\\]+$|#[^/\\]*$")  # of `file.py:name` and `model#label`
_ROWS = ("prompts", "eval_prompts")  # a list there is the data itself, and names nothing


def files_named(config: Values) -> list[str]:
    """The files that the env's arguments or a stage's data name, and that are there."""
    section = config["env"]["kwargs"] if "env" in config else config["data"]
    if ".py:" in str(env_id := config.get("env", {}).get("id")):
        section = section | {"env_id": env_id}
    paths = dict.fromkeys(map(_path_in, _texts(section)))
    return [path for path in paths if os.path.exists(path) and not os.path.isdir(path)]


def describe_inputs(config: Values) -> list[Values]:
    paths = filter(os.path.isfile, files_named(config))
    return [{"path": x, "size": os.path.getsize(x), "sha256": _sha256(x)} for x in paths]


def unknown_files(config: Values) -> list[str]:
    """Those that the run cannot show to be its own: it has no checksum of them, or another."""
    known = {x["path"] for x in config.get("inputs", ()) if _is_unchanged(x)}
    section = config["env"]["kwargs"] if "env" in config else config["data"]
    sources = [section.get(key) for key in (*_ROWS, "data", "eval_data")]
    collections = [x for x in sources if isinstance(x, str) and is_collection(x)]
    return [path for path in (*files_named(config), *collections) if path not in known]


def changed_files(config: Values) -> list[str]:
    recorded = {x["path"] for x in config.get("inputs", ())}
    return [path for path in unknown_files(config) if path in recorded]


def is_released_stage_on_its_files(config: Values) -> bool:
    """Whether it is a stage of the first two releases whose files are all unchanged. They misread
    some chat templates, so its tokens may differ all the same."""
    is_released = "stage" in config and "lora_targets" not in config["stage"]
    return is_released and bool(config.get("inputs")) and not unknown_files(config)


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


def guess_location(config: Values, run_dir: Path) -> str | None:
    """Where a run stood that did not record it, if the end of a path that is gone is found in a
    folder above the run."""
    for path in map(Path, map(_path_in, _texts(config))):
        if path.is_absolute() and not os.path.exists(path):
            for old_root, new_root in product(reversed(path.parents), run_dir.parents[:-1]):
                if os.path.exists(new_root / path.relative_to(old_root)):
                    return str(old_root / run_dir.relative_to(new_root))
    return None


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, dict):
        value = [item for key, item in value.items() if not _is_data(key, item)]
    if isinstance(value, list):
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
