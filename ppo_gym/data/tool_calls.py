"""Reads the tool calls in a model's reply, in the format that its template writes them in."""

import copy
import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, cast

from ppo_gym.data.chat import TAG, Chat
from ppo_gym.data.messages import Conversation, Message, Tools, checked_prompt
from ppo_gym.data.template import CALL, QUESTION, TOOL
from ppo_gym.errors import InputError

_Parser = Callable[[list[int], list[int], Tools | None], Message]  # of a context and a reply


class MalformedCallError(ValueError):
    """The reply begins a call that cannot be read."""


class CallParser:
    """Takes the first parser that reads back a call which the template has written."""

    def __init__(self, chat: Chat) -> None:
        self._coder = chat.coder
        context_text, text = chat.reply_text(Conversation([QUESTION, CALL], [TOOL]))
        context = self._coder.encode(context_text)
        reply = self._coder.encode_after(context, text)
        for parser in self._parsers(chat, text):
            self._parse = parser
            with suppress(MalformedCallError):
                calls = self(context, reply, [TOOL]).get("tool_calls", ())
                if [call["function"] for call in calls] == [CALL["tool_calls"][0]["function"]]:
                    return
        raise InputError(
            f"{chat.template.name} writes tool calls in a format that cannot be read back. Give "
            "the tokenizer a response_template or, for the templates that TRL knows, install trl."
        )

    def __call__(self, context: list[int], reply: list[int], tools: Tools | None) -> Message:
        """The reply as a message, which has `tool_calls` if it makes any."""
        try:
            message = {"role": "assistant", "content": ""} | self._parse(context, reply, tools)
            message["content"] = message["content"] or ""
            checked = cast(Message, checked_prompt([message], "It")[0])
        except Exception as error:  # a model may write anything, and each parser has its errors
            raise MalformedCallError(str(error)) from error
        assert isinstance(checked, dict)
        return checked

    def _parsers(self, chat: Chat, example: str) -> Iterator[_Parser]:
        tokenizer = self._coder.tokenizer
        if chat.template.has_calls and tokenizer.response_template:
            yield partial(self._by_transformers, tokenizer.response_template)
        before = example.partition("{")[0].rstrip("[ \n")
        markup = [*TAG.findall(before), *self._coder.added_in(before)]
        yield partial(self._as_json, next((x for x in markup if before.endswith(x)), ""))
        with suppress(ImportError, ValueError):  # TRL has response templates for many that lack one
            from trl.chat_template_utils import add_response_schema

            yield partial(
                self._by_transformers, add_response_schema(copy.copy(tokenizer)).response_template
            )

    def _by_transformers(
        self, schema: dict, context: list[int], reply: list[int], tools: Any
    ) -> Message:
        return self._coder.tokenizer.parse_response(reply, schema, prefix=context, tools=tools)

    def _as_json(self, opener: str, context: list[int], reply: list[int], tools: Any) -> Message:
        """Each call is an object after `opener`. Without one, it is the whole reply."""
        text = self._coder.decode_after(context, reply)
        if opener:
            content, *parts = text.split(opener)
        elif re.match(r'\s*\[?\s*\{\s*"name"', text):
            content, parts = "", [text]
        else:
            content, parts = text, []
        calls: list[object] = []
        for part in parts:
            value, _ = json.JSONDecoder().raw_decode(part.strip())
            if not value:
                raise ValueError("it is empty")
            calls += value if isinstance(value, list) else [value]
        return {"content": content.rstrip(), "tool_calls": calls}
