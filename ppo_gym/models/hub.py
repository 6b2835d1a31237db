"""A model on the hub at one revision. Inside this package, its name is `NAME@REVISION`."""

import json
import os
import re
from contextlib import suppress
from pathlib import Path

from ppo_gym.errors import InputError


def pinned(name: str | os.PathLike, revision: str | None) -> str:
    if revision is None:
        return os.fspath(name)
    if os.path.exists(name):
        raise InputError(f"{name} is a folder, which has no revisions. Leave out --revision.")
    return f"{repository(name)}@{revision}"


def repository(name: str | os.PathLike) -> str:
    return os.fspath(name) if os.path.exists(name) else os.fspath(name).partition("@")[0]


def revision_of(name: str | os.PathLike) -> str | None:
    return None if os.path.exists(name) else os.fspath(name).partition("@")[2] or None


def commit_of(name: str | os.PathLike) -> str | None:
    """The commit that a model was just loaded from. None for a folder."""
    from huggingface_hub import try_to_load_from_cache

    if not name or os.path.exists(name):
        return None
    for file in ("config.json", "adapter_config.json"):
        path = try_to_load_from_cache(repository(name), file, revision=revision_of(name))
        if isinstance(path, str) and re.fullmatch("[0-9a-f]{40}", Path(path).parent.name):
            return Path(path).parent.name
    return None


def portable_name(name: str | os.PathLike) -> str:
    """A folder as an absolute path, so that it is found from anywhere; a hub name as it is."""
    if name and os.path.exists(name):
        return os.path.abspath(name)
    return str(name)


def adapter_rank(name: str) -> int | None:
    """If `name` is a saved LoRA adapter. Unlike peft's reader, this imports no torch."""
    with suppress(Exception):  # loading it will say what is wrong
        file = Path(name, "adapter_config.json")
        if not os.path.exists(name):
            from huggingface_hub import hf_hub_download

            file = Path(hf_hub_download(repository(name), file.name, revision=revision_of(name)))
        return int(json.loads(file.read_bytes())["r"])
    return None
