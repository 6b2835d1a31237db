"""Keys and values with a slot for each env, and the two kinds of attention that fill them."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad, scaled_dot_product_attention

from ppo_gym.agents.language.attention import CausalMasks, RunAttention
from ppo_gym.agents.language.packing import Packing
from ppo_gym.tensors import to_device

_SPARE_TOKENS = 32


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
