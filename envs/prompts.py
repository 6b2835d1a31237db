"""The prompts of a text env: rows of data, in a fixed shuffled order, some held out."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ppo_gym.envs.registration import BUILT_IN_PROMPTS
from ppo_gym.errors import InputError, brief, excerpt


class Prompts:
    """Indexed by any number: `prompts[seed]` is row `shuffled[seed % n]`."""

    def __init__(self, rows: Sequence[Mapping[str, Any]], order: np.ndarray | None = None) -> None:
        self._rows = rows
        # The shuffle ignores the run's seed, so that all runs hold out the same prompts.
        self._order = np.random.default_rng(0).permutation(len(rows)) if order is None else order

    def __len__(self) -> int:
        return len(self._order)

    def __getitem__(self, number: int) -> Mapping[str, Any]:
        return self._rows[self._order[number % len(self)]]

    def split(self, held_out: float) -> tuple["Prompts", "Prompts"]:
        """Training and held-out prompts, given a share (below 1) or a count to hold out."""
        count = max(1, round(held_out * len(self))) if 0 < held_out < 1 else held_out
        if not (0 < count < len(self) and count == int(count)):
            raise InputError(
                f"Cannot hold out {held_out} of {len(self)} prompts. Set eval_prompts "
                "(--eval-prompts) to a share below 1, a smaller count or a file, or to 0 for none."
            )
        held, kept = np.split(self._order, [int(count)])
        return Prompts(self._rows, kept), Prompts(self._rows, held)


def load_prompts(source: Any) -> Prompts:
    """From a list of strings or of dicts with a "prompt", or from a .txt or .jsonl file."""
    is_file = isinstance(source, str | os.PathLike)
    items = _read(BUILT_IN_PROMPTS.get(str(source), Path(source))) if is_file else list(source)
    name = str(source) if is_file else "prompts"
    rows = [item if isinstance(item, Mapping) else {"prompt": item} for item in items]
    if not rows:
        raise InputError(f"{name} is empty. Give at least one prompt.")
    for number, row in enumerate(rows, 1):
        if not isinstance(row.get("prompt"), str):
            raise InputError(f'Row {number} of {name} has no "prompt" text: {excerpt(row)}.')
    return Prompts(rows)


def _read(path: Path) -> list[Any]:
    if path.suffix not in (".txt", ".jsonl"):
        raise InputError(f"Cannot read prompts from {path}. Name a .txt or .jsonl file.")
    try:
        lines = [line for line in path.read_text("utf-8-sig").split("\n") if line.strip()]
        return lines if path.suffix == ".txt" else [json.loads(line) for line in lines]
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {path} ({brief(error)}). Check the file.") from error
