"""Decoding with a key-value cache. The observation is the truth; the cache only saves work."""

from contextlib import AbstractContextManager, nullcontext
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn
from transformers.cache_utils import Cache

from ppo_gym.agents.language.activation_cache import ActivationCache
from ppo_gym.agents.language.kv_cache import preallocate
from ppo_gym.agents.language.tokens import extends
from ppo_gym.compute.tensors import to_device
from ppo_gym.models.bf16 import RoundedWeights

_PREFILL_TOKENS = 4096  # per forward pass, over all rows


class CachedDecoder:
    """A `Decoder` that feeds the trunk only the tokens that are new since the last call.

    Args:
        chunked_prefill: Read long prompts in several passes, to bound their memory.
        activations: Where to record the output of the frozen blocks.
        round_weights: Under autocast on the CPU, keep a bf16 copy of the linear weights.
    """

    def __init__(
        self,
        trunk: nn.Module,
        chunked_prefill: bool = True,
        activations: ActivationCache | None = None,
        round_weights: bool = False,
    ) -> None:
        self._trunk = trunk
        self._chunked_prefill = chunked_prefill
        self._activations = activations
        self._round_weights = round_weights
        self._device = next(trunk.parameters()).device
        self._cache: Cache | None = None
        self._rounded: RoundedWeights | None = None  # lasts as long as the cache
        self._cached_tokens: dict[int, np.ndarray] = {}  # by env, in the order of the cache's rows
        self._mask = torch.empty(0)  # [rows, cached length], padded on the left

    def last_hidden(self, sequences: list[np.ndarray], env_ids: list[int]) -> Tensor:
        if self._activations is None:
            hidden, _ = self._advance(sequences, env_ids)
            return hidden
        with self._activations.capturing() as chunks:
            hidden, rows = self._advance(sequences, env_ids)
        outputs = torch.cat(chunks, dim=1)
        for env, tokens, row in zip(env_ids, sequences, rows, strict=True):
            self._activations.record(env, tokens, outputs[row])
        return hidden

    def _advance(self, sequences: list[np.ndarray], env_ids: list[int]) -> tuple[Tensor, list[int]]:
        """Brings the cache up to `sequences`. Gives each one's output, and its row in the pass."""
        if growth := self._common_growth(sequences, env_ids):
            hidden = self._decode([tokens[-growth:] for tokens in sequences], env_ids)
            rows = list(range(len(sequences)))
        else:
            # Rows that grew unequally would need padding inside the cache, which a sliding
            # attention window would count as tokens.
            hidden, rows = self._prefill(sequences)
        self._cached_tokens = dict(zip(env_ids, sequences, strict=True))
        return hidden, rows

    def _common_growth(self, sequences: list[np.ndarray], env_ids: list[int]) -> int:
        """The number of tokens by which every row extends the cache, or 0."""
        growths = set()
        for env, tokens in zip(env_ids, sequences, strict=True):
            cached = self._cached_tokens.get(env)
            if cached is None or not extends(tokens, cached):
                return 0
            growths.add(len(tokens) - len(cached))
        return growths.pop() if len(growths) == 1 else 0

    def _prefill(self, sequences: list[np.ndarray]) -> tuple[Tensor, list[int]]:
        """Starts a new cache. Equal sequences, such as a group's, are one row of the pass."""
        self._cache = self._rounded = None
        distinct = {tokens.tobytes(): tokens for tokens in sequences}
        ids, self._mask = _pad_left(list(distinct.values()), self._device)
        hidden = self._feed(ids)
        preallocate(self._cache)
        row_of = {key: row for row, key in enumerate(distinct)}
        rows = [row_of[tokens.tobytes()] for tokens in sequences]
        if len(distinct) < len(sequences):
            hidden = hidden[self._select_rows(rows)]
        return hidden, rows

    def _decode(self, new_tokens: list[np.ndarray], env_ids: list[int]) -> Tensor:
        if env_ids != list(self._cached_tokens):
            row_of = {env: row for row, env in enumerate(self._cached_tokens)}
            self._select_rows([row_of[env] for env in env_ids])
        ids, mask = _pad_left(new_tokens, self._device)
        self._mask = torch.cat([self._mask, mask], dim=1)
        with self._rounded_weights():
            return self._feed(ids)

    def _rounded_weights(self) -> AbstractContextManager[None]:
        if not (self._round_weights and torch.is_autocast_enabled("cpu")):
            return nullcontext()
        if self._rounded is None:
            self._rounded = RoundedWeights(self._trunk)
        return self._rounded.in_use()

    def _select_rows(self, rows: list[int]) -> Tensor:
        """Keeps these rows of the cache, in this order. Gives them as an index on the device."""
        assert self._cache is not None
        index = to_device(self._device, np.array(rows))
        self._cache.reorder_cache(cast(torch.LongTensor, index))
        self._mask = self._mask[index]
        return index

    def _feed(self, ids: Tensor) -> Tensor:
        """Runs the trunk on `ids`, which are the last columns of the mask."""
        rows, length = ids.shape
        width = max(1, _PREFILL_TOKENS // rows) if self._chunked_prefill else length
        positions = (self._mask.cumsum(1) - 1).clamp(min=0)
        start = self._mask.shape[1] - length
        for chunk in ids.split(width, dim=1):
            end = start + chunk.shape[1]
            output = self._trunk(
                input_ids=chunk,
                attention_mask=self._mask[:, :end],
                position_ids=positions[:, start:end],
                cache=self._cache,
                use_cache=True,
            )
            self._cache = output.cache
            start = end
        return output.last_hidden_state[:, -1]


def _pad_left(sequences: list[np.ndarray], device: torch.device) -> tuple[Tensor, Tensor]:
    """Ids and their mask, each `[rows, longest]`."""
    ids, mask = np.zeros((2, len(sequences), max(map(len, sequences))), np.int64)
    for row, tokens in enumerate(sequences):
        ids[row, -len(tokens) :] = tokens
        mask[row, -len(tokens) :] = 1
    return to_device(device, ids), to_device(device, mask)
