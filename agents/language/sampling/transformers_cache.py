"""Decodes with transformers' KV cache, for models that the engine does not support."""

import inspect
from typing import cast

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.cache_utils import Cache

from ppo_gym.agents.language.tokens import extends
from ppo_gym.models import rope
from ppo_gym.tensors import to_device

_PREFILL_TOKENS = 4096  # per forward pass, over all rows


class TransformersCacheDecoder:
    """A `Decoder` that reuses its cache while all rows grow equally, and else prefills again.

    `chunked_prefill` reads long prompts in several passes, to bound their memory.
    """

    def __init__(self, trunk: PreTrainedModel, chunked_prefill: bool = True) -> None:
        self._trunk = trunk
        self._chunked_prefill = chunked_prefill
        self._short_context = rope.short_context(trunk.config)
        self._device = next(trunk.parameters()).device
        self._cache: Cache | None = None
        parameters = inspect.signature(trunk.forward).parameters
        self._cache_name = "cache" if "cache" in parameters else "past_key_values"
        self._cached_tokens: dict[int, np.ndarray] = {}  # by env, in the order of the cache's rows
        self._mask = torch.empty(0)  # [rows, cached length], padded on the left

    def last_hidden(self, sequences: list[np.ndarray], env_ids: list[int]) -> Tensor:
        if growth := self._common_growth(sequences, env_ids):
            hidden = self._decode([tokens[-growth:] for tokens in sequences], env_ids)
        else:
            # Rows that grew unequally would need padding inside the cache, which a sliding
            # attention window would count as tokens.
            hidden = self._prefill(sequences)
        self._cached_tokens = dict(zip(env_ids, sequences, strict=True))
        return hidden

    def _common_growth(self, sequences: list[np.ndarray], env_ids: list[int]) -> int:
        """The number of tokens by which every row extends the cache, or 0."""
        growths = set()
        for env, tokens in zip(env_ids, sequences, strict=True):
            cached = self._cached_tokens.get(env)
            if cached is None or not extends(tokens, cached):
                return 0
            growths.add(len(tokens) - len(cached))
        return growths.pop() if len(growths) == 1 else 0

    def _prefill(self, sequences: list[np.ndarray]) -> Tensor:
        """Starts a new cache. Equal sequences, such as a group's, are one row of the pass."""
        self._cache = None
        distinct = {tokens.tobytes(): tokens for tokens in sequences}
        ids, self._mask = _pad_left(list(distinct.values()), self._device)
        hidden = self._feed(ids)
        row_of = {key: row for row, key in enumerate(distinct)}
        rows = [row_of[tokens.tobytes()] for tokens in sequences]
        if len(distinct) < len(sequences):
            hidden = hidden[self._select_rows(rows)]
        return hidden

    def _decode(self, new_tokens: list[np.ndarray], env_ids: list[int]) -> Tensor:
        if env_ids != list(self._cached_tokens):
            row_of = {env: row for row, env in enumerate(self._cached_tokens)}
            self._select_rows([row_of[env] for env in env_ids])
        ids, mask = _pad_left(new_tokens, self._device)
        self._mask = torch.cat([self._mask, mask], dim=1)
        return self._feed(ids)

    def _select_rows(self, rows: list[int]) -> Tensor:
        """Keeps these rows of the cache, in this order, and returns them as a tensor."""
        assert self._cache is not None
        index = to_device(self._device, np.array(rows))
        self._cache.reorder_cache(cast(torch.LongTensor, index))
        self._mask = self._mask[index]
        return index

    def _feed(self, ids: Tensor) -> Tensor:
        """Runs the trunk on `ids`, which are the last columns of the mask."""
        rows, length = ids.shape
        width = max(1, _PREFILL_TOKENS // rows) if self._chunked_prefill else length
        if self._short_context and self._mask.shape[1] > self._short_context:
            width = length  # in chunks, LongRoPE would apply its short factors to the first ones
        positions = (self._mask.cumsum(1) - 1).clamp(min=0)
        start = self._mask.shape[1] - length
        for chunk in ids.split(width, dim=1):
            end = start + chunk.shape[1]
            output = self._trunk(
                input_ids=chunk,
                attention_mask=self._mask[:, :end],
                position_ids=positions[:, start:end],
                use_cache=True,
                **{self._cache_name: self._cache},
            )
            self._cache = output[self._cache_name]
            start = end
        return output.last_hidden_state[:, -1]


def _pad_left(sequences: list[np.ndarray], device: torch.device) -> tuple[Tensor, Tensor]:
    """Ids and their mask, each `[rows, longest]`."""
    ids, mask = np.zeros((2, len(sequences), max(map(len, sequences))), np.int64)
    for row, tokens in enumerate(sequences):
        ids[row, -len(tokens) :] = tokens
        mask[row, -len(tokens) :] = 1
    return to_device(device, ids), to_device(device, mask)
