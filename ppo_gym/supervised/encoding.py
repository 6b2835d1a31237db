"""Rows as token ids, with the tokens that are learned from marked."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import cast

import numpy as np
from transformers import PreTrainedTokenizerBase

from ppo_gym.data.layouts import Row
from ppo_gym.data.messages import Messages, Prompt, as_messages
from ppo_gym.envs.classifier import judged_tokens
from ppo_gym.errors import InputError, brief


@dataclass(frozen=True)
class Tokens:
    ids: np.ndarray  # [tokens]
    learned: np.ndarray  # [tokens], the loss mask: the completion's, and never the very first
    was_cut: bool = False


Example = list[Tokens]  # one for each completion of a row


def for_policy(
    row: Row, tokenizer: PreTrainedTokenizerBase, limit: int, chat_template: bool
) -> Example:
    """As a text env would show the prompt, then the completion and its end token."""
    uses_template = bool(chat_template and tokenizer.chat_template)
    if isinstance(row.prompt, list) and not uses_template:
        raise InputError(
            f"{row.where} has messages, and no chat template is in use. Name a chat model, or "
            "give the data as text."
        )
    prompt = row.prompt
    if uses_template and prompt:  # text without a prompt is a document, not a reply
        prompt = as_messages(prompt, "user")
    with _explaining_template_errors(row):
        example = [_tokens(tokenizer, prompt, completion) for completion in row.completions]
    if len(example) == 2 and not prompt:
        _mask_shared_prefix(*example)
    if not all(tokens.learned[1:].any() for tokens in example):
        raise InputError(f"{row.where} has no token to learn. Fill it in, or remove it.")
    return _truncate(example, limit)


def for_judge(row: Row, tokenizer: PreTrainedTokenizerBase, limit: int) -> Example:
    """Exactly as `ClassifierReward` will show it to the finished model."""
    example = []
    for completion in row.completions:
        with _explaining_template_errors(row):
            ids, was_cut = judged_tokens(tokenizer, row.prompt, completion, None, limit)
        example.append(Tokens(np.array(ids), np.ones(len(ids), bool), was_cut))
    return example


@contextmanager
def _explaining_template_errors(row: Row) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a template can raise any kind of error
        raise InputError(
            f"{row.where} does not fit the chat template ({brief(error)}). Change its roles."
        ) from error


def _tokens(tokenizer: PreTrainedTokenizerBase, prompt: Prompt, completion: Prompt) -> Tokens:
    if isinstance(prompt, str) and isinstance(completion, str):
        return _plain(tokenizer, prompt, completion)
    return _chat(tokenizer, as_messages(prompt, "user"), as_messages(completion, "assistant"))


def _plain(tokenizer: PreTrainedTokenizerBase, prompt: str, completion: str) -> Tokens:
    ids = _encode(tokenizer, prompt + completion)
    if tokenizer.eos_token_id is not None and ids[-1:] != [tokenizer.eos_token_id]:
        ids.append(tokenizer.eos_token_id)
    # Not the prompt's own length: a token may span the end of the prompt and the completion.
    start = _common_length(_encode(tokenizer, prompt), ids)
    return Tokens(np.array(ids, np.int64), np.arange(len(ids)) >= start)


def _chat(tokenizer: PreTrainedTokenizerBase, prompt: Messages, completion: Messages) -> Tokens:
    def encode(messages: Messages, add_generation_prompt: bool = False) -> list[int]:
        text = tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=add_generation_prompt
        )
        return _encode(tokenizer, cast(str, text), add_special_tokens=False)

    messages = [*prompt, *completion]
    ids = encode(messages)
    learned = np.zeros(len(ids), bool)
    for turn in range(max(1, len(prompt)), len(messages)):
        if messages[turn]["role"] == "assistant":
            start = _common_length(encode(messages[:turn], add_generation_prompt=True), ids)
            end = _common_length(encode(messages[: turn + 1]), ids)
            learned[start:end] = True
    return Tokens(np.array(ids, np.int64), learned)


def _mask_shared_prefix(chosen: Tokens, rejected: Tokens) -> None:
    """A pair without a prompt has an implicit one: what both begin with."""
    shared = _common_length(chosen.ids[:-1].tolist(), rejected.ids[:-1].tolist())
    chosen.learned[:shared] = False
    rejected.learned[:shared] = False


def _truncate(example: Example, limit: int) -> Example:
    """The beginning of the prompt goes first, alike for both of a pair, then the end."""
    excess = max(len(tokens.ids) for tokens in example) - limit
    prompt_length = min(int(tokens.learned.argmax()) for tokens in example)
    start = max(0, min(excess, prompt_length - 1))
    kept = slice(start, start + limit)
    truncated = [Tokens(tokens.ids[kept], tokens.learned[kept], excess > 0) for tokens in example]
    for tokens in truncated:
        tokens.learned[0] = False  # nothing comes before it to predict it from
    return truncated


def _encode(
    tokenizer: PreTrainedTokenizerBase, text: str, add_special_tokens: bool = True
) -> list[int]:
    text = text.encode(errors="replace").decode()  # JSON can hold a lone surrogate
    return tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)


def _common_length(first: list[int], second: list[int]) -> int:
    """Of the prefix that both have."""
    for i, (a, b) in enumerate(zip(first, second, strict=False)):
        if a != b:
            return i
    return min(len(first), len(second))
