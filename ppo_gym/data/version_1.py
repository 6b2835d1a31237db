"""The reading and splitting rules of data version 1, so that old runs resume with the same rows."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from ppo_gym.data.columns import normalized_name
from ppo_gym.data.layouts import Layout
from ppo_gym.errors import InputError

ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]


def sheet_rows(path: Path) -> list[Sequence[object]]:
    """Reads the first non-empty sheet, with the cell values that openpyxl gives."""
    try:
        import openpyxl
    except ImportError as error:
        raise InputError(f"This run read {path} with openpyxl: pip install openpyxl") from error
    with path.open("rb") as file:
        book = openpyxl.load_workbook(file, read_only=True, data_only=True)
        return list(next((x for x in book if any(map(any, x.values))), book.active).values)


def plain_layout(layout: Layout) -> Layout:
    """Restricts a layout to version 1, which appended only an instruction's input or context."""
    additions = [x for x in layout.additions if normalized_name(x) in ("input", "context")]
    return replace(layout, additions=tuple(additions[:1]), contexts=(), history=None, unshown=())


def split_prompts(
    order: np.ndarray, count: int, hashes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Holds out the first `count` prompts and their exact duplicates. Returns (train, eval)."""
    held, rest = order[:count], order[count:]
    is_repeat = np.isin(hashes[rest], hashes[held])
    return rest[~is_repeat], np.concatenate([held, rest[is_repeat]])
