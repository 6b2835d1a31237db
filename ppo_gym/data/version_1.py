"""How data was read and split for runs of data version 1, which resume with the rows they had."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from ppo_gym.data.columns import normalized_name
from ppo_gym.data.layouts import Layout
from ppo_gym.errors import InputError

ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]


def sheet_rows(path: Path) -> list[Sequence[object]]:
    """Of the first sheet that is not empty, with the cells as openpyxl gives them."""
    try:
        import openpyxl
    except ImportError as error:
        raise InputError(f"This run read {path} with openpyxl: pip install openpyxl") from error
    with path.open("rb") as file:
        book = openpyxl.load_workbook(file, read_only=True, data_only=True)
        return list(next((x for x in book if any(map(any, x.values))), book.active).values)


def plain_layout(layout: Layout) -> Layout:
    """Only an instruction's input, or else its context, was joined to a prompt."""
    additions = [x for x in layout.additions if normalized_name(x) in ("input", "context")]
    return replace(layout, additions=tuple(additions[:1]), contexts=(), history=None, unshown=())


def split_prompts(
    order: np.ndarray, count: int, hashes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The first `count` prompts were held out, and then their exact repeats."""
    held, rest = order[:count], order[count:]
    is_repeat = np.isin(hashes[rest], hashes[held])
    return rest[~is_repeat], np.concatenate([held, rest[is_repeat]])
