"""Tokenizes text that continues other text, and escapes special tokens."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
from transformers import PreTrainedTokenizerBase

from ppo_gym.escapes import for_utf8

ESCAPE = "\ufdd0"
"""Escapes a special token when put inside it. `TokenCoder` splits text at this Unicode noncharacter
and encodes the pieces separately, so the special token is encoded as ordinary text."""
TAG = re.compile(r"<[^<>\s]{1,40}>|\[/?[A-Z_]{3,40}\]")


@dataclass(frozen=True)
class Tokens:
    ids: np.ndarray  # [tokens]
    learned: np.ndarray  # [tokens], the loss mask


class TokenCoder:
    """Wraps a tokenizer to encode and decode continuations, and to honour `ESCAPE`."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder
        self.added = {x.content: i for i, x in added.items() if x.content.strip()}
        self.special = {x.content for x in added.values() if x.special} & self.added.keys()
        self._added_text = {i: text for text, i in self.added.items()}
        self._added_pattern = any_of(self.added)

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        first, *others = text.split(ESCAPE)
        ids = self._encode(first, add_special_tokens)
        for piece in others:
            ids += self.encode_after(ids, piece)
        return ids

    def encode_after(self, before: Sequence[int], text: str) -> list[int]:
        """Encodes `text` as a continuation of the ids `before`."""
        ids = list(before[-1:])
        for piece in filter(None, text.split(ESCAPE)):
            ids += self._continuation(ids[-1:], piece)
        return ids[len(before[-1:]) :]

    def decode(self, ids: Sequence[int], keep_special: bool = True) -> str:
        return cast(str, self.tokenizer.decode(list(ids), skip_special_tokens=not keep_special))

    def decode_after(self, before: Sequence[int], ids: Sequence[int]) -> str:
        """Decodes `ids` as a continuation. Alone, SentencePiece would drop their leading space."""
        start, joined = self.decode(before[-1:]), self.decode([*before[-1:], *ids])
        return joined[len(start) :] if joined.startswith(start) else self.decode(ids)

    def added_in(self, text: str) -> list[str]:
        """The tokenizer's added tokens that occur in `text`, in order."""
        return self._added_pattern.findall(text)

    def _continuation(self, last: list[int], text: str) -> list[int]:
        """Encodes `text` after an anchor and drops the anchor's ids, because SentencePiece adds a
        leading space to text that it encodes alone."""
        plain = self._encode(text)
        if not last:
            return plain
        anchors = [self._added_text.get(last[0])]
        if anchors == [None]:
            if self.decode_after(last, plain) == text:
                return plain
            anchors = ["\n", "0", self.tokenizer.eos_token]
        for anchor in filter(None, anchors):
            head, ids = self._encode(anchor), self._encode(anchor + text)
            if ids[: len(head)] == head:
                return ids[len(head) :]
        return plain

    def _encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        text = for_utf8(text)
        return self.tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)


class SpecialTokenEscaper:
    """Inserts `ESCAPE` into each of the given tokens, so that they are encoded as plain text."""

    def __init__(self, tokens: Iterable[str]) -> None:
        tokens = [token for token in tokens if len(token) > 1]
        first = any_of({token[0] for token in tokens}).pattern  # a fast first-character test
        self._pattern = re.compile(f"(?=(?:{first}))(?=(?:{any_of(tokens).pattern})).", re.DOTALL)

    def __call__(self, value: Any) -> Any:
        """Escapes a string, or all strings in nested lists and dicts."""
        if isinstance(value, str):
            return self._pattern.sub(rf"\g<0>{ESCAPE}", value)
        if isinstance(value, dict):
            return {self(key): self(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self, value))
        return value


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """A regex that matches any of the literal texts, preferring the longest."""
    longest_first = sorted(texts, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


def after_prefix(text: str, prefix: str) -> str | None:
    """Returns `text` without `prefix`, ignoring escapes in both. None if it is not a prefix."""
    prefix = prefix.replace(ESCAPE, "")
    if not text.replace(ESCAPE, "").startswith(prefix):
        return None
    end = len(prefix)
    while missing := len(prefix) - end + text.count(ESCAPE, 0, end):
        end += missing
    return text[end:]


def common_start(first: str, second: str) -> str:
    """The common prefix of two texts, in whole tags and words."""
    ours, theirs = (re.findall(rf"(?s){TAG.pattern}|\w+|.", text) for text in (first, second))
    return "".join(ours[: common_length(ours, theirs)])


def common_length(first: Sequence[object], second: Sequence[object]) -> int:
    """The length of the common prefix."""
    for i, (a, b) in enumerate(zip(first, second, strict=False)):
        if a != b:
            return i
    return min(len(first), len(second))
