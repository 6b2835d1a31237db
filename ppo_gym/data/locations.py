"""Tells what a name of data stands for: a file, shards, a dataset's folder or one on the hub."""

import os
import re
from pathlib import Path

COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz", ".zst": "zstd"}
_TEXT_FORMATS = (".txt", ".jsonl", ".ndjson", ".json", ".csv", ".tsv")
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def format_of(path: Path) -> str | None:
    """The suffix that says how to read a file, if it has one that we read."""
    suffix = path.suffix.lower()
    if suffix in (".parquet", ".xlsx"):
        return suffix
    if suffix in COMPRESSIONS:
        suffix = path.with_suffix("").suffix.lower()
    return suffix if suffix in _TEXT_FORMATS else None


def is_pattern(name: str) -> bool:
    return not os.path.exists(name) and any(character in name for character in "*?[")


def dataset_named(name: str) -> tuple[str, str | None, str | None] | None:
    """For `DATASET`, `DATASET#SPLIT` or `DATASET#CONFIG:SPLIT`: those three."""
    place, _, choice = (name, "", "") if os.path.exists(name) else name.partition("#")
    is_on_hub = _HUB_NAME.fullmatch(place) and not (format_of(Path(place)) or os.path.exists(place))
    if not (is_on_hub or os.path.isdir(place)):
        return None
    config, _, split = choice.rpartition(":")
    return place, config or None, split or None


def is_collection(name: str) -> bool:
    """Whether it stands for files that it does not name one by one."""
    name = os.path.expanduser(name)
    return is_pattern(name) or dataset_named(name) is not None


def portable_source(source: str | os.PathLike) -> str:
    """As it is found from any folder: a path becomes absolute, and other names stay."""
    name = os.path.expanduser(source)
    is_local = is_pattern(name) or os.path.exists(name) or os.path.isdir(name.partition("#")[0])
    return os.path.abspath(name) if is_local else os.fspath(source)
