"""The prompts of a text env: rows of data, in a fixed shuffled order, some held out."""

import copy
import hashlib
from typing import cast

import numpy as np

from ppo_gym.data.columns import check_equal_lengths, no_such_column, same_name
from ppo_gym.data.held_out import fixed_shuffle, held_out_count
from ppo_gym.data.messages import Prompt, checked_prompt
from ppo_gym.data.sources import DataSource, columns_from, source_name
from ppo_gym.data.text_files import LONGEST_LINE
from ppo_gym.errors import InputError

_PROMPTS_FINGERPRINTED = 1000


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
        held_texts = {str(self._prompts[row]) for row in held.tolist()}
        is_repeat = np.array([str(prompt) in held_texts for prompt in self._prompts])[rest]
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

    def _take_prompts(self, column: str) -> list[Prompt]:
        cells = list(self._columns[column][:])  # a Dataset reads a slice much faster than rows
        if same_name(column, "prompt") or same_name(column, "prompts"):
            del self._columns[column]  # a reward gets it as `prompts`
        for number, cell in enumerate(cells, 1):
            # Short text is skipped, so that a million prompts do not each format a message.
            if type(cell) is not str or len(cell) > LONGEST_LINE:
                checked_prompt(cell, f'Record {number} of {self.name}, under "{column}",')
        return cast(list[Prompt], cells)
