"""One record of any layout as a prompt and its completions, and a whole table of them."""

import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice, takewhile
from numbers import Real
from typing import cast

from ppo_gym.data.columns import (
    Columns,
    MissingColumnError,
    cells_of,
    check_equal_lengths,
    normalized_name,
    shown_names,
)
from ppo_gym.data.held_out import fixed_shuffle, held_out_count
from ppo_gym.data.layouts import Kind, Layout, find_layout, key_columns
from ppo_gym.data.messages import (
    Conversation,
    Messages,
    Prompt,
    Tools,
    as_messages,
    checked_options,
    checked_prompt,
    checked_text,
    checked_tools,
    with_system,
)
from ppo_gym.data.sources import DataSource, columns_from, source_name
from ppo_gym.errors import InputError, InputWarning

_HH_TURN = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant): ?")  # in Anthropic's hh-rlhf
_ROWS_SAMPLED = 1000
_OTHER_PARTS = {"system": checked_text, "tools": checked_tools, "options": checked_options}


@dataclass(frozen=True)
class Row:
    """All of it is text, or all is messages. A demonstration has one completion; a pair has two."""

    prompt: Prompt
    completions: list[Prompt]
    where: str
    system: str | None = None
    tools: Tools | None = None
    options: Mapping[str, object] = field(default_factory=dict)

    def conversation(self, system: str | None = None) -> Conversation:
        """The prompt as a chat. `system` is for a row that has no system prompt of its own."""
        messages = with_system(as_messages(self.prompt, "user"), self.system or system)
        return Conversation(messages, self.tools, self.options)

    def plain_prompt(self) -> str:
        """For a model without a chat template."""
        return "\n\n".join(filter(None, [self.system, cast(str, self.prompt)]))


def read_table(
    source: DataSource, kind: Kind, named: Mapping[str, str], name: str
) -> tuple[Columns, Layout]:
    try:
        columns = columns_from(source, key_columns(kind, named), name)
    except MissingColumnError as error:
        find_layout(list(map(str, error.found)), kind, named, name)  # which says it better
        raise
    if not any(map(len, columns.values())):
        raise InputError(
            f"{name} is empty. Give at least one {'prompt' if kind == 'prompts' else 'row'}."
        )
    check_equal_lengths(list(columns.values()), name)
    return columns, _without_strays(find_layout(list(columns), kind, named, name), columns, name)


def _without_strays(layout: Layout, columns: Columns, name: str) -> Layout:
    """A column such as "tools" may hold something else than its name suggests."""
    for part, check in _OTHER_PARTS.items():
        if column := vars(layout)[part]:
            try:
                check(next(filter(None, cells_of(columns[column])), None), f'"{column}" of {name}')
            except InputError as error:
                _warn(f"{error} The model is not shown that column.")
                layout = replace(layout, **{part: None})  # type: ignore[arg-type]
    return layout


def read_rows(
    source: DataSource, kind: Kind, named: Mapping[str, str] | None = None, as_chat: bool = False
) -> list[Row]:
    """Demonstrations or pairs. With `as_chat`, text that spells out a chat becomes messages."""
    name = source_name(source, "the data")
    columns, layout = read_table(source, kind, named or {}, name)
    records = zip(*(cells_of(columns[key]) for key in layout.columns), strict=True)
    rows = [
        row_of(
            layout,
            dict(zip(layout.columns, cells, strict=True)),
            f"Record {number} of {name}",
            as_chat,
        )
        for number, cells in enumerate(records, 1)
    ]
    for row in rows:
        for completion in row.completions:
            if isinstance(completion, list) and any(
                x.get("weight", 1) not in (0, 1) for x in completion
            ):
                raise InputError(f'{row.where} has a "weight" between all and nothing. Use 0 or 1.')
            if isinstance(completion, list) and all(x["role"] != "assistant" for x in completion):
                raise InputError(
                    f'{row.where} has no message with the role "assistant". Add one to learn.'
                )
    _warn_of_what_is_left_out(columns, layout, rows, name)
    return rows


def split(rows: list[Row], held_out: float | None) -> tuple[list[Row], list[Row]]:
    """Training and held-out rows, given a share or a count."""
    asked = float(held_out or 0)
    count = held_out_count(asked, len(rows), at_least=0, noun="rows", setting="eval_data")
    held = set(fixed_shuffle(len(rows))[:count].tolist())
    training = [row for i, row in enumerate(rows) if i not in held]
    return training, [rows[i] for i in sorted(held)]


def row_of(layout: Layout, cells: Mapping[str, object], where: str, as_chat: bool = False) -> Row:
    def under(key: str | None) -> tuple[object, str]:
        return cells[key] if key else None, f'{where}, under "{key}",'

    tools = checked_tools(*under(layout.tools))
    cell, place = under(layout.prompt)
    if isinstance(cell, Mapping) and "messages" in cell:  # in OpenAI's pairs
        cell, tools = cell["messages"], checked_tools(cell.get("tools"), place) or tools
    prompt: Prompt = ""
    if cell not in (None, []) or not layout.completions:
        prompt = checked_prompt(cell, place)
    if addition := checked_text(*under(layout.addition)):
        prompt = "\n\n".join(filter(None, [checked_text(prompt, place), addition]))
    completions = [_completion(*under(key), layout) for key in layout.completions]
    is_bare = not prompt and len(completions) == 1 and isinstance(completions[0], str)
    if as_chat and is_bare and layout.prompt and cell is None:
        raise InputError(f"{place} has no prompt. Fill it in, or remove the row.")
    if as_chat:
        prompt, completions = _from_transcripts(prompt, completions)
    prompt, completions = _in_one_form(prompt, completions, where)
    system, options = checked_text(*under(layout.system)), checked_options(*under(layout.options))
    return Row(prompt, completions, where, system, tools, options)


def before_last_reply(whole: Prompt) -> Prompt:
    """The prompt of a whole conversation, or of a transcript of one."""
    if isinstance(whole, str):
        start, cue, _ = whole.rpartition("\n\nAssistant:")
        return start + cue if _HH_TURN.match(whole) else ""
    end = len(whole)
    while end and whole[end - 1]["role"] in ("assistant", "tool"):
        end -= 1
    return whole[:end]


def _completion(cell: object, where: str, layout: Layout) -> Prompt:
    """Beside a prompt it may be a number. There, text that spells a chat may be meant as text."""
    if layout.prompt and type(cell) is int:
        return str(cell)
    completion = checked_prompt(cell, where, "That")
    if layout.prompt and isinstance(cell, str) and isinstance(completion, list):
        return completion if completion[-1]["role"] == "assistant" else cell
    return completion


def _from_transcripts(prompt: Prompt, completions: list[Prompt]) -> tuple[Prompt, list[Prompt]]:
    def messages(text: str) -> Messages:
        _, *parts = _HH_TURN.split(text)
        roles = ["user" if speaker == "Human" else "assistant" for speaker in parts[::2]]
        return [{"role": r, "content": x.strip()} for r, x in zip(roles, parts[1::2], strict=True)]

    texts = [x for x in (prompt, *completions) if isinstance(x, str)]
    if len(texts) <= len(completions):
        return prompt, completions
    if _HH_TURN.match(texts[0]) and texts[0].rstrip().endswith("\n\nAssistant:"):
        return messages(texts[0])[:-1], [text.strip() for text in texts[1:]]
    if not prompt and all(_HH_TURN.match(x) and "\n\nAssistant:" in x for x in texts[1:]):
        return "", [messages(text) for text in texts[1:]]
    return prompt, completions


def _in_one_form(
    prompt: Prompt, completions: list[Prompt], where: str
) -> tuple[Prompt, list[Prompt]]:
    if len(set(map(type, completions))) > 1:
        raise InputError(f"{where} has one completion as text and one as messages. Use one form.")
    if not completions or (isinstance(prompt, str) and isinstance(completions[0], str)):
        return prompt, completions
    chats = [as_messages(completion, "assistant") for completion in completions]
    asked = as_messages(prompt, "user") if prompt else []
    if asked and chats[0][0]["role"] != "assistant":
        asked = _not_repeated(asked, chats[0], is_text=isinstance(prompt, str))
    if len(chats) == 2:  # what both begin with is part of the prompt
        both = zip(chats[0][:-1], chats[1][:-1], strict=False)
        shared = [first for first, _ in takewhile(lambda pair: pair[0] == pair[1], both)]
        asked, chats = asked + shared, [messages[len(shared) :] for messages in chats]
    return asked, list(chats)


def _not_repeated(asked: Messages, chat: Messages, is_text: bool) -> Messages:
    """The part of a prompt that a whole conversation does not begin with anyway."""
    said = [(message["role"], message["content"].strip()) for message in chat]
    own = [(message["role"], message["content"].strip()) for message in asked]
    if is_text:  # it may be any of the conversation's questions, or the heart of one
        return [] if any(role == "user" and own[0][1] in text for role, text in said) else asked
    overlap = max(n for n in range(len(own) + 1) if own[len(own) - n :] == said[:n])
    return asked[: len(own) - overlap]


def _warn_of_what_is_left_out(columns: Columns, layout: Layout, rows: list[Row], name: str) -> None:
    unused = [key for key in columns if key not in layout.columns]
    if with_text := [key for key in unused if _has_text(key, columns[key])]:
        _warn(f"These columns of {name} are left out of training: {shown_names(with_text)}.")
    if len(layout.completions) == 1 and "label" in map(normalized_name, unused):
        _warn(f'Every row of {name} is learned, whatever its "label". Remove the bad ones.')
    if ties := [
        x for x in rows if len(x.completions) == 2 and x.completions[0] == x.completions[1]
    ]:
        _warn(
            f"{len(ties):,} pairs have the same chosen and rejected, and teach nothing. The first: "
            f"{ties[0].where}"
        )


def _has_text(name: str, column: Sequence[object]) -> bool:
    if re.search(r"(^|_)(id|idx|index|label)$", normalized_name(name)):
        return False
    cells = islice(cells_of(column), _ROWS_SAMPLED)
    words = (str(cell) for cell in cells if not isinstance(cell, Real | None))
    return any(re.search(r"[^\W\d_]", text) for text in words)


def _warn(message: str) -> None:
    warnings.warn(message, InputWarning, stacklevel=1)
