"""Between an episode's text and its token ids, by the rules in a text env's settings."""

from collections.abc import Sequence
from functools import cache

from transformers import PreTrainedTokenizerBase

from ppo_gym import limits
from ppo_gym.data.fitting import fit_chat, fit_text
from ppo_gym.data.messages import Conversation, Messages, with_reply
from ppo_gym.data.rows import Row
from ppo_gym.data.template import TemplateError
from ppo_gym.data.tokens import TokenCoder
from ppo_gym.envs.choices import Choices
from ppo_gym.envs.episode import Response
from ppo_gym.envs.settings import TextSettings
from ppo_gym.errors import InputError, excerpt
from ppo_gym.models.pretrained import chat_for, usual_end_tokens
from ppo_gym.settings import name_and_flag

_CHOICES_KEPT = 256


class Codec:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, settings: TextSettings) -> None:
        self._coder, self._settings = TokenCoder(tokenizer), settings
        self.chat = None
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
        self._choices: dict[tuple[int, tuple[str, ...]], Choices] = {}

    def encode_prompt(self, row: Row) -> tuple[list[int], Conversation | None, bool]:
        """At most `max_prompt_tokens` ids, the chat that they show if there is a template, and
        whether the prompt was cut for that."""
        limit, chat = self._settings.max_prompt_tokens, self.chat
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

    def encode_answer(
        self, shown: Conversation | None, context: list[int], reply: list[int], response: Response
    ) -> tuple[list[int], Conversation | None]:
        """All that the model reads before its next reply, as ids and as a chat."""
        if self.chat is None or shown is None:
            text = "".join(message["content"] for message in response.messages)
            return [*context, *reply, *self._coder.encode_after(reply, text)], None
        # An end token that is ordinary text, such as a full stop, is a part of what was said.
        is_markup = reply[-1] in self.chat.end_tokens or reply[-1] in self._coder.added.values()
        body = self._body(context, reply) if is_markup else self.chat.body(context, reply)
        content = self.chat.content(context, body)
        said = response.reply or {"role": "assistant", "content": content}
        after = shown.with_messages(with_reply(shown.messages, said) + response.messages)
        return self.chat.next_context(shown, context, reply, after), after

    def encode_choices(self, context: list[int], texts: Sequence[str]) -> Choices:
        limits.CHOICES.check(len(texts), "There are", "Allow fewer, or any reply.")
        key = context[-1], tuple(texts)
        choices = self._choices.get(key) or self._spell(*key)
        if len(self._choices) < _CHOICES_KEPT:
            self._choices[key] = choices
        if choices.longest > self._settings.max_new_tokens:
            raise InputError(
                f"A legal reply has {choices.longest} tokens. Raise "
                f"{name_and_flag('max_new_tokens')} to that."
            )
        return choices

    def has_ended(self, reply: list[int]) -> bool:
        """Whether the newest token is an end token, or completes a stop string."""
        if reply[-1] in self.end_tokens:
            return True
        stops = self._settings.stop_strings
        if not stops:
            return False
        most_tokens = max(len(stop.encode()) for stop in stops) + 1  # a token is a byte or more
        tail = self._coder.decode(reply[-most_tokens:])
        return any(stop in tail for stop in stops)

    def decode_reply(self, context: list[int], reply: list[int]) -> str:
        """The reply's text, without its end token or stop string."""

        def decode(ids: list[int]) -> str:
            return self._coder.decode(ids, self._settings.keep_special_tokens)

        body = self._body(context, reply)
        text = decode(body)
        if self.chat is None:
            # Decoded alone, a SentencePiece reply loses the space that joins it to its prompt.
            follows_space = decode(context[-1:] + body).endswith(" " + text)
            if follows_space and not decode(context[-1:]).endswith(" "):
                text = " " + text
        for stop in self._settings.stop_strings:
            text = text.partition(stop)[0]
        return text

    def _spell(self, last: int, texts: tuple[str, ...]) -> Choices:
        if self.chat is not None:
            lead, end = self.chat.opening, self._coder.added.get(self.chat.end)
        else:  # a word that follows a word has a space before it
            lead, end = " " * (not self._coder.decode([last])[-1:].isspace()), None
        if end not in self.end_tokens:
            end = min(self.end_tokens, default=None)
        spellings = {text: self._coder.encode_after([last], lead + text) for text in texts}
        return Choices(spellings, end)

    def _body(self, context: list[int], reply: list[int]) -> list[int]:
        if reply[-1] in self.end_tokens:
            reply = reply[:-1]
        return self.chat.body(context, reply) if self.chat else reply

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
