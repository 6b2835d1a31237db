"""Parts a reply into its reasoning, its answer and its tool calls.

The text env, its rewards, `chat` and SFT all read a reply through this. A model may write anything,
so nothing here raises on a reply.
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
    """It begins a call that cannot be read. It then makes none, and all of it is the answer."""

    def message(self, key: str | None) -> Message:
        """With the reasoning under `key` or, without one, in the content."""
        message: Message = {"role": "assistant", "content": self.answer if key else self.inline}
        if key and self.reasoning:
            message[key] = self.reasoning
        return message | ({"tool_calls": self.calls} if self.calls else {})


class _Span(NamedTuple):
    """Of reasoning in a text. Without an opener, the first three are all at the closer."""

    opener: int
    text: int
    closer: int
    end: int

    @property
    def lacks_opener(self) -> bool:
        return self.opener == self.closer


class _Parts:
    """What has been read of a reply. A call parts the text before it from the text after it."""

    def __init__(self) -> None:
        self.thoughts: list[str] = []
        self._calls: list[Message] = []
        self._answer, self._inline = [""], [""]

    def say(self, text: str) -> None:
        self._answer[-1] += text
        self._inline[-1] += text

    def think(self, thought: str, written: str) -> None:
        self.thoughts.append(thought.strip())
        self._inline[-1] += written

    def call(self, calls: list[Message]) -> None:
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
        """`text` begins with what the context has of the reply. `end` is the token that ends a
        call, or empty if the reply was cut off."""
        text = text.removeprefix(self.opening)
        return self._read(text, end, tools or []) or replace(
            cast(Reply, replace(self, parsers=())._read(text, end, [])), is_malformed=True
        )

    def unframed(self, text: str) -> str:
        text = text.removeprefix(self.opening)
        return text.removesuffix(self.closing).removesuffix(self.closing.lstrip())

    def of_data(self, text: str) -> Reply:
        """For a reply that is to be learned. Only what begins it is reasoning, because an answer
        may speak of the marks."""
        if span := self._next_reasoning(text, may_lack_opener=True):
            before, after = text[: span.opener], text[span.end :].lstrip()
            answer = after.removeprefix(self.reasoning.before_answer)
            if span.lacks_opener and not before.endswith(tuple(" `'\"(")):
                return Reply(answer, before.strip())
            if not before.strip():
                return Reply(answer, text[span.text : span.closer].strip())
        return Reply(text)

    def _read(self, text: str, end: str, tools: Tools) -> Reply | None:
        """From left to right, so that a mark inside a call or inside reasoning is only text. None
        if a call is malformed."""
        parts, rest = _Parts(), text
        while True:
            span = self._next_reasoning(rest, may_lack_opener=not parts.thoughts)
            if begun := self._next_call(rest + end, span.opener if span else len(rest)):
                match, parser = begun
                if made := _calls(parser, match, tools, end):
                    parts.say(self._without_header(rest[: match.start()]).rstrip())
                    parts.call(made[0])
                    rest = rest[made[1] :].lstrip()
                    continue
                if not (span and span.lacks_opener):
                    return None
            if span is None:
                break
            after = rest[span.end :].lstrip()
            if span.lacks_opener:  # so all that came before was reasoning, with any calls in it
                parts = _Parts()
                written = self.reasoning.marks[0].opener + text.removesuffix(after)
                parts.think(text.removesuffix(rest[span.closer :]), written)
            else:
                said = rest[: span.opener]
                said = "" if self.opening.startswith(said) else said
                parts.say(said)
                parts.think(rest[span.text : span.closer], rest[len(said) :].removesuffix(after))
            rest = after.removeprefix(self.reasoning.before_answer)

        said = self.unframed(rest)
        if self.opening_is_markup and self.opening in said:  # earlier messages of the same reply
            thought, _, said = said.rpartition(self.opening)
            parts.think(thought, "")
        parts.say(said)
        return parts.reply()

    def _without_header(self, text: str) -> str:
        """Where a reply is several messages, the one before a call has a header of its own."""
        if self.opening_is_markup and (tags := TAG.findall(self.opening)):
            header = rf"(?:(?:{TAG.pattern}|\A\s?to=)[^<\[]{{0,80}}+)+?{re.escape(tags[-1])}"
            text = re.sub(rf"\A{header}", "", text)
        return self.unframed(text)

    def _next_reasoning(self, text: str, may_lack_opener: bool) -> _Span | None:
        """One that is never closed takes all the rest."""
        spans = []
        for opener, closer in self.reasoning.marks:
            if (start := text.find(opener)) >= 0:
                thought, closed, _ = text[start + len(opener) :].partition(closer)
                last = start + len(opener) + len(thought)
                spans.append(_Span(start, start + len(opener), last, last + len(closed)))
            closes_any_message = closer.startswith("<|")
            if may_lack_opener and not closes_any_message and (last := text.find(closer)) >= 0:
                spans.append(_Span(last, last, last, last + len(closer)))
        return min(spans, default=None)

    def _next_call(self, text: str, before: int) -> tuple[regex.Match[str], CallParser] | None:
        found = [(match, x) for x in self.parsers if (match := x.begins.search(text))]
        in_time = [(match, parser) for match, parser in found if match.start() < before]
        return min(in_time, key=lambda pair: pair[0].start(), default=None)


def _calls(
    parser: CallParser, begun: regex.Match[str], tools: Tools, end: str
) -> tuple[list[Message], int] | None:
    try:
        return parser.read(begun, tools, end)
    except Exception:  # each parser has its own errors
        return None
