"""Reads data files as people really save them. docs/your-own-task.md states the rules."""

import codecs
import csv
import io
import json
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from ppo_gym.errors import InputError, InputWarning, brief, excerpt

Columns = dict[str, Sequence[Any]]

LONGEST_LINE = 1_000_000  # characters
DEEPEST_NESTING = 50
_MOST_TITLE_ROWS = 20
_DELIMITERS = ",;\t|"
_BOMS = {  # UTF-32's begin with UTF-16's, so they come first
    (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE): "utf-32",
    (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE): "utf-16",
    (codecs.BOM_UTF8,): "utf-8-sig",
}


def read_columns(path: Path, key: str) -> Columns:
    """The file's columns by name. `key` names the one that must be there, and holds bare items."""
    suffix = path.suffix.lower()
    try:
        if suffix == ".parquet":
            return _read_parquet(path)
        if suffix in (".csv", ".tsv"):
            return _read_delimited(path, key)
        if suffix == ".txt":
            return {key: [line.strip() for _, line in _lines(path, _read_text(path))]}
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


def same_name(name: object, other: str) -> bool:
    return str(name).strip().casefold() == other.strip().casefold()


def no_such_column(source: object, key: str, found: Sequence[object]) -> InputError:
    names = ", ".join(excerpt(str(name), 40)[1:-1] for name in found[:12])
    return InputError(
        f'{source} has no "{key}" column (found: {names}). Name one with --prompt-column.'
    )


def _read_text(path: Path) -> str:
    data = path.read_bytes()
    encoding = _encoding_of(path, data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"Line {line} of {path} is not valid {encoding} like the rest. Save it as UTF-8."
        ) from error
    if "\0" in text:
        raise InputError(f"{path} is not a text file. Save it as UTF-8 text.")
    if encoding == "cp1252":
        message = f"{path} is not UTF-8, so it was read as Windows-1252."
        warnings.warn(message, InputWarning, stacklevel=1)
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    return text.replace("\n\ufeff", "\n").removesuffix("\x1a")  # joined files; DOS's end mark


def _encoding_of(path: Path, data: bytes) -> str:
    for marks, encoding in _BOMS.items():
        if data.startswith(marks):
            return encoding
    start = data[:4096]
    if start.count(0) > len(start) // 4 and start[::2].count(0) != start[1::2].count(0):
        return "utf-16-be" if start[::2].count(0) > start[1::2].count(0) else "utf-16-le"
    try:
        data.decode()
    except UnicodeDecodeError:
        # Some valid UTF-8 beyond ASCII means a damaged UTF-8 file, which another encoding garbles.
        return "cp1252" if data.decode(errors="ignore").isascii() else "utf-8"
    return "utf-8"


def _lines(path: Path, text: str) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, with their numbers."""
    for number, line in enumerate(text.split("\n"), 1):
        if len(line) > LONGEST_LINE:
            raise InputError(
                f"Line {number} of {path} has {len(line):,} characters, and the limit is "
                f"{LONGEST_LINE:,}. Put one prompt on each line."
            )
        if line and not line.isspace():
            yield number, line


def _read_json(path: Path, key: str) -> Columns:
    text = _read_text(path)
    is_lines = path.suffix.lower() == ".jsonl" or re.match(r"\s*\{.*\}[ \t]*\n\s*\{", text)
    if is_lines:
        return columns_of([_parse(path, line, number) for number, line in _lines(path, text)], key)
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


def _read_delimited(path: Path, key: str) -> Columns:
    text = _read_text(path)
    if not sum(1 for _ in _lines(path, text)):
        return {}
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_LINE))
    delimiter, titles, header = _find_header(path, text, key)
    names = [name.strip() for name in header]
    if len(named := [name.casefold() for name in names if name]) > len(set(named)):
        raise InputError(f"{path} has two columns of one name ({', '.join(names)}). Rename one.")
    lines = io.StringIO(text)
    reader = csv.reader(islice(lines, titles, None), delimiter=delimiter, strict=True)
    at = next(i for i, name in enumerate(names) if same_name(name, key))
    columns: list[list[str]] = [[] for _ in names]
    try:
        for row in reader:
            if row == header or not "".join(row).strip():  # joined files repeat their header
                continue
            if len(row) != len(names) or not row[at].strip():
                row = _mend(row, names, at, f"Line {titles + reader.line_num} of {path}")
            for column, cell in zip(columns, row, strict=True):
                column.append(cell)
    except csv.Error as error:
        raise InputError(
            f"{path} cannot be read at line {titles + reader.line_num} ({error}). Close every "
            'quote, and write a quote inside a cell as "".'
        ) from error
    return {name: column for name, column in zip(names, columns, strict=True) if name}


def _find_header(path: Path, text: str, key: str) -> tuple[str, int, list[str]]:
    """The delimiter, the number of lines above the header, and the header: the widest row near
    the top with a cell called `key`."""
    usual = "\t" if path.suffix.lower() == ".tsv" else ","
    candidates = [
        (delimiter, number - 1, next(csv.reader([line], delimiter=delimiter)))
        for number, line in islice(_lines(path, text), _MOST_TITLE_ROWS)
        for delimiter in dict.fromkeys(usual + _DELIMITERS)
    ]
    headers = [found for found in candidates if any(same_name(cell, key) for cell in found[2])]
    if not headers:
        likely = max(candidates, key=lambda found: sum(len(cell) < 20 for cell in found[2] if cell))
        raise no_such_column(path, key, likely[2])
    return max((found for found in headers if found[1] == headers[0][1]), key=lambda f: len(f[2]))


def _mend(row: list[str], names: list[str], at: int, where: str) -> list[str]:
    """A row with as many cells as the header, where only empty ones are missing or spare."""
    if "".join(row[len(names) :]).strip():
        raise InputError(
            f"{where} has {len(row)} cells, and the header has {len(names)}. Put quotes around a "
            "cell that contains the delimiter."
        )
    if "".join(names[len(row) :]):
        raise InputError(
            f"{where} has {len(row)} cells, and the header has {len(names)}: {excerpt(row)}. "
            "Complete the row, or remove it."
        )
    if not row[at].strip():
        raise InputError(f'{where} has nothing under "{names[at]}". Fill it in, or remove the row.')
    return (row + [""] * len(names))[: len(names)]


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
