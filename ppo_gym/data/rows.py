"""Converts records of any layout into rows: a prompt and its completions."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import compress, takewhile
from typing import Any, cast

from ppo_gym import limits
from ppo_gym.data import held_out, version_1
from ppo_gym.data.chat.messages import (
    Conversation,
    Messages,
    Prompt,
    Tools,
    as_messages,
    checked_history,
    checked_options,
    checked_prompt,
    checked_text,
    checked_tools,
    with_system,
)
from ppo_gym.data.columns import (
    Columns,
    MissingColumnError,
    cells_of,
    check_equal_lengths,
    records_of,
)
from ppo_gym.data.layouts import Kind, Layout, find_layout, key_columns
from ppo_gym.data.options import DEFAULTS, ReadOptions
from ppo_gym.data.sources import DataSource, columns_from, source_name
from ppo_gym.data.unused_columns import check_text_only, check_unused_columns
from ppo_gym.errors import InputError

_HH_TURN = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant): ?")  # in Anthropic's hh-rlhf
_SHARED_START = re.compile(r"(?s).*[.?!:\n]|.*\S\s")  # whole sentences, or else whole words
_OPTIONAL_PART_CHECKS = {"system": checked_text, "tools": checked_tools, "options": checked_options}


@dataclass(frozen=True)
class Row:
    """One example, either all text or all messages. A demonstration has one completion, and a
    preference pair has two."""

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

    def texts(self) -> list[str]:
        """The text of every message, beginning with the system prompt."""
        said = [x for part in (self.prompt, *self.completions) for x in as_messages(part, "user")]
        return [self.system or "", *(message["content"] for message in said)]

    def question(self) -> Prompt:
        """What precedes the first reply that is trained on. For a document, its whole text."""
        first = self.completions[0]
        if isinstance(first, list):
            asked = as_messages(self.prompt, "user") if self.prompt else []
            return asked + list(takewhile(lambda x: x["role"] != "assistant", first))
        if self.prompt:
            return self.prompt
        shared = os.path.commonprefix(cast(list[str], self.completions))  # noqa: RUF071
        if _HH_TURN.match(shared):
            return shared.partition("\n\nAssistant:")[0]
        # Both replies of a pair may begin with the same words, which are no part of the question.
        start = _SHARED_START.match(shared) if len(self.completions) == 2 else None
        return start[0] if start else first

    def plain_prompt(self) -> str:
        """The system prompt and the prompt as text, for a model without a chat template."""
        return "\n\n".join(filter(None, [self.system, cast(str, self.prompt)]))


def read_table(
    source: DataSource, kind: Kind, named: Mapping[str, str], name: str, options: ReadOptions
) -> tuple[Columns, Layout]:
    """Reads a source's columns and detects their layout."""
    try:
        columns = columns_from(source, key_columns(kind, named), name, options)
    except MissingColumnError as error:
        find_layout(list(map(str, error.found)), kind, named, name)  # raises a more specific error
        raise
    if not any(map(len, columns.values())):
        raise InputError(
            f"{name} is empty. Give at least one {'prompt' if kind == 'prompts' else 'row'}."
        )
    check_equal_lengths(list(columns.values()), name)
    layout = _without_misnamed_columns(find_layout(list(columns), kind, named, name), columns)
    if options.version == 1:
        return columns, version_1.plain_layout(layout)
    limits.COLUMNS.check(len(columns), f"{name} has", "Keep those that training needs.")
    return columns, layout


def _without_misnamed_columns(layout: Layout, columns: Columns) -> Layout:
    """Ignores a system, tools or kwargs column whose first value is not what its name suggests."""
    for part, check in _OPTIONAL_PART_CHECKS.items():
        if column := getattr(layout, part):
            try:
                check(next(filter(None, cells_of(columns[column])), None), column)
            except InputError:
                changes: dict[str, Any] = {part: None, "unshown": (*layout.unshown, column)}
                layout = replace(layout, **changes)
    return layout


def read_rows(
    source: DataSource,
    kind: Kind,
    named: Mapping[str, str] | None = None,
    as_chat: bool = False,
    options: ReadOptions = DEFAULTS,
) -> list[Row]:
    """Reads demonstrations or pairs. With `as_chat`, hh-rlhf transcripts become messages."""
    name = source_name(source, "the data")
    columns, layout = read_table(source, kind, named or {}, name, options)
    rows = [
        row_of(layout, record, f"Record {number} of {name}", as_chat)
        for number, record in enumerate(records_of(columns, layout.columns), 1)
    ]
    for row in rows:
        _check_completions(row)
    if options.version > 1:
        for row in rows:
            _check_prompt(row, layout)
            check_text_only([row.prompt, *row.completions], row.where)
        check_unused_columns(columns, layout, [x.texts() for x in rows], name)
    return rows


def split(
    rows: list[Row], asked: float | None, name: str = "the data", options: ReadOptions = DEFAULTS
) -> tuple[list[Row], list[Row]]:
    """Training and held-out rows, given a share or a count."""
    count = held_out.held_out_count(
        float(asked or 0), len(rows), at_least=0, noun="rows", setting="eval_data"
    )
    if count == 0 or options.version == 1:
        is_held = held_out.fixed_shuffle(len(rows)).argsort() < count
    else:
        is_held = held_out.held_out_mask(_keys(rows), count, name, "eval_data")
    return list(compress(rows, ~is_held)), list(compress(rows, is_held))


def without_copies(rows: list[Row], held: list[Row], name: str) -> list[Row]:
    """Drops the rows that duplicate one in `held`."""
    is_copy = held_out.duplicate_mask(_keys(rows), _keys(held), name, "eval_data")
    return list(compress(rows, ~is_copy))


def row_of(layout: Layout, cells: Mapping[str, object], where: str, as_chat: bool = False) -> Row:
    """Validates one record and converts it. `where` names the record in error messages."""

    def cell_and_place(key: str | None) -> tuple[object, str]:
        return cells[key] if key else None, f'{where}, under "{key}",'

    tools = checked_tools(*cell_and_place(layout.tools))
    cell, place = cell_and_place(layout.prompt)
    if isinstance(cell, Mapping) and "messages" in cell:  # in OpenAI's pairs
        tools = checked_tools(cell.get("tools"), place) or tools
        cell = cell["messages"]
    prompt: Prompt = ""
    if cell not in (None, []) or not layout.completions:
        prompt = checked_prompt(cell, place)
    if additions := [x for key in layout.additions if (x := checked_text(*cell_and_place(key)))]:
        prompt = "\n\n".join(filter(None, [checked_text(prompt, place), *additions]))
    for key in reversed(layout.contexts):
        prompt = _with_context(prompt, *cell_and_place(key))
    if history := checked_history(*cell_and_place(layout.history)):
        prompt = history + (as_messages(prompt, "user") if prompt else [])
    completions = [_completion(*cell_and_place(key), layout) for key in layout.completions]
    if as_chat:
        prompt, completions = _from_transcripts(prompt, completions)
    prompt, completions = _unify_format(prompt, completions, where)
    system = checked_text(*cell_and_place(layout.system))
    options = checked_options(*cell_and_place(layout.options))
    return Row(prompt, completions, where, system, tools, options)


def before_last_reply(whole: Prompt) -> Prompt:
    """The prompt of a whole conversation, or of a transcript of one."""
    if isinstance(whole, str):
        start, marker, _ = whole.rpartition("\n\nAssistant:")
        return start + marker if _HH_TURN.match(whole) else ""
    end = len(whole)
    while end and whole[end - 1]["role"] in ("assistant", "tool"):
        end -= 1
    return whole[:end]


def _with_context(prompt: Prompt, cell: object, where: str) -> Prompt:
    """Prepends a context to the last user message, unless the prompt already contains it."""
    if isinstance(cell, list) and all(isinstance(passage, str) for passage in cell):
        cell = "\n\n".join(cell)
    context, messages = checked_text(cell, where), as_messages(prompt, "user")
    if not (context and prompt) or any(context.strip() in x["content"] for x in messages):
        return prompt
    last = max((i for i, x in enumerate(messages) if x["role"] == "user"), default=0)
    text = f"{context}\n\n{messages[last]['content']}"
    if isinstance(prompt, str):
        return text
    return [*messages[:last], messages[last] | {"content": text}, *messages[last + 1 :]]


def _check_completions(row: Row) -> None:
    for messages in row.completions:
        if isinstance(messages, str):
            continue
        if any(message.get("weight", 1) not in (0, 1) for message in messages):
            raise InputError(f'{row.where} has a "weight" between all and nothing. Use 0 or 1.')
        if all(message["role"] != "assistant" for message in messages):
            raise InputError(
                f'{row.where} has no message with the role "assistant". Add one to learn.'
            )


def _check_prompt(row: Row, layout: Layout) -> None:
    """Refuses an empty prompt. Whole conversations and documents need no separate one."""
    question = row.question()
    if isinstance(question, list):
        is_whole = len(row.completions) == 1 and not layout.prompt
        has_prompt = is_whole or any(message["content"].strip() for message in question)
    else:
        has_prompt = not layout.prompt or bool(cast(str, row.prompt).strip())
    if not has_prompt:
        raise InputError(f"{row.where} has no prompt. Fill it in, or remove the row.")


def _keys(rows: list[Row]) -> held_out.Keys:
    def whole_rows() -> Iterator[str]:
        return (held_out.question_key(" ".join(row.texts())) for row in rows)

    return held_out.Keys((held_out.question_key(row.question()) for row in rows), whole_rows)


def _completion(cell: object, where: str, layout: Layout) -> Prompt:
    """Validates a completion. Beside a prompt column, an integer becomes text, and text that parses
    as messages stays text unless they end with an assistant's."""
    if layout.prompt and type(cell) is int:
        return str(cell)
    completion = checked_prompt(cell, where, "That")
    if layout.prompt and isinstance(cell, str) and isinstance(completion, list):
        return completion if completion[-1]["role"] == "assistant" else cell
    return completion


def _from_transcripts(prompt: Prompt, completions: list[Prompt]) -> tuple[Prompt, list[Prompt]]:
    """Converts hh-rlhf's "Human: ... Assistant: ..." text into messages."""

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


def _unify_format(
    prompt: Prompt, completions: list[Prompt], where: str
) -> tuple[Prompt, list[Prompt]]:
    """Makes the prompt and completions all text or all messages, without overlap between them."""
    if len(set(map(type, completions))) > 1:
        raise InputError(f"{where} has one completion as text and one as messages. Use one form.")
    if not completions or (isinstance(prompt, str) and isinstance(completions[0], str)):
        return prompt, completions
    chats = [as_messages(completion, "assistant") for completion in completions]
    asked = as_messages(prompt, "user") if prompt else []
    if asked and chats[0][0]["role"] != "assistant":
        asked = _without_overlap(asked, chats[0], is_text=isinstance(prompt, str))
    if len(chats) == 2:  # the common prefix of a pair belongs to the prompt
        both = zip(chats[0][:-1], chats[1][:-1], strict=False)
        shared = [first for first, _ in takewhile(lambda pair: pair[0] == pair[1], both)]
        asked = asked + shared
        chats = [messages[len(shared) :] for messages in chats]
    return asked, list(chats)


def _without_overlap(asked: Messages, chat: Messages, is_text: bool) -> Messages:
    """Drops the part of a prompt that the conversation `chat` already begins with."""
    said = [(message["role"], message["content"].strip()) for message in chat]
    own = [(message["role"], message["content"].strip()) for message in asked]
    if is_text:  # it may be any user message of the conversation, or a part of one
        return [] if any(role == "user" and own[0][1] in text for role, text in said) else asked
    overlap = max(n for n in range(len(own) + 1) if own[len(own) - n :] == said[:n])
    return asked[: len(own) - overlap]
