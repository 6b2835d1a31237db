"""Reads JSON and JSON Lines, in the shapes in which datasets are published."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from ppo_gym import limits
from ppo_gym.data.columns import Columns, columns_of, same_name
from ppo_gym.data.packed import PackedColumn
from ppo_gym.data.text_files import TextFile
from ppo_gym.errors import InputError, excerpt

_LIST_START, _COMMA, _LIST_END = map(re.compile, (r"\s*\[\s*", r"\s*,\s*", r"\s*\]\s*\Z"))
# A list or an object on the first line, and another that begins on the next.
_VALUE_PER_LINE = re.compile(r"\s*[\[{].*[\]}][ \t]*\n\s*[\[{]")
# A list of texts or of rows. A list of messages is one prompt, so it may be a line of JSON Lines.
_LIST_OF_ROWS = re.compile(r'\s*\[\s*("|\{(?!\s*"(role|content)"))')


def read_json(file: TextFile, key: str) -> Columns:
    path = file.path
    if _is_json_lines(file):
        items = (_parse(path, line, number) for number, line in file.filled_lines())
        return columns_of(items, key, PackedColumn)
    text = file.read()
    with suppress(ValueError, RecursionError):  # parsing it whole says what is wrong
        return columns_of(_items_of_list(text), key, PackedColumn)
    data = _parse(path, text, first_line=1)
    if isinstance(data, list):
        return columns_of(data, key)
    if not isinstance(data, dict):
        raise InputError(f"{path} holds {excerpt(data)}. Make it a list of prompts or of rows.")

    lists = [value for value in data.values() if isinstance(value, list)]
    has_key = any(same_name(name, key) for name in data)
    if has_key and len(lists) == len(data):  # {"prompt": [...], "answer": [...]}
        return data
    if not has_key and len(lists) == 1:  # {"version": 1, "data": [...]}
        return columns_of(lists[0], key)
    return columns_of([data], key)  # a single row


def _items_of_list(text: str) -> Iterator[object]:
    """One at a time: all at once, they would take several times the memory of their text."""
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
    """The two formats are often saved under each other's suffix, so the content comes first."""
    path, text = file.path, "".join(islice(filter(str.strip, file), 3))
    if _VALUE_PER_LINE.match(text):
        return True
    return path.suffix.lower() == ".jsonl" and not _LIST_OF_ROWS.match(text)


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
    if text.count("[") + text.count("{") < limits.NESTING.most:  # too few to be worth a walk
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
