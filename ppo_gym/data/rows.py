"""One record of any layout as a prompt and its completions, and a whole table of them."""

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
)
from ppo_gym.data.layouts import Kind, Layout, find_layout, key_columns
from ppo_gym.data.options import DEFAULTS, ReadOptions
from ppo_gym.data.sources import DataSource, columns_from, source_name
from ppo_gym.data.unused_columns import check_text_only, check_unused_columns
from ppo_gym.errors import InputError

_HH_TURN = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant): ?")  # in Anthropic's hh-rlhf
_SHARED_START = re.compile(r"(?s).*[.?!:\n]|.*\S\s")  # whole sentences, or else whole words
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

    def texts(self) -> list[str]:
        """All that is said in it."""
        said = [x for part in (self.prompt, *self.completions) for x in as_messages(part, "user")]
        return [self.system or "", *(message["content"] for message in said)]

    def question(self) -> Prompt:
        """What comes before the first reply that is learned. A document is its own question."""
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
        """For a model without a chat template."""
        return "\n\n".join(filter(None, [self.system, cast(str, self.prompt)]))


def read_table(
    source: DataSource, kind: Kind, named: Mapping[str, str], name: str, options: ReadOptions
) -> tuple[Columns, Layout]:
    try:
        columns = columns_from(source, key_columns(kind, named), name, options)
    except MissingColumnError as error:
        find_layout(list(map(str, error.found)), kind, named, name)  # which says it better
        raise
    if not any(map(len, columns.values())):
        raise InputError(
            f"{name} is empty. Give at least one {'prompt' if kind == 'prompts' else 'row'}."
        )
    check_equal_lengths(list(columns.values()), name)
    layout = _without_strays(find_layout(list(columns), kind, named, name), columns)
    if options.version == 1:
        return columns, version_1.plain_layout(layout)
    limits.COLUMNS.check(len(columns), f"{name} has", "Keep those that training needs.")
    return columns, layout


def _without_strays(layout: Layout, columns: Columns) -> Layout:
    """A column such as "tools" may hold something else than its name suggests."""
    for part, check in _OTHER_PARTS.items():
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
    """Demonstrations or pairs. With `as_chat`, text that spells out a chat becomes messages."""
    name = source_name(source, "the data")
    columns, layout = read_table(source, kind, named or {}, name, options)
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
        is_held = held_out.choose(_keys(rows), count, name, "eval_data")
    return list(compress(rows, ~is_held)), list(compress(rows, is_held))


def without_copies(rows: list[Row], held: list[Row], name: str) -> list[Row]:
    return list(compress(rows, ~held_out.copies(_keys(rows), _keys(held), name, "eval_data")))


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
    if additions := [x for key in layout.additions if (x := checked_text(*under(key)))]:
        prompt = "\n\n".join(filter(None, [checked_text(prompt, place), *additions]))
    for key in reversed(layout.contexts):
        prompt = _with_context(prompt, *under(key))
    if history := checked_history(*under(layout.history)):
        prompt = history + (as_messages(prompt, "user") if prompt else [])
    completions = [_completion(*under(key), layout) for key in layout.completions]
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


def _with_context(prompt: Prompt, cell: object, where: str) -> Prompt:
    """It goes before the last question, unless the prompt has it already."""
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


def _check_prompt(row: Row, layout: Layout) -> None:
    """A whole conversation has its own. Text needs none only where no column is for one."""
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
