"""Rows as token ids, with the tokens that are learned from marked."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ppo_gym.data.layouts import Row
from ppo_gym.data.prompts import Prompt
from ppo_gym.envs.classifier import judged_tokens
from ppo_gym.errors import InputError, brief


@dataclass(frozen=True)
class Tokens:
    ids: np.ndarray
    learned: np.ndarray  # a mask: the completion's tokens, and never the very first
    was_cut: bool = False


Example = list[Tokens]  # one for each completion of a row


def for_policy(row: Row, tokenizer: Any, limit: int, chat_template: bool) -> Example:
    """As a text env would show the prompt, then the completion and its end token."""
    chat = bool(chat_template and tokenizer.chat_template)
    prompt, completions = row.prompt, row.completions
    if isinstance(prompt, list) and not chat:
        raise InputError(
            f"{row.where} has messages, and no chat template is in use. Name a chat model, or "
            "give the data as text."
        )
    if chat and isinstance(prompt, str) and prompt:
        prompt = [{"role": "user", "content": prompt}]
        completions = [[{"role": "assistant", "content": text}] for text in completions]
    try:
        whole = [
            (_plain if isinstance(x, str) else _chat)(tokenizer, prompt, x) for x in completions
        ]
    except Exception as error:  # a template raises what it likes
        raise InputError(
            f"{row.where} does not fit the chat template ({brief(error)}). Change its roles."
        ) from error
    if len(whole) == 2 and not prompt:  # what both begin with is the prompt
        shared = _common_length(*(tokens.ids.tolist()[:-1] for tokens in whole))
        for tokens in whole:
            tokens.learned[:shared] = False
    if not all(tokens.learned[1:].any() for tokens in whole):
        raise InputError(f"{row.where} has no token to learn. Fill it in, or remove it.")
    return _cut(whole, limit)


def for_judge(row: Row, tokenizer: Any, limit: int) -> Example:
    """Exactly as `ClassifierReward` will show it to the finished model."""
    try:
        encoded = [judged_tokens(tokenizer, row.prompt, x, None, limit) for x in row.completions]
    except Exception as error:
        raise InputError(
            f"{row.where} does not fit the chat template ({brief(error)}). Change its roles."
        ) from error
    return [Tokens(np.array(ids), np.ones(len(ids), bool), cut) for ids, cut in encoded]


def _plain(tokenizer: Any, prompt: Any, completion: Any) -> Tokens:
    ids = _encode(tokenizer, prompt + completion)
    if tokenizer.eos_token_id is not None and ids[-1:] != [tokenizer.eos_token_id]:
        ids.append(tokenizer.eos_token_id)
    start = _common_length(_encode(tokenizer, prompt), ids)
    return Tokens(np.array(ids, np.int64), np.arange(len(ids)) >= start)


def _chat(tokenizer: Any, prompt: Any, completion: Prompt) -> Tokens:
    def encode(messages: list[Any], cue: bool = False) -> list[int]:
        text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=cue)
        return _encode(tokenizer, text, add_special_tokens=False)

    messages = [*prompt, *completion]
    ids = encode(messages)
    learned = np.zeros(len(ids), bool)
    for turn in range(max(1, len(prompt)), len(messages)):
        if messages[turn]["role"] == "assistant":
            before, after = encode(messages[:turn], cue=True), encode(messages[: turn + 1])
            learned[_common_length(before, ids) : _common_length(after, ids)] = True
    return Tokens(np.array(ids, np.int64), learned)


def _cut(whole: Example, limit: int) -> Example:
    """The beginning of the prompt goes first, alike for both of a pair, then the end."""
    excess = max(len(tokens.ids) for tokens in whole) - limit
    prompt_length = min(int(tokens.learned.argmax()) for tokens in whole)
    start = max(0, min(excess, prompt_length - 1))
    kept = slice(start, start + limit)
    cut = [Tokens(tokens.ids[kept], tokens.learned[kept], excess > 0) for tokens in whole]
    for tokens in cut:
        tokens.learned[0] = False
    return cut


def _encode(tokenizer: Any, text: str, **options: Any) -> list[int]:
    return tokenizer.encode(text.encode(errors="replace").decode(), verbose=False, **options)


def _common_length(first: list[int], second: list[int]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((i for i, (a, b) in pairs if a != b), min(len(first), len(second)))
