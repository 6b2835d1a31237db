"""The decoder for sampling: a row that finishes, starts or gets an answer costs the others nothing.

The observation is the truth. A row is fed whatever its slot in the cache does not hold already.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad, scaled_dot_product_attention

from ppo_gym.agents.language.activation_cache import ActivationCache
from ppo_gym.agents.language.packing import Attend, CausalMasks, Packing, RunAttention
from ppo_gym.agents.language.tokens import common_length
from ppo_gym.tensors import take, to_device

_PREFILL_TOKENS = 4096  # in a pass, over all rows
_SPARE_TOKENS = 32

Forward = Callable[[Tensor, Tensor, Attend], tuple[Tensor, Tensor | None]]
"""From packed ids and positions to the trunk's output and, if it is wanted, the frozen blocks'."""


class Engine:
    def __init__(
        self, forward: Forward, device: torch.device, activations: ActivationCache | None = None
    ) -> None:
        self._forward, self._device, self._activations = forward, device, activations
        self._cache = Slots(device)
        self._slot: dict[int, int] = {}  # by env
        self._held: dict[int, np.ndarray] = {}  # by env: the tokens in its slot

    def last_hidden(self, sequences: list[np.ndarray], env_ids: list[int]) -> Tensor:
        wanted, known = dict(zip(env_ids, sequences, strict=True)), {}
        for env, tokens in wanted.items():
            self._slot.setdefault(env, len(self._slot))
            known[env] = common_length(self._held.pop(env, tokens[:0]), tokens[:-1])
        self._cache.reserve(len(self._slot), max(map(len, sequences)))

        outputs: dict[int, Tensor] = {}
        one_short = {env: x for env, x in wanted.items() if known[env] == len(x) - 1}
        behind = {env: x for env, x in wanted.items() if env not in one_short}
        while behind:
            width = max(1, _PREFILL_TOKENS // len(behind))
            chunks = {env: tokens[: known[env] + width] for env, tokens in behind.items()}
            outputs |= self._prefill(chunks, [known[env] for env in chunks])
            known |= {env: len(tokens) for env, tokens in chunks.items()}
            behind = {env: x for env, x in behind.items() if known[env] < len(x)}
        if one_short:
            outputs |= self._decode(one_short)
        return torch.stack([outputs[env] for env in env_ids])

    def _prefill(self, wanted: dict[int, np.ndarray], known: list[int]) -> dict[int, Tensor]:
        packing = Packing(list(wanted.values()), known)
        attend = Prefilling(self._cache, packing, np.array([self._slot[env] for env in wanted]))
        return self._feed(wanted, packing.ids, packing.positions, attend, packing.index)

    def _decode(self, wanted: dict[int, np.ndarray]) -> dict[int, Tensor]:
        self._bring_to_front(wanted)
        wanted = {env: wanted[env] for env in sorted(wanted, key=self._slot.__getitem__)}
        ids, positions = np.array([(x[-1], len(x) - 1) for x in wanted.values()]).T.copy()
        index = list(np.arange(len(ids))[:, None])
        return self._feed(wanted, ids, positions, Decoding(self._cache, positions), index)

    def _bring_to_front(self, wanted: dict[int, np.ndarray]) -> None:
        """An env that is left out keeps its keys, because it may only be waiting for an answer."""
        slot, count = self._slot, len(wanted)
        idle = [env for env in slot if slot[env] < count and env not in wanted]
        for ours, theirs in zip([env for env in wanted if slot[env] >= count], idle, strict=True):
            length = max(len(wanted[ours]), len(self._held.get(theirs, ())))
            self._cache.swap(slot[ours], slot[theirs], length)
            slot[ours], slot[theirs] = slot[theirs], slot[ours]

    def _feed(
        self,
        wanted: dict[int, np.ndarray],
        ids: np.ndarray,
        positions: np.ndarray,
        attend: Attend,
        index: list[np.ndarray],
    ) -> dict[int, Tensor]:
        """Gives the output at each env's last token."""
        inputs = (to_device(self._device, x).long() for x in (ids, positions))
        hidden, frozen = self._forward(next(inputs), next(inputs), attend)
        self._held |= wanted
        if self._activations is not None and frozen is not None:
            parts = take(frozen, np.concatenate(index)).split(list(map(len, index)))
            for (env, tokens), part in zip(wanted.items(), parts, strict=True):
                self._activations.record(env, tokens, part)
        return dict(zip(wanted, take(hidden, np.array([x[-1] for x in index])), strict=True))


class Slots:
    """A token's keys lie at its position, so a row never depends on how long the others are."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._size = 0, 0  # slots and tokens
        self._layers: dict[nn.Module, list[Tensor]] = {}  # each [slots, heads, tokens, width]

    def reserve(self, slots: int, tokens: int) -> None:
        more_slots, more_tokens = max(0, slots - self._size[0]), max(0, tokens - self._size[1])
        if more_tokens:
            more_tokens += _SPARE_TOKENS + tokens // 4
        if more_slots or more_tokens:
            self._size = self._size[0] + more_slots, self._size[1] + more_tokens
            for pair in self._layers.values():
                pair[:] = [pad(x, (0, 0, 0, more_tokens, 0, 0, 0, more_slots)) for x in pair]

    def write(
        self, layer: nn.Module, slots: Tensor, positions: Tensor, k: Tensor, v: Tensor
    ) -> list[Tensor]:
        """Gives all of the layer's keys and values."""
        if layer not in self._layers:
            count, tokens = self._size
            self._layers[layer] = [
                x.new_zeros(count, x.shape[1], tokens, x.shape[2]) for x in (k, v)
            ]
        keys, values = pair = self._layers[layer]
        keys[slots, :, positions], values[slots, :, positions] = k, v
        return pair

    def swap(self, first: int, second: int, tokens: int) -> None:
        for pair in self._layers.values():
            for x in pair:
                kept = x[first, :, :tokens].clone()
                x[first, :, :tokens], x[second, :, :tokens] = x[second, :, :tokens], kept


class Decoding:
    """For one new token in each of the first slots. It reads the keys where they lie."""

    def __init__(self, cache: Slots, positions: np.ndarray) -> None:
        self._cache, self._positions = cache, to_device(cache.device, positions)
        self._slots = torch.arange(len(positions), device=cache.device)
        self._masks = CausalMasks(positions[:, None], cache.device)

    def __call__(
        self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None
    ) -> Tensor:
        pair = self._cache.write(layer, self._slots, self._positions, k, v)
        keys, values = (x[: len(q), :, : self._masks.length] for x in pair)
        grouped = q.unflatten(1, (k.shape[1], -1))  # heads that share keys become their queries
        mask = self._masks(window, q)
        return scaled_dot_product_attention(grouped, keys, values, mask, scale=scale).flatten(1, 2)


class Prefilling(RunAttention):
    """For several new tokens in each of `slots`. Shared ones are written to each that has them."""

    def __init__(self, cache: Slots, packing: Packing, slots: np.ndarray) -> None:
        super().__init__(packing, cache.device)
        sources = np.concatenate(packing.index)
        targets = slots.repeat([len(index) for index in packing.index])
        self._cache, self._sources = cache, to_device(cache.device, sources)
        self._targets = [to_device(cache.device, x) for x in (targets, packing.positions[sources])]
        self._slots = [to_device(cache.device, slots[group.sequences]) for group in self._groups]

    def __call__(
        self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None
    ) -> Tensor:
        slots, positions = self._targets
        keys, values = self._cache.write(
            layer, slots, positions, k[self._sources], v[self._sources]
        )

        def of_group(group: int) -> tuple[Tensor, Tensor]:
            own = self._slots[group], slice(None), slice(self._groups[group].masks.length)
            return keys[own], values[own]

        return self._attend(q, of_group, scale, window)
