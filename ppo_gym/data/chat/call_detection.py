"""Detects a chat template's tool-call format: renders sample calls, and finds a parser for them."""

import copy
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from transformers.utils.chat_parsing.response_templates import load_response_template

from ppo_gym.data.chat.encoder import Chat
from ppo_gym.data.chat.messages import Conversation, Message
from ppo_gym.data.chat.reasoning import reasoning_fields
from ppo_gym.data.chat.replies import ReplyReader
from ppo_gym.data.chat.template import QUESTION, TemplateError
from ppo_gym.data.chat.tokens import ESCAPE, TAG, any_of
from ppo_gym.data.chat.tool_calls import (
    FAMILIES,
    CallFormat,
    CallParser,
    FormatParser,
    ResponseTemplateParser,
    anchor,
)
from ppo_gym.errors import InputError

_TYPES = {"text": "string", "count": "integer", "is_due": "boolean", "items": "array"}
_PROPERTIES = {
    key: {"type": kind, "description": "One.", "items": {"type": "string"}}
    for key, kind in _TYPES.items()
}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": []}
_TOOL: dict[str, Any] = {"name": "take_note", "description": "Notes.", "parameters": _PARAMETERS}
_TOOLS = [{"type": "function", "function": _TOOL}]
_PREAMBLE = "One moment."
_NO_CALLS = ("Yes, take_note(text='a') would do.", '{"name": "Lisbon", "rivers": 1}')


class _Example(NamedTuple):
    text: str
    end: str  # the token that ends it
    functions: list[Message]  # the calls that a parser must find


def reader_with_calls(chat: Chat, response_template: Mapping[str, Any] | None) -> ReplyReader:
    """Returns the chat's reader with tool-call parsers. If the user gives a `response_template`, no
    other format is tried."""
    plain = _example(chat, [{"text": "milk", "count": 2}])
    if _TOOL["name"] not in plain.text:
        raise InputError(
            f"{chat.template.name} ends a reply before its tool call, so none would be sampled. "
            "Name another model, or give the tokenizer another template."
        )
    written = f"{chat.template.name} writes a tool call as {plain.text!r}"
    if response_template is not None:
        if not _round_trips(reader := _custom_reader(chat.reader, response_template), plain):
            raise InputError(
                f"{written}, which the response template does not read back. Correct its field "
                '"tool_calls", or leave it out to have the known formats tried.'
            )
        return reader

    harder = list(_harder_examples(chat, plain))
    best, fewest_misread = None, len(harder) + 1
    for parsers in _candidates(chat, plain.text):
        if _round_trips(reader := replace(chat.reader, parsers=parsers), plain):
            misread = sum(not _round_trips(reader, example) for example in harder)
            if misread < fewest_misread:
                best, fewest_misread = reader, misread
        if fewest_misread == 0:
            break
    if best is None:
        raise InputError(
            f"{written}, which no known format can read back. Describe it in a response template "
            "of transformers, and pass that as response_template (--response-template FILE.json). "
            'pip install ".[trl]" adds those of TRL.'
        )
    return best


def _custom_reader(reader: ReplyReader, given: Mapping[str, Any]) -> ReplyReader:
    try:
        unanchored = {key: x for key, x in given.items() if key != "start_anchor_pattern"}
        load_response_template(unanchored | {"start_anchor": "\0"})
    except (ValueError, TypeError) as error:
        raise InputError(f"The response template is not valid ({error}). Correct it.") from error
    if "tool_calls" not in given["fields"]:
        raise InputError('The response template has no "tool_calls" among its "fields". Add it.')
    reasoning = reader.reasoning.with_marks_of(given)
    for field in reasoning_fields(given):
        found = (anchor(field, "close").search(f"\n{closer}\n") for _, closer in reasoning.marks)
        if not any(match and match[0] for match in found):
            raise InputError(
                "The marks of reasoning cannot be told from the response template. Give that "
                'field an "open" and a "close" that are plain text.'
            )
    return replace(reader, reasoning=reasoning, parsers=[ResponseTemplateParser(given)])


def _harder_examples(chat: Chat, plain: _Example) -> Iterator[_Example]:
    """Edge cases that rank the parsers which all read the plain example."""
    tags = "".join(TAG.findall(plain.text)[-2:])
    replies: list[tuple[list[dict[str, object]], str]] = [
        ([{"text": "12", "is_due": True, "items": ["a", "b"]}], ""),
        ([{"text": '  if a:\n    print("b")\n'}], ""),
        ([{"text": f"Calls end in {tags} here."}], ""),
        ([{}], _PREAMBLE),
        ([{"text": "milk"}, {"text": "eggs"}], ""),
    ]
    for calls, content in replies:
        with suppress(TemplateError):
            example = _example(chat, calls, content)
            # Some templates render only the first call.
            if example.text.count(_TOOL["name"]) >= len(calls):
                yield example
    yield from (_Example(text, chat.end, []) for text in _NO_CALLS)


def _example(chat: Chat, calls: Sequence[Mapping[str, object]], content: str = "") -> _Example:
    """Renders a reply with `calls` as a model would sample it: up to the first end token."""
    functions = [{"name": _TOOL["name"], "arguments": arguments} for arguments in calls]
    tool_calls = [{"type": "function", "function": function} for function in functions]
    message = {"role": "assistant", "content": content, "tool_calls": tool_calls}
    context, text = chat.reply_text(Conversation([QUESTION, message], _TOOLS))
    end = any_of(filter(None, [chat.end, chat.call_end])).search(text)
    text = chat.reader.reasoning.begun_by(context, text) + text[: end.start() if end else None]
    return _Example(text.replace(ESCAPE, ""), end[0] if end else "", functions)


def _round_trips(reader: ReplyReader, example: _Example) -> bool:
    reply = reader(example.text, example.end, _TOOLS)
    return not reply.is_malformed and [x["function"] for x in reply.calls] == example.functions


def _candidates(chat: Chat, example: str) -> Iterator[Sequence[CallParser]]:
    """Yields the parsers to try. The built-in ones come first, so that a run does not depend on
    what else is installed. They also read variants that models write and templates do not."""
    for family in FAMILIES.values():
        yield list(map(FormatParser, family))
    if between_tags := _json_between_tags(chat, example):
        yield [FormatParser(between_tags)]
    tokenizer = chat.coder.tokenizer
    with suppress(LookupError, TypeError):
        yield [ResponseTemplateParser(tokenizer.response_template)]
    with suppress(ImportError, ValueError, LookupError):
        from trl.chat_template_utils import add_response_schema

        yield [ResponseTemplateParser(add_response_schema(copy.copy(tokenizer)).response_template)]


def _json_between_tags(chat: Chat, example: str) -> CallFormat | None:
    """Derives a format from an example whose call is JSON after a tag, or between two."""
    if not (found := re.search(r"(\[\s*)?\{.*\}(\s*\])?", example, re.DOTALL)):
        return None
    before, after = example[: found.start()].rstrip(), example[found.end() :].lstrip()
    openers = [
        x for x in (*TAG.findall(before), *chat.coder.added_in(before)) if before.endswith(x)
    ]
    closers = [x for x in (*TAG.findall(after), *chat.coder.added_in(after)) if after.startswith(x)]
    if not openers:
        return None
    return CallFormat(begins=re.escape(openers[0]), ends=re.escape(closers[0]) if closers else "")
