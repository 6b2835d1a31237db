"""Finds the data files of a folder, and the split that each belongs to."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn

from ppo_gym.errors import InputError

_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "dev", "val"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation", "holdout", "heldout"), "test"),
}
_HUB_SHARD = re.compile(r"data/([^/]+)-\d{5}-of-\d{5}[^/]*")
_NO_DATA = re.compile(
    r"(\.|~\$).*|(readme|licen[cs]e)(\.(md|rst|txt))?|dataset_infos?\.json|_success|thumbs\.db|"
    r"desktop\.ini|__macosx|__pycache__",
    re.IGNORECASE,
)


def files_by_split(folder: Path) -> dict[str, list[Path]]:
    """Every file is in a split. Without names that say otherwise, that is "train"."""
    paths = sorted(_files(folder))
    named = {path: _split_and_stem(path.relative_to(folder)) for path in paths}
    splits: dict[str, list[Path]] = {}
    for path, (split, _) in named.items():
        splits.setdefault(split, []).append(path)
    if len(splits) < 2:
        return {next(iter(splits), "") or "train": paths}
    # A word such as "test" names a split only beside a like name with another split's word.
    first = "train" if "train" in splits else next(filter(None, splits))
    stems = {stem for split, stem in named.values() if split == first}
    for path, (split, stem) in named.items():
        if not split or stem not in stems:
            other = next(x for x in paths if named[x][0] and named[x][0] != split)
            raise InputError(
                f"The names of {path} and {other} leave open whether they are one set of rows, or "
                f'splits that must stay apart. Name the files to read by a pattern: "{folder}/**" '
                "reads all."
            )
    return {first: splits[first]} | splits


def is_data(name: str) -> bool:
    """Not a note about the data, and not a file that a system or a program keeps for itself."""
    return not _NO_DATA.fullmatch(name)


def _files(folder: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder, onerror=_raise, followlinks=True):
        folders[:] = filter(is_data, folders)
        yield from (Path(parent, name) for name in filter(is_data, names))


def _raise(error: OSError) -> NoReturn:
    raise error


def _split_and_stem(path: Path) -> tuple[str, tuple[str, ...]]:
    """The split that a path names, or "", and the other words of the name that holds it."""
    if shard := _HUB_SHARD.fullmatch(path.as_posix()):
        return shard[1], ()
    for name in reversed(path.parts):  # training_data/test.jsonl is a test split
        name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name)
        name = re.sub(r"(?i)(train|test|val|dev)(set|data)", r"\1_\2", name)
        stem = re.sub(r"-\d+-of-\d+.*|(\.\w+)(\.(gz|bz2|xz|zst))?$", "", name.lower())
        words = re.findall(r"[^\W\d_]+", stem)
        if split := next((_SPLITS[word] for word in words if word in _SPLITS), None):
            return split, tuple(word for word in words if word not in _SPLITS)
    return "", ()
