"""Replaces the layers of transformers' `DynamicCache`, which copy all they hold for each token."""

from torch import Tensor
from torch.nn.functional import pad
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer

_SPARE_TOKENS = 32


def preallocate(cache: Cache | None) -> None:
    """Converts the full-attention layers of a filled cache, in place. Other kinds stay."""
    if not isinstance(cache, DynamicCache):
        return
    for layer in cache.layers:
        if type(layer) is DynamicLayer and layer.get_seq_length():
            layer.__class__ = PreallocatedKVLayer


class PreallocatedKVLayer(DynamicLayer):
    """Writes new keys and values into buffers with spare room, and hands out views of those."""

    keys: Tensor  # [rows, heads, tokens, width]
    values: Tensor
    _buffers: list[Tensor] | None = None  # for keys and for values: [rows, heads, capacity, width]

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: object, **kwargs: object
    ) -> tuple[Tensor, Tensor]:
        start = self.get_seq_length()
        end = start + key_states.shape[-2]
        if self._buffers is None or end > self._buffers[0].shape[-2]:
            padding = (0, 0, 0, end - start + _SPARE_TOKENS)
            self._buffers = [pad(self.keys, padding), pad(self.values, padding)]
        key_buffer, value_buffer = self._buffers
        key_buffer[:, :, start:end] = key_states
        value_buffer[:, :, start:end] = value_states
        self.keys = key_buffer[:, :, :end]
        self.values = value_buffer[:, :, :end]
        return self.keys, self.values

    def reorder_cache(self, beam_idx: Tensor) -> None:
        length = self.get_seq_length()
        buffers = self._buffers or [self.keys, self.values]
        self._buffers = [buffer.index_select(0, beam_idx) for buffer in buffers]
        self.keys, self.values = (buffer[:, :, :length] for buffer in self._buffers)
