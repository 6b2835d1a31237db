"""Tells whether a stage of the first two releases is resumed on the rows that it had.

Its fingerprint is of the tokens as that release made them. For version 1 they are made here as
they were then, and nothing is trained on them. Version 2 has checksums of its files.
"""

import zlib
from functools import partial
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase

from ppo_gym.config.stages import PolicySettings, StageSettings
from ppo_gym.data.chat.messages import Messages, Prompt, as_messages
from ppo_gym.data.chat.tokens import common_length
from ppo_gym.data.rows import Row
from ppo_gym.escapes import for_utf8
from ppo_gym.models.pretrained import context_beside
from ppo_gym.runs.inputs import unknown_files
from ppo_gym.runs.record import Record

_Sequence = tuple[np.ndarray, np.ndarray]  # ids, and which are learned


def has_same_rows(record: Record, rows: list[Row], tokenizer: PreTrainedTokenizerBase) -> bool:
    """Those releases misread some chat templates, so equal rows may give other tokens today."""
    if record.spec.data_version > 1:
        return False
    if record.inputs and not unknown_files([record.spec], record.inputs):
        return True
    return _fingerprint(rows, tokenizer, record.spec) == record.built["stage"]["data_fingerprint"]


def _fingerprint(
    rows: list[Row], tokenizer: PreTrainedTokenizerBase, settings: StageSettings
) -> int:
    limit = min(settings.max_tokens or 1024, context_beside(tokenizer), tokenizer.model_max_length)
    crc = 0
    try:
        for row in rows:
            if isinstance(settings, PolicySettings):
                sequences = _for_policy(row, tokenizer, limit, settings.chat_template)
            else:
                sequences = [
                    _for_reward_model(row.prompt, x, tokenizer, limit) for x in row.completions
                ]
            for ids, learned in sequences:
                crc = zlib.crc32(ids.tobytes() + learned.tobytes(), crc)
    except Exception:  # that release refused these rows, so no run of it has them
        return -1
    return crc


def _for_policy(row: Row, tokenizer: Any, limit: int, chat_template: bool) -> list[_Sequence]:
    prompt = row.prompt
    if chat_template and tokenizer.chat_template and prompt:
        prompt = as_messages(prompt, "user")
    both = [_sequence(prompt, completion, tokenizer) for completion in row.completions]
    if len(both) == 2 and not prompt:
        for _, learned in both:
            learned[: common_length(*(ids[:-1].tolist() for ids, _ in both))] = False
    excess = max(len(ids) for ids, _ in both) - limit
    start = max(0, min(excess, min(int(learned.argmax()) for _, learned in both) - 1))
    for _, learned in both:
        learned[start] = False
    return [(ids[start:][:limit], learned[start:][:limit]) for ids, learned in both]


def _sequence(prompt: Prompt, completion: Prompt, tokenizer: Any) -> _Sequence:
    if isinstance(prompt, str) and isinstance(completion, str):
        ids = tokenizer.encode(for_utf8(prompt + completion), verbose=False)
        if tokenizer.eos_token_id is not None and ids[-1:] != [tokenizer.eos_token_id]:
            ids.append(tokenizer.eos_token_id)
        start = common_length(tokenizer.encode(for_utf8(prompt), verbose=False), ids)
        return np.array(ids, np.int64), np.arange(len(ids)) >= start

    def encode(messages: Messages, generation_prompt: bool = False) -> list[int]:
        text = tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=generation_prompt
        )
        return tokenizer.encode(for_utf8(text), add_special_tokens=False, verbose=False)

    messages = as_messages(prompt, "user") + as_messages(completion, "assistant")
    ids = encode(messages)
    learned = np.zeros(len(ids), bool)
    for turn in range(max(1, len(as_messages(prompt, "user"))), len(messages)):
        if messages[turn]["role"] == "assistant":
            start = common_length(encode(messages[:turn], generation_prompt=True), ids)
            learned[start : common_length(encode(messages[: turn + 1]), ids)] = True
    return np.array(ids, np.int64), learned


def _for_reward_model(prompt: Prompt, completion: Prompt, tokenizer: Any, limit: int) -> _Sequence:
    messages = as_messages(prompt, "user") + as_messages(completion, "assistant")
    if tokenizer.chat_template:
        text = tokenizer.apply_chat_template(messages, tokenize=False)
    elif isinstance(prompt, str) and isinstance(completion, str):
        text = prompt + completion
    else:
        text = "\n\n".join(turn["content"] for turn in messages if turn["role"] != "system")
    tokenizer.truncation_side = "left"
    encode = partial(tokenizer.encode, truncation=True, max_length=limit)
    ids = encode(for_utf8(text), add_special_tokens=not tokenizer.chat_template)
    ids = ids or [tokenizer.eos_token_id or 0]
    return np.array(ids), np.ones(len(ids), bool)
