"""Computes token log-probs and entropy, without holding all of a batch's logits at once."""

from collections.abc import Callable
from itertools import repeat
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ppo_gym.agents.categorical import masked

MAX_LOGITS = 2**25  # held at once in the update: 128 MB

# (hidden states, actions, legal ids) -> [log-probs] or [log-probs, entropies]
Score = Callable[[Tensor, Tensor, Tensor | None], list[Tensor]]


class Sampling(NamedTuple):
    temperature: float
    precision: str


def token_log_probs(
    logits: Tensor, vocabulary_size: int, temperature: float, allowed: Tensor | None
) -> Tensor:
    """The distribution that is sampled from and trained, `[rows, vocabulary_size]`.

    `allowed` has each row's legal ids, padded with -1. A row without any is unrestricted.
    """
    if logits.shape[1] > vocabulary_size:  # a head can be wider than its tokenizer
        logits = logits[:, :vocabulary_size]
    if temperature != 1:
        logits = logits / temperature
    if allowed is not None:
        is_legal = (allowed[:, :1] < 0).repeat(1, vocabulary_size + 1)  # the last column takes -1
        is_legal.scatter_(1, allowed % (vocabulary_size + 1), True)
        logits = masked(logits, is_legal[:, : logits.shape[1]])
    return logits.log_softmax(-1)


def indices_in(shortlist: Tensor, ids: Tensor) -> Tensor:
    """The index of each id in the sorted `shortlist`. Padding stays -1."""
    return torch.searchsorted(shortlist, ids.long().contiguous()).masked_fill(ids < 0, -1)


def top_k_top_p(log_probs: Tensor, top_k: int | None, top_p: float) -> Tensor:
    """The ids that top-k and then top-p keep in each row, padded with -1."""
    probs, ids = log_probs.exp().topk(min(top_k or log_probs.shape[1], log_probs.shape[1]))
    is_kept = probs > 0
    if top_p < 1:
        is_kept &= probs.cumsum(1) - probs < top_p * probs.sum(1, keepdim=True)
    return ids.masked_fill(~is_kept, -1)[:, : max(1, int(is_kept.sum(1).max()))]


def in_chunks(
    score: Score,
    hidden: Tensor,  # [steps, hidden]
    actions: Tensor,  # [steps]
    allowed: Tensor | None,  # [steps, ids]
    vocabulary_size: int,
) -> list[Tensor]:
    """Applies `score`. Above `MAX_LOGITS` it does so in chunks, with gradient checkpointing."""
    rows = max(1, MAX_LOGITS // vocabulary_size)
    if len(hidden) <= rows:
        return score(hidden, actions, allowed)
    masks = repeat(None) if allowed is None else allowed.split(rows)
    chunks = zip(hidden.split(rows), actions.split(rows), masks, strict=False)
    scores = [checkpoint(score, *chunk, use_reentrant=False) for chunk in chunks]
    return [torch.cat(parts) for parts in zip(*scores, strict=True)]
