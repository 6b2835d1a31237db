"""The prompts of a text env: rows of data, in a fixed shuffled order, some held out."""

import copy
import hashlib
import json
from collections.abc import Sequence
from datetime import date
from numbers import Number
from typing import cast

import numpy as np

from ppo_gym import limits
from ppo_gym.data.columns import (
    cells_of,
    check_equal_lengths,
    no_such_column,
    normalized_name,
    same_name,
)
from ppo_gym.data.held_out import fixed_shuffle, held_out_count
from ppo_gym.data.messages import Prompt, checked_prompt
from ppo_gym.data.sources import DataSource, columns_from, source_name
from ppo_gym.errors import InputError

_PROMPTS_FINGERPRINTED = 1000
_CELLS_AT_ONCE = 1024


class Prompts:
    """From a list, a dict of columns, a `datasets.Dataset`, a data frame or a file.

    Indexed by any number: `prompts[seed]` is row `shuffled[seed % n]`, as its prompt and a dict
    of the other columns.
    """

    def __init__(self, source: DataSource, column: str) -> None:
        self.name = source_name(source, "prompts")
        self._columns = columns_from(source, column, self.name)
        self._prompts = self._take_prompts(self._find_column(column))
        self._order = fixed_shuffle(len(self._prompts))
        self._digest: list[str] = []  # of the rows, once it is known; subsets share the list

    def __len__(self) -> int:
        return len(self._order)

    def __getitem__(self, number: int) -> tuple[Prompt, dict[str, object]]:
        row = int(self._order[number % len(self)])
        return self._prompts[row], {name: values[row] for name, values in self._columns.items()}

    @property
    def column_names(self) -> list[str]:
        return list(self._columns)

    def split(self, held_out: float) -> tuple["Prompts", "Prompts"]:
        """Training and held-out prompts, given a share (below 1) or a count to hold out."""
        count = held_out_count(
            held_out, len(self), at_least=1, noun="prompts", setting="eval_prompts"
        )
        held, rest = self._order[:count], self._order[count:]
        # A repeat of a held-out prompt is held out too, or training would see it.
        hashes = np.fromiter(map(hash, map(str, cells_of(self._prompts))), np.int64)
        is_repeat = np.isin(hashes[rest], hashes[held])
        if is_repeat.all():
            raise InputError(
                f"Every prompt of {self.name} equals one that would be held out. Set eval_prompts "
                "(--eval-prompts) to fewer, to a file, or to 0 for none."
            )
        return self._subset(rest[~is_repeat]), self._subset(np.concatenate([held, rest[is_repeat]]))

    def fingerprint(self) -> str:
        """Changes if the prompts that come first do."""
        first = [self[number][0] for number in range(min(len(self), _PROMPTS_FINGERPRINTED))]
        return hashlib.sha256(ascii([len(self), first]).encode()).hexdigest()[:16]

    def rows_fingerprint(self) -> str:
        """Changes if any cell of the source does. Held-out prompts have that of all the rows."""
        if not self._digest:
            columns = {normalized_name(name): cells for name, cells in self._columns.items()}
            digest = hashlib.sha256()
            for name, cells in [("", self._prompts), *sorted(columns.items(), key=lambda x: x[0])]:
                digest.update(ascii(name).encode())
                for start in range(0, len(cells), _CELLS_AT_ONCE):
                    part = list(cells[start : start + _CELLS_AT_ONCE])
                    digest.update(json.dumps(part, default=_stand_in, skipkeys=True).encode())
            self._digest.append(digest.hexdigest()[:16])
        return self._digest[0]

    def _subset(self, rows: np.ndarray) -> "Prompts":
        subset = copy.copy(self)
        subset._order = rows
        return subset

    def _find_column(self, wanted: str) -> str:
        """The prompt column's name, as the data spells it."""
        columns = list(self._columns.values())
        if not any(map(len, columns)):
            raise InputError(f"{self.name} is empty. Give at least one prompt.")
        check_equal_lengths(columns, self.name)
        if wanted in self._columns:
            return wanted
        for name in self._columns:
            if same_name(name, wanted):
                return name
        raise no_such_column(self.name, wanted, self.column_names)

    def _take_prompts(self, column: str) -> Sequence[Prompt]:
        cells = self._columns[column]
        if same_name(column, "prompt") or same_name(column, "prompts"):
            del self._columns[column]  # a reward gets it as `prompts`
        for number, cell in enumerate(cells_of(cells), 1):
            # Short text is skipped, so that a million prompts do not each format a message.
            if type(cell) is not str or len(cell) > limits.LINE.most:
                checked_prompt(cell, f'Record {number} of {self.name}, under "{column}",')
        return cast(Sequence[Prompt], cells)


def _stand_in(cell: object) -> object:
    """For a cell that JSON cannot hold. The text of other objects may differ between processes."""
    if isinstance(cell, np.ndarray | np.generic):
        return cell.tolist()
    if isinstance(cell, set | frozenset):
        return sorted(map(str, cell))
    return str(cell) if isinstance(cell, Number | bytes | date) else type(cell).__name__
