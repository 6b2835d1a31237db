"""Reads a data file by its suffix. docs/your-own-task.md states the rules."""

from pathlib import Path

from ppo_gym.data.columns import Columns
from ppo_gym.data.delimited_files import read_delimited
from ppo_gym.data.json_files import read_json
from ppo_gym.data.text_files import lines_of, read_text
from ppo_gym.errors import InputError, brief


def read_columns(path: Path, key: str) -> Columns:
    """The file's columns by name. `key` names the one that must be there, and holds bare items."""
    suffix = path.suffix.lower()
    try:
        if suffix == ".parquet":
            return _read_parquet(path)
        if suffix in (".csv", ".tsv"):
            return read_delimited(path, key)
        if suffix == ".txt":
            return {key: [line.strip() for _, line in lines_of(path, read_text(path))]}
        if suffix in (".json", ".jsonl"):
            return read_json(path, key)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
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
            return parquet.ParquetFile(file).read().to_pydict()
    except pyarrow.ArrowException as error:
        raise InputError(f"{path} is not a whole Parquet file ({brief(error)}).") from error
