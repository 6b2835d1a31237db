"""Resolves the name of a data source: a file, a glob pattern, a folder or a dataset on the Hub."""

import glob
import os
import re
from pathlib import Path

COMPRESSIONS = (".gz", ".bz2", ".xz", ".zst")
_TEXT_FORMATS = (".txt", ".jsonl", ".ndjson", ".json", ".csv", ".tsv")
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def format_of(path: Path) -> str | None:
    """Returns the file's format as a suffix, ignoring compression, or None if unsupported."""
    suffix = path.suffix.lower()
    if suffix in (".parquet", ".xlsx"):
        return suffix
    if suffix in COMPRESSIONS:
        suffix = path.with_suffix("").suffix.lower()
    return suffix if suffix in _TEXT_FORMATS else None


def place_and_choice(name: str) -> tuple[str, str | None]:
    """Splits `FOLDER#SPLIT` or `WORKBOOK#SHEET` in two. The path itself may contain "#"."""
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
    """Expands a glob pattern. Brackets in the name of an existing folder are literal."""
    path = Path(pattern)
    folder = next(parent for parent in path.parents if os.path.isdir(parent))
    names = glob.glob(str(path.relative_to(folder)), root_dir=folder, recursive=True)
    return [folder / name for name in sorted(names)]


def dataset_named(name: str) -> tuple[str, str | None, str | None] | None:
    """Parses `DATASET[#[CONFIG:]SPLIT]` into (dataset, config, split). None if not a dataset."""
    place, choice = place_and_choice(name)
    if not os.path.exists(place) and "/" not in name.partition("#")[2]:
        place, _, choice = name.partition("#")
    is_on_hub = _HUB_NAME.fullmatch(place) and not (format_of(Path(place)) or os.path.exists(place))
    if not (is_on_hub or os.path.isdir(place)):
        return None
    config, _, split = (choice or "").rpartition(":")
    return place, config or None, split or None


def is_collection(name: str) -> bool:
    """Whether the name is a pattern, a folder or a Hub dataset, and not a single file."""
    name = os.path.expanduser(name)
    return is_pattern(name) or dataset_named(name) is not None


def portable_source(source: str | os.PathLike) -> str:
    """Makes a local path absolute, so that it works from any folder. Other names are kept."""
    name = os.path.expanduser(source)
    is_local = is_pattern(name) or os.path.exists(place_and_choice(name)[0])
    return os.path.abspath(name) if is_local else os.fspath(source)
