"""Tokenizes chats, for the text env, SFT, DPO and reward models alike.

A reply's context is always what the template renders at that point of the chat, as in inference.
Many templates render a turn differently once others follow, so a rendering of the whole chat cannot
just be sliced.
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
from ppo_gym.data.chat.tokens import (
    SpecialTokenEscaper,
    TokenCoder,
    after_prefix,
    any_of,
    common_start,
)
from ppo_gym.errors import InputError, name_and_flag

BEGUN = "is_begun"
"""The key that marks a prefill: an assistant message that the next one continues."""
_LONGEST_OPENER = 64  # tokens


class Chat:
    """A tokenizer with its chat template. `options` are the template's kwargs, and `stops` are the
    ids at which `generate` stops."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        options: Mapping[str, object] | None = None,
        stops: Collection[int] = (),
    ) -> None:
        self.template = Template(tokenizer, options or {})
        self.coder = TokenCoder(tokenizer)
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
        closing, following = self._text_after_reply(Conversation([QUESTION, REPLY]), QUESTION)
        self._closes_replies = bool(self.coder.added_in(closing))
        self.end = self._find_end_token(closing, following)
        """The token that ends a reply, as text."""
        self._closing = closing.partition(self.end)[0] if self.end else closing
        self._ends = dict(self._stops)
        if self.end in self.coder.added:
            self._ends[self.end] = self.coder.added[self.end]

        self._between_turns = following.partition(MARK)[0]
        delimiters = set(self.coder.added_in(self._between_turns))
        turn_tokens = {*delimiters, *self._ends} & self.coder.added.keys()
        self._escape_turn_tokens = SpecialTokenEscaper(turn_tokens)
        in_template = {token for token in self.coder.added if token in self.template.source}
        self._escape_special_tokens = SpecialTokenEscaper(
            self.coder.special | in_template | delimiters
        )

    @property
    def end_tokens(self) -> set[int]:
        """The ids that stop `generate`, and the template's end tokens for replies and calls."""
        ids = {*self._generation_stops, *self._ends.values()}
        if self.call_end in self.coder.added:
            ids.add(self.coder.added[self.call_end])
        return ids

    @cached_property
    def call_end(self) -> str:
        """The token that ends a reply which calls a tool, as text."""
        if not self.template.has_calls:
            return self.end
        closing, following = self._text_after_reply(Conversation([QUESTION, CALL], [TOOL]), RESULT)
        if self.end in closing:
            return self.end
        if self._closes_replies:
            return self._find_end_token(closing, "")
        # The token that opens the result's turn ends the call.
        return self._find_end_token("", following.removeprefix(closing))

    def check_options(self, options: Mapping[str, object]) -> None:
        """Refuses kwargs that the template does not use, which it would silently ignore."""
        words = re.findall(r"\w+", self.template.source) if options else []
        if unknown := [key for key in options if key not in words]:
            raise InputError(
                f'{self.template.name} has no keyword "{unknown[0]}". Correct it in '
                f"{name_and_flag('chat_template_kwargs')}, or leave it out."
            )

    def text(
        self, chat: Conversation, *, add_generation_prompt: bool = False, prefill: bool = False
    ) -> str:
        """Renders a chat, with special tokens escaped in user and tool messages. Assistant and
        system messages may contain any, such as `<think>`, except those that delimit a turn."""
        messages = list(map(self._escaped, chat.messages))
        chat = replace(chat, messages=messages, tools=self._escape_turn_tokens(chat.tools))
        return self.template.render(
            chat, add_generation_prompt=add_generation_prompt, prefill=prefill
        )

    def context(self, chat: Conversation) -> list[int]:
        """The prompt ids for the next reply. A final assistant message is a prefill."""
        return self.coder.encode(self._context_text(chat))

    def whole(self, chat: Conversation) -> list[int]:
        """The ids of a finished chat, as a reward model reads it."""
        return self.coder.encode(self.text(chat))

    def next_context(
        self, before: Conversation, context: list[int], reply: list[int], after: Conversation
    ) -> list[int]:
        """Returns `context(after)`, where `reply` was sampled from the `context` of `before`. If
        the template only appends, the earlier ids are kept and not tokenized again."""
        old, new = self._context_text(before), self._context_text(after)
        for kept in (reply, reply[:-1]):  # the sampled end token may not be the template's
            rest = after_prefix(new, old + self.coder.decode_after(context, kept))
            if rest is not None:
                return [*context, *kept, *self.coder.encode_after([context[-1], *kept], rest)]
        return self.coder.encode(new)

    @cached_property
    def reader(self) -> ReplyReader:
        """A reply parser without tool calls. `reader_with_calls` adds those."""
        opening = self.opening
        for _, closer in self._reasoning.marks:
            if closer in opening:  # the template writes an empty reasoning block
                opening = opening.partition(closer)[2].lstrip()
                opening = opening.removeprefix(self._reasoning.before_answer)
        is_markup = bool(self.coder.added_in(opening))
        return ReplyReader(self._reasoning, opening, self._closing, is_markup)

    @cached_property
    def framing_tokens(self) -> set[int]:
        """The ids of the tokens that open or end a turn."""
        framing = self.coder.added_in(self._between_turns)
        marks = [mark for pair in self._reasoning.marks for mark in pair]
        return {self.coder.added[x] for x in framing if x not in marks} | self.end_tokens

    def as_written(self, shown: Conversation, context: list[int], reply: list[int]) -> str:
        """Decodes a reply, with its start from the context: a prefill or a reasoning opener."""
        text = self.coder.decode_after(context, reply)
        if (last := shown.messages[-1])["role"] == "assistant":
            return last["content"] + text
        return self._reasoning.begun_by(self.coder.decode(context[-_LONGEST_OPENER:]), text) + text

    def after_reply(self, chat: Conversation, answers: Messages) -> list[int]:
        """The ids between the end of the last message and the reply that follows `answers`."""
        probe = CALL if answers[0]["role"] == "tool" else REPLY
        text = self.template.try_render(
            chat.with_messages([QUESTION, probe, *map(self._escaped, answers)]),
            add_generation_prompt=True,
        )
        ends = any_of(filter(None, [self.end, self.call_end]))
        return self.coder.encode(ends.split(text.partition(REPLIED)[2], maxsplit=1)[-1])

    def reply_text(self, chat: Conversation) -> tuple[str, str]:
        """Returns the last message's context, and its target text including the end token."""
        *earlier, message = chat.messages
        if earlier[-1].get(BEGUN):
            return self._prefilled_reply_text(chat)
        context = self.text(chat.with_messages(earlier), add_generation_prompt=True)
        message, thought = self._split_reasoning(message)
        chat = chat.with_messages([*earlier, message])
        whole = self.text(chat).removesuffix(self._trailer(chat))
        reply = (
            whole.removeprefix(context)
            if whole.startswith(context)
            else self._after_generation_prompt(chat)
        )
        closer = self._reasoning.marks[0].closer
        is_closed = reply.count(closer) > to_json(message).count(closer)
        reply = self._align_reasoning(context, reply, self._escape_turn_tokens(thought), is_closed)
        return context, self._up_to_end(reply, chat)

    def _prefilled_reply_text(self, chat: Conversation) -> tuple[str, str]:
        """`reply_text` for a message that continues a prefill."""
        *earlier, message = chat.messages
        context = self.text(chat.with_messages(earlier), prefill=True)
        return context, self._escaped(message)["content"] + self._closing + self.end

    def _split_reasoning(self, message: Message) -> tuple[Message, str]:
        """Moves a message's reasoning to the template's key, if any. Also returns the reasoning."""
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

    def _align_reasoning(self, context: str, reply: str, thought: str, is_closed: bool) -> str:
        """Makes a reply's reasoning fit the generation prompt that ends `context`.

        In a finished reply, a template may drop the reasoning, or the marks that its generation
        prompt wrote. `is_closed` is whether the template wrote a closing mark into `reply`.
        """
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
        """The text that some templates append to every chat: a reminder or a generation prompt."""
        asked = chat.with_messages([QUESTION])
        after = self.template.try_render(asked).partition(ASKED)[2]
        ended = any_of(self._stops).search(after)
        if not ended and (first := any_of(self.coder.added_in(after)).match(after)):
            prompted = self.template.try_render(asked, add_generation_prompt=True)
            always_prompts = prompted.partition(ASKED)[2] == after
            ended = first if always_prompts or after.count(first[0]) > 1 else None
        return after[ended.end() :].lstrip() if ended else ""

    def _up_to_end(self, reply: str, chat: Conversation) -> str:
        """Cuts a reply after its end token, or appends one. A template may render a tool call as a
        separate message, so end tokens before the last call are skipped."""
        *earlier, message = chat.messages
        end = self.call_end if "tool_calls" in message else self.end
        ends = any_of(filter(None, [*self._ends, end]))
        found, skipped = list(ends.finditer(reply)), 0
        if len(found) > 1 and "tool_calls" in message:
            marked = [
                x | {"function": x["function"] | {"name": MARK}} for x in message["tool_calls"]
            ]
            text = self._after_generation_prompt(
                chat.with_messages([*earlier, message | {"tool_calls": marked}])
            )
            skipped = len(ends.findall(text.rpartition(MARK)[0]))
        return reply[: found[skipped].end()] if skipped < len(found) else reply + end

    def _context_text(self, chat: Conversation) -> str:
        prefill = chat.messages[-1]["role"] == "assistant"
        return self.text(chat, add_generation_prompt=not prefill, prefill=prefill)

    def _escaped(self, message: Message) -> Message:
        if message["role"] == "assistant":
            if (key := self._reasoning.key) and (thought := reasoning_of(message)):
                message = {key: thought} | message
            for end in self._ends:  # data may have an end token written out
                if message["content"].rstrip().endswith(end):
                    message = message | {"content": message["content"].rpartition(end)[0]}
        if message["role"] in ("assistant", "system", "developer"):
            return self._escape_turn_tokens(message)
        return self._escape_special_tokens(message)

    def _after_generation_prompt(self, chat: Conversation) -> str:
        """Renders the last message, from where it diverges from its generation prompt."""
        *earlier, previous, message = chat.messages
        marked = chat.with_messages([*earlier, previous | {"content": ASKED}])
        whole = marked.with_messages([*marked.messages, message])
        generation_prompt = self.text(marked, add_generation_prompt=True).partition(ASKED)[2]
        trailer = self._trailer(chat)
        if not generation_prompt.endswith(trailer):
            generation_prompt = generation_prompt.replace(trailer, "", 1)
        reply = self.text(whole).partition(ASKED)[2].removesuffix(trailer)
        return reply.removeprefix(common_start(generation_prompt, reply))

    def _text_after_reply(self, chat: Conversation, answer: Message) -> tuple[str, str]:
        """The text after a reply's content: when it is the last message, and when `answer`
        follows."""
        answered = chat.with_messages([*chat.messages, answer | {"content": MARK}])
        last = self.template.render(chat)
        past = self.template.render(answered, add_generation_prompt=True)
        last = last.removesuffix(self._trailer(chat))
        return last.partition(REPLIED)[2], past.partition(REPLIED)[2]

    def _find_end_token(self, closing: str, following: str) -> str:
        """Picks the end token from the two texts that `_text_after_reply` returns."""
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
        """What the template writes between the generation prompt and a reply's content."""
        return self.reply_text(Conversation([QUESTION, REPLY]))[1].partition(REPLIED)[0]
