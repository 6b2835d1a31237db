"""Messages as token ids. The text env, SFT, DPO and reward models all read a chat through this.

A reply's context is always what the template renders at that point of the chat, as in inference.
Many templates render a turn differently once others follow, so no other context is taken on trust.
"""

import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import cached_property

from transformers import PreTrainedTokenizerBase

from ppo_gym.data.messages import Conversation, Message
from ppo_gym.data.template import CALL, MARK, QUESTION, REPLIED, REPLY, RESULT, TOOL, Template
from ppo_gym.data.tokens import Disarmer, TokenCoder, after_prefix, any_of, common_length
from ppo_gym.errors import InputError
from ppo_gym.settings import name_and_flag

TAG = re.compile(r"<[^<>\s]{1,40}>")
BEGUN = "is_begun"
"""Marks a message that the next one continues."""
_REASONING = re.compile(r"\s*<think>(.*?)</think>\s*(.*)", re.DOTALL)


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

        closing, following = self._around_end(Conversation([QUESTION, REPLY]), QUESTION)
        self._closes_replies = bool(self.coder.added_in(closing))
        self.end = self._end_in(closing, following)
        """The token that ends a reply, as text."""
        self._closing = closing.partition(self.end)[0] if self.end else closing
        self._ends = self._stops | {
            x: self.coder.added[x] for x in [self.end] if x in self.coder.added
        }

        between_turns = following.partition(MARK)[0]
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

    def body(self, context: list[int], reply: list[int]) -> list[int]:
        """A sampled reply that has lost its end token, without the template's wrapping."""
        if self.coder.added_in(self._closing):
            closing = self.coder.encode_after([*context, *reply][:1], self._closing)
            if reply[-len(closing) :] == closing:
                reply = reply[: -len(closing)]
        if self._opening_is_markup:
            opening = self.coder.encode_after(context, self.opening)
            if reply[: len(opening)] == opening:
                reply = reply[len(opening) :]
        return reply

    def content(self, context: list[int], body: list[int]) -> str:
        """What the template must be given for that reply in later turns."""
        text = self.coder.decode_after(context, body)
        if self._opening_is_markup:  # what comes before it is reasoning, in a message of its own
            text = text.rpartition(self.opening)[2]
        elif not self.opening.strip():
            text = text.removeprefix(self.opening)
        return text.removesuffix(self._closing)

    def reply_text(self, chat: Conversation) -> tuple[str, str]:
        """The context of the last message, and what a model must write after it, up to its end."""
        *earlier, message = chat.messages
        if earlier[-1].get(BEGUN):
            return self._rest_of_reply(chat)
        context = self.text(chat.with_messages(earlier), cue=True)
        whole = self.text(chat)
        if apart := self._with_reasoning_apart(chat, whole):
            return self.reply_text(apart)
        reply = whole.removeprefix(context)
        if not whole.startswith(context):
            unmatched_cue, reply = self._diverging(chat)
            reply = _after_cue(unmatched_cue, reply, self._disarmed(message))
        return context, self._up_to_end(reply, message)

    def _rest_of_reply(self, chat: Conversation) -> tuple[str, str]:
        """For a reply that the message before it has begun."""
        *earlier, message = chat.messages
        context = self.text(chat.with_messages(earlier), prefill=True)
        return context, self._disarmed(message)["content"] + self._closing + self.end

    def _with_reasoning_apart(self, chat: Conversation, text: str) -> Conversation | None:
        """Some templates look for reasoning only under a key of its own, and would show it twice or
        as a part of the answer."""
        *earlier, message = chat.messages
        if not (found := _REASONING.match(message["content"])) or "reasoning_content" in message:
            return None
        reply = message | {"reasoning_content": found[1].strip(), "content": found[2]}
        apart = chat.with_messages([*earlier, reply])
        other = self.text(apart)
        is_better = reply["reasoning_content"] in other and other.count("</think>") < text.count(
            "</think>"
        )
        return apart if is_better else None

    def _up_to_end(self, reply: str, message: Message) -> str:
        end = self.call_end if "tool_calls" in message else self.end
        if found := any_of(filter(None, [*self._ends, end])).search(reply):
            return reply[: found.end()]
        return reply + end

    def _context_text(self, chat: Conversation) -> str:
        prefill = chat.messages[-1]["role"] == "assistant"
        return self.text(chat, cue=not prefill, prefill=prefill)

    def _disarmed(self, message: Message) -> Message:
        if message["role"] == "assistant":  # data may have an end token written out
            for end in self._ends:
                if message["content"].rstrip().endswith(end):
                    message = message | {"content": message["content"].rpartition(end)[0]}
        if message["role"] in ("assistant", "system", "developer"):
            return self._keep_in_turn(message)
        return self._keep_as_text(message)

    def _diverging(self, chat: Conversation) -> tuple[str, str]:
        """The cue for the last message and that message, each from where the two differ."""
        *earlier, previous, message = chat.messages
        marked = [*earlier, previous | {"content": MARK}]
        texts = (
            self.text(chat.with_messages(marked), cue=True),
            self.text(chat.with_messages([*marked, message])),
        )
        cue, reply = (
            re.findall(f"{TAG.pattern}|.", x.partition(MARK)[2], re.DOTALL) for x in texts
        )
        shared = common_length(cue, reply)
        return "".join(cue[shared:]), "".join(reply[shared:])

    def _around_end(self, chat: Conversation, answer: Message) -> tuple[str, str]:
        """What follows the text of a reply: as the last message, and once it is answered."""
        answered = chat.with_messages([*chat.messages, answer | {"content": MARK}])
        last, past = self.template.render(chat), self.template.render(answered, cue=True)
        closing, following = last.partition(REPLIED)[2], past.partition(REPLIED)[2]
        asked = Conversation([QUESTION])
        if self.template.render(asked) == self.template.render(asked, cue=True):
            # It writes its cue whether asked to or not, and that is no part of the reply.
            tokens = self.coder.added_in(closing)
            if len(tokens) > 1 and following.partition(MARK)[2].endswith(
                closing.partition(tokens[0])[2]
            ):
                closing = "".join(closing.partition(tokens[0])[:2])
        return closing, following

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

    @cached_property
    def _opening_is_markup(self) -> bool:
        """Whether it has special tokens, and is not reasoning that is left empty."""
        return bool(self.coder.added_in(self.opening)) and "</" not in self.opening


def _after_cue(cue: str, reply: str, message: Message) -> str:
    """A reply that fits a cue which the template does not write before a finished reply."""
    if cue.strip() and cue.strip() in reply:  # the cue closes the reasoning before it begins
        return reply.partition(cue.strip())[2].lstrip()
    opened = re.fullmatch(r"\s*<(\w+)>\s*", cue)
    if opened is None or (closer := f"</{opened[1]}>") in reply:
        return reply
    # The cue opens the reasoning, and the template has dropped that from the reply.
    thought = message["content"].rpartition(closer)[0].strip(" ").removeprefix(cue.strip())
    return f"{(thought or message.get('reasoning_content', '')).lstrip()}{closer}{reply}"
