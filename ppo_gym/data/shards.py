"""Reads data that comes in several files: shards by a pattern, or a dataset with its splits."""

import glob
import os
from collections.abc import Sequence
from itertools import repeat
from pathlib import Path
from typing import Any

from ppo_gym import limits
from ppo_gym.data.columns import Columns, check_equal_lengths, normalized_name
from ppo_gym.data.files import read_columns
from ppo_gym.data.locations import format_of
from ppo_gym.data.packed import PackedColumn
from ppo_gym.errors import InputError, brief


def read_pattern(pattern: str, keys: Sequence[str]) -> Columns:
    paths = [Path(name) for name in sorted(glob.glob(pattern, recursive=True))]
    if not any(path.is_file() for path in paths):
        raise InputError(f"No file matches {pattern}. Check the pattern.")
    return _read_shards([path for path in paths if path.is_file()], keys, pattern)


def read_dataset(place: str, config: str | None, split: str | None, keys: Sequence[str]) -> Columns:
    """`datasets` finds the splits of a folder or of a name on the hub. It runs no code."""
    try:
        import datasets
    except ImportError as error:
        raise InputError(
            f"{place} is no file, and reading it as a dataset needs datasets: pip install datasets"
        ) from error
    try:
        if any(Path(place, name).exists() for name in ("state.json", "dataset_dict.json")):
            saved = datasets.load_from_disk(place)
            splits = saved if isinstance(saved, dict) else {"train": saved}
            return dataset_columns(splits[_chosen(place, list(splits), split)])
        is_local = os.path.isdir(place)
        builder = datasets.load_dataset_builder(
            os.path.abspath(place) if is_local else place, config
        )
        split = _chosen(place, list(builder.config.data_files), split)
        paths = list(map(Path, builder.config.data_files[split]))
        if not (is_local and all(map(format_of, paths))):
            return dataset_columns(datasets.load_dataset(place, config, split=split))
    except InputError:
        raise
    except Exception as error:  # the hub and each format raise their own kinds
        raise InputError(
            f'Cannot read "{place}" as a dataset ({brief(error)}). Name a file, a folder of data '
            "files, or a dataset on huggingface.co as OWNER/NAME#SPLIT or OWNER/NAME#CONFIG:SPLIT."
        ) from error
    return _read_shards(paths, keys, place)


def dataset_columns(dataset: Any) -> Columns:
    plain = dataset.with_format(None)
    return {column: plain[column] for column in dataset.column_names}  # lazy: nothing is read


def _chosen(place: str, splits: list[str], asked: str | None) -> str:
    splits = list(map(str, splits))
    if asked is None and len(splits) == 1:
        return splits[0]
    if (asked or "train") not in splits:
        raise InputError(
            f'{place} has no split "{asked or "train"}" (found: {", ".join(splits)}). Name one, as '
            f"in {place}#{splits[0]}"
        )
    return asked or "train"


def _read_shards(paths: list[Path], keys: Sequence[str], name: str) -> Columns:
    size = sum(path.stat().st_size for path in paths)
    limits.DATA_FILE.check(size, f"The files of {name} have", "Take some of them, by a pattern.")
    joined: dict[str, PackedColumn] = {}
    spelled: dict[str, str] = {}
    rows = 0
    for path in paths:
        columns = read_columns(path, keys)
        check_equal_lengths(list(columns.values()), str(path))
        for key, cells in columns.items():
            key = spelled.setdefault(normalized_name(key), key)
            if key not in joined:
                joined[key] = PackedColumn(repeat(None, rows))
            joined[key].extend(cells)
        rows = max(map(len, joined.values()), default=0)
        for column in joined.values():
            column.extend(repeat(None, rows - len(column)))
    return dict(joined)
