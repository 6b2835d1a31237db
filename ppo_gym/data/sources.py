"""Reads any data source that a user can pass into columns."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Protocol, runtime_checkable

import numpy as np

from ppo_gym.data.columns import Columns, columns_of, without_padded_arguments
from ppo_gym.data.files import read_columns
from ppo_gym.data.locations import dataset_named, is_pattern, place_and_choice
from ppo_gym.data.options import ReadOptions
from ppo_gym.data.shards import dataset_columns, read_dataset, read_pattern
from ppo_gym.errors import InputError, excerpt

# A file, a pattern, a folder or a name on the hub; or
# a list of rows, a dict of columns, a `datasets.Dataset` or a data frame.
DataSource = str | os.PathLike | Iterable[object]


# Protocols, because datasets and pandas are optional and slow to import.
@runtime_checkable
class _Dataset(Protocol):
    column_names: list[str] | dict[str, list[str]] | None  # by split, in a `DatasetDict`

    def with_format(self, type: None) -> Columns: ...

    def __len__(self) -> int: ...


@runtime_checkable
class _DataFrame(Protocol):
    columns: Sequence[str]

    def to_dict(self, orient: str, /) -> Columns: ...


def source_name(source: DataSource, otherwise: str) -> str:
    """The source's name in error messages: its path, or else `otherwise`."""
    return str(source) if isinstance(source, str | os.PathLike) else otherwise


def columns_from(
    source: DataSource, keys: Sequence[str], name: str, options: ReadOptions
) -> Columns:
    """Reads a source's columns. Bare items go under the first of `keys`; errors use `name`."""
    if isinstance(source, str | os.PathLike):
        return _read_named(os.path.expanduser(source), keys, options)
    if isinstance(source, _Dataset) and source.column_names is not None:
        if isinstance(source.column_names, dict):
            splits = ", ".join(source.column_names)
            raise InputError(f"{name} has the splits {splits}. Pass one of them.")
        return dataset_columns(source, options)
    if isinstance(source, _DataFrame):
        columns = source.to_dict("list")
        return {column: list(map(_without_array, cells)) for column, cells in columns.items()}
    if isinstance(source, Mapping):
        if all(isinstance(cells, list | tuple) for cells in source.values()):
            return dict(source)
    elif isinstance(source, Iterable):
        return columns_of(list(source), keys[0])
    raise InputError(f"{name} must be a list, a Dataset or a file, not {excerpt(source)}.")


def _read_named(name: str, keys: Sequence[str], options: ReadOptions) -> Columns:
    if is_pattern(name):
        return read_pattern(name, keys, options)
    if dataset := dataset_named(name):
        return read_dataset(*dataset, keys, options)
    path, sheet = place_and_choice(name)
    return read_columns(Path(path), keys, options, sheet)


def _without_array(cell: object) -> object:
    """Converts NumPy arrays to lists. pandas reads Parquet lists, such as messages, as arrays."""
    if isinstance(cell, dict):
        return {key: _without_array(item) for key, item in cell.items()}
    if isinstance(cell, np.ndarray):
        return without_padded_arguments(list(map(_without_array, cell.tolist())))
    return cell
