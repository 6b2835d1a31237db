"""Reads a data file by its suffix. docs/your-own-task.md states the rules."""

from pathlib import Path

from ppo_gym import limits
from ppo_gym.data.columns import Columns
from ppo_gym.data.delimited_files import read_delimited
from ppo_gym.data.json_files import read_json
from ppo_gym.data.packed import PackedColumn
from ppo_gym.data.text_files import TextFile
from ppo_gym.errors import InputError, brief

_TOO_LARGE = "Take a part of it or, in a script, pass a datasets.Dataset, which stays on the disk."


def read_columns(path: Path, key: str) -> Columns:
    """The file's columns by name. `key` names the one that must be there, and holds bare items."""
    suffix = path.suffix.lower()
    try:
        limits.DATA_FILE.check(path.stat().st_size, f"{path} has", _TOO_LARGE)
        if suffix == ".parquet":
            return _read_parquet(path)
        if suffix in (".csv", ".tsv"):
            return read_delimited(TextFile(path), key)
        if suffix == ".txt":
            return {key: PackedColumn(line.strip() for _, line in TextFile(path).filled_lines())}
        if suffix in (".json", ".jsonl"):
            return read_json(TextFile(path), key)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except MemoryError as error:
        raise InputError(f"{path} does not fit in memory. {_TOO_LARGE}") from error
    raise InputError(
        f"Cannot read {path}. Name a .txt, .jsonl, .json, .csv, .tsv or .parquet file."
    )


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
