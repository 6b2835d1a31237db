"""Reads data files as people really save them. docs/your-own-task.md states the rules."""

import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ppo_gym.data.delimited_files import read_delimited, same_name
from ppo_gym.data.text_files import lines_of, read_text
from ppo_gym.errors import InputError, brief, excerpt

Columns = dict[str, Sequence[Any]]

DEEPEST_NESTING = 50


def columns_from(source: Any, key: str, name: str) -> Columns:
    """Of a file, a list, a dict of columns, a `datasets.Dataset` or a data frame."""
    if isinstance(source, str | os.PathLike):
        return read_columns(Path(os.path.expanduser(source)), key)
    names = getattr(source, "column_names", None)
    if isinstance(names, dict):
        raise InputError(f"{name} has the splits {', '.join(names)}. Pass one of them.")
    if names is not None and hasattr(source, "with_format") and hasattr(source, "__len__"):
        plain = source.with_format(None)
        return {column: plain[column] for column in names}  # read from disk row by row
    if hasattr(source, "columns") and hasattr(source, "to_dict"):
        cells = source.to_dict("list")  # where Parquet had lists, a data frame has arrays
        return {
            k: [x.tolist() if isinstance(x, np.ndarray) else x for x in cells[k]] for k in cells
        }
    if isinstance(source, Mapping) and all(isinstance(v, list | tuple) for v in source.values()):
        return dict(source)
    if isinstance(source, Mapping) or not isinstance(source, Iterable):
        raise InputError(f"{name} must be a list, a Dataset or a file, not {excerpt(source)}.")
    return columns_of(list(source), key)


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
            return _read_json(path, key)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    raise InputError(
        f"Cannot read {path}. Name a .txt, .jsonl, .json, .csv, .tsv or .parquet file."
    )


def columns_of(items: Sequence[Any], key: str) -> Columns:
    """Rows as columns. What a row lacks is None, and an item that is no dict goes under `key`."""
    rows = [item if isinstance(item, dict | Mapping) else {key: item} for item in items]
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: [row.get(name) for row in rows] for name in names}


def _read_json(path: Path, key: str) -> Columns:
    text = read_text(path)
    # The two formats are often saved under each other's name, so the content decides.
    is_lines = re.match(r"\s*[\[{].*[\]}][ \t]*\n\s*[\[{]", text) is not None
    is_document = re.match(r'\s*\[\s*("|\{(?!\s*"(role|content)"))', text) is not None
    if is_lines or (path.suffix.lower() == ".jsonl" and not is_document):
        return columns_of(
            [_parse(path, line, number) for number, line in lines_of(path, text)], key
        )
    data = _parse(path, text, 1)
    if isinstance(data, dict):
        lists = [value for value in data.values() if isinstance(value, list)]
        has_key = any(same_name(name, key) for name in data)
        if has_key and len(lists) == len(data):
            return data
        data = lists[0] if len(lists) == 1 and not has_key else [data]  # {"data": [...]}, or a row
    if not isinstance(data, list):
        raise InputError(f"{path} holds {excerpt(data)}. Make it a list of prompts or of rows.")
    return columns_of(data, key)


def _parse(path: Path, text: str, first_line: int) -> Any:
    try:
        data = json.loads(text)
        too_deep = text.count("[") + text.count("{") > DEEPEST_NESTING and _too_deep(data)
    except RecursionError:
        too_deep = True
    except ValueError as error:
        line = first_line + getattr(error, "lineno", 1) - 1
        raise InputError(
            f"Line {line} of {path} is not valid JSON ({getattr(error, 'msg', error)}). Fix it: a "
            ".jsonl file holds one value on each line, and a .json file one list."
        ) from error
    if too_deep:
        raise InputError(
            f"The JSON from line {first_line} of {path} is nested more than {DEEPEST_NESTING} "
            "deep. Flatten it."
        )
    return data


def _too_deep(data: Any) -> bool:
    level = [data]
    for _ in range(DEEPEST_NESTING + 1):
        containers = [item for item in level if type(item) in (dict, list)]
        level = [x for item in containers for x in (item.values() if type(item) is dict else item)]
    return bool(containers)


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
