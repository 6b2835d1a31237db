"""Turns an observation of any supported space into one vector, and images for a CNN."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor, nn

from ppo_gym.algorithm.normalizers import RunningMoments
from ppo_gym.errors import InputError

Place = tuple[str | int, ...]  # the keys that lead to a part of a nested observation

_SMALLEST_IMAGE = 5  # pixels on a side


class Inputs(NamedTuple):
    vector: Tensor  # [rows, size]
    images: list[Tensor]  # each [rows, channels, height, width], from 0 to 1


class Features(nn.Module):
    """Numbers are flattened and, if asked, normalised. Categories become one-hot."""

    def __init__(self, space: Space, normalize: bool) -> None:
        super().__init__()
        self._numbers: list[Place] = []
        self._bits: list[Place] = []
        self._categories: list[tuple[Place, int]] = []  # with their index in `one_hots`
        self._images: list[Place] = []
        self.one_hots = nn.ModuleList()
        self.image_shapes: list[tuple[int, ...]] = []
        numbers = self.size = 0
        for place, part in _parts(space):
            if isinstance(part, spaces.Discrete | spaces.MultiDiscrete):
                self._categories.append((place, len(self.one_hots)))
                self.one_hots.append(one_hot := _OneHot(part))
                self.size += one_hot.size
            elif isinstance(part, spaces.MultiBinary):
                self._bits.append(place)
                self.size += math.prod(part.shape)
            elif _is_image(part):
                self._images.append(place)
                self.image_shapes.append(_channels_first(torch.empty(1, *part.shape)).shape[1:])
            else:
                self._numbers.append(place)
                numbers += math.prod(part.shape)
        self.size += numbers
        self.is_plain = self._numbers == [()]  # one Box of numbers
        self.normalizer = RunningMoments(numbers) if normalize and numbers else None

    def forward(self, obs: Any) -> Inputs:
        parts = [_flat(_at(obs, place)) for place in self._bits]
        parts += [self.one_hots[i](_at(obs, place)) for place, i in self._categories]
        if self._numbers:
            numbers = self._raw_numbers(obs)
            parts.append(numbers if self.normalizer is None else self.normalizer(numbers))
        images = [_channels_first(_at(obs, place)) / 255 for place in self._images]
        return Inputs(_joined(parts) if parts else images[0].new_empty(len(images[0]), 0), images)

    def update_statistics(self, obs: Any) -> None:
        if self.normalizer is not None:
            self.normalizer.update(self._raw_numbers(obs))

    def _raw_numbers(self, obs: Any) -> Tensor:
        return _joined([_flat(_at(obs, place)) for place in self._numbers])


class _OneHot(nn.Module):
    offsets: Tensor  # from each value to its column

    def __init__(self, space: spaces.Discrete | spaces.MultiDiscrete) -> None:
        super().__init__()
        counts = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec).astype(int)
        self.size = int(counts.sum())
        offsets = counts.cumsum() - counts - np.ravel(space.start).astype(int)
        self.register_buffer("offsets", torch.from_numpy(offsets), persistent=False)

    def forward(self, values: Tensor) -> Tensor:
        columns = values.reshape(len(values), -1).long() + self.offsets
        return torch.zeros(len(values), self.size, device=values.device).scatter_(1, columns, 1.0)


def layout(space: Space) -> dict[Place, Any]:
    """What a network depends on in a space: its shapes and categories, but not its bounds."""
    return {
        place: (part.shape, _is_image(part)) if isinstance(part, spaces.Box) else part
        for place, part in _parts(space)
    }


def _parts(space: Space, place: Place = ()) -> Iterator[tuple[Place, Any]]:
    if isinstance(space, spaces.Dict | spaces.Tuple) and len(space):
        for key, part in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from _parts(part, (*place, key))
    elif isinstance(
        space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary
    ):
        yield place, space
    else:
        raise InputError(
            f"MLPAgent cannot observe {space}: it takes Box, Discrete, MultiDiscrete and "
            "MultiBinary, and a Dict or Tuple of those. Wrap the env to change its observations, "
            "or write an agent of your own."
        )


def _is_image(space: spaces.Box) -> bool:
    if space.dtype != np.uint8 or not 2 <= len(space.shape) <= 4 or space.high.max() != 255:
        return False
    return min(_channels_first(torch.empty(1, *space.shape)).shape[2:]) >= _SMALLEST_IMAGE


def _channels_first(images: Tensor) -> Tensor:
    """From grey or colour frames, stacked or not. A last axis of at most 4 is colour."""
    if images.ndim > 3 and images.shape[-1] <= 4:
        images = images.movedim(-1, -3)
    return images.reshape(len(images), -1, *images.shape[-2:])


def _at(obs: Any, place: Place) -> Tensor:
    for key in place:
        obs = obs[key]
    return obs


def _flat(rows: Tensor) -> Tensor:
    return (rows if rows.ndim == 2 else rows.reshape(len(rows), -1)).float()


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, 1)
