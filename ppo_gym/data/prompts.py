"""The prompts of a text env: rows of data, in a fixed shuffled order, some held out."""

import copy
import hashlib
import json
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import date
from functools import lru_cache, partial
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
    records_of,
    same_name,
)
from ppo_gym.data.options import DEFAULTS, ReadOptions
from ppo_gym.data.rows import Row, before_last_reply, read_table, row_of
from ppo_gym.data.sources import DataSource, source_name
from ppo_gym.data.unused_columns import check_shown, check_text_only
from ppo_gym.errors import InputError

_MOST_KINDS = 64
_KINDS = re.compile("task|source|type|kind|environment", re.IGNORECASE)  # in a column's name
_NO_KINDS = re.compile(r"(answer|label|solution|target|truth|(\b|_)id)s?$", re.IGNORECASE)
_PROMPTS_FINGERPRINTED = 1000
_PROMPTS_CHECKED = 1000
_CELLS_AT_ONCE = 1024


class Prompts:
    """A prompt dataset, from a list, a dict of columns, a `datasets.Dataset`, a data frame or a
    file.

    Any index is valid: `prompts[seed]` is row `shuffled[seed % n]`, as its prompt and a dict of the
    other columns. With `column="prompt"`, the prompt column is detected.
    """

    def __init__(
        self,
        source: DataSource,
        column: str,
        may_lack_prompt: bool = False,
        options: ReadOptions = DEFAULTS,
    ) -> None:
        self.name = source_name(source, "prompts")
        self.version = options.version
        named = {} if column == "prompt" else {"prompt": column}
        self._has_prompts = True
        try:
            self._columns, self._layout = read_table(source, "prompts", named, self.name, options)
        except MissingColumnError as error:
            if named or not may_lack_prompt or not any(error.found):
                raise
            self._has_prompts = False
            first_column = str(next(filter(None, error.found))).strip()
            named = {"prompt": first_column}  # only to find the header
            self._columns, self._layout = read_table(source, "prompts", named, self.name, options)
        self._prompts = self._extract_prompts()
        self._layout = replace(self._layout, prompt="prompt", completions=(), additions=())
        self._check_optional_columns()
        self._order = held_out.fixed_shuffle(len(self._prompts))
        self._digest: list[str] = []  # caches `rows_fingerprint`; subsets share the list

    def __len__(self) -> int:
        return len(self._order)

    def __getitem__(self, number: int) -> tuple[Prompt, dict[str, object]]:
        row, columns = self.row(number)
        return row.prompt, columns

    def row(self, number: int, as_chat: bool = False) -> tuple[Row, dict[str, object]]:
        """Returns the prompt with its system prompt and tools, and the columns for the reward."""
        index = int(self._order[number % len(self)])
        columns = {name: values[index] for name, values in self._columns.items()}
        cells = columns | {"prompt": self._prompts[index] if self._has_prompts else ""}
        as_chat &= self._is_derived
        return row_of(self._layout, cells, f"Record {index + 1} of {self.name}", as_chat), columns

    def in_pass(self, number: int, first: int) -> int:
        """For `row`, so that each pass over the prompts from `first` on has an order of its own."""
        passes = (number - first) // len(self)
        return (
            int(_order_of_pass(len(self), first, passes)[number % len(self)])
            if passes > 0
            else number
        )

    def task_columns(self) -> dict[str, set[str]]:
        """Those that sort the rows into a few kinds of task, each with its kinds."""
        found = {}
        for name, cells in self._columns.items():
            some = [cells[i] for i in self._order[:_CELLS_AT_ONCE].tolist()]
            if _NO_KINDS.search(str(name)) or not all(
                isinstance(x, str | int | None) for x in some
            ):
                continue
            kinds = set(map(str, some))
            repeats = len(kinds) <= len(some) / 2 or _KINDS.search(str(name))
            if 1 < len(kinds) <= _MOST_KINDS and repeats:
                found[name] = kinds
        return found

    def check_shown(self, taken: Collection[str]) -> None:
        """Refuses columns that belong in the prompt but would not reach the model, except those in
        `taken`."""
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
            mask = held_out.held_out_mask(self._keys(), count, self.name, "eval_prompts")
            is_held = mask[self._order]
            training, held = self._order[~is_held], self._order[is_held]
        return self._subset(training), self._subset(held)

    def without_copies(self, held: "Prompts") -> "Prompts":
        """Drops the prompts that are also in `held`."""
        if self.version == 1:
            return self
        is_copy = held_out.duplicate_mask(self._keys(), held._keys(), self.name, "eval_prompts")
        return self._subset(self._order[~is_copy[self._order]])

    def fingerprint(self) -> str:
        """A hash of the number of prompts and of the first ones in shuffled order."""
        first = [self._prompts[row] for row in self._order[:_PROMPTS_FINGERPRINTED].tolist()]
        return hashlib.sha256(ascii([len(self), first]).encode()).hexdigest()[:16]

    def rows_fingerprint(self) -> str:
        """A hash of every cell of the source. All subsets of one source have the same."""
        if not self._digest:
            columns = {normalized_name(name): cells for name, cells in self._columns.items()}
            digest = hashlib.sha256()
            for name, cells in [("", self._prompts), *sorted(columns.items(), key=lambda x: x[0])]:
                digest.update(ascii(name).encode())
                for start in range(0, len(cells), _CELLS_AT_ONCE):
                    part = list(cells[start : start + _CELLS_AT_ONCE])
                    digest.update(json.dumps(part, default=_json_default, skipkeys=True).encode())
            self._digest.append(digest.hexdigest()[:16])
        return self._digest[0]

    def _each_prompt(self) -> Iterator[Prompt]:
        """Yields the prompts of the whole source, in its original order."""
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

    def _extract_prompts(self) -> Sequence[object]:
        """Returns the validated prompt column, or builds it from other columns."""
        layout = self._layout
        self._is_derived = bool(layout.completions)
        column = layout.prompt or layout.completions[0]
        cells = self._columns[column]
        if not self._has_prompts:  # a dialogue writes them, so deduplicate by whole rows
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
        for number, record in enumerate(records_of(self._columns, layout.columns), 1):
            where = f"Record {number} of {self.name}"
            row = row_of(layout, record, where)
            prompt = before_last_reply(row.completions[0]) if row.completions else row.prompt
            if row.completions and not prompt:
                raise InputError(
                    f"{where} has nothing before its reply. Name the prompts with --prompt-column."
                )
            yield {"messages": prompt, "tools": row.tools} if row.tools else prompt

    def _check_optional_columns(self) -> None:
        """Validates system prompts, tools and template kwargs up front, not during training."""
        layout = replace(self._layout, prompt=None, completions=())
        for number, record in enumerate(records_of(self._columns, layout.columns), 1):
            row_of(self._layout, record | {"prompt": ""}, f"Record {number} of {self.name}")


@lru_cache(maxsize=2)
def _order_of_pass(count: int, first: int, number: int) -> np.ndarray:
    return np.random.default_rng([first, number]).permutation(count)


def _as_json(columns: Iterable[Sequence[object]]) -> Iterator[str]:
    rows = zip(*map(cells_of, columns), strict=True)
    return (json.dumps(row, default=_json_default, skipkeys=True) for row in rows)


def _json_default(cell: object) -> object:
    """A JSON value for a cell that is the same in every process, which a `repr` may not be."""
    if isinstance(cell, np.ndarray | np.generic):
        return cell.tolist()
    if isinstance(cell, set | frozenset):
        return sorted(map(str, cell))
    return str(cell) if isinstance(cell, Number | bytes | date) else type(cell).__name__
