"""Turns an observation of any supported space into one vector, and images for a CNN."""

import math
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor, nn

from ppo_gym.algorithm.normalizers import RunningMoments
from ppo_gym.errors import InputError, excerpt
from ppo_gym.spaces import Tree, has_channels_last, is_grid, is_image

KeyPath = tuple[str | int, ...]  # the keys that lead to a leaf of a nested observation
LeafSpace = spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary

_PIXEL_EPSILON = 0.05**2  # a pixel that has hardly varied is magnified 20 times at most
_PIXEL_SAMPLE = 7  # frames are much alike, so the statistics take one in so many


class Inputs(NamedTuple):
    vector: Tensor  # [rows, size]
    images: list[Tensor]  # each [rows, channels, height, width], near 1 at most


class Features(nn.Module):
    """Numbers are flattened and, if asked, normalised. Categories become one-hot."""

    def __init__(
        self,
        space: Space,
        normalize: bool,
        grids: bool = False,
        skip: Collection[str] = (),
        norm_pixels: bool = False,
    ) -> None:
        super().__init__()
        self.number_paths: list[KeyPath] = []
        self._bits: list[KeyPath] = []
        self._categories: list[tuple[KeyPath, int]] = []  # with their index in `one_hots`
        self._images: list[tuple[KeyPath, Callable[[Tensor], Tensor]]] = []
        self.one_hots = nn.ModuleList()
        self.image_shapes: list[tuple[int, ...]] = []
        numbers = self.size = 0
        for path, leaf in _leaves(space):
            if path and path[0] in skip:
                continue
            if isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete):
                self._categories.append((path, len(self.one_hots)))
                one_hot = _OneHot(leaf)
                self.one_hots.append(one_hot)
                self.size += one_hot.size
            elif isinstance(leaf, spaces.MultiBinary):
                self._bits.append(path)
                self.size += math.prod(leaf.shape)
            elif (as_codes := grids and is_grid(leaf)) or is_image(leaf):
                read = _codes if as_codes else _pixels
                self._images.append((path, read))
                self.image_shapes.append(read(torch.zeros(1, *leaf.shape)).shape[1:])
            else:
                self.number_paths.append(path)
                numbers += math.prod(leaf.shape)
        self.size += numbers
        self.image_paths = [path for path, _ in self._images]
        in_order = [*self._bits, *(path for path, _ in self._categories), *self.number_paths]
        parts = dict(_leaves(space))
        self.widths = {path: spaces.flatdim(parts[path]) for path in in_order}  # in the vector
        self.is_one_box = self.number_paths == [()]  # of numbers: no image, and nothing nested
        self.normalizer = RunningMoments(numbers) if normalize and numbers else None
        self.pixel_normalizers = nn.ModuleList(
            RunningMoments(*sides, channels, epsilon=_PIXEL_EPSILON)
            for channels, *sides in self.image_shapes
            if norm_pixels
        )

    def forward(self, obs: Tree) -> Inputs:
        parts = [_flat(_at(obs, path)) for path in self._bits]
        parts += [self.one_hots[i](_at(obs, path)) for path, i in self._categories]
        if self.number_paths:
            numbers = self.raw_numbers(obs)
            if self.normalizer is not None:
                numbers = self.normalizer(numbers)
            parts.append(numbers)
        images = [read(_at(obs, path)) for path, read in self._images]
        for i, normalizer in enumerate(self.pixel_normalizers):
            images[i] = normalizer(images[i].movedim(1, -1)).movedim(-1, 1)
        if not parts:
            return Inputs(images[0].new_empty(images[0].shape[0], 0), images)
        return Inputs(_joined(parts), images)

    def raw_pixels(self, obs: Tree) -> Iterator[tuple[RunningMoments, Tensor]]:
        """Each image's normaliser, with a sample of what it normalises."""
        for normalizer, (path, read) in zip(self.pixel_normalizers, self._images, strict=False):
            assert isinstance(normalizer, RunningMoments)
            yield normalizer, read(_at(obs, path)[::_PIXEL_SAMPLE]).movedim(1, -1)

    def raw_numbers(self, obs: Tree) -> Tensor:
        return _joined([_flat(_at(obs, path)) for path in self.number_paths])


class _OneHot(nn.Module):
    offsets: Tensor  # from each value to its column

    def __init__(self, space: spaces.Discrete | spaces.MultiDiscrete) -> None:
        super().__init__()
        if isinstance(space, spaces.Discrete):
            counts = np.array([space.n], int)
        else:
            counts = space.nvec.ravel().astype(int)
        self.size, self._space = int(counts.sum()), space
        self._bounds = counts.cumsum() - counts, counts.cumsum()
        offsets = counts.cumsum() - counts - np.ravel(space.start).astype(int)
        self.register_buffer("offsets", torch.from_numpy(offsets), persistent=False)

    def forward(self, values: Tensor) -> Tensor:
        columns = values.reshape(values.shape[0], -1).long() + self.offsets
        if columns.is_cpu and not torch.compiler.is_exporting():  # elsewhere it would be a wait
            found, (first, end) = columns.numpy(), self._bounds
            if len(rows := np.flatnonzero(((found < first) | (found >= end)).any(1))):
                raise InputError(
                    f"The observation {excerpt(values[rows[0]].tolist())} is not in {self._space}. "
                    "Mend the env, or its observation_space."
                )
        return torch.zeros(values.shape[0], self.size, device=values.device).scatter(
            1, columns, 1.0
        )


def layout(space: Space) -> dict[KeyPath, object]:
    """What a network depends on in a space: its shapes and categories, but not its bounds."""
    leaves: dict[KeyPath, object] = {}
    for path, leaf in _leaves(space):
        if isinstance(leaf, spaces.Box):
            leaves[path] = (leaf.shape, is_image(leaf))
        else:  # MultiBinary(4) does not equal MultiBinary([4])
            leaves[path] = leaf.shape if isinstance(leaf, spaces.MultiBinary) else leaf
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


def _codes(grids: Tensor) -> Tensor:
    """The logarithm keeps small codes apart, and large ones in range."""
    if grids.ndim == 3:
        grids = grids[:, None]
    elif has_channels_last(grids.shape[1:]):
        grids = grids.movedim(-1, 1)
    return grids.float().log1p()


def _pixels(images: Tensor) -> Tensor:
    """In memory the channels are last, for which convolutions on a CPU are twice as fast."""
    return _channels_first(images).movedim(1, -1).contiguous().movedim(-1, 1) / 255


def _channels_first(images: Tensor) -> Tensor:
    """From grey or colour frames, stacked or not. A last axis of at most 4 is colour."""
    if images.ndim > 3 and images.shape[-1] <= 4:
        images = images.movedim(-1, -3)
    return images.reshape(images.shape[0], -1, *images.shape[-2:])


def _at(obs: Tree, path: KeyPath) -> Tensor:
    for key in path:
        obs = obs[key]
    return obs


def _flat(rows: Tensor) -> Tensor:
    if rows.ndim != 2:
        rows = rows.reshape(rows.shape[0], -1)
    return rows.float()


def _joined(parts: list[Tensor]) -> Tensor:
    if len(parts) == 1:
        return parts[0]  # torch.cat would copy it
    return torch.cat(parts, 1)
