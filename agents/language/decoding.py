"""The key-value cache while acting. The observation is the truth; the cache only saves work."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence
from transformers.cache_utils import DynamicLayer

from ppo_gym.agents.language.frozen_base import FrozenBase
from ppo_gym.agents.language.tokens import TokenBatch, extends
from ppo_gym.compute.tensors import to_device
from ppo_gym.models.bf16 import RoundedWeights

_PREFILL_TOKENS = 4096  # per forward pass, over all rows
_SPARE_TOKENS = 32


class Decoder:
    """Gives the trunk's output at the last token of each row, feeding only what is new."""

    def __init__(
        self,
        trunk: nn.Module,
        in_chunks: bool = True,
        base: FrozenBase | None = None,
        may_round: bool = False,
    ) -> None:
        self._may_round = may_round
        self._rounded: RoundedWeights | None = None  # lasts as long as the cache
        self._trunk, self._in_chunks, self._base = trunk, in_chunks, base
        self._device = next(trunk.parameters()).device
        self._seen: dict[int, np.ndarray] = {}  # by env, in the order of the cache's rows
        self._mask = torch.empty(0)  # [rows, cached length], padded on the left
        self._cache: Any = None

    def last_hidden(self, sequences: list[np.ndarray], env_ids: list[int]) -> Tensor:
        growth = self._common_growth(sequences, env_ids)
        listening: Any = self._base.listening() if self._base else nullcontext()
        with listening as heard:
            if growth:
                self._keep_rows(env_ids)
                ids, mask = _pad_left([tokens[-growth:] for tokens in sequences], self._device)
                self._mask = torch.cat([self._mask, mask], dim=1)
                with self._rounded_weights():
                    hidden, rows = self._feed(ids), list(range(len(ids)))
            else:
                # Rows that grew unequally would need padding inside the cache, which a sliding
                # attention window would count as tokens.
                hidden, rows = self._prefill(sequences)
        self._seen = dict(zip(env_ids, sequences, strict=True))
        if self._base:
            outputs = torch.cat(heard, dim=1)
            for env, row in zip(env_ids, rows, strict=True):
                self._base.record(env, self._seen[env], outputs[row])
        return hidden

    def _prefill(self, sequences: list[np.ndarray]) -> tuple[Tensor, list[int]]:
        """Equal sequences, such as a group's, are one row of the pass. Gives each one's row too."""
        distinct = {tokens.tobytes(): tokens for tokens in sequences}
        self._cache = self._rounded = None
        ids, self._mask = _pad_left(list(distinct.values()), self._device)
        hidden = self._feed(ids)
        for layer in getattr(self._cache, "layers", ()):
            if type(layer) is DynamicLayer and layer.get_seq_length():
                layer.__class__ = _RoomyLayer
        row_of = {key: row for row, key in enumerate(distinct)}
        rows = [row_of[tokens.tobytes()] for tokens in sequences]
        return hidden if len(distinct) == len(sequences) else hidden[self._select(rows)], rows

    def _rounded_weights(self) -> AbstractContextManager[None]:
        if not (self._may_round and torch.is_autocast_enabled("cpu")):
            return nullcontext()
        self._rounded = self._rounded or RoundedWeights(self._trunk)
        return self._rounded.in_use()

    def _common_growth(self, sequences: list[np.ndarray], env_ids: list[int]) -> int:
        """The number of tokens by which every row extends the cache, or 0."""
        growths = set()
        for env, tokens in zip(env_ids, sequences, strict=True):
            if env not in self._seen or not extends(tokens, self._seen[env]):
                return 0
            growths.add(len(tokens) - len(self._seen[env]))
        return growths.pop() if len(growths) == 1 else 0

    def _keep_rows(self, env_ids: list[int]) -> None:
        if env_ids != list(self._seen):
            row_of = {env: row for row, env in enumerate(self._seen)}
            self._select([row_of[env] for env in env_ids])

    def _select(self, rows: list[int]) -> Tensor:
        index = to_device(self._device, np.array(rows))
        self._cache.reorder_cache(index)
        self._mask = self._mask[index]
        return index

    def _feed(self, ids: Tensor) -> Tensor:
        positions = (self._mask.cumsum(1) - 1).clamp(min=0)
        end = self._mask.shape[1] - ids.shape[1]
        width = max(1, _PREFILL_TOKENS // len(ids)) if self._in_chunks else ids.shape[1]
        for chunk in ids.split(width, dim=1):
            start, end = end, end + chunk.shape[1]
            output = self._trunk(
                input_ids=chunk,
                attention_mask=self._mask[:, :end],
                position_ids=positions[:, start:end],
                cache=self._cache,
                use_cache=True,
            )
            self._cache = output.cache
        return output.last_hidden_state[:, -1]


class _RoomyLayer(DynamicLayer):
    """Writes new keys and values into spare room, where its parent copies all for each token."""

    _room: Any = None  # for keys and for values, each [rows, heads, tokens, width]

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> Any:
        start = self.get_seq_length()
        end = start + key_states.shape[-2]
        if self._room is None or end > self._room[0].shape[-2]:
            kept: Any = (self.keys, self.values)
            self._room = [pad(x, (0, 0, 0, end - start + _SPARE_TOKENS)) for x in kept]
        for room, new in zip(self._room, (key_states, value_states), strict=True):
            room[:, :, start:end] = new
        self.keys, self.values = (room[:, :, :end] for room in self._room)
        return self.keys, self.values

    def reorder_cache(self, beam_idx: Any) -> None:
        length = self.get_seq_length()
        rooms: Any = self._room or (self.keys, self.values)
        self._room = [room.index_select(0, beam_idx) for room in rooms]
        self.keys, self.values = (room[:, :, :length] for room in self._room)


class PlainDecoder:
    """`Decoder` without a cache, for the models whose cache does not work like the others'."""

    def __init__(self, trunk: nn.Module) -> None:
        self._trunk = trunk

    def last_hidden(self, sequences: list[np.ndarray], env_ids: list[int]) -> Tensor:
        rows = [torch.from_numpy(tokens) for tokens in sequences]
        ids = pad_sequence(rows, batch_first=True).to(next(self._trunk.parameters()).device)
        return plain_pass(self._trunk, ids)[range(len(rows)), [len(row) - 1 for row in rows]]


def plain_pass(trunk: nn.Module, ids: Tensor) -> Tensor:
    """`[rows, length, hidden]`. No token attends to padding on its right, so none is masked."""
    return trunk(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False)[0]


def pass_sharing_start(trunk: nn.Module, batch: TokenBatch) -> Tensor:
    """`plain_pass` from `batch.shared` on. The tokens before, such as a system prompt, are the same
    in every row and are computed once. Gradients flow back through the cache."""
    ids, shared = batch.input_ids, batch.shared
    mask = torch.ones_like(ids)
    cache = trunk(
        input_ids=ids[:1, :shared], attention_mask=mask[:1, :shared], use_cache=True
    ).cache
    cache.reorder_cache(ids.new_zeros(len(ids)))
    positions = mask.cumsum(1)[:, shared:] - 1
    return trunk(
        input_ids=ids[:, shared:],
        attention_mask=mask,
        position_ids=positions,
        cache=cache,
        use_cache=True,
    )[0]


def _pad_left(sequences: list[np.ndarray], device: torch.device) -> tuple[Tensor, Tensor]:
    ids, mask = np.zeros((2, len(sequences), max(map(len, sequences))), np.int64)
    for row, tokens in enumerate(sequences):
        ids[row, -len(tokens) :], mask[row, -len(tokens) :] = tokens, 1
    return to_device(device, ids), to_device(device, mask)
