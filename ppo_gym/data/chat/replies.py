"""Parses a reply into its reasoning, its answer and its tool calls.

The text env, its rewards, `chat` and SFT all use this. A model may write anything, so parsing never
raises.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, cast

import regex

from ppo_gym.data.chat.messages import Message, Tools
from ppo_gym.data.chat.reasoning import ReasoningFormat
from ppo_gym.data.chat.tokens import TAG
from ppo_gym.data.chat.tool_calls import CallParser


@dataclass(frozen=True)
class Reply:
    answer: str
    reasoning: str | None = None
    calls: list[Message] = field(default_factory=list)
    inline: str = ""
    """The reasoning between its marks and the answer, as they were written."""
    is_malformed: bool = False
    """Whether a tool call failed to parse. Then `calls` is empty, and its text is in the answer."""

    def message(self, key: str | None) -> Message:
        """As an assistant message, with the reasoning under `key`, or inline if `key` is None."""
        message: Message = {"role": "assistant", "content": self.answer if key else self.inline}
        if key and self.reasoning:
            message[key] = self.reasoning
        return message | ({"tool_calls": self.calls} if self.calls else {})


class _ReasoningSpan(NamedTuple):
    """The offsets of a reasoning block. Without an opener, the first three equal the closer's."""

    opener: int
    text: int
    closer: int
    end: int

    @property
    def lacks_opener(self) -> bool:
        return self.opener == self.closer


class _ReplyBuilder:
    """Collects the pieces of a reply. Text before and after a call is joined by a line feed."""

    def __init__(self) -> None:
        self.thoughts: list[str] = []
        self._calls: list[Message] = []
        self._answer, self._inline = [""], [""]

    def add_text(self, text: str) -> None:
        self._answer[-1] += text
        self._inline[-1] += text

    def add_reasoning(self, thought: str, written: str) -> None:
        self.thoughts.append(thought.strip())
        self._inline[-1] += written

    def add_calls(self, calls: list[Message]) -> None:
        self._calls += calls
        self._answer.append("")
        self._inline.append("")

    def reply(self) -> Reply:
        answer, inline = ("\n".join(filter(None, x)) for x in (self._answer, self._inline))
        if not self.thoughts:
            return Reply(answer, None, self._calls, inline)
        return Reply(answer.lstrip(), "\n".join(self.thoughts).strip(), self._calls, inline)


@dataclass(frozen=True)
class ReplyReader:
    reasoning: ReasoningFormat
    opening: str = ""
    """What the template writes before an answer."""
    closing: str = ""
    """What it writes after one, before the end token."""
    opening_is_markup: bool = False
    parsers: Sequence[CallParser] = ()

    def __call__(self, text: str, end: str = "", tools: Tools | None = None) -> Reply:
        """Parses `text`, which includes any prefill or reasoning opener from the context. `end` is
        the token that ends a call, or "" if the reply was truncated."""
        text = text.removeprefix(self.opening)
        if reply := self._read(text, end, tools or []):
            return reply
        without_calls = replace(self, parsers=())._read(text, end, [])
        return replace(cast(Reply, without_calls), is_malformed=True)

    def unframed(self, text: str) -> str:
        """Strips the template's `opening` and `closing` from an answer."""
        text = text.removeprefix(self.opening)
        return text.removesuffix(self.closing).removesuffix(self.closing.lstrip())

    def of_data(self, text: str) -> Reply:
        """Parses a reply from training data. Only a leading block counts as reasoning, because an
        answer may mention the marks."""
        if span := self._next_reasoning(text, may_lack_opener=True):
            before, after = text[: span.opener], text[span.end :].lstrip()
            answer = after.removeprefix(self.reasoning.before_answer)
            if span.lacks_opener and not before.endswith(tuple(" `'\"(")):
                return Reply(answer, before.strip())
            if not before.strip():
                return Reply(answer, text[span.text : span.closer].strip())
        return Reply(text)

    def _read(self, text: str, end: str, tools: Tools) -> Reply | None:
        """Parses from left to right, so that marks inside a call or inside reasoning are plain
        text. Returns None if a call is malformed."""
        parts, rest = _ReplyBuilder(), text
        while True:
            span = self._next_reasoning(rest, may_lack_opener=not parts.thoughts)
            if begun := self._next_call(rest + end, span.opener if span else len(rest)):
                match, parser = begun
                if parsed := _try_parse_calls(parser, match, tools, end):
                    calls, position = parsed
                    parts.add_text(self._without_header(rest[: match.start()]).rstrip())
                    parts.add_calls(calls)
                    rest = rest[position:].lstrip()
                    continue
                if not (span and span.lacks_opener):
                    return None
            if span is None:
                break
            after = rest[span.end :].lstrip()
            if span.lacks_opener:  # so all that came before was reasoning, with any calls in it
                parts = _ReplyBuilder()
                written = self.reasoning.marks[0].opener + text.removesuffix(after)
                parts.add_reasoning(text.removesuffix(rest[span.closer :]), written)
            else:
                said = rest[: span.opener]
                said = "" if self.opening.startswith(said) else said
                parts.add_text(said)
                parts.add_reasoning(
                    rest[span.text : span.closer], rest[len(said) :].removesuffix(after)
                )
            rest = after.removeprefix(self.reasoning.before_answer)

        said = self.unframed(rest)
        if self.opening_is_markup and self.opening in said:  # earlier messages of the same reply
            thought, _, said = said.rpartition(self.opening)
            parts.add_reasoning(thought, "")
        parts.add_text(said)
        return parts.reply()

    def _without_header(self, text: str) -> str:
        """Strips the header of the message before a call, where a reply is several messages."""
        if self.opening_is_markup and (tags := TAG.findall(self.opening)):
            header = rf"(?:(?:{TAG.pattern}|\A\s?to=)[^<\[]{{0,80}}+)+?{re.escape(tags[-1])}"
            text = re.sub(rf"\A{header}", "", text)
        return self.unframed(text)

    def _next_reasoning(self, text: str, may_lack_opener: bool) -> _ReasoningSpan | None:
        """Finds the first reasoning block. An unclosed one extends to the end of the text."""
        spans = []
        for opener, closer in self.reasoning.marks:
            if (start := text.find(opener)) >= 0:
                thought, closed, _ = text[start + len(opener) :].partition(closer)
                last = start + len(opener) + len(thought)
                spans.append(_ReasoningSpan(start, start + len(opener), last, last + len(closed)))
            closes_any_message = closer.startswith("<|")
            if may_lack_opener and not closes_any_message and (last := text.find(closer)) >= 0:
                spans.append(_ReasoningSpan(last, last, last, last + len(closer)))
        return min(spans, default=None)

    def _next_call(self, text: str, before: int) -> tuple[regex.Match[str], CallParser] | None:
        found = [(match, x) for x in self.parsers if (match := x.begins.search(text))]
        early_enough = [(match, parser) for match, parser in found if match.start() < before]
        return min(early_enough, key=lambda pair: pair[0].start(), default=None)


def _try_parse_calls(
    parser: CallParser, begun: regex.Match[str], tools: Tools, end: str
) -> tuple[list[Message], int] | None:
    try:
        return parser.read(begun, tools, end)
    except Exception:  # each parser raises its own exception types
        return None
