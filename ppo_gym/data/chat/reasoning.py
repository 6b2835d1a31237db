"""Detects how a chat template marks reasoning, by rendering probe messages."""

import itertools
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ppo_gym.data.chat.messages import REASONING_KEYS, Conversation
from ppo_gym.data.chat.template import ASKED, CALL, QUESTION, REPLIED, REPLY, TOOL, Template
from ppo_gym.data.chat.tokens import TAG, common_start

_THOUGHT = "xTHOUGHTx"
_THINKING_ON = {"enable_thinking": True, "thinking": True}
_SPACE = r"(?:\\[sn][*+?]?)*"
# Text with white space around it. It may be optional, and a lookahead may follow.
_TEXT_PATTERN = re.compile(
    rf"{_SPACE}(?P<optional>\(\?:)?(?P<text>(?:\\[\Wn]|[^\\*+?|()\[.^$])+?){_SPACE}"
    rf"(?(optional)\)\?){_SPACE}(?:\(\?=.*\))?"
)


class Marks(NamedTuple):
    """The delimiters of a reasoning block, such as `<think>` and `</think>`."""

    opener: str
    closer: str


_THINK = Marks("<think>", "</think>")  # any model may have been taught these
_OTHER_MARKS = (Marks("[THINK]", "[/THINK]"), Marks("<|START_THINKING|>", "<|END_THINKING|>"))


@dataclass(frozen=True)
class ReasoningFormat:
    marks: tuple[Marks, ...]
    """The template's own marks come first."""
    is_native: bool
    """Whether the template supports reasoning."""
    key: str | None = None
    """The message key that the template reads reasoning from. None if it is part of the content."""
    before_answer: str = ""
    """What the template writes between the closer and the answer."""

    @classmethod
    def of(cls, template: Template) -> "ReasoningFormat":
        known = [x for x in (*_OTHER_MARKS, _THINK) if any(mark in template.source for mark in x)]
        replies = [REPLY, CALL] if template.has_calls else [REPLY]
        # transformers may copy reasoning to every key, so try those in the template's source first.
        keys = sorted(REASONING_KEYS, key=lambda x: not re.search(rf"[.'\"]{x}\b", template.source))
        for options, reply, key in itertools.product(({}, _THINKING_ON), replies, keys):
            tools = [TOOL] if reply is CALL else None
            chat = Conversation([QUESTION, reply | {key: _THOUGHT}], tools, options)
            before, found, after = template.try_render(chat).partition(ASKED)[2].partition(_THOUGHT)
            if found and REPLIED in after:
                between = after.partition(REPLIED)[0]
                tag = TAG.search(between)
                closer = tag[0] if tag else between.strip()
                own = Marks(_opener(template, before), closer)
                rest = between.partition(closer)[2] if reply is REPLY and closer else ""
                marks = [x for x in (own, *known, _THINK) if all(x)]
                return cls(tuple(dict.fromkeys(marks)), True, key, rest.strip())
        return cls(tuple(dict.fromkeys([*known, _THINK])), bool(known))

    def with_marks_of(self, response_template: Mapping[str, Any] | None) -> "ReasoningFormat":
        """Adds the marks that a response template gives as text or as a simple pattern."""
        marks = list(self.marks)
        for field in reasoning_fields(response_template):
            for opener, closer in itertools.product(_texts(field, "open"), _texts(field, "close")):
                position = len(marks) if self.key else 0  # marks found by rendering stay first
                marks.insert(position, Marks(opener, closer))
        return replace(self, marks=tuple(dict.fromkeys(marks)))

    def begun_by(self, context: str, reply: str = "") -> str:
        """The reasoning opener that ends `context`: all of it, or a part that `reply` completes."""
        for opener, _ in self.marks:
            if context.rstrip().endswith(opener):
                return context[context.rindex(opener) :]
            for size in range(1, len(opener)):
                if context.endswith(opener[:size]) and reply.startswith(opener[size:]):
                    return opener[:size]
        return ""


def reasoning_fields(response_template: Mapping[str, Any] | None) -> list[Mapping[str, Any]]:
    fields = (response_template or {}).get("fields", {})
    return [fields[key] for key in REASONING_KEYS if isinstance(fields.get(key), Mapping)]


def _texts(field: Mapping[str, Any], side: str) -> list[str]:
    """The literal texts of a field's "open" or "close" side. A complex pattern gives none."""
    texts = field.get(side) or []
    if pattern := field.get(f"{side}_pattern"):
        found = _TEXT_PATTERN.fullmatch(pattern)
        texts = re.sub(r"\\(\W)", r"\1", found["text"]).replace(r"\n", "\n") if found else []
    return [text.strip() for text in ([texts] if isinstance(texts, str) else texts) if text.strip()]


def _opener(template: Template, before: str) -> str:
    """Finds the opening mark in `before`, the text that precedes the rendered reasoning.

    It starts at the tag where `before` diverges from a past reply without reasoning, or at an
    earlier tag if a user's turn has that one too.
    """
    past = template.try_render(Conversation([QUESTION, REPLY, QUESTION])).partition(ASKED)[2]
    shared = len(common_start(before, past.partition(REPLIED)[0]))
    if TAG.match(own := before[shared:].strip()):
        return own
    asked = template.try_render(Conversation([QUESTION]))
    endings = [before[tag.start() :].strip() for tag in TAG.finditer(before, 0, shared)]
    return next((x for x in reversed(endings) if x not in asked), own)
