"""Sequence packing: runs a trunk on sequences that are concatenated without padding.

A prefix that several sequences share is computed once. Only attention needs to know where each
sequence starts, so we register an attention function with transformers and keep the rest of the
model's code.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, PreTrainedModel

from ppo_gym.agents.language.cpu.attention import attention, suits_products
from ppo_gym.agents.language.tokens import common_length, padded
from ppo_gym.tensors import to_device

_ATTENTION_NAME = "ppo_gym_packed"
_MIN_SHARED_FRACTION = 1 / 8  # a shorter shared prefix does not pay for the mask that it needs


class Span(NamedTuple):
    """The tokens of one sequence from `start` on. Earlier ones are cached, or a shared prefix."""

    sequence: int
    start: int
    length: int
    offset: int  # among the packed tokens


class Packing:
    """The layout of packed sequences.

    `cached` counts each sequence's leading tokens that are in a KV cache, and are left out.
    """

    def __init__(
        self, sequences: Sequence[np.ndarray], cached: Sequence[int] | None = None
    ) -> None:
        cached = cached or [0] * len(sequences)
        self.spans: list[Span] = []
        # For each sequence, the packed index of each of its uncached tokens.
        self.index = [np.empty(0, int)] * len(sequences)
        total, previous = 0, None
        # In sorted order, a sequence shares its longest prefix with the one before it.
        for row in sorted(range(len(sequences)), key=lambda i: (cached[i], sequences[i].tobytes())):
            tokens, start = sequences[row], cached[row]
            prefix_index = np.empty(0, int)
            if previous is not None and cached[previous] == start:
                shared = common_length(tokens, sequences[previous]) - start
                if shared >= _MIN_SHARED_FRACTION * (len(tokens) - start):
                    start += shared
                    prefix_index = self.index[previous][:shared]
            length = len(tokens) - start
            self.index[row] = np.concatenate([prefix_index, total + np.arange(length)])
            if length:
                self.spans.append(Span(row, start, length, total))
            total += length
            previous = row
        self.ids = np.concatenate([sequences[x.sequence][x.start :] for x in self.spans])
        self.positions = np.concatenate([x.start + np.arange(x.length) for x in self.spans])

    def length_buckets(self) -> list[list[Span]]:
        """Groups the spans by length, so that attention needs little padding."""
        buckets: list[list[Span]] = []
        for span in sorted(self.spans, key=lambda span: -span.length):
            if not buckets or 3 * span.length < 2 * buckets[-1][0].length - 16:
                buckets.append([])
            buckets[-1].append(span)
        return buckets


class AttentionFn(Protocol):
    """The attention of one forward pass. Tensors are `[tokens, heads, head_dim]`."""

    def __call__(
        self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None
    ) -> Tensor: ...


def packed_pass(
    trunk: PreTrainedModel, ids: Tensor, positions: Tensor, attend: AttentionFn
) -> Tensor:
    """Runs the trunk on packed tokens, with `attend` as its attention. `[tokens, hidden]`."""
    with packed(trunk):
        inputs = {"input_ids": ids[None], "position_ids": positions[None]}
        return trunk(**inputs, use_cache=False, packed_attention=attend)[0][0]


@contextmanager
def packed(trunk: PreTrainedModel) -> Iterator[None]:
    """In this context its blocks call the `AttentionFn` that they are given."""
    original = trunk.config._attn_implementation
    trunk.config._attn_implementation = _ATTENTION_NAME
    try:
        yield
    finally:
        trunk.config._attn_implementation = original


def _attention_forward(
    layer: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    packed_attention: AttentionFn,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **others: object,
) -> tuple[Tensor, None]:
    """Adapts an `AttentionFn` to transformers' `AttentionInterface`."""
    if attention_mask is not None or others.get("position_bias") is not None:
        raise NotImplementedError("The model makes a mask of its own.")
    q, k, v = (x[0].transpose(0, 1).to(value.dtype) for x in (query, key, value))
    scale = scaling or q.shape[-1] ** -0.5
    output = packed_attention(layer, q, k, v, scale, sliding_window)
    return output[None], None


AttentionInterface.register(_ATTENTION_NAME, _attention_forward)


class CausalMasks:
    """Additive causal masks for queries at `positions` `[rows, queries]`, cached across layers."""

    def __init__(self, positions: np.ndarray, device: torch.device, length: int = 0) -> None:
        self.length = length or int(positions.max()) + 1  # of the keys
        self._positions = to_device(device, positions)[:, None, :, None]
        self._masks: dict[tuple[int | None, torch.dtype], Tensor] = {}

    def __call__(self, window: int | None, like: Tensor) -> Tensor:
        key = window, like.dtype
        if key not in self._masks:
            distance = self._positions - torch.arange(self.length, device=like.device)
            is_masked = (distance < 0) | (distance >= (window or self.length))
            self._masks[key] = like.new_zeros(distance.shape).masked_fill_(is_masked, -torch.inf)
        return self._masks[key]


class SpanBucket:
    """Spans of similar length, padded so that they attend in one call."""

    def __init__(self, spans: list[Span], device: torch.device) -> None:
        self.sequences, starts, lengths, offsets = np.array(spans).T
        steps = np.minimum(np.arange(lengths.max()), lengths[:, None] - 1)  # padded
        self.queries = offsets[:, None] + steps
        self.is_real = np.arange(lengths.max()) < lengths[:, None]
        self.masks = CausalMasks(starts[:, None] + steps, device)
        self._queries = to_device(device, self.queries)
        self._starts_at_zero = not starts.any()

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None) -> Tensor:
        """`k` and `v` are `[spans, heads, keys, head_dim]`.

        Returns `[spans * queries, heads, head_dim]`, padding included.
        """
        if suits_products(q, self.masks.length):
            output = attention(_gather_rows(q, self._queries), k, v, self.masks(window, q), scale)
            return output.transpose(1, 2).flatten(0, 1)
        is_causal = self._starts_at_zero and (window or self.masks.length) >= self.masks.length
        autocast: AbstractContextManager[object] = nullcontext()
        if q.is_cpu and q.requires_grad:  # on the CPU, the backward pass is far slower in bf16
            q, k, v = q.float(), k.float(), v.float()
            autocast = torch.autocast("cpu", enabled=False)
        if not q.is_cpu:  # with a mask or in fp32, only the math kernel takes grouped heads
            k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        with autocast:
            output = scaled_dot_product_attention(
                _gather_rows(q, self._queries),
                k,
                v,
                None if is_causal else self.masks(window, q),
                is_causal=is_causal,
                scale=scale,
                enable_gqa=q.is_cpu,
            )
        return output.transpose(1, 2).flatten(0, 1)


class SpanAttention:
    """Attention of each packed token to its own sequence. Subclasses supply keys and values."""

    def __init__(self, packing: Packing, device: torch.device) -> None:
        self._buckets = [SpanBucket(spans, device) for spans in packing.length_buckets()]
        is_real = np.concatenate([bucket.is_real.ravel() for bucket in self._buckets])
        queries = np.concatenate([bucket.queries.ravel() for bucket in self._buckets])
        self._order = to_device(device, np.flatnonzero(is_real)[queries[is_real].argsort()])

    def _attend(
        self,
        q: Tensor,
        keys: Callable[[int], tuple[Tensor, Tensor]],
        scale: float,
        window: int | None,
    ) -> Tensor:
        outputs = [x.attend(q, *keys(i), scale, window) for i, x in enumerate(self._buckets)]
        return torch.cat(outputs).index_select(0, self._order)


class PackedAttention(SpanAttention):
    """Attention without a KV cache. Gradients reach a shared prefix by its keys and values."""

    def __init__(self, packing: Packing, device: torch.device) -> None:
        super().__init__(packing, device)
        index = padded(packing.index)
        self._keys = [
            to_device(device, index[x.sequences, : x.masks.length]) for x in self._buckets
        ]

    def __call__(
        self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None
    ) -> Tensor:
        def keys(bucket: int) -> tuple[Tensor, Tensor]:
            return _gather_rows(k, self._keys[bucket]), _gather_rows(v, self._keys[bucket])

        return self._attend(q, keys, scale, window)


def _gather_rows(tokens: Tensor, index: Tensor) -> Tensor:
    """From `[tokens, heads, head_dim]` to `[rows, heads, columns, head_dim]`."""
    return tokens.index_select(0, index.flatten()).unflatten(0, index.shape).transpose(1, 2)
