"""Reads demonstrations and preferences, in the column layouts that TRL's trainers read."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import cast

from ppo_gym.data.columns import Columns, MissingColumnError, check_equal_lengths, normalized_name
from ppo_gym.data.held_out import fixed_shuffle, held_out_count
from ppo_gym.data.messages import Messages, Prompt, as_messages, checked_prompt
from ppo_gym.data.sources import DataSource, columns_from, source_name
from ppo_gym.errors import InputError, InputWarning

Layout = tuple[str, ...]  # column names
Layouts = tuple[Layout, ...]  # the first that the data has is taken

DEMONSTRATIONS: Layouts = (("prompt", "completion"), ("messages",), ("conversations",), ("text",))
PREFERENCES: Layouts = (("prompt", "chosen", "rejected"), ("chosen", "rejected"))

_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}


@dataclass(frozen=True)
class Row:
    """All of it is text, or all is messages. A demonstration has one completion; a pair has two."""

    prompt: Prompt
    completions: list[Prompt]
    where: str


def read_rows(source: DataSource, layouts: Layouts) -> list[Row]:
    """From a file, a list, a dict of columns, a `datasets.Dataset` or a data frame."""
    name = source_name(source, "the data")
    as_spelled = _read_columns(source, layouts, name)
    layout = _find_layout(as_spelled, layouts, name)
    columns = {normalized_name(key): values for key, values in as_spelled.items()}
    cells = [list(columns[key][:]) for key in layout]
    if not any(cells):
        raise InputError(f"{name} is empty. Give at least one row.")
    check_equal_lengths(cells, name)
    rows = [
        _row(dict(zip(layout, values, strict=True)), f"Record {number} of {name}")
        for number, values in enumerate(zip(*cells, strict=True), 1)
    ]
    if layout == ("prompt", "completion") and "label" in columns:
        message = f'Every row of {name} is learned, whatever its "label". Remove the bad ones.'
        warnings.warn(message, InputWarning, stacklevel=1)
    if ties := [row for row in rows if _is_tie(row)]:
        message = f"{len(ties):,} pairs have the same chosen and rejected, and teach nothing."
        warnings.warn(f"{message} The first: {ties[0].where}", InputWarning, stacklevel=1)
    return rows


def split(
    rows: list[Row], eval_data: DataSource | float | None, layouts: Layouts
) -> tuple[list[Row], list[Row]]:
    """Training and held-out rows, given data of their own, or a share or count of `rows`."""
    if not isinstance(eval_data, int | float | Real | None):
        return rows, read_rows(eval_data, layouts)
    asked = float(eval_data or 0)
    count = held_out_count(asked, len(rows), at_least=0, noun="rows", setting="eval_data")
    held = set(fixed_shuffle(len(rows))[:count].tolist())
    training = [row for i, row in enumerate(rows) if i not in held]
    return training, [rows[i] for i in sorted(held)]


def _read_columns(source: DataSource, layouts: Layouts, name: str) -> Columns:
    """A table's header line is found by a column's name, so one of each layout is tried."""
    names_only: Columns = {}
    for layout in reversed(layouts):
        try:
            return columns_from(source, layout[-1], name)
        except MissingColumnError as error:
            names_only = dict.fromkeys(map(str, error.found), ())
    return names_only


def _find_layout(columns: Columns, layouts: Layouts, name: str) -> Layout:
    """The first that `columns` has. It is empty if the data has no columns at all."""
    present = set(map(normalized_name, columns))
    for layout in layouts:
        if present.issuperset(layout):
            return layout
    if found := ", ".join(map(str, columns)):
        wanted = "; or ".join(" and ".join(f'"{key}"' for key in layout) for layout in layouts)
        raise InputError(f"{name} needs the columns {wanted} (found: {found}). Rename yours.")
    return ()


def _row(cells: dict[str, object], where: str) -> Row:
    if cells.get("prompt", "") in (None, []):
        del cells["prompt"]
    parts = {
        key: checked_prompt(_from_sharegpt(cell), f'{where}, under "{key}",', "That")
        for key, cell in cells.items()
    }
    prompt = parts.pop("prompt", "")
    completions = list(parts.values())
    if len(set(map(type, completions))) > 1:
        raise InputError(f"{where} has one completion as text and one as messages. Use one form.")
    if not isinstance(completions[0], str):
        return _chat_row(prompt, cast(list[Messages], completions), where)
    if isinstance(prompt, list):
        completions = [as_messages(text, "assistant") for text in completions]
    return Row(prompt, completions, where)


def _chat_row(prompt: Prompt, completions: list[Messages], where: str) -> Row:
    if isinstance(prompt, str):
        # The completions either reply to this text, or are whole conversations that repeat it.
        if prompt and completions[0][0]["role"] == "assistant":
            prompt = as_messages(prompt, "user")
        else:
            prompt = []
    if not prompt and len(completions) == 2:
        prompt = _shared_turns(*completions)
        completions = [messages[len(prompt) :] for messages in completions]
    for messages in completions:
        if not any(message["role"] == "assistant" for message in messages):
            raise InputError(f'{where} has no message with the role "assistant". Add one to learn.')
    return Row(prompt, list(completions), where)


def _shared_turns(chosen: Messages, rejected: Messages) -> Messages:
    """The implicit prompt of a pair: what both begin with, short of their last messages."""
    shared = []
    for first, second in zip(chosen[:-1], rejected[:-1], strict=False):
        if first != second:
            break
        shared.append(first)
    return shared


def _from_sharegpt(cell: object) -> object:
    """ShareGPT's `from` and `value` as `role` and `content`."""
    if not isinstance(cell, list):
        return cell
    messages = []
    for turn in cell:
        if isinstance(turn, Mapping) and "from" in turn and "value" in turn:
            role = _SHAREGPT_ROLES.get(str(turn["from"]), turn["from"])
            turn = {"role": role, "content": turn["value"]}
        messages.append(turn)
    return messages


def _is_tie(row: Row) -> bool:
    return len(row.completions) == 2 and row.completions[0] == row.completions[1]
