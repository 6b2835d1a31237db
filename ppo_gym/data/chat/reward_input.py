"""Tokenizes an episode or a preference pair as the input of a reward model."""

from collections.abc import Mapping
from functools import partial
from typing import cast

from transformers import PreTrainedTokenizerBase

from ppo_gym.data.chat.encoder import Chat
from ppo_gym.data.chat.messages import Conversation, Message, Messages, Prompt, as_messages, as_text
from ppo_gym.data.chat.template import TemplateError, with_results_as_text
from ppo_gym.data.chat.tokens import ESCAPE, TAG
from ppo_gym.data.chat.truncation import fit_chat
from ppo_gym.escapes import for_utf8


class RewardModelInput:
    """Gives at most `limit` ids, in the tokenizer's chat template if it has one."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        limit: int,
        options: Mapping[str, object] | None = None,
    ) -> None:
        self._tokenizer, self._limit = tokenizer, limit
        self.chat = Chat(tokenizer, options) if tokenizer.chat_template else None

    def __call__(
        self, prompt: Prompt, completion: Prompt, whole: Conversation | None
    ) -> tuple[list[int], bool]:
        """Returns the ids, and whether they were truncated. `whole`, if given, replaces the prompt
        and the completion."""
        is_text = whole is None and isinstance(prompt, str) and isinstance(completion, str)
        if whole is None:
            whole = Conversation(as_messages(prompt, "user") + as_messages(completion, "assistant"))
        if self.chat is not None:
            try:
                return self._encode_chat(self.chat, whole)
            except TemplateError:  # what a model says must not stop a run
                return self._encode_chat(self.chat, _sanitized(whole))
        if is_text:
            return self._encode_text(cast(str, prompt) + cast(str, completion))
        return self._encode_text("\n\n".join(map(as_text, whole.messages)))

    def _encode_chat(self, chat: Chat, whole: Conversation) -> tuple[list[int], bool]:
        def encode(messages: Messages) -> list[int]:
            return chat.whole(whole.with_messages(messages))

        ids = encode(whole.messages)
        if len(ids) <= self._limit:
            return ids, False
        fitted = fit_chat(whole.messages, self._limit, lambda messages: len(encode(messages)))
        return encode(fitted) if fitted else ids[-self._limit :], True

    def _encode_text(self, text: str) -> tuple[list[int], bool]:
        encode = partial(self._tokenizer.encode, for_utf8(text), verbose=False)
        ids = encode()
        if len(ids) <= self._limit:
            return ids or [self._tokenizer.eos_token_id or 0], False  # a model needs one token
        self._tokenizer.truncation_side = "left"  # keep the reply, which is at the end
        return encode(truncation=True, max_length=self._limit), True


def _sanitized(chat: Conversation) -> Conversation:
    """Rewrites replies so that any template takes them: as non-empty text with escaped tags."""

    def plain(message: Message) -> Message:
        text = TAG.sub(lambda tag: f"{tag[0][0]}{ESCAPE}{tag[0][1:]}", as_text(message))
        return {"role": "assistant", "content": text if text.strip() else ESCAPE}

    messages = [plain(x) if x["role"] == "assistant" else x for x in chat.messages]
    return chat.with_messages(with_results_as_text(messages))
