"""The inference engine: continuous batching over a KV cache with one slot for each env.

Each step compares an env's observation with the tokens in its slot, and feeds only the rest. So
a row that finishes, restarts or gets a tool's answer causes no work for the other rows.
"""

from collections.abc import Callable
from functools import lru_cache, partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad, scaled_dot_product_attention

from ppo_gym.agents.language.activation_cache import ActivationCache
from ppo_gym.agents.language.cpu.attention import attention, suits_products
from ppo_gym.agents.language.packing import AttentionFn, CausalMasks, Packing, SpanAttention
from ppo_gym.agents.language.tokens import common_length
from ppo_gym.tensors import take, to_device

_PREFILL_TOKENS = 4096  # per forward pass, over all rows
_SPARE_TOKENS = 16  # added whenever the cache grows

Forward = Callable[[Tensor, Tensor, AttentionFn], tuple[Tensor, Tensor | None]]
"""Maps packed ids and positions to the trunk's output and, optionally, the frozen blocks'."""


class Engine:
    """A `Decoder` that prefills new tokens in chunks, and decodes single tokens in one batch."""

    def __init__(
        self, forward: Forward, device: torch.device, activations: ActivationCache | None = None
    ) -> None:
        self._forward = forward
        self._device = device
        self._activations = activations
        self._cache = KVCache(device)
        self._slot: dict[int, int] = {}  # by env
        self._cached_tokens: dict[int, np.ndarray] = {}  # by env: the tokens in its slot

    def last_hidden(self, sequences: list[np.ndarray], env_ids: list[int]) -> Tensor:
        requests = dict(zip(env_ids, sequences, strict=True))
        cached: dict[int, int] = {}  # by env: how many of its tokens the cache holds
        for env, tokens in requests.items():
            self._slot.setdefault(env, len(self._slot))
            in_slot = self._cached_tokens.pop(env, tokens[:0])
            cached[env] = common_length(in_slot, tokens[:-1])  # the last token is always fed
        self._cache.reserve(len(self._slot), max(map(len, sequences)))

        outputs: dict[int, Tensor] = {}
        to_decode = {env: x for env, x in requests.items() if cached[env] == len(x) - 1}
        to_prefill = {env: x for env, x in requests.items() if env not in to_decode}
        while to_prefill:
            width = max(1, _PREFILL_TOKENS // len(to_prefill))
            chunks = {env: tokens[: cached[env] + width] for env, tokens in to_prefill.items()}
            outputs |= self._prefill(chunks, [cached[env] for env in chunks])
            cached |= {env: len(tokens) for env, tokens in chunks.items()}
            to_prefill = {env: x for env, x in to_prefill.items() if cached[env] < len(x)}
        if to_decode:
            outputs |= self._decode(to_decode)
        return torch.stack([outputs[env] for env in env_ids])

    def _prefill(self, requests: dict[int, np.ndarray], cached: list[int]) -> dict[int, Tensor]:
        packing = Packing(list(requests.values()), cached)
        attend = PrefillAttention(
            self._cache, packing, np.array([self._slot[env] for env in requests])
        )
        return self._feed(requests, packing.ids, packing.positions, attend, packing.index)

    def _decode(self, requests: dict[int, np.ndarray]) -> dict[int, Tensor]:
        self._bring_to_front(requests)
        requests = {env: requests[env] for env in sorted(requests, key=self._slot.__getitem__)}
        ids, positions = np.array([(x[-1], len(x) - 1) for x in requests.values()]).T.copy()
        index = list(np.arange(len(ids))[:, None])
        return self._feed(requests, ids, positions, DecodeAttention(self._cache, positions), index)

    def _bring_to_front(self, requests: dict[int, np.ndarray]) -> None:
        """Swaps the requested envs into the first slots, so that decoding reads one slice.

        An idle env keeps its keys, because it may only be waiting for an answer.
        """
        slot, count = self._slot, len(requests)
        idle = [env for env in slot if slot[env] < count and env not in requests]
        outside = [env for env in requests if slot[env] >= count]
        for active_env, idle_env in zip(outside, idle, strict=True):
            length = max(len(requests[active_env]), len(self._cached_tokens.get(idle_env, ())))
            self._cache.swap(slot[active_env], slot[idle_env], length)
            slot[active_env], slot[idle_env] = slot[idle_env], slot[active_env]

    def _feed(
        self,
        requests: dict[int, np.ndarray],
        ids: np.ndarray,
        positions: np.ndarray,
        attend: AttentionFn,
        index: list[np.ndarray],
    ) -> dict[int, Tensor]:
        """Runs one forward pass, and returns the output at each env's last token."""
        input_ids = to_device(self._device, ids).long()
        position_ids = to_device(self._device, positions).long()
        hidden, frozen = self._forward(input_ids, position_ids, attend)
        self._cached_tokens |= requests
        if self._activations is not None and frozen is not None:
            parts = take(frozen, np.concatenate(index)).split(list(map(len, index)))
            for (env, tokens), part in zip(requests.items(), parts, strict=True):
                self._activations.record(env, tokens, part)
        last_hidden = take(hidden, np.array([x[-1] for x in index]))
        return dict(zip(requests, last_hidden, strict=True))


class KVCache:
    """Keys and values, indexed by slot and position, so that rows can differ in length."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.size = 0, 0  # slots and tokens
        self._layers: dict[nn.Module, list[Tensor]] = {}  # each [slots, heads, tokens, head_dim]

    def reserve(self, slots: int, tokens: int) -> None:
        """Grows the cache to at least this size."""
        more_slots = max(0, slots - self.size[0])
        more_tokens = max(0, tokens - self.size[1])
        if more_tokens:
            more_tokens += _SPARE_TOKENS + tokens // 8
        if more_slots or more_tokens:
            self.size = self.size[0] + more_slots, self.size[1] + more_tokens
            for pair in self._layers.values():
                pair[:] = [pad(x, (0, 0, 0, more_tokens, 0, 0, 0, more_slots)) for x in pair]

    def write(
        self, layer: nn.Module, slots: Tensor, positions: Tensor, k: Tensor, v: Tensor
    ) -> list[Tensor]:
        """Stores `k` and `v`, and returns all of the layer's keys and values."""
        if layer not in self._layers:
            count, tokens = self.size
            self._layers[layer] = [
                x.new_zeros(count, x.shape[1], tokens, x.shape[2]) for x in (k, v)
            ]
        keys, values = pair = self._layers[layer]
        keys[slots, :, positions], values[slots, :, positions] = k, v
        return pair

    def swap(self, first: int, second: int, tokens: int) -> None:
        """Exchanges the first `tokens` positions of two slots."""
        for pair in self._layers.values():
            for x in pair:
                kept = x[first, :, :tokens].clone()
                x[first, :, :tokens], x[second, :, :tokens] = x[second, :, :tokens], kept


class DecodeAttention:
    """Attention for one new token in each of the first slots. It reads the cache in place."""

    def __init__(self, cache: KVCache, positions: np.ndarray) -> None:
        self._cache, self._positions = cache, to_device(cache.device, positions)
        self._slots = torch.arange(len(positions), device=cache.device)
        self._masks = lru_cache(partial(CausalMasks, positions[:, None], cache.device))

    def __call__(
        self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None
    ) -> Tensor:
        pair = self._cache.write(layer, self._slots, self._positions, k, v)
        if suits_products(q):  # on whole slots, since the products would copy a part of each
            keys, values = (x[: len(q)] for x in pair)
            mask = self._masks(keys.shape[2])(window, q)
            return attention(q[:, :, None], keys, values, mask, scale)[:, :, 0]
        keys, values = (x[: len(q), :, : self._masks().length] for x in pair)
        grouped = q.unflatten(1, (k.shape[1], -1))  # GQA: a group's heads act as queries
        mask = self._masks()(window, q)
        return scaled_dot_product_attention(grouped, keys, values, mask, scale=scale).flatten(1, 2)


class PrefillAttention(SpanAttention):
    """Attention for several new tokens per slot. A shared prefix is written to each slot."""

    def __init__(self, cache: KVCache, packing: Packing, slots: np.ndarray) -> None:
        super().__init__(packing, cache.device)
        sources = np.concatenate(packing.index)
        targets = slots.repeat([len(index) for index in packing.index])
        self._cache, self._sources = cache, to_device(cache.device, sources)
        self._targets = [to_device(cache.device, x) for x in (targets, packing.positions[sources])]
        self._slots = [to_device(cache.device, slots[bucket.sequences]) for bucket in self._buckets]

    def __call__(
        self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None
    ) -> Tensor:
        slots, positions = self._targets
        keys, values = self._cache.write(
            layer, slots, positions, k[self._sources], v[self._sources]
        )

        def bucket_keys(bucket: int) -> tuple[Tensor, Tensor]:
            index = self._slots[bucket], slice(None), slice(self._buckets[bucket].masks.length)
            return keys[index], values[index]

        return self._attend(q, bucket_keys, scale, window)
