"""Rows as token ids, with the tokens that are learned from marked."""

from dataclasses import dataclass, replace
from typing import cast

import numpy as np
from transformers import PreTrainedTokenizerBase

from ppo_gym.data import demonstrations
from ppo_gym.data.chat import Chat
from ppo_gym.data.fitting import fit_chat
from ppo_gym.data.messages import Conversation, Messages, as_messages, with_system
from ppo_gym.data.rows import Row
from ppo_gym.data.template import TemplateError
from ppo_gym.data.tokens import TokenCoder, Tokens, common_length
from ppo_gym.envs.judged import JudgeInput
from ppo_gym.errors import InputError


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
        self._coder, self._chat, self._limit = TokenCoder(tokenizer), chat, limit

    def __call__(self, row: Row) -> Example:
        is_document = row.prompt == "" and not (row.system or row.tools)
        if self._chat is not None and not is_document:
            try:
                example = self._in_template(self._chat, row)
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
        prompt = as_messages(row.prompt, "user") if row.prompt else []
        chats = [prompt + as_messages(x, "assistant") for x in row.completions]
        lengths = [len(messages) - len(prompt) for messages in chats]  # of the completions
        chats = [with_system(messages, row.system) for messages in chats]
        base = Conversation([], row.tools, row.options)
        turns = [
            demonstrations.learned_turns(base.with_messages(messages), len(messages) - length)
            for messages, length in zip(chats, lengths, strict=True)
        ]
        if not all(turns):
            return Example([[]])

        # What may be cut is what comes before the last reply or, in a pair, before both.
        end = turns[0][-1] if len(chats) == 1 else len(chats[0]) - lengths[0]
        tails = [x[end : own[-1] + 1] for x, own in zip(chats, turns, strict=True)]
        history = self._fitted(chat, base, chats[0][:end], tails) if end else []
        shift, completions, lost_text = end - len(history), [], False
        for tail, own in zip(tails, turns, strict=True):
            messages = history + tail
            # The oldest exchanges are gone, and all later messages have moved up.
            kept = [
                turn - shift
                for turn in own
                if turn - shift > _first_question(messages) or not shift
            ]
            sequences, lost = demonstrations.sequences(chat, base.with_messages(messages), kept)
            completions.append(sequences)
            lost_text |= lost
        example = Example(completions, history != chats[0][:end], lost_text)
        return self._truncated(example, slice(self._limit))

    def _fitted(
        self, chat: Chat, base: Conversation, history: Messages, tails: list[Messages]
    ) -> Messages:
        def count(messages: Messages) -> int:
            return len(chat.coder.encode(chat.text(base.with_messages(messages), cue=True)))

        def count_whole(messages: Messages) -> int:
            texts = ["".join(chat.reply_text(base.with_messages(messages + x))) for x in tails]
            return max(len(chat.coder.encode(text)) for text in texts)

        fitted = fit_chat(history, self._limit, count_whole)
        for quarters in range(1, 5):  # a reply that is too long by itself loses its end
            fitted = fitted or fit_chat(history, max(1, self._limit * quarters // 4 - 1), count)
        if fitted is None:
            raise TemplateError(
                f"Its template, system prompt and tools alone are over {self._limit} tokens. Raise "
                "max_tokens (--max-tokens)."
            )
        return fitted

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


class JudgeEncoder:
    """Exactly as `ClassifierReward` will show a row to the finished model."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, options: dict | None, limit: int
    ) -> None:
        self._input = JudgeInput(tokenizer, limit, options)

    def __call__(self, row: Row) -> Example:
        completions, was_cut = [], False
        for completion in row.completions:
            whole = None
            if isinstance(completion, list) or row.system or row.tools or row.options:
                prompt = row.conversation()
                whole = prompt.with_messages(prompt.messages + as_messages(completion, "assistant"))
            try:
                ids, cut = self._input(row.prompt, completion, whole)
            except TemplateError as error:
                raise InputError(f"{row.where} does not fit. {error}") from error
            completions.append([Tokens(np.array(ids), np.ones(len(ids), bool))])
            was_cut |= cut
        return Example(completions, was_cut)


def _first_question(messages: Messages) -> int:
    return next((i for i, message in enumerate(messages) if message["role"] == "user"), 0)
