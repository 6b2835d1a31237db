"""Rows as token ids, with the tokens that are learned from marked."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import cast

import numpy as np
from transformers import PreTrainedTokenizerBase

from ppo_gym.data.chat import demonstrations
from ppo_gym.data.chat.encoder import BEGUN, Chat
from ppo_gym.data.chat.messages import (
    Conversation,
    Messages,
    Prompt,
    as_messages,
    with_reply,
    with_system,
)
from ppo_gym.data.chat.reward_input import RewardModelInput
from ppo_gym.data.chat.template import TemplateError
from ppo_gym.data.chat.tokens import TokenCoder, Tokens, common_length
from ppo_gym.data.chat.truncation import fit_chat
from ppo_gym.data.rows import Row
from ppo_gym.errors import InputError

_Count = Callable[[Messages], int]  # of tokens


@dataclass(frozen=True)
class Example:
    completions: list[list[Tokens]]  # the sequences of each: several if a template rewrites turns
    was_cut: bool = False
    lost_text: bool = False  # the template has no place for a part of a reply

    @property
    def sequences(self) -> list[Tokens]:
        return [tokens for sequences in self.completions for tokens in sequences]


class PolicyEncoder:
    """The prompt as a text env would show it, and then the completion up to its end token."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, chat: Chat | None, limit: int) -> None:
        self._coder, self.chat, self._limit = TokenCoder(tokenizer), chat, limit

    def __call__(self, row: Row) -> Example:
        is_document = row.prompt == "" and not (row.system or row.tools)
        if self.chat is not None and not is_document:
            try:
                example = self._in_template(self.chat, row)
            except TemplateError as error:
                raise InputError(f"{row.where} does not fit. {error}") from error
        elif isinstance(row.prompt, list) or row.tools:
            raise InputError(
                f"{row.where} has messages or tools, and no chat template is in use. Name a chat "
                "model, or give the data as text."
            )
        else:
            example = self._plain(row)
        if not all(any(x.learned.any() for x in sequences) for sequences in example.completions):
            raise InputError(f"{row.where} has no token to learn. Fill it in, or remove it.")
        return example

    def _in_template(self, chat: Chat, row: Row) -> Example:
        base = Conversation([], row.tools, row.options)
        history, tails = _split(row)
        first_learned = len(row.conversation().messages) if row.prompt else 0
        fitted = self._fitted(chat, base, history, tails)
        lost = len(history) - len(fitted)  # the oldest messages after the system prompt
        completions, lost_text = [], False
        for tail in tails:
            whole = base.with_messages(fitted + tail)
            turns = demonstrations.learned_turns(whole, first_learned - lost)
            sequences, is_short = demonstrations.sequences(chat, whole, turns)
            completions.append(sequences)
            lost_text |= is_short
        return self._truncated(
            Example(completions, fitted != history, lost_text), slice(self._limit)
        )

    def _fitted(
        self, chat: Chat, base: Conversation, history: Messages, tails: list[Messages]
    ) -> Messages:
        def count(messages: Messages) -> int:
            return len(chat.context(base.with_messages(messages)))

        def count_whole(messages: Messages) -> int:
            texts = ["".join(chat.reply_text(base.with_messages(messages + x))) for x in tails]
            return max(len(chat.coder.encode(text)) for text in texts)

        if not history:
            return history
        return _fit(history, self._limit, count_whole, count)

    def _plain(self, row: Row) -> Example:
        prompt, end = row.plain_prompt(), self._coder.tokenizer.eos_token_id
        if row.system and not row.prompt:
            prompt += "\n\n"
        prompt_ids = self._coder.encode(prompt, add_special_tokens=True)
        both = [self._coder.encode(prompt + cast(str, x), True) for x in row.completions]
        both = [ids if end is None or ids[-1:] == [end] else [*ids, end] for ids in both]
        # Not the prompt's own length: a token may span the end of the prompt and the completion.
        starts = [common_length(prompt_ids, ids) for ids in both]
        if len(both) == 2 and not row.prompt:  # what both begin with is the prompt
            starts = 2 * [max(*starts, common_length(both[0][:-1], both[1][:-1]))]
        example = Example(
            [
                [Tokens(np.array(ids, np.int64), np.arange(len(ids)) >= max(1, start))]
                for ids, start in zip(both, starts, strict=True)
            ]
        )
        # The beginning of the prompt goes first, alike for both of a pair, and then the end.
        head = int(both[0][:1] == [self._coder.tokenizer.bos_token_id] and min(starts) > 1)
        lost = max(0, min(max(map(len, both)) - self._limit, min(starts) - 1 - head))
        kept = np.r_[:head, head + lost : lost + self._limit]
        return self._truncated(example, kept)

    def _truncated(self, example: Example, kept: slice | np.ndarray) -> Example:
        def cut(tokens: Tokens) -> Tokens:
            own = kept if isinstance(kept, slice) else kept[kept < len(tokens.ids)]
            return Tokens(tokens.ids[own], tokens.learned[own])

        if all(len(tokens.ids) <= self._limit for tokens in example.sequences):
            return example
        shorter = [[cut(tokens) for tokens in sequences] for sequences in example.completions]
        return replace(example, completions=shorter, was_cut=True)


class RewardModelEncoder:
    """Exactly as `ClassifierReward` will show a row to the finished model."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, options: dict | None, limit: int
    ) -> None:
        self._input = RewardModelInput(tokenizer, limit, options)
        self.chat, self._limit = self._input.chat, limit

    def __call__(self, row: Row) -> Example:
        try:
            if self.chat is not None:
                both, was_cut = self._in_template(self.chat, row)
            else:
                inputs = [self._input(row.prompt, x, _whole(row, x)) for x in row.completions]
                both, was_cut = [ids for ids, _ in inputs], any(cut for _, cut in inputs)
        except TemplateError as error:
            raise InputError(f"{row.where} does not fit. {error}") from error
        return Example([[Tokens(np.array(x), np.ones(len(x), bool))] for x in both], was_cut)

    def _in_template(self, chat: Chat, row: Row) -> tuple[list[list[int]], bool]:
        """Both replies follow the same prompt, however it is cut."""
        prompt = row.conversation()
        tails = [as_messages(completion, "assistant") for completion in row.completions]

        def encode(messages: Messages) -> list[list[int]]:
            chats = [
                with_reply(messages, tail[0]) + tail[1:] if messages else tail for tail in tails
            ]
            return [chat.whole(prompt.with_messages(x)) for x in chats]

        def count(messages: Messages) -> int:
            return len(chat.context(prompt.with_messages(messages)))

        history = prompt.messages
        if history:
            history = _fit(history, self._limit, lambda x: max(map(len, encode(x))), count)
        both = encode(history)
        was_cut = history != prompt.messages or max(map(len, both)) > self._limit
        return [ids[: self._limit] for ids in both], was_cut


def _whole(row: Row, completion: Prompt) -> Conversation | None:
    """None for a prompt and a reply that are only text."""
    if isinstance(completion, str) and not row.system:
        return None
    prompt = row.conversation()
    return prompt.with_messages(prompt.messages + as_messages(completion, "assistant"))


def _split(row: Row) -> tuple[Messages, list[Messages]]:
    """What may be cut, and what follows it in each completion, up to the last reply to learn."""
    history = as_messages(row.prompt, "user") if row.prompt else []
    tails = [list(as_messages(completion, "assistant")) for completion in row.completions]
    for tail in tails:
        while tail and (tail[-1]["role"] != "assistant" or tail[-1].get("weight") == 0):
            tail.pop()
    if not all(tails) or (not history and min(map(len, tails)) == 1 and not row.system):
        raise InputError(f"{row.where} has no reply to learn. Add one, or remove it.")
    if history and history[-1]["role"] == tails[0][0]["role"] == "assistant":
        history = [*history[:-1], history[-1] | {BEGUN: True}]
    if len(tails) == 1:
        history, tails = history + tails[0][:-1], [tails[0][-1:]]
    if not history and tails[0][0]["role"] == "system":
        return history, tails
    return with_system(history, row.system), tails


def _fit(history: Messages, limit: int, count_whole: _Count, count_prompt: _Count) -> Messages:
    fitted = fit_chat(history, limit, count_whole)
    # If a reply is too long by itself, it will lose its end. The prompt then gets the first of
    # these shares of the limit that holds its template.
    for share in (0.25, 0.5, 0.75, 1):
        fitted = fitted or fit_chat(history, max(1, int(share * limit) - 1), count_prompt)
    if fitted is None:
        raise TemplateError(
            f"Cut as far as it can be, its prompt is still over {limit} tokens. Raise max_tokens "
            "(--max-tokens)."
        )
    return fitted
