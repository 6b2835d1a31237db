"""Observations as tensors, whatever dicts and tuples their space nests them in."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ppo_gym.algorithm.agent import Agent, Store

_CPU = torch.device("cpu")


def map_leaves(function: Callable[..., Any], *trees: Any) -> Any:
    """Apply `function` to the arrays that stand at the same place in each of `trees`."""
    first = trees[0]
    if isinstance(first, dict):
        return {key: map_leaves(function, *(tree[key] for tree in trees)) for key in first}
    if isinstance(first, tuple):
        return tuple(map_leaves(function, *parts) for parts in zip(*trees, strict=True))
    return function(*trees)


def on(device: torch.device, array: np.ndarray) -> torch.Tensor:
    """The array as a tensor there. CUDA stages the copy, so nothing waits for the device."""
    tensor = torch.from_numpy(array)
    return tensor if device == _CPU else tensor.to(device, non_blocking=device.type == "cuda")


def take(tensor: torch.Tensor, rows: np.ndarray) -> torch.Tensor:
    """`tensor[rows]`, several times quicker for a small tensor."""
    return tensor.index_select(0, on(tensor.device, rows))


def to_tensors(obs: Any, rows: np.ndarray, device: torch.device) -> Any:
    """A copy of some rows of a batched observation. Floats become float32."""
    if isinstance(obs, dict | tuple):
        return map_leaves(lambda leaf: to_tensors(leaf, rows, device), obs)
    array = obs.take(rows, axis=0)
    return on(device, array.astype(np.float32, copy=False) if array.dtype.kind == "f" else array)


def as_batch(obs: Any, device: torch.device) -> Any:
    """One observation as a batch of one."""
    batched = map_leaves(lambda leaf: np.asarray(leaf)[None], obs)
    return to_tensors(batched, np.zeros(1, int), device)


class StackedStore:
    """The default `Store`: every observation in full, stacked."""

    def __init__(self) -> None:
        self._parts: list[Any] = []

    def add(self, obs: Any, env_ids: np.ndarray) -> None:
        self._parts.append(obs)

    def batch(self, rows: np.ndarray) -> Any:
        if len(self._parts) > 1:
            self._parts = [map_leaves(lambda *parts: torch.cat(parts), *self._parts)]
        return map_leaves(lambda leaf: take(leaf, rows), self._parts[0])

    def units(self) -> None:
        return None


def new_store(agent: Agent) -> Store:
    return getattr(agent, "new_store", StackedStore)()
