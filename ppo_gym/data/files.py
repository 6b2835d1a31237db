"""Reads a data file by its suffix. docs/data.md states the rules."""

import csv
import io
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import BinaryIO

from ppo_gym import limits
from ppo_gym.data.columns import Columns
from ppo_gym.data.delimited_files import read_delimited
from ppo_gym.data.json_files import read_json
from ppo_gym.data.locations import COMPRESSIONS, format_of
from ppo_gym.data.packed import PackedColumn
from ppo_gym.data.text_files import TextFile
from ppo_gym.errors import InputError, InputWarning, brief

_TOO_LARGE = "Take a part of it or, in a script, pass a datasets.Dataset, which stays on the disk."


def read_columns(path: Path, keys: Sequence[str]) -> Columns:
    """The file's columns by name. It must have one of `keys`, and bare items go under the first."""
    suffix = format_of(path)
    try:
        limits.DATA_FILE.check(path.stat().st_size, f"{path} has", _TOO_LARGE)
        if suffix == ".parquet":
            return _read_parquet(path)
        if suffix == ".xlsx":
            return read_delimited(_first_sheet(path), keys)
        if suffix is None:
            raise InputError(
                f"Cannot read {path}. Name a .txt, .jsonl, .json, .csv, .tsv, .xlsx or .parquet "
                "file."
            )
        file = TextFile(path, suffix, _unpacker(path))
        if suffix in (".csv", ".tsv"):
            return read_delimited(file, keys)
        if suffix == ".txt":
            return {keys[0]: PackedColumn(line.strip() for _, line in file.filled_lines())}
        return read_json(file, keys)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except MemoryError as error:
        raise InputError(f"{path} does not fit in memory. {_TOO_LARGE}") from error


def _unpacker(path: Path) -> Callable[[], BinaryIO] | None:
    """Opens a compressed file, which it has found to be whole and within the limit."""
    if (kind := COMPRESSIONS.get(path.suffix.lower())) is None:
        return None
    from fsspec.compression import compr

    if kind not in compr:
        raise InputError(f"Reading {path} needs zstandard: pip install zstandard")
    packed, size = path.read_bytes(), 0

    def unpack() -> BinaryIO:
        return compr[kind](io.BytesIO(packed), mode="rb")

    try:
        with unpack() as file:
            while size <= limits.DATA_FILE.most and (block := file.read(2**20)):
                size += len(block)
    except Exception as error:  # each format has its own kinds
        raise InputError(f"{path} cannot be unpacked ({brief(error)}). Fetch it again.") from error
    limits.DATA_FILE.check(size, f"Unpacked, {path} has at least", _TOO_LARGE)
    return unpack


def _first_sheet(path: Path) -> TextFile:
    """As the CSV file that a spreadsheet would save, so that both are read by the same rules."""
    try:
        import openpyxl
    except ImportError as error:
        raise InputError(f"Reading {path} needs openpyxl: pip install openpyxl") from error
    text = io.StringIO()
    try:
        with path.open("rb") as file:
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            first, *others = [x for x in book if any(map(any, x.values))] or [book.active]
            writer = csv.writer(text)
            for row in first.values:
                writer.writerow(row)
                limits.DATA_FILE.check(text.tell(), f"Unpacked, {path} has at least", _TOO_LARGE)
    except (OSError, InputError):
        raise
    except Exception as error:
        raise InputError(
            f"{path} is no whole .xlsx file ({brief(error)}). Save it again."
        ) from error
    if others:
        message = f'{path} has several sheets, and only "{first.title}" is read.'
        warnings.warn(message, InputWarning, stacklevel=1)
    data = text.getvalue().encode("utf-8-sig")
    return TextFile(path, ".csv", lambda: io.BytesIO(data))


def _read_parquet(path: Path) -> Columns:
    try:
        import pyarrow
        from pyarrow import parquet
    except ImportError as error:
        raise InputError(f"Reading {path} needs pyarrow: pip install pyarrow") from error
    try:
        with path.open("rb") as file:
            table = parquet.ParquetFile(file)
            groups = map(table.metadata.row_group, range(table.num_row_groups))
            size = sum(group.total_byte_size for group in groups)
            limits.DATA_FILE.check(size, f"Unpacked, {path} has", _TOO_LARGE)
            columns = {name: PackedColumn() for name in table.schema_arrow.names}
            for batch in table.iter_batches(1024):
                for name, cells in batch.to_pydict().items():
                    columns[name].extend(cells)
            return dict(columns)
    except pyarrow.ArrowException as error:
        raise InputError(f"{path} is not a whole Parquet file ({brief(error)}).") from error
