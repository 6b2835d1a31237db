"""Observations as tensors, whatever dicts and tuples their space nests them in."""

from typing import Any

import numpy as np
import torch

from ppo_gym.algorithm.agent import Agent, Store
from ppo_gym.compute.tensors import map_leaves, take, to_device


def to_tensors(obs: Any, rows: np.ndarray, device: torch.device) -> Any:
    """A copy of some rows of a batched observation. Floats become float32."""
    if isinstance(obs, dict | tuple):
        return map_leaves(lambda leaf: to_tensors(leaf, rows, device), obs)
    array = obs.take(rows, axis=0)
    return to_device(
        device, array.astype(np.float32, copy=False) if array.dtype.kind == "f" else array
    )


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
