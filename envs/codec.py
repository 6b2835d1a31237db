"""Between text and token ids: the chat template, the end of a reply, the cut of a long prompt."""

from bisect import bisect_left
from collections.abc import Callable
from typing import cast

from transformers import PreTrainedTokenizerBase

from ppo_gym.data.messages import Messages, Prompt, as_messages
from ppo_gym.envs.settings import TextSettings
from ppo_gym.errors import InputError, brief, excerpt
from ppo_gym.models.pretrained import generation_end_tokens

_PLACEHOLDER = "xREPLYx"  # stands for a reply, to see what the template puts after one
_LONGEST_TOKEN = 64  # characters; only bounds the search for where to cut


class Codec:
    """A tokenizer, used by the rules in a text env's settings."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, settings: TextSettings) -> None:
        self.tokenizer = tokenizer
        self._settings = settings
        self.chat = bool(settings.chat_template and tokenizer.chat_template)
        if settings.system_prompt is not None and not self.chat:
            raise InputError(
                "A system prompt needs a chat template, and none is in use. Name a chat model, or "
                "set system_prompt (--system-prompt) to None."
            )
        self.end_tokens = self._find_end_tokens()

    def messages(self, prompt: Prompt) -> Messages:
        """The prompt as a chat, with the system prompt unless it has its own."""
        messages = as_messages(prompt, "user")
        system = self._settings.system_prompt
        if system is None or messages[0]["role"] == "system":
            return list(messages)
        return [{"role": "system", "content": system}, *messages]

    def encode_prompt(self, prompt: Prompt) -> tuple[list[int], bool]:
        """At most `max_prompt_tokens` ids, and whether the prompt was cut for that.

        A chat loses its oldest turns first. Then the text loses its beginning, inside the
        template, so that the system prompt and the cue for a reply both stay.
        """
        if self.chat:
            return self._fit_chat(self.messages(prompt))
        if not isinstance(prompt, str):
            raise InputError(
                "A prompt is a list of messages, and no chat template is in use. Name a chat "
                "model, or give the prompts as text."
            )
        return self._fit_text(prompt, self._encode_plain)

    def encode_answer(self, answer: str, last_token: int) -> list[int]:
        """What follows a reply: the end of its turn, the env's answer, and the cue for the next."""
        if not self.chat:
            return self._encode(answer, add_special_tokens=False)
        ids = self._encode(self._after_reply(answer), add_special_tokens=False)
        if ids[:1] == [last_token]:  # the model has closed its turn itself
            return ids[1:]
        return ids

    def has_ended(self, reply: list[int]) -> bool:
        """Whether the newest token is an end token, or completes a stop string."""
        if reply[-1] in self.end_tokens:
            return True
        stops = self._settings.stop_strings
        if not stops:
            return False
        most_tokens = max(len(stop.encode()) for stop in stops) + 1  # a token is a byte or more
        tail = self.tokenizer.decode(reply[-most_tokens:])
        return any(stop in tail for stop in stops)

    def decode_reply(self, before: list[int], reply: list[int]) -> str:
        """The reply's text, without its end token or stop string."""
        if reply[-1] in self.end_tokens:
            reply = reply[:-1]
        text = self._decode(reply)
        if not self.chat:
            # Decoded alone, a SentencePiece reply loses the space that joins it to its prompt.
            follows_space = self._decode(before[-1:] + reply).endswith(" " + text)
            if follows_space and not self._decode(before[-1:]).endswith(" "):
                text = " " + text
        for stop in self._settings.stop_strings:
            text = text.partition(stop)[0]
        return text

    def _fit_chat(self, messages: Messages) -> tuple[list[int], bool]:
        history = list(messages)
        prefill = []  # the beginning of the reply, which the model continues
        if len(history) > 1 and history[-1]["role"] == "assistant":
            prefill.append(history.pop())
        last = history.pop()

        def encode(text: str) -> list[int]:
            return self._encode_chat([*history, {**last, "content": text}, *prefill])

        oldest = 1 if history and history[0]["role"] == "system" else 0
        head, turns = history[:oldest], history[oldest:]
        # Two at a time, because templates insist that user and assistant alternate.
        pairs = len(turns) // 2

        def fits_without(dropped: int) -> bool:
            history[:] = head + turns[2 * dropped :]
            return not self._too_long(encode(last["content"]))

        first = max(0, pairs - self._settings.max_prompt_tokens)  # a pair has a token or more
        lost = 0
        if first > 0 or not fits_without(0):
            lost = bisect_left(range(pairs), True, first, key=fits_without)
        history[:] = head + turns[2 * lost :]
        lost_turns = lost > 0
        ids, lost_text = self._fit_text(last["content"], encode)
        return ids, lost_turns or lost_text

    def _fit_text(self, text: str, encode: Callable[[str], list[int]]) -> tuple[list[int], bool]:
        limit = self._settings.max_prompt_tokens
        tail = text[-limit * _LONGEST_TOKEN :]
        ids = encode(tail)
        if not self._too_long(ids):
            return ids, len(tail) < len(text)

        def fits_from(start: int) -> bool:
            return not self._too_long(encode(tail[start:]))

        start = bisect_left(range(len(tail)), True, key=fits_from)
        if start == len(tail):
            raise InputError(
                f"The prompt {excerpt(text)} cannot be cut to {limit} tokens: its template and "
                "earlier messages are longer than that. Raise max_prompt_tokens."
            )
        return encode(tail[start:]), True

    def _too_long(self, ids: list[int]) -> bool:
        return len(ids) > self._settings.max_prompt_tokens

    def _encode_plain(self, text: str) -> list[int]:
        if ids := self._encode(text):
            return ids
        # A model needs one token to go on from.
        if self.tokenizer.bos_token_id is not None:
            return [self.tokenizer.bos_token_id]
        return [self.tokenizer.eos_token_id or 0]

    def _encode_chat(self, messages: Messages) -> list[int]:
        # The template writes BOS itself, if the model has one.
        return self._encode(self._render(messages), add_special_tokens=False)

    def _encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        text = text.encode(errors="replace").decode()  # JSON can hold a lone surrogate
        return self.tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)

    def _decode(self, ids: list[int]) -> str:
        return cast(str, self.tokenizer.decode(ids, skip_special_tokens=True))

    def _render(self, messages: Messages) -> str:
        has_prefill = messages[-1]["role"] == "assistant"
        try:
            text = self.tokenizer.apply_chat_template(
                messages,
                tokenize=False,
                add_generation_prompt=not has_prefill,
                continue_final_message=has_prefill,
            )
        except Exception as error:  # a template can raise any kind of error
            raise InputError(
                f"The chat template refuses {excerpt(messages)} ({brief(error)}). Change the "
                "prompt's roles, or leave out the system prompt."
            ) from error
        return cast(str, text)

    def _after_reply(self, answer: str) -> str:
        messages = [
            {"role": "user", "content": "Hello."},
            {"role": "assistant", "content": _PLACEHOLDER},
            {"role": "user", "content": answer},
        ]
        return self._render(messages).partition(_PLACEHOLDER)[2]

    def _end_of_turn(self) -> int | None:
        """The special token with which the template closes a reply."""
        ids = self._encode(self._after_reply("Go on.").lstrip(), add_special_tokens=False)
        if ids and ids[0] in self.tokenizer.added_tokens_decoder:
            return ids[0]
        return None

    def _find_end_tokens(self) -> frozenset[int]:
        tokenizer = self.tokenizer
        given = self._settings.end_tokens
        if given is not None:
            if any(token >= len(tokenizer) for token in given):
                raise InputError(
                    f"end_tokens must be ids below {len(tokenizer)}, not {list(given)}."
                )
            return frozenset(given)
        found = [tokenizer.eos_token_id]
        if tokenizer.name_or_path:
            found += generation_end_tokens(tokenizer.name_or_path)
        if self.chat:
            found.append(self._end_of_turn())
        return frozenset(token for token in found if token is not None)
