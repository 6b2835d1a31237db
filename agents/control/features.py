"""Turns an observation of any supported space into one vector, and images for a CNN."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor, nn

from ppo_gym.compute.normalizers import RunningMoments
from ppo_gym.compute.tensors import Tree
from ppo_gym.errors import InputError

KeyPath = tuple[str | int, ...]  # the keys that lead to a leaf of a nested observation
LeafSpace = spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary

_SMALLEST_IMAGE = 5  # pixels on a side


class Inputs(NamedTuple):
    vector: Tensor  # [rows, size]
    images: list[Tensor]  # each [rows, channels, height, width], from 0 to 1


class Features(nn.Module):
    """Numbers are flattened and, if asked, normalised. Categories become one-hot."""

    def __init__(self, space: Space, normalize: bool) -> None:
        super().__init__()
        self._numbers: list[KeyPath] = []
        self._bits: list[KeyPath] = []
        self._categories: list[tuple[KeyPath, int]] = []  # with their index in `one_hots`
        self._images: list[KeyPath] = []
        self.one_hots = nn.ModuleList()
        self.image_shapes: list[tuple[int, ...]] = []
        numbers = self.size = 0
        for path, leaf in _leaves(space):
            if isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete):
                self._categories.append((path, len(self.one_hots)))
                one_hot = _OneHot(leaf)
                self.one_hots.append(one_hot)
                self.size += one_hot.size
            elif isinstance(leaf, spaces.MultiBinary):
                self._bits.append(path)
                self.size += math.prod(leaf.shape)
            elif _is_image(leaf):
                self._images.append(path)
                self.image_shapes.append(_channels_first(torch.empty(1, *leaf.shape)).shape[1:])
            else:
                self._numbers.append(path)
                numbers += math.prod(leaf.shape)
        self.size += numbers
        self.is_one_box = self._numbers == [()]  # of numbers: no image, and nothing nested
        self.normalizer = RunningMoments(numbers) if normalize and numbers else None

    def forward(self, obs: Tree) -> Inputs:
        parts = [_flat(_at(obs, path)) for path in self._bits]
        parts += [self.one_hots[i](_at(obs, path)) for path, i in self._categories]
        if self._numbers:
            numbers = self._raw_numbers(obs)
            if self.normalizer is not None:
                numbers = self.normalizer(numbers)
            parts.append(numbers)
        images = [_channels_first(_at(obs, path)) / 255 for path in self._images]
        if not parts:
            return Inputs(images[0].new_empty(len(images[0]), 0), images)
        return Inputs(_joined(parts), images)

    def update_statistics(self, obs: Tree) -> None:
        if self.normalizer is not None:
            self.normalizer.update(self._raw_numbers(obs))

    def _raw_numbers(self, obs: Tree) -> Tensor:
        return _joined([_flat(_at(obs, path)) for path in self._numbers])


class _OneHot(nn.Module):
    offsets: Tensor  # from each value to its column

    def __init__(self, space: spaces.Discrete | spaces.MultiDiscrete) -> None:
        super().__init__()
        if isinstance(space, spaces.Discrete):
            counts = np.array([space.n], int)
        else:
            counts = space.nvec.ravel().astype(int)
        self.size = int(counts.sum())
        offsets = counts.cumsum() - counts - np.ravel(space.start).astype(int)
        self.register_buffer("offsets", torch.from_numpy(offsets), persistent=False)

    def forward(self, values: Tensor) -> Tensor:
        columns = values.reshape(len(values), -1).long() + self.offsets
        return torch.zeros(len(values), self.size, device=values.device).scatter_(1, columns, 1.0)


def layout(space: Space) -> dict[KeyPath, object]:
    """What a network depends on in a space: its shapes and categories, but not its bounds."""
    leaves: dict[KeyPath, object] = {}
    for path, leaf in _leaves(space):
        if isinstance(leaf, spaces.Box):
            leaves[path] = (leaf.shape, _is_image(leaf))
        else:
            leaves[path] = leaf
    return leaves


def _leaves(space: Space, path: KeyPath = ()) -> Iterator[tuple[KeyPath, LeafSpace]]:
    if isinstance(space, LeafSpace):
        yield path, space
    elif isinstance(space, spaces.Dict) and len(space):
        for key, subspace in space.items():
            yield from _leaves(subspace, (*path, key))
    elif isinstance(space, spaces.Tuple) and len(space):
        for index, subspace in enumerate(space):
            yield from _leaves(subspace, (*path, index))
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


def _at(obs: Tree, path: KeyPath) -> Tensor:
    for key in path:
        obs = obs[key]
    return obs


def _flat(rows: Tensor) -> Tensor:
    if rows.ndim != 2:
        rows = rows.reshape(len(rows), -1)
    return rows.float()


def _joined(parts: list[Tensor]) -> Tensor:
    if len(parts) == 1:
        return parts[0]  # torch.cat would copy it
    return torch.cat(parts, 1)
