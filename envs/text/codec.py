"""Between an episode's text and its token ids, by the rules in a text env's settings."""

import copy
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, cached_property
from typing import cast

from transformers import PreTrainedTokenizerBase

from ppo_gym import limits
from ppo_gym.config.envs import TextSettings
from ppo_gym.data.chat.call_detection import reader_with_calls
from ppo_gym.data.chat.encoder import Chat
from ppo_gym.data.chat.messages import Conversation, Message, Messages
from ppo_gym.data.chat.replies import Reply, ReplyReader
from ppo_gym.data.chat.template import CALL, REPLY, TemplateError
from ppo_gym.data.chat.tokens import TokenCoder, any_of
from ppo_gym.data.chat.truncation import fit_chat, fit_text
from ppo_gym.data.rows import Row
from ppo_gym.envs.text.episode import Choices, TextEpisode
from ppo_gym.envs.text.lengths import Lengths
from ppo_gym.envs.text.tools import load_response_template
from ppo_gym.errors import InputError, excerpt, name_and_flag
from ppo_gym.models.pretrained import chat_for, usual_end_tokens

_CHOICES_KEPT = 256
_CHARACTERS_AT_ONCE = 2**15


class Codec:
    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, settings: TextSettings, lengths: Lengths
    ) -> None:
        self._coder, self._settings, self._lengths = TokenCoder(tokenizer), settings, lengths
        self.chat, self.stops = None, settings.stop_strings
        if settings.chat_template and tokenizer.chat_template:
            self.chat = chat_for(tokenizer, settings.chat_template_kwargs)
        elif settings.system_prompt is not None:
            raise InputError(
                "A system prompt needs a chat template, and none is in use. Name a chat model, or "
                "set system_prompt (--system-prompt) to None."
            )
        elif settings.chat_template_kwargs:
            raise InputError(
                f"{name_and_flag('chat_template_kwargs')} needs a chat template, and none is in "
                "use. Leave it out."
            )
        self.end_tokens = self._find_end_tokens(tokenizer)
        self._reader = self.chat.reader if self.chat else None
        self._framing_text = self._find_framing_text(tokenizer)
        self._choices: dict[tuple[int, tuple[str, ...]], Choices] = {}

    def encode_prompt(self, row: Row) -> tuple[list[int], Conversation | None, bool]:
        """Its ids, the chat that they show if there is a template, and whether it had to be cut."""
        limit, chat = self._lengths.prompt, self.chat
        if chat is None:
            if not isinstance(row.prompt, str):
                raise InputError(
                    "A prompt is a list of messages, and no chat template is in use. Name a chat "
                    "model, or give the prompts as text."
                )
            whole_text, encode = row.plain_prompt(), cache(self._encode_plain)
            text = fit_text(whole_text, limit, lambda text: len(encode(text)))
            if text is not None:
                return encode(text), None, text != whole_text
        else:
            whole, encoded = row.conversation(self._settings.system_prompt), []

            def count(messages: Messages) -> int:
                encoded.append(chat.context(whole.with_messages(messages)))
                return len(encoded[-1])

            try:
                messages = fit_chat(whole.messages, limit, count)
            except TemplateError as error:
                raise InputError(f"{row.where} does not fit. {error}") from error
            if messages is whole.messages:
                return encoded[-1], whole, False
            if messages is not None:
                shown = whole.with_messages(messages)
                return chat.context(shown), shown, True
        raise InputError(
            f"The prompt {excerpt(row.prompt)} cannot be cut to {limit} tokens: its template, "
            "system prompt and tools are longer than that. Raise max_prompt_tokens."
        )

    def read_calls(self) -> None:
        """From here on a reply's tool calls are read too."""
        self._reader = self._reader_of_calls

    def of(self, episode: TextEpisode) -> "Codec":
        """With the stops and the tools that its dialogue or program has asked for."""
        if not (episode.stops or episode.reads_calls):
            return self
        own = copy.copy(self)
        own.stops += episode.stops
        if episode.reads_calls:
            own._reader = self._reader_of_calls
        return own

    @cached_property
    def _reader_of_calls(self) -> ReplyReader:
        if self.chat is None:
            raise InputError("Tools need a chat template, and none is in use. Name a chat model.")
        return reader_with_calls(
            self.chat, load_response_template(self._settings.response_template)
        )

    def read(self, episode: TextEpisode, text: str) -> tuple[Reply, Message]:
        """The newest reply in its parts, and as the message that rewards and dialogues get.

        `text` is all of it. Without tools, only a template that knows of reasoning has it parted.
        """
        shown = episode.shown
        if self._reader is None or shown is None:
            return Reply(text), {"role": "assistant", "content": text}
        reply = self._reader(*self._as_written(episode, shown), shown.tools)
        if not (self._reader.reasoning.is_native or self.parts_replies):
            return reply, {"role": "assistant", "content": text}
        answer = reply.answer
        if shown.messages[-1]["role"] == "assistant":
            answer = answer.removeprefix(shown.messages[-1]["content"])
        if episode.reply[-1] in self.end_tokens:
            answer = answer.removesuffix(self._coder.decode(episode.reply[-1:]))
        answer = self._before_stops(self._framing_text.sub("", answer)).strip()
        key = self._reader.reasoning.key or "reasoning_content"
        return reply, replace(reply, answer=answer).message(key)

    @property
    def parts_replies(self) -> bool:
        """Whether a reward gets the reasoning apart from the answer, as TRL decides that."""
        reads_calls = self._reader is not None and bool(self._reader.parsers)
        return reads_calls or bool(self._coder.tokenizer.response_template)

    def may_fit(self, answers: Messages, room: int) -> bool:
        """A long answer is measured piece by piece, since tokenising it whole takes gigabytes."""
        text, count = "".join(message["content"] for message in answers), 0
        for end in range(_CHARACTERS_AT_ONCE, len(text), _CHARACTERS_AT_ONCE):
            count += len(self._coder.encode(text[end - _CHARACTERS_AT_ONCE : end])) - 1
            if count > room:
                return False
        return True

    def encode_answer(
        self, episode: TextEpisode, answers: Messages
    ) -> tuple[list[int], Conversation | None] | None:
        """All that the model reads before its next reply, as ids and as a chat. None if the
        template refuses what the model has said."""
        chat, shown, context, reply = self.chat, episode.shown, episode.context, episode.reply
        if chat is None or shown is None:
            text = "".join(message["content"] for message in answers)
            return [*context, *reply, *self._coder.encode_after(reply, text)], None
        earlier = shown.messages[: -1 if shown.messages[-1]["role"] == "assistant" else None]
        for said, following in self._histories(chat, episode, shown, answers):
            after = shown.with_messages([*earlier, said, *following])
            with suppress(TemplateError):
                return chat.next_context(shown, context, reply, after), after
        # If it refuses a well-behaved reply too, that is not the model's mistake.
        fitting = CALL if answers[0]["role"] == "tool" else REPLY
        chat.context(shown.with_messages([*earlier, fitting, *_without_ids(answers[:1])]))
        return None

    def _histories(
        self, chat: Chat, episode: TextEpisode, shown: Conversation, answers: Messages
    ) -> Iterator[tuple[Message, Messages]]:
        """The reply as its template must be given it, and then with less that it could refuse."""
        reply = episode.said
        if not chat.template.has_calls:  # its calls stay the text that they are
            reply = chat.reader(*self._as_written(episode, shown))
        said = reply.message(chat.reader.reasoning.key)
        yield said, answers
        if reply.calls:
            said, answers = said | {"tool_calls": _without_ids(reply.calls)}, _without_ids(answers)
            yield said, answers
            yield said | {"content": ""}, answers

    def _as_written(self, episode: TextEpisode, shown: Conversation) -> tuple[str, str]:
        """The reply from its start, which may be in the context, and the token that ended it."""
        chat, context, body, end = cast(Chat, self.chat), episode.context, episode.reply, ""
        if episode.ended:
            end = chat.call_end
            # An end token that is ordinary text, such as a full stop, is a part of what was said.
            is_markup = body[-1] in chat.end_tokens or body[-1] in self._coder.added.values()
            body = body[:-1] if is_markup and body[-1] in self.end_tokens else body
        return chat.as_written(shown, context, body), end

    def encode_choices(self, context: list[int], texts: Sequence[str]) -> Choices:
        limits.CHOICES.check(len(texts), "There are", "Allow fewer, or any reply.")
        key = context[-1], tuple(texts)
        choices = self._choices.get(key) or self._spell(*key)
        if len(self._choices) < _CHOICES_KEPT:
            self._choices[key] = choices
        if choices.longest > self._lengths.reply:
            raise InputError(
                f"A legal reply has {choices.longest} tokens. Raise "
                f"{name_and_flag('max_new_tokens')} to that."
            )
        return choices

    def has_ended(self, reply: list[int]) -> bool:
        """Whether the newest token is an end token, or completes a stop string."""
        return reply[-1] in self.end_tokens or self.has_stop_string(reply)

    def has_stop_string(self, reply: list[int]) -> bool:
        stops = self.stops
        if not stops:
            return False
        most_tokens = max(len(stop.encode()) for stop in stops) + 1  # a token is a byte or more
        tail = self._coder.decode(reply[-most_tokens:])
        return any(stop in tail for stop in stops)

    def decode_reply(self, context: list[int], reply: list[int]) -> str:
        """All of the reply's text with its markup, without what ends or frames the turn."""
        body = reply[:-1] if reply[-1] in self.end_tokens else reply
        text = self._coder.decode(body)
        if self.chat is None:
            # Decoded alone, a SentencePiece reply loses the space that joins it to its prompt.
            follows_space = self._coder.decode(context[-1:] + body).endswith(" " + text)
            if follows_space and not self._coder.decode(context[-1:]).endswith(" "):
                text = " " + text
        else:
            text = self.chat.reader.unframed(text)
        return self._before_stops(self._framing_text.sub("", text))

    def _before_stops(self, text: str) -> str:
        for stop in self.stops:
            text = text.partition(stop)[0]
        return text

    def _find_framing_text(self, tokenizer: PreTrainedTokenizerBase) -> re.Pattern[str]:
        ids = {tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.pad_token_id}
        ids |= self.chat.framing_tokens if self.chat else set()
        special = [x for x in self._coder.special if self._coder.added[x] in ids]
        return any_of([] if self._settings.keep_special_tokens else special)

    def _spell(self, last: int, texts: tuple[str, ...]) -> Choices:
        if self.chat is not None:
            lead, end = self.chat.opening, self._coder.added.get(self.chat.end)
        else:  # a word that follows a word has a space before it
            lead, end = " " * (not self._coder.decode([last])[-1:].isspace()), None
        if end not in self.end_tokens:
            end = min(self.end_tokens, default=None)
        spellings = {text: self._coder.encode_after([last], lead + text) for text in texts}
        return Choices(spellings, end)

    def _encode_plain(self, text: str) -> list[int]:
        if ids := self._coder.encode(text, add_special_tokens=True):
            return ids
        tokenizer = self._coder.tokenizer  # a model needs one token to go on from
        if tokenizer.bos_token_id is not None:
            return [tokenizer.bos_token_id]
        return [tokenizer.eos_token_id or 0]

    def _find_end_tokens(self, tokenizer: PreTrainedTokenizerBase) -> frozenset[int]:
        given = self._settings.end_tokens
        if given is None:
            found = self.chat.end_tokens if self.chat else usual_end_tokens(tokenizer, False)
            return frozenset(found)
        if any(token >= len(tokenizer) for token in given):
            raise InputError(f"end_tokens must be ids below {len(tokenizer)}, not {list(given)}.")
        return frozenset(given)


def _without_ids(messages: Messages) -> Messages:
    """Of calls or of their results. The template then gets ids of the form that it wants."""
    return [{k: x for k, x in one.items() if k not in ("id", "tool_call_id")} for one in messages]
