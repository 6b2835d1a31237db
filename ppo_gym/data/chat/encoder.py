"""Messages as token ids. The text env, SFT, DPO and reward models all read a chat through this.

A reply's context is always what the template renders at that point of the chat, as in inference.
Many templates render a turn differently once others follow, so no other context is taken on trust.
"""

import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import cached_property

from transformers import PreTrainedTokenizerBase

from ppo_gym.data.chat.messages import (
    REASONING_KEYS,
    Conversation,
    Message,
    Messages,
    reasoning_of,
    to_json,
)
from ppo_gym.data.chat.reasoning import ReasoningFormat
from ppo_gym.data.chat.replies import ReplyReader
from ppo_gym.data.chat.template import (
    ASKED,
    CALL,
    MARK,
    QUESTION,
    REPLIED,
    REPLY,
    RESULT,
    TOOL,
    Template,
)
from ppo_gym.data.chat.tokens import Disarmer, TokenCoder, after_prefix, any_of, common_start
from ppo_gym.errors import InputError, name_and_flag

BEGUN = "is_begun"
"""Marks a message that the next one continues."""
_LONGEST_OPENER = 64  # tokens


class Chat:
    """A tokenizer's template with its `options`. `stops` are the ids at which `generate` stops."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        options: Mapping[str, object] | None = None,
        stops: Collection[int] = (),
    ) -> None:
        self.template, self.coder = Template(tokenizer, options or {}), TokenCoder(tokenizer)
        self.check_options(options or {})
        self._stops = {
            self.coder.decode([token]): token for token in stops if token < len(tokenizer)
        }
        self._stops.pop("", None)
        self._generation_stops = set(stops)
        if tokenizer.eos_token_id is not None:
            self._stops[tokenizer.eos_token] = tokenizer.eos_token_id

        self._reasoning = ReasoningFormat.of(self.template).with_marks_of(
            tokenizer.response_template
        )
        closing, following = self._around_end(Conversation([QUESTION, REPLY]), QUESTION)
        self._closes_replies = bool(self.coder.added_in(closing))
        self.end = self._end_in(closing, following)
        """The token that ends a reply, as text."""
        self._closing = closing.partition(self.end)[0] if self.end else closing
        self._ends = self._stops | {
            x: self.coder.added[x] for x in [self.end] if x in self.coder.added
        }

        self._between_turns = between_turns = following.partition(MARK)[0]
        self._keep_in_turn = Disarmer(
            {*self.coder.added_in(between_turns), *self._ends} & self.coder.added.keys()
        )
        in_template = {token for token in self.coder.added if token in self.template.source}
        self._keep_as_text = Disarmer(
            {*self.coder.special, *in_template, *self.coder.added_in(between_turns)}
        )

    @property
    def end_tokens(self) -> set[int]:
        """Those that `generate` stops at, and the template's ends of a reply and a call."""
        of_calls = [self.coder.added[x] for x in [self.call_end] if x in self.coder.added]
        return {*self._generation_stops, *self._ends.values(), *of_calls}

    @cached_property
    def call_end(self) -> str:
        """The token that ends a reply which calls a tool, as text."""
        if not self.template.has_calls:
            return self.end
        closing, following = self._around_end(Conversation([QUESTION, CALL], [TOOL]), RESULT)
        if self.end in closing:
            return self.end
        if self._closes_replies:
            return self._end_in(closing, "")
        return self._end_in("", following.removeprefix(closing))  # it opens the result's turn

    def check_options(self, options: Mapping[str, object]) -> None:
        """A template ignores a keyword that it does not know."""
        words = re.findall(r"\w+", self.template.source) if options else []
        if unknown := [key for key in options if key not in words]:
            raise InputError(
                f'{self.template.name} has no keyword "{unknown[0]}". Correct it in '
                f"{name_and_flag('chat_template_kwargs')}, or leave it out."
            )

    def text(self, chat: Conversation, *, cue: bool = False, prefill: bool = False) -> str:
        """Special tokens in the text of users and tools stay text. An assistant or the system may
        write any, such as `<think>`, but those that would end its turn."""
        messages = list(map(self._disarmed, chat.messages))
        chat = replace(chat, messages=messages, tools=self._keep_in_turn(chat.tools))
        return self.template.render(chat, cue=cue, prefill=prefill)

    def context(self, chat: Conversation) -> list[int]:
        """What a model reads before it replies. If the assistant spoke last, it goes on."""
        return self.coder.encode(self._context_text(chat))

    def whole(self, chat: Conversation) -> list[int]:
        """What a reward model reads."""
        return self.coder.encode(self.text(chat))

    def next_context(
        self, before: Conversation, context: list[int], reply: list[int], after: Conversation
    ) -> list[int]:
        """`context(after)`, where `reply` was sampled after the `context` of `before`. As long as
        the template only appends, the ids that the model has read and sampled stay as they are."""
        old, new = self._context_text(before), self._context_text(after)
        for kept in (reply, reply[:-1]):  # it may have stopped on another token than the template's
            rest = after_prefix(new, old + self.coder.decode_after(context, kept))
            if rest is not None:
                return [*context, *kept, *self.coder.encode_after([context[-1], *kept], rest)]
        return self.coder.encode(new)

    @cached_property
    def reader(self) -> ReplyReader:
        """It reads no calls: `reader_with_calls` adds that."""
        opening = self.opening
        for _, closer in self._reasoning.marks:
            if closer in opening:  # it leaves the reasoning empty
                opening = opening.partition(closer)[2].lstrip()
                opening = opening.removeprefix(self._reasoning.before_answer)
        is_markup = bool(self.coder.added_in(opening))
        return ReplyReader(self._reasoning, opening, self._closing, is_markup)

    @cached_property
    def framing_tokens(self) -> set[int]:
        """Those that open or end a turn."""
        framing = self.coder.added_in(self._between_turns)
        marks = [mark for pair in self._reasoning.marks for mark in pair]
        return {self.coder.added[x] for x in framing if x not in marks} | self.end_tokens

    def as_written(self, shown: Conversation, context: list[int], reply: list[int]) -> str:
        """A reply with what its context has of it: a prefill, or the opener of its reasoning."""
        text = self.coder.decode_after(context, reply)
        if (last := shown.messages[-1])["role"] == "assistant":
            return last["content"] + text
        return self._reasoning.begun_by(self.coder.decode(context[-_LONGEST_OPENER:]), text) + text

    def after_reply(self, chat: Conversation, answers: Messages) -> list[int]:
        """The ids between the end of the last message and the reply that follows `answers`."""
        stand_in = CALL if answers[0]["role"] == "tool" else REPLY
        text = self.template.try_render(
            chat.with_messages([QUESTION, stand_in, *map(self._disarmed, answers)]), cue=True
        )
        ends = any_of(filter(None, [self.end, self.call_end]))
        return self.coder.encode(ends.split(text.partition(REPLIED)[2], maxsplit=1)[-1])

    def reply_text(self, chat: Conversation) -> tuple[str, str]:
        """The context of the last message, and what a model must write after it, up to its end."""
        *earlier, message = chat.messages
        if earlier[-1].get(BEGUN):
            return self._rest_of_reply(chat)
        context = self.text(chat.with_messages(earlier), cue=True)
        message, thought = self._with_reasoning_apart(message)
        chat = chat.with_messages([*earlier, message])
        whole = self.text(chat).removesuffix(self._trailer(chat))
        reply = whole.removeprefix(context) if whole.startswith(context) else self._diverging(chat)
        closer = self._reasoning.marks[0].closer
        is_closed = reply.count(closer) > to_json(message).count(closer)
        reply = self._with_reasoning(context, reply, self._keep_in_turn(thought), is_closed)
        return context, self._up_to_end(reply, chat)

    def _rest_of_reply(self, chat: Conversation) -> tuple[str, str]:
        """For a reply that the message before it has begun."""
        *earlier, message = chat.messages
        context = self.text(chat.with_messages(earlier), prefill=True)
        return context, self._disarmed(message)["content"] + self._closing + self.end

    def _with_reasoning_apart(self, message: Message) -> tuple[Message, str]:
        """With its reasoning where the template looks for it, if anywhere; and that reasoning."""
        key, content = self._reasoning.key, message["content"]
        given = reasoning_of(message)
        thought = str(given or "").strip()
        if self._reasoning.is_native and not given:
            reply = ReplyReader(self._reasoning).of_data(content)
            thought, content = reply.reasoning or "", reply.answer
        apart = {name: x for name, x in message.items() if name not in REASONING_KEYS}
        apart["content"] = content
        # Without the key, a template would look for the reasoning in the content.
        is_given = thought or self._reasoning.marks[0].closer in content
        return apart | ({key: thought} if key and is_given else {}), thought

    def _with_reasoning(self, context: str, reply: str, thought: str, is_closed: bool) -> str:
        """A template may drop the reasoning from a finished reply, or the marks that its generation
        prompt has written. A model has to write what fits that prompt. `is_closed` tells whether
        `reply` has a closer of the template's."""
        opener, closer = self._reasoning.marks[0]
        shown, _, answer = reply.partition(closer) if is_closed else ("", "", reply)
        is_open = self._reasoning.begun_by(context).strip() == opener
        if context.rstrip().endswith(closer) and closer not in self._closing:  # thinking is off
            return answer.lstrip() if is_closed else reply
        if is_closed and thought in shown:
            return reply.lstrip().removeprefix(opener) if is_open and opener in shown else reply
        if not thought:
            return closer * is_open + reply
        rest = f"{thought}\n{closer}\n\n{answer.lstrip()}"
        return rest if is_open else f"{opener}\n{rest}"

    def _trailer(self, chat: Conversation) -> str:
        """Some templates write a reminder or a generation prompt after any chat."""
        asked = chat.with_messages([QUESTION])
        after = self.template.try_render(asked).partition(ASKED)[2]
        ended = any_of(self._stops).search(after)
        if not ended and (first := any_of(self.coder.added_in(after)).match(after)):
            has_cue = self.template.try_render(asked, cue=True).partition(ASKED)[2] == after
            ended = first if has_cue or after.count(first[0]) > 1 else None
        return after[ended.end() :].lstrip() if ended else ""

    def _up_to_end(self, reply: str, chat: Conversation) -> str:
        """A call may be a message of its own, with an end token before it."""
        *earlier, message = chat.messages
        end = self.call_end if "tool_calls" in message else self.end
        ends = any_of(filter(None, [*self._ends, end]))
        found, skipped = list(ends.finditer(reply)), 0
        if len(found) > 1 and "tool_calls" in message:
            marked = [
                x | {"function": x["function"] | {"name": MARK}} for x in message["tool_calls"]
            ]
            text = self._diverging(chat.with_messages([*earlier, message | {"tool_calls": marked}]))
            skipped = len(ends.findall(text.rpartition(MARK)[0]))
        return reply[: found[skipped].end()] if skipped < len(found) else reply + end

    def _context_text(self, chat: Conversation) -> str:
        prefill = chat.messages[-1]["role"] == "assistant"
        return self.text(chat, cue=not prefill, prefill=prefill)

    def _disarmed(self, message: Message) -> Message:
        if message["role"] == "assistant":
            if (key := self._reasoning.key) and (thought := reasoning_of(message)):
                message = {key: thought} | message
            for end in self._ends:  # data may have an end token written out
                if message["content"].rstrip().endswith(end):
                    message = message | {"content": message["content"].rpartition(end)[0]}
        if message["role"] in ("assistant", "system", "developer"):
            return self._keep_in_turn(message)
        return self._keep_as_text(message)

    def _diverging(self, chat: Conversation) -> str:
        """The last message, from where it differs from the generation prompt for it."""
        *earlier, previous, message = chat.messages
        marked = chat.with_messages([*earlier, previous | {"content": ASKED}])
        whole = marked.with_messages([*marked.messages, message])
        cue, trailer = self.text(marked, cue=True).partition(ASKED)[2], self._trailer(chat)
        cue = cue if cue.endswith(trailer) else cue.replace(trailer, "", 1)
        reply = self.text(whole).partition(ASKED)[2].removesuffix(trailer)
        return reply.removeprefix(common_start(cue, reply))

    def _around_end(self, chat: Conversation, answer: Message) -> tuple[str, str]:
        """What follows the text of a reply: as the last message, and once it is answered."""
        answered = chat.with_messages([*chat.messages, answer | {"content": MARK}])
        last, past = self.template.render(chat), self.template.render(answered, cue=True)
        last = last.removesuffix(self._trailer(chat))
        return last.partition(REPLIED)[2], past.partition(REPLIED)[2]

    def _end_in(self, closing: str, following: str) -> str:
        tokens = self.coder.added_in(closing)
        if known := [token for token in tokens if token in self._stops]:
            return known[0]
        if tokens and closing.rstrip().endswith(tokens[-1]):
            return tokens[-1]
        # Some templates close no reply. A model then ends it by opening the next turn.
        opening = self.coder.added_in(following)
        if opening and following.lstrip().startswith(opening[0]):
            return opening[0]
        return self.coder.tokenizer.eos_token or ""

    @cached_property
    def opening(self) -> str:
        """What the template writes between its cue and a reply's text."""
        return self.reply_text(Conversation([QUESTION, REPLY]))[1].partition(REPLIED)[0]
