"""Tells what a name of data stands for: a file, shards, a dataset's folder or one on the hub."""

import glob
import os
import re
from pathlib import Path

COMPRESSIONS = (".gz", ".bz2", ".xz", ".zst")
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


def place_and_choice(name: str) -> tuple[str, str | None]:
    """The two parts of `FOLDER#SPLIT` or `WORKBOOK#SHEET`. A path may have a "#" of its own."""
    ends = [match.start() for match in re.finditer(r"#(?=[^/]*$)", name)]
    for end in (len(name), *reversed(ends)):
        place = name[:end]
        takes_choice = os.path.isdir(place) or format_of(Path(place)) == ".xlsx"
        if os.path.exists(place) and (takes_choice or place == name):
            return place, name[end + 1 :] or None
    return name, None


def is_pattern(name: str) -> bool:
    return any(x in name for x in "*?[") and not os.path.exists(place_and_choice(name)[0])


def matches(pattern: str) -> list[Path]:
    """Brackets in the name of a folder that is there stand for themselves."""
    path = Path(pattern)
    folder = next(parent for parent in path.parents if os.path.isdir(parent))
    names = glob.glob(str(path.relative_to(folder)), root_dir=folder, recursive=True)
    return [folder / name for name in sorted(names)]


def dataset_named(name: str) -> tuple[str, str | None, str | None] | None:
    """For `DATASET`, `DATASET#SPLIT` or `DATASET#CONFIG:SPLIT`: those three."""
    place, choice = place_and_choice(name)
    if not os.path.exists(place) and "/" not in name.partition("#")[2]:
        place, _, choice = name.partition("#")
    is_on_hub = _HUB_NAME.fullmatch(place) and not (format_of(Path(place)) or os.path.exists(place))
    if not (is_on_hub or os.path.isdir(place)):
        return None
    config, _, split = (choice or "").rpartition(":")
    return place, config or None, split or None


def is_collection(name: str) -> bool:
    """Whether it stands for files that it does not name one by one."""
    name = os.path.expanduser(name)
    return is_pattern(name) or dataset_named(name) is not None


def portable_source(source: str | os.PathLike) -> str:
    """As it is found from any folder: a path becomes absolute, and other names stay."""
    name = os.path.expanduser(source)
    is_local = is_pattern(name) or os.path.exists(place_and_choice(name)[0])
    return os.path.abspath(name) if is_local else os.fspath(source)
