"""Between text and token ids: the chat template, the end of a reply, the cut of a long prompt."""

from bisect import bisect_left
from collections.abc import Callable
from functools import cached_property
from typing import Any

from ppo_gym.data.prompts import Prompt
from ppo_gym.envs.settings import TextSettings
from ppo_gym.errors import InputError, brief, excerpt
from ppo_gym.models.pretrained import generation_end_tokens

Messages = list[dict[str, Any]]

_MARK = "xREPLYx"
_LONGEST_TOKEN = 64  # characters; only bounds the search for where to cut


class Codec:
    def __init__(self, tokenizer: Any, settings: TextSettings) -> None:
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
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        system = self._settings.system_prompt
        if system is None or messages[0]["role"] == "system":
            return list(messages)
        return [{"role": "system", "content": system}, *messages]

    def encode_prompt(self, prompt: Prompt) -> tuple[list[int], bool]:
        """At most `max_prompt_tokens` ids, and whether the prompt was cut for that.

        A chat loses its oldest turns first. Then the text loses its beginning, inside the
        template, so that the system prompt and the cue for a reply both stay.
        """
        if not self.chat:
            if not isinstance(prompt, str):
                raise InputError(
                    "A prompt is a list of messages, and no chat template is in use. Name a chat "
                    "model, or give the prompts as text."
                )
            return self._fit(prompt, self._encode_plain)
        earlier = self.messages(prompt)
        begun = [earlier.pop()] if len(earlier) > 1 and earlier[-1]["role"] == "assistant" else []
        last = earlier.pop()

        def encode(text: str) -> list[int]:
            return self._encode_chat([*earlier, {**last, "content": text}, *begun])

        first_turn = 1 if earlier and earlier[0]["role"] == "system" else 0
        dropped = False
        while len(earlier) > first_turn + 1 and self._too_long(encode(last["content"])):
            del earlier[first_turn : first_turn + 2]
            dropped = True
        ids, cut = self._fit(last["content"], encode)
        return ids, cut or dropped

    def encode_answer(self, answer: str, last_token: int) -> list[int]:
        """What follows a reply: the end of its turn, the env's answer, and the cue for the next."""
        text = self._after_reply(answer) if self.chat else answer
        ids = self._encode(text, add_special_tokens=False)
        return ids[1:] if self.chat and ids[:1] == [last_token] else ids

    def has_ended(self, reply: list[int]) -> bool:
        stops = self._settings.stop_strings
        if reply[-1] in self.end_tokens or not stops:
            return reply[-1] in self.end_tokens
        tail = self.tokenizer.decode(reply[-max(len(stop.encode()) for stop in stops) - 1 :])
        return any(stop in tail for stop in stops)

    def decode_reply(self, before: list[int], reply: list[int]) -> str:
        """The reply's text, without its end token or stop string."""
        reply = reply[:-1] if reply[-1] in self.end_tokens else reply
        text = self._decode(reply)
        # Decoded alone, a SentencePiece reply loses the space that joins it to a plain prompt.
        if not self.chat and self._decode(before[-1:] + reply).endswith(" " + text):
            text = text if self._decode(before[-1:]).endswith(" ") else " " + text
        for stop in self._settings.stop_strings:
            text = text.partition(stop)[0]
        return text

    def _fit(self, text: str, encode: Callable[[str], list[int]]) -> tuple[list[int], bool]:
        limit = self._settings.max_prompt_tokens
        tail = text[-limit * _LONGEST_TOKEN :]
        ids = encode(tail)
        if not self._too_long(ids):
            return ids, len(tail) < len(text)
        start = bisect_left(range(len(tail)), True, key=lambda i: len(encode(tail[i:])) <= limit)
        if start == len(tail):
            raise InputError(
                f"The prompt {excerpt(text)} cannot be cut to {limit} tokens: its template and "
                "earlier messages are longer than that. Raise max_prompt_tokens."
            )
        return encode(tail[start:]), True

    def _too_long(self, ids: list[int]) -> bool:
        return len(ids) > self._settings.max_prompt_tokens

    def _encode_plain(self, text: str) -> list[int]:
        tokenizer = self.tokenizer
        start = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
        return self._encode(text) or [start or 0]  # a model needs one token to go on from

    def _encode_chat(self, messages: Messages) -> list[int]:
        # The template writes BOS itself, if the model has one.
        return self._encode(self._render(messages), add_special_tokens=False)

    def _encode(self, text: str, **options: Any) -> list[int]:
        text = text.encode(errors="replace").decode()  # half an emoji, as JSON can hold
        return self.tokenizer.encode(text, verbose=False, **options)

    def _decode(self, ids: list[int]) -> str:
        return self.tokenizer.decode(ids, skip_special_tokens=True)

    def _render(self, messages: Messages) -> str:
        begun = messages[-1]["role"] == "assistant"
        try:
            return self.tokenizer.apply_chat_template(
                messages,
                tokenize=False,
                add_generation_prompt=not begun,
                continue_final_message=begun,
            )
        except Exception as error:  # a template raises what it likes
            raise InputError(
                f"The chat template refuses {excerpt(messages)} ({brief(error)}). Change the "
                "prompt's roles, or leave out the system prompt."
            ) from error

    def _after_reply(self, answer: str) -> str:
        turns = zip(("user", "assistant", "user"), ("Hello.", _MARK, answer), strict=True)
        chat = self._render([{"role": role, "content": content} for role, content in turns])
        return chat.partition(_MARK)[2]

    @cached_property
    def _end_of_turn(self) -> int | None:
        """The special token with which the template closes a reply."""
        ids = self._encode(self._after_reply("Go on.").lstrip(), add_special_tokens=False)
        return ids[0] if ids and ids[0] in self.tokenizer.added_tokens_decoder else None

    def _find_end_tokens(self) -> frozenset[int]:
        tokenizer, given = self.tokenizer, self._settings.end_tokens
        if given is None:
            beside = generation_end_tokens(tokenizer.name_or_path) if tokenizer.name_or_path else []
            turn = self._end_of_turn if self.chat else None
            return frozenset(x for x in (tokenizer.eos_token_id, turn, *beside) if x is not None)
        if any(token >= len(tokenizer) for token in given):
            raise InputError(f"end_tokens must be ids below {len(tokenizer)}, not {list(given)}.")
        return frozenset(given)
