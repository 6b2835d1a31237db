"""The prompts of a text env: rows of data, in a fixed shuffled order, some held out."""

import copy
import hashlib
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from ppo_gym.data import files
from ppo_gym.data.delimited_files import no_such_column, same_name
from ppo_gym.data.text_files import LONGEST_LINE
from ppo_gym.errors import InputError, excerpt

Prompt = str | list[dict[str, Any]]


class Prompts:
    """From a list, a dict of columns, a `datasets.Dataset`, a data frame or a file.

    Indexed by any number: `prompts[seed]` is row `shuffled[seed % n]`, as its prompt and a dict
    of the other columns.
    """

    def __init__(self, source: Any, column: str) -> None:
        self.name = str(source) if isinstance(source, str | os.PathLike) else "prompts"
        self._columns = files.columns_from(source, column, self.name)
        self._prompts = self._take_prompts(column)
        # The shuffle ignores the run's seed, so that all runs hold out the same prompts.
        self._order = np.random.default_rng(0).permutation(len(self._prompts))

    def __len__(self) -> int:
        return len(self._order)

    def __getitem__(self, number: int) -> tuple[Prompt, dict[str, Any]]:
        row = int(self._order[number % len(self)])
        return self._prompts[row], {name: values[row] for name, values in self._columns.items()}

    @property
    def column_names(self) -> list[str]:
        return list(self._columns)

    def split(self, held_out: float) -> tuple["Prompts", "Prompts"]:
        """Training and held-out prompts, given a share (below 1) or a count to hold out."""
        count = max(1, round(held_out * len(self))) if 0 < held_out < 1 else held_out
        if not (0 < count < len(self) and count == int(count)):
            raise InputError(
                f"Cannot hold out {held_out:g} of {len(self)} prompts. Set eval_prompts "
                "(--eval-prompts) to a share below 1, a smaller count or a file, or to 0 for none."
            )
        kept, held = copy.copy(self), copy.copy(self)
        held._order, kept._order = np.split(self._order, [int(count)])
        unseen = {str(self._prompts[row]) for row in held._order.tolist()}
        is_twin = np.array([str(prompt) in unseen for prompt in self._prompts])[kept._order]
        if is_twin.all():
            raise InputError(
                f"Every prompt of {self.name} equals one that would be held out. Set eval_prompts "
                "(--eval-prompts) to fewer, to a file, or to 0 for none."
            )
        # A repeat of a held-out prompt is held out too, or training would see it.
        held._order = np.concatenate([held._order, kept._order[is_twin]])
        kept._order = kept._order[~is_twin]
        return kept, held

    def fingerprint(self) -> str:
        """Changes if the prompts that come first do."""
        first = [self[number][0] for number in range(min(len(self), 1000))]
        return hashlib.sha256(ascii([len(self), first]).encode()).hexdigest()[:16]

    def _take_prompts(self, column: str) -> list[Prompt]:
        columns = self._columns
        if not any(map(len, columns.values())):
            raise InputError(f"{self.name} is empty. Give at least one prompt.")
        if len(set(map(len, columns.values()))) > 1:
            raise InputError(f"The columns of {self.name} differ in length. Make them equal.")
        found = [name for name in columns if same_name(name, column)]
        if not found:
            raise no_such_column(self.name, column, list(columns))
        name = column if column in columns else found[0]
        prompts = list(columns[name][:])
        if same_name(name, "prompt") or same_name(name, "prompts"):
            del columns[name]  # a reward gets it as `prompts`
        for number, prompt in enumerate(prompts, 1):
            if type(prompt) is not str or len(prompt) > LONGEST_LINE:
                check_prompt(prompt, f'Record {number} of {self.name}, under "{name}",')
        return prompts


def check_prompt(prompt: Any, where: str, noun: str = "A prompt") -> None:
    def is_message(message: Any) -> bool:
        keys = ("role", "content")
        return isinstance(message, Mapping) and all(isinstance(message.get(k), str) for k in keys)

    is_chat = isinstance(prompt, list) and bool(prompt) and all(map(is_message, prompt))
    if not is_chat and not isinstance(prompt, str):
        raise InputError(
            f"{where} has {excerpt(prompt)}. {noun} must be text, or a list of messages that "
            'each have a "role" and a text "content".'
        )
    length = sum(len(message["content"]) for message in prompt) if is_chat else len(prompt)
    if length > LONGEST_LINE:
        raise InputError(
            f"{where} has {length:,} characters, and the limit is {LONGEST_LINE:,}. Shorten it."
        )
