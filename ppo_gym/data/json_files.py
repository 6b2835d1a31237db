"""Reads JSON and JSON Lines, in the shapes in which datasets are published."""

import json
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

from ppo_gym import limits
from ppo_gym.data.columns import Columns, PackedColumn, columns_of, normalized_name
from ppo_gym.data.layouts import is_shown_to_model
from ppo_gym.data.options import ReadOptions
from ppo_gym.data.text_files import TextFile
from ppo_gym.errors import InputError, InputWarning, excerpt

_LIST_START, _COMMA, _LIST_END = map(re.compile, (r"\s*\[\s*", r"\s*,\s*", r"\s*\]\s*\Z"))
# A list or an object on the first line, and another that begins on the next.
_VALUE_PER_LINE = re.compile(r"\s*[\[{].*[\]}][ \t]*\n\s*[\[{]")
# A list of texts or of rows. A list of messages is one prompt, so it may be a line of JSON Lines.
_LIST_OF_ROWS = re.compile(r'\s*\[\s*("|\{(?!\s*"(role|content|from)"))')
_ROW_LIST_KEYS = ("data", "rows", "records", "items", "examples", "instances", "samples", "train")


def read_json(file: TextFile, keys: Sequence[str], options: ReadOptions) -> Columns:
    path, key = file.path, keys[0]
    if _is_json_lines(file):
        items = (_parse(path, line, number) for number, line in file.filled_lines())
        return columns_of(items, key, PackedColumn)
    text = file.read()
    with suppress(ValueError, RecursionError):  # the full parse below reports the error
        return columns_of(_items_of_list(text), key, PackedColumn)
    data = _parse(path, text, first_line=1)
    if isinstance(data, list):
        return columns_of(data, key)
    if not isinstance(data, dict):
        raise InputError(f"{path} holds {excerpt(data)}. Make it a list of prompts or of rows.")
    columns = _from_object(data, keys, path)
    if options.version == 1:
        return columns
    # A top-level system prompt or context applies to every row.
    rows = max(map(len, columns.values()), default=0)
    texts = {x: cell for x, cell in data.items() if isinstance(cell, str) and is_shown_to_model(x)}
    return columns | {name: [cell] * rows for name, cell in texts.items() if name not in columns}


def _from_object(data: dict[str, object], keys: Sequence[str], path: Path) -> Columns:
    """Reads a top-level object: a dict of columns, a list of rows with metadata, or one row."""
    lists = {name: x for name, x in data.items() if isinstance(x, list) and not _is_chat(x)}
    known = set(map(normalized_name, keys))
    has_key = any(normalized_name(name) in known for name in data)
    if has_key and len(lists) == len(data):  # {"prompt": [...], "answer": [...]}
        return dict(lists)
    if len(lists) == 1:
        [(name, items)] = lists.items()
        is_named = normalized_name(name) in {*_ROW_LIST_KEYS, *known, *(f"{x}s" for x in known)}
        has_rows = all(isinstance(item, dict) for item in items)
        if is_named or (has_rows and not has_key):  # {"version": 1, "data": [...]}
            return columns_of(items, keys[0])
        if len(data) == 1:
            message = f'The list "{name}" in {path} was taken as the column "{keys[0]}".'
            warnings.warn(message, InputWarning, stacklevel=1)
            return columns_of(items, keys[0])
    return columns_of([data], keys[0])


def _is_chat(items: list[object]) -> bool:
    return any(isinstance(item, dict) and ("role" in item or "from" in item) for item in items[:1])


def _items_of_list(text: str) -> Iterator[object]:
    """Parses a JSON list item by item. All at once would take several times the text's memory."""
    decoder, between = json.JSONDecoder(), _LIST_START.match(text)
    while between:
        item, end = decoder.raw_decode(text, between.end())
        if _is_too_deep([item], text[between.end() : end]):
            break
        yield item
        if _LIST_END.match(text, end):
            return
        between = _COMMA.match(text, end)
    raise ValueError("no plain list")


def _is_json_lines(file: TextFile) -> bool:
    """Decides by content first, because .json and .jsonl are often used for each other."""
    text = "".join(islice(filter(str.strip, file), 3))
    if _VALUE_PER_LINE.match(text):
        return True
    return file.suffix != ".json" and not _LIST_OF_ROWS.match(text)


def _parse(path: Path, text: str, first_line: int) -> object:
    try:
        data = json.loads(text)
    except RecursionError:
        raise _too_deep(path, first_line) from None
    except json.JSONDecodeError as error:
        raise _invalid(path, first_line + error.lineno - 1, error.msg) from error
    except ValueError as error:  # a number with more digits than Python converts
        raise _invalid(path, first_line, str(error)) from error
    if _is_too_deep(data, text):
        raise _too_deep(path, first_line)
    return data


def _is_too_deep(data: object, text: str) -> bool:
    if text.count("[") + text.count("{") < limits.NESTING.most:  # too few brackets to be too deep
        return False
    level = [data]
    for _ in range(limits.NESTING.most):
        children: list[object] = []
        for item in level:
            if isinstance(item, dict):
                children.extend(item.values())
            elif isinstance(item, list):
                children.extend(item)
        level = children
    return any(isinstance(item, dict | list) for item in level)


def _invalid(path: Path, line: int, cause: str) -> InputError:
    return InputError(
        f"Line {line} of {path} is not valid JSON ({cause}). Fix it: a .jsonl file holds one "
        "value on each line, and a .json file one list."
    )


def _too_deep(path: Path, line: int) -> InputError:
    return InputError(
        f"The JSON from line {line} of {path} is nested more than {limits.NESTING.most} deep. "
        "Flatten it."
    )
