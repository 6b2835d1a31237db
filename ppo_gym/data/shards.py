"""Reads data that comes in several files: a glob pattern, a folder with splits, or a Hub
dataset."""

import os
import re
from collections.abc import Iterator, Sequence
from itertools import repeat
from pathlib import Path
from typing import Any, NoReturn

from ppo_gym import limits
from ppo_gym.data.columns import (
    Columns,
    PackedColumn,
    check_equal_lengths,
    columns_of,
    normalized_name,
    shown_names,
    without_padded_arguments,
)
from ppo_gym.data.files import read_columns
from ppo_gym.data.locations import format_of, matches
from ppo_gym.data.options import ReadOptions
from ppo_gym.errors import InputError, brief

_SAVE_TO_DISK_FILES = ("state.json", "dataset_dict.json")
_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "dev", "val"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation", "holdout", "heldout"), "test"),
}
_HUB_SHARD = re.compile(r"data/([^/]+)-\d{5}-of-\d{5}[^/]*")
_NOT_DATA = re.compile(
    r"(\.|~\$).*|(readme|licen[cs]e)(\.(md|rst|txt))?|dataset_infos?\.json|_success|thumbs\.db|"
    r"desktop\.ini|__macosx|__pycache__",
    re.IGNORECASE,
)


def read_pattern(pattern: str, keys: Sequence[str], options: ReadOptions) -> Columns:
    """Reads and concatenates the files that a glob pattern matches."""
    paths = [path for path in matches(pattern) if not path.is_dir()]
    if options.version > 1:
        paths = [path for path in paths if _is_data(path.name)]
    if not paths:
        raise InputError(f"No file matches {pattern}. Check the pattern.")
    return _read_shards(paths, keys, pattern, options)


def read_dataset(
    place: str, config: str | None, split: str | None, keys: Sequence[str], options: ReadOptions
) -> Columns:
    """Reads one split of a local folder or of a dataset on the Hub."""
    try:
        if config or options.version == 1 or not _is_plain_folder(Path(place)):
            return _read_with_datasets(place, config, split, keys, options)
        files = _files_by_split(Path(place))
    except OSError as error:
        raise _unreadable(error) from error
    return _read_shards(files[_choose_split(place, list(files), split)], keys, place, options)


def _is_plain_folder(folder: Path) -> bool:
    """Whether it is a folder that neither `save_to_disk` wrote nor a dataset card describes."""
    card = folder / "README.md"
    lists_files = card.is_file() and re.match(rb'(?s)---.*\bconfigs"?:', card.read_bytes())
    return folder.is_dir() and not lists_files and not _is_saved_dataset(folder)


def _is_saved_dataset(folder: Path) -> bool:
    return any((folder / name).exists() for name in _SAVE_TO_DISK_FILES)


def _read_with_datasets(
    place: str, config: str | None, split: str | None, keys: Sequence[str], options: ReadOptions
) -> Columns:
    """Reads through the `datasets` library, which runs no code from the dataset."""
    try:
        import datasets
    except ImportError as error:
        raise InputError(
            f"{place} is no file, and reading it as a dataset needs datasets: pip install datasets"
        ) from error
    try:
        if _is_saved_dataset(Path(place)):
            saved = datasets.load_from_disk(place)
            splits = saved if isinstance(saved, dict) else {"train": saved}
            return dataset_columns(splits[_choose_split(place, list(splits), split)], options)
        is_local = os.path.isdir(place)
        if is_local and "[" in os.path.abspath(place):
            raise InputError(
                f"datasets cannot find the files of {os.path.abspath(place)}, whose path has a "
                "bracket. Rename the folder, or name the files by a pattern."
            )
        builder = datasets.load_dataset_builder(
            os.path.abspath(place) if is_local else place, config
        )
        split = _choose_split(place, list(builder.config.data_files), split)
        paths = list(map(Path, builder.config.data_files[split]))
        if not (is_local and all(map(format_of, paths))):
            return dataset_columns(datasets.load_dataset(place, config, split=split), options)
    except InputError:
        raise
    except Exception as error:  # the Hub and each format raise their own exception types
        raise InputError(
            f'Cannot read "{place}" as a dataset ({brief(error)}). Name a file, a folder of data '
            "files, or a dataset on huggingface.co as OWNER/NAME#SPLIT or OWNER/NAME#CONFIG:SPLIT."
        ) from error
    return _read_shards(paths, keys, place, options)


def dataset_columns(dataset: Any, options: ReadOptions) -> Columns:
    """Returns the columns of a `datasets.Dataset`, lazily where possible."""
    if options.version > 1 and dataset.format["type"] == "custom":  # a transform may change columns
        return columns_of(dataset, "")
    plain = dataset.with_format(None)
    columns = {name: plain[name] for name in dataset.column_names}  # lazy: nothing is read
    for name, feature in (dataset.features or {}).items():
        if options.version > 1 and "'arguments'" in str(feature):
            columns[name] = PackedColumn(map(without_padded_arguments, columns[name]))
    return columns


def _choose_split(place: str, splits: list[str], asked: str | None) -> str:
    """Returns the requested split. The default is the only split, or else "train"."""
    splits = list(map(str, splits))
    if asked is None and len(splits) == 1:
        return splits[0]
    if (asked or "train") not in splits:
        raise InputError(
            f'{place} has no split "{asked or "train"}" (found: {", ".join(splits)}). Name one, as '
            f"in {place}#{splits[0]}"
        )
    return asked or "train"


def _unreadable(error: OSError) -> InputError:
    return InputError(f"Cannot read {error.filename}: {error.strerror}. Check the path.")


def _read_shards(
    paths: list[Path], keys: Sequence[str], name: str, options: ReadOptions
) -> Columns:
    try:
        size = sum(path.stat().st_size for path in paths)
    except OSError as error:
        raise _unreadable(error) from error
    limits.DATA_FILE.check(size, f"The files of {name} have", "Take some of them, by a pattern.")
    joined: dict[str, PackedColumn] = {}
    spelled: dict[str, str] = {}
    names_in: dict[Path, set[str]] = {}
    rows = 0
    for path in paths:
        columns = read_columns(path, keys, options)
        check_equal_lengths(list(columns.values()), str(path))
        if options.version > 1 and any(map(len, columns.values())):
            names_in[path] = set(map(normalized_name, columns))
        for key, cells in columns.items():
            key = spelled.setdefault(normalized_name(key), key)
            if key not in joined:
                joined[key] = PackedColumn(repeat(None, rows))
            joined[key].extend(cells)
        rows = max(map(len, joined.values()), default=0)
        for column in joined.values():
            column.extend(repeat(None, rows - len(column)))
    _check_key_column(names_in, keys)
    return dict(joined)


def _check_key_column(names_in: dict[Path, set[str]], keys: Sequence[str]) -> None:
    """Refuses a file without the key column, such as a note or an index among the shards."""
    everywhere = set().union(*names_in.values())
    key = next((x for x in map(normalized_name, keys) if x in everywhere), None)
    for path, names in names_in.items():
        if (key and key not in names) or (format_of(path) == ".txt" and names != everywhere):
            raise InputError(
                f"{path} lacks columns that the other files have "
                f"({shown_names(sorted(everywhere - names))}). Give all files the same columns, or "
                "name the others by a pattern."
            )


def _files_by_split(folder: Path) -> dict[str, list[Path]]:
    """Groups a folder's files by the split that their names indicate. The default is "train"."""
    paths = sorted(_data_files(folder))
    named = {path: _split_and_stem(path.relative_to(folder)) for path in paths}
    splits: dict[str, list[Path]] = {}
    for path, (split, _) in named.items():
        splits.setdefault(split, []).append(path)
    if len(splits) < 2:
        return {next(iter(splits), "") or "train": paths}
    # "x_test" counts as a split only if another split has the same stem, as in "x_train".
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


def _is_data(name: str) -> bool:
    """False for a README, a licence, dataset metadata, and hidden or system files."""
    return not _NOT_DATA.fullmatch(name)


def _data_files(folder: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder, onerror=_raise, followlinks=True):
        folders[:] = filter(_is_data, folders)
        yield from (Path(parent, name) for name in filter(_is_data, names))


def _raise(error: OSError) -> NoReturn:
    raise error


def _split_and_stem(path: Path) -> tuple[str, tuple[str, ...]]:
    """Returns the split that a path names (or ""), and the other words in that name."""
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
