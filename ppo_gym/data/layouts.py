"""Reads demonstrations and preferences, in the column layouts that TRL's trainers read."""

import os
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import takewhile
from numbers import Real
from typing import Any

import numpy as np

from ppo_gym.data import files
from ppo_gym.data.delimited_files import MissingColumnError
from ppo_gym.data.prompts import Prompt, check_prompt
from ppo_gym.errors import InputError, InputWarning

DEMONSTRATIONS = (("prompt", "completion"), ("messages",), ("conversations",), ("text",))
PREFERENCES = (("prompt", "chosen", "rejected"), ("chosen", "rejected"))
Layouts = tuple[tuple[str, ...], ...]

_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}


@dataclass(frozen=True)
class Row:
    """All of it is text, or all is messages. A demonstration has one completion; a pair has two."""

    prompt: Prompt
    completions: list[Prompt]
    where: str


def read_rows(source: Any, layouts: Layouts) -> list[Row]:
    """From a file, a list, a dict of columns, a `datasets.Dataset` or a data frame."""
    name = str(source) if isinstance(source, str | os.PathLike) else "the data"
    columns, found = _columns(source, layouts, name)
    layout = next((names for names in layouts if set(names) <= columns.keys()), None)
    if layout is None and found:
        wanted = "; or ".join(" and ".join(f'"{x}"' for x in names) for names in layouts)
        raise InputError(f"{name} needs the columns {wanted} (found: {found}). Rename yours.")
    cells = [list(columns[key][:]) for key in layout or ()]
    if not any(cells):
        raise InputError(f"{name} is empty. Give at least one row.")
    if len(set(map(len, cells))) > 1:
        raise InputError(f"The columns of {name} differ in length. Make them equal.")
    rows = [
        _row(dict(zip(layout or (), values, strict=True)), f"Record {number} of {name}")
        for number, values in enumerate(zip(*cells, strict=True), 1)
    ]
    if layout == ("prompt", "completion") and "label" in columns:
        message = f'Every row of {name} is learned, whatever its "label". Remove the bad ones.'
        warnings.warn(message, InputWarning, stacklevel=1)
    if same := [row for row in rows if row.completions[:1] == row.completions[1:]]:
        message = f"{len(same):,} pairs have the same chosen and rejected, and teach nothing."
        warnings.warn(f"{message} The first: {same[0].where}", InputWarning, stacklevel=1)
    return rows


def split(rows: list[Row], eval_data: Any, layouts: Layouts) -> tuple[list[Row], list[Row]]:
    """Training and held-out rows, given data of their own, or a share or count of `rows`."""
    if not isinstance(eval_data, Real | None):
        return rows, read_rows(eval_data, layouts)
    asked = float(eval_data or 0)
    count = round(asked * len(rows)) if asked < 1 else asked
    if asked < 0 or not (count < len(rows) and count == int(count)):
        raise InputError(
            f"Cannot hold out {asked:g} of {len(rows)} rows. Set eval_data (--eval-data) to a "
            "share below 1, a smaller count or a file, or to 0 for none."
        )
    # The shuffle ignores the run's seed, so that all runs hold out the same rows.
    held = set(np.random.default_rng(0).permutation(len(rows))[: int(count)].tolist())
    return [row for i, row in enumerate(rows) if i not in held], [rows[i] for i in sorted(held)]


def _columns(source: Any, layouts: Layouts, name: str) -> tuple[files.Columns, str]:
    """By lower-case name, and the names as they stand. A key finds a table's header line."""
    keys = [names[-1] for names in reversed(layouts)]
    for key in keys:
        try:
            columns = files.columns_from(source, key, name)
        except MissingColumnError as error:
            columns = dict.fromkeys(map(str, error.found), ())
        else:
            break
    return {str(k).strip().casefold(): v for k, v in columns.items()}, ", ".join(map(str, columns))


def _row(cells: dict[str, Any], where: str) -> Row:
    cells = {key: _as_messages(value) for key, value in cells.items()}
    if "prompt" in cells and cells["prompt"] in (None, []):
        del cells["prompt"]
    for key, value in cells.items():
        check_prompt(value, f'{where}, under "{key}",', "That")
    prompt, completions = cells.pop("prompt", ""), list(cells.values())
    if len(set(map(type, completions))) > 1:
        raise InputError(f"{where} has one completion as text and one as messages. Use one form.")
    if isinstance(completions[0], str):
        if isinstance(prompt, list):
            completions = [[{"role": "assistant", "content": text}] for text in completions]
        return Row(prompt, completions, where)
    if isinstance(prompt, str):  # the messages are whole conversations, or else replies to it
        is_reply = prompt and completions[0][0]["role"] == "assistant"
        prompt = [{"role": "user", "content": prompt}] if is_reply else []
    if not prompt and len(completions) == 2:
        turns = zip(*(messages[:-1] for messages in completions), strict=False)
        prompt = [ours for ours, _ in takewhile(lambda pair: pair[0] == pair[1], turns)]
        completions = [messages[len(prompt) :] for messages in completions]
    if not all(any(m["role"] == "assistant" for m in messages) for messages in completions):
        raise InputError(f'{where} has no message with the role "assistant". Add one to learn.')
    return Row(prompt, completions, where)


def _as_messages(value: Any) -> Any:
    """ShareGPT's `from` and `value` as `role` and `content`."""
    if not isinstance(value, list):
        return value
    return [
        {"role": _SHAREGPT_ROLES.get(str(turn["from"]), turn["from"]), "content": turn["value"]}
        if isinstance(turn, Mapping) and {"from", "value"} <= turn.keys()
        else turn
        for turn in value
    ]
