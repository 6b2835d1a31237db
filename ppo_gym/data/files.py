"""Reads a data file by its suffix. docs/data.md states the rules."""

import bz2
import csv
import gzip
import io
import lzma
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import BinaryIO, cast

from ppo_gym import limits
from ppo_gym.data import spreadsheets, version_1
from ppo_gym.data.columns import Columns, PackedColumn, without_padded_arguments
from ppo_gym.data.delimited_files import read_delimited
from ppo_gym.data.json_files import read_json
from ppo_gym.data.locations import COMPRESSIONS, format_of
from ppo_gym.data.options import ReadOptions
from ppo_gym.data.text_files import TextFile
from ppo_gym.errors import InputError, brief

_TOO_LARGE = "Take a part of it or, in a script, pass a datasets.Dataset, which stays on the disk."


def read_columns(
    path: Path, keys: Sequence[str], options: ReadOptions, sheet: str | None = None
) -> Columns:
    """Reads a file's columns. A table must have one of `keys`; bare items go under the first."""
    suffix = format_of(path)
    try:
        limits.DATA_FILE.check(path.stat().st_size, f"{path} has", _TOO_LARGE)
        if suffix == ".parquet":
            return _read_parquet(path, options)
        if suffix == ".xlsx":
            return read_delimited(_sheet_as_csv(path, sheet, options), keys)
        if suffix is None:
            raise InputError(
                f"Cannot read {path}. Name a .txt, .jsonl, .json, .csv, .tsv, .xlsx or .parquet "
                "file."
            )
        file = TextFile(path, suffix, _decompressor(path), options)
        if suffix in (".csv", ".tsv"):
            return read_delimited(file, keys)
        if suffix == ".txt":
            return {keys[0]: PackedColumn(line.strip() for _, line in file.filled_lines())}
        return read_json(file, keys, options)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except MemoryError as error:
        raise InputError(f"{path} does not fit in memory. {_TOO_LARGE}") from error


def _decompressor(path: Path) -> Callable[[], BinaryIO] | None:
    """Checks that a compressed file is intact and within the size limit, and returns a function
    that opens it. Returns None for an uncompressed file."""
    if (suffix := path.suffix.lower()) not in COMPRESSIONS:
        return None
    compressed = path.read_bytes()

    def open_decompressed() -> BinaryIO:
        opener = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open, ".zst": _open_zstd}[suffix]
        return cast(Callable[[BinaryIO], BinaryIO], opener)(io.BytesIO(compressed))

    size = 0
    try:
        with open_decompressed() as file:
            while size <= limits.DATA_FILE.most and (block := file.read(2**20)):
                size += len(block)
    except ImportError as error:
        raise InputError(f"Reading {path} needs pyarrow: pip install pyarrow") from error
    except Exception as error:  # each format raises its own exception types
        raise InputError(f"{path} cannot be unpacked ({brief(error)}). Fetch it again.") from error
    limits.DATA_FILE.check(size, f"Unpacked, {path} has at least", _TOO_LARGE)
    return open_decompressed


def _open_zstd(file: BinaryIO) -> BinaryIO:
    """Uses Arrow's reader, which raises on a truncated file. zstandard's does not."""
    import pyarrow

    return pyarrow.CompressedInputStream(file, "zstd")


def _sheet_as_csv(path: Path, sheet: str | None, options: ReadOptions) -> TextFile:
    """Converts a sheet to CSV, so that both formats are read by the same rules."""
    text = io.StringIO()
    writer = csv.writer(text)
    try:
        is_old = options.version == 1
        rows = version_1.sheet_rows(path) if is_old else spreadsheets.sheet_rows(path, sheet)
        for row in rows:
            writer.writerow(row)
            limits.DATA_FILE.check(text.tell(), f"Unpacked, {path} has at least", _TOO_LARGE)
    except (OSError, InputError):
        raise
    except Exception as error:
        raise InputError(
            f"{path} is no whole .xlsx file ({brief(error)}). Save it again."
        ) from error
    data = text.getvalue().encode()
    return TextFile(path, ".csv", lambda: io.BytesIO(data), ReadOptions("utf-8"))


def _read_parquet(path: Path, options: ReadOptions) -> Columns:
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
                    is_padded = options.version > 1 and "arguments" in str(batch[name].type)
                    columns[name].extend(
                        map(without_padded_arguments, cells) if is_padded else cells
                    )
            return dict(columns)
    except pyarrow.ArrowException as error:
        raise InputError(f"{path} is not a whole Parquet file ({brief(error)}).") from error
