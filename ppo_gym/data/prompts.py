"""The prompts of a text env: rows of data, in a fixed shuffled order, some held out."""

import copy
import hashlib
import json
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import date
from functools import partial
from itertools import islice, repeat
from numbers import Number
from typing import cast

import numpy as np

from ppo_gym import limits
from ppo_gym.data import held_out, version_1
from ppo_gym.data.chat.messages import Prompt, as_messages, checked_prompt
from ppo_gym.data.columns import (
    MissingColumnError,
    PackedColumn,
    cells_of,
    normalized_name,
    same_name,
)
from ppo_gym.data.options import DEFAULTS, ReadOptions
from ppo_gym.data.rows import Row, before_last_reply, read_table, row_of
from ppo_gym.data.sources import DataSource, source_name
from ppo_gym.data.unused_columns import check_shown, check_text_only
from ppo_gym.errors import InputError

_PROMPTS_FINGERPRINTED = 1000
_PROMPTS_CHECKED = 1000
_CELLS_AT_ONCE = 1024


class Prompts:
    """From a list, a dict of columns, a `datasets.Dataset`, a data frame or a file.

    Indexed by any number: `prompts[seed]` is row `shuffled[seed % n]`, as its prompt and a dict
    of the other columns. The `column` "prompt" stands for that of any known layout.
    """

    def __init__(
        self,
        source: DataSource,
        column: str,
        may_lack_prompt: bool = False,
        options: ReadOptions = DEFAULTS,
    ) -> None:
        self.name, self.version = source_name(source, "prompts"), options.version
        named = {} if column == "prompt" else {"prompt": column}
        self._has_prompts = True
        try:
            self._columns, self._layout = read_table(source, "prompts", named, self.name, options)
        except MissingColumnError as error:
            if named or not may_lack_prompt or not any(error.found):
                raise
            named, self._has_prompts = (
                {"prompt": str(next(filter(None, error.found))).strip()},
                False,
            )
            self._columns, self._layout = read_table(source, "prompts", named, self.name, options)
        self._prompts = self._take_prompts()
        self._layout = replace(self._layout, prompt="prompt", completions=(), additions=())
        self._check_other_parts()
        self._order = held_out.fixed_shuffle(len(self._prompts))
        self._digest: list[str] = []  # of the rows, once it is known; subsets share the list

    def __len__(self) -> int:
        return len(self._order)

    def __getitem__(self, number: int) -> tuple[Prompt, dict[str, object]]:
        row, columns = self.row(number)
        return row.prompt, columns

    def row(self, number: int, as_chat: bool = False) -> tuple[Row, dict[str, object]]:
        """The prompt with its system prompt and tools, and the columns for a reward."""
        index = int(self._order[number % len(self)])
        columns = {name: values[index] for name, values in self._columns.items()}
        cells = columns | {"prompt": self._prompts[index] if self._has_prompts else ""}
        as_chat &= self._is_derived
        return row_of(self._layout, cells, f"Record {index + 1} of {self.name}", as_chat), columns

    def check_shown(self, taken: Collection[str]) -> None:
        """Refuses a part of a prompt that the model would not read, unless it is among `taken`."""
        for number, prompt in enumerate(islice(self._each_prompt(), _PROMPTS_CHECKED), 1):
            check_text_only([prompt], f"Record {number} of {self.name}")
        for column in self._layout.unshown:
            if column not in taken:
                way_out = "If only the reward needs it, make it one of the reward's parameters."
                check_shown(column, self._columns[column], self._texts(), self.name, way_out)

    @property
    def column_names(self) -> list[str]:
        return list(self._columns)

    def split(self, asked: float) -> tuple["Prompts", "Prompts"]:
        """Training and held-out prompts, given a share (below 1) or a count to hold out."""
        count = held_out.held_out_count(
            asked, len(self), at_least=1, noun="prompts", setting="eval_prompts"
        )
        if self.version == 1:
            hashes = held_out.hashes(map(str, cells_of(self._prompts)))
            training, held = version_1.split_prompts(self._order, count, hashes)
        else:
            is_held = held_out.choose(self._keys(), count, self.name, "eval_prompts")[self._order]
            training, held = self._order[~is_held], self._order[is_held]
        return self._subset(training), self._subset(held)

    def without_copies(self, held: "Prompts") -> "Prompts":
        if self.version == 1:
            return self
        is_copy = held_out.copies(self._keys(), held._keys(), self.name, "eval_prompts")
        return self._subset(self._order[~is_copy[self._order]])

    def fingerprint(self) -> str:
        """Changes if the prompts that come first do."""
        first = [self._prompts[row] for row in self._order[:_PROMPTS_FINGERPRINTED].tolist()]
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

    def _each_prompt(self) -> Iterator[Prompt]:
        """Of all the rows, in the source's order."""
        for cell in cells_of(self._prompts):
            if isinstance(cell, Mapping) and "messages" in cell:
                cell = cell["messages"]
            is_text = isinstance(cell, str) and not (self._has_prompts and "[" in cell[:8])
            yield cast(str, cell) if is_text else checked_prompt(cell, self.name)

    def _texts(self) -> Iterator[list[str]]:
        system = self._layout.system
        systems = cells_of(self._columns[system]) if system else repeat("")
        for own, prompt in zip(systems, self._each_prompt(), strict=False):
            yield [str(own), *(message["content"] for message in as_messages(prompt, "user"))]

    def _keys(self) -> held_out.Keys:
        whole_rows = partial(_as_json, [self._prompts, *self._columns.values()])
        return held_out.Keys(map(held_out.question_key, self._each_prompt()), whole_rows)

    def _subset(self, rows: np.ndarray) -> "Prompts":
        subset = copy.copy(self)
        subset._order = rows
        return subset

    def _take_prompts(self) -> Sequence[object]:
        layout = self._layout
        self._is_derived = bool(layout.completions)
        column = layout.prompt or layout.completions[0]
        cells = self._columns[column]
        if not self._has_prompts:  # a dialogue makes them. Whole rows then tell what is a repeat
            return PackedColumn(_as_json(self._columns.values()))
        if layout.completions or layout.additions or isinstance(cells[0], dict):
            return PackedColumn(self._derived_prompts())
        if same_name(column, "prompt") or same_name(column, "prompts"):
            del self._columns[column]  # a reward gets it as `prompts`
        for number, cell in enumerate(cells_of(cells), 1):
            # Short text is skipped, so that a million prompts do not each format a message.
            if type(cell) is not str or len(cell) > limits.LINE.most or "[" in cell[:8]:
                checked_prompt(cell, f'Record {number} of {self.name}, under "{column}",')
        return cells

    def _derived_prompts(self) -> Iterator[object]:
        layout = replace(self._layout, system=None, tools=None, options=None)
        records = zip(*(cells_of(self._columns[key]) for key in layout.columns), strict=True)
        for number, cells in enumerate(records, 1):
            where = f"Record {number} of {self.name}"
            row = row_of(layout, dict(zip(layout.columns, cells, strict=True)), where)
            prompt = before_last_reply(row.completions[0]) if row.completions else row.prompt
            if row.completions and not prompt:
                raise InputError(
                    f"{where} has nothing before its reply. Name the prompts with --prompt-column."
                )
            yield {"messages": prompt, "tools": row.tools} if row.tools else prompt

    def _check_other_parts(self) -> None:
        """Now, and not when a row's turn comes."""
        layout = replace(self._layout, prompt=None, completions=())
        records = zip(*(cells_of(self._columns[key]) for key in layout.columns), strict=True)
        for number, cells in enumerate(records, 1):
            own = dict(zip(layout.columns, cells, strict=True)) | {"prompt": ""}
            row_of(self._layout, own, f"Record {number} of {self.name}")


def _as_json(columns: Iterable[Sequence[object]]) -> Iterator[str]:
    rows = zip(*map(cells_of, columns), strict=True)
    return (json.dumps(row, default=_stand_in, skipkeys=True) for row in rows)


def _stand_in(cell: object) -> object:
    """For a cell that JSON cannot hold. The text of other objects may differ between processes."""
    if isinstance(cell, np.ndarray | np.generic):
        return cell.tolist()
    if isinstance(cell, set | frozenset):
        return sorted(map(str, cell))
    return str(cell) if isinstance(cell, Number | bytes | date) else type(cell).__name__
