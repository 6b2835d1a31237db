"""Observations as tensors, and the store that keeps a rollout's."""

from typing import Any, Protocol

import numpy as np
import torch

from ppo_gym.spaces import Tree, map_leaves
from ppo_gym.tensors import take, to_device

Batch = Any
"""Some steps' observations, in whatever form the agent's `Store` gives them."""


class Store(Protocol):
    """The observations of one rollout. Rows are numbered in the order that they were added.

    One may also have `tokens(rows)`, the number that each row adds to a pass, by which
    `micro_batch_tokens` counts. If its batches are no plain observations, `observations(rows)`
    gives those for `Rollout.observations`. One that takes chunks gives the observations that
    follow some actions by `extended(rows, actions)`.
    """

    def add(self, obs: Tree, env_ids: np.ndarray) -> None:
        """Keep one row for each of `env_ids`."""

    def batch(self, rows: np.ndarray) -> Batch:
        """These rows, in the form that the agent's `evaluate` and `value` take."""

    def sequence_ids(self) -> np.ndarray | None:
        """A label per row; rows with one label share a minibatch. None if any split will do."""


class StackedStore:
    """The default `Store`: every observation in full, stacked."""

    def __init__(self) -> None:
        self._parts: list[Tree] = []

    def add(self, obs: Tree, env_ids: np.ndarray) -> None:
        self._parts.append(obs)

    def batch(self, rows: np.ndarray) -> Tree:
        if len(self._parts) > 1:
            self._parts = [map_leaves(lambda *parts: torch.cat(parts), *self._parts)]
        return map_leaves(lambda leaf: take(leaf, rows), self._parts[0])

    def sequence_ids(self) -> None:
        return None


class NoStore(StackedStore):
    """For a rollout whose observations nothing will read."""

    def add(self, obs: Tree, env_ids: np.ndarray) -> None: ...

    def add_chunk(self, chunk: object) -> None: ...


def tokens_of(store: Store, rows: np.ndarray) -> np.ndarray | None:
    return store.tokens(rows) if hasattr(store, "tokens") else None


def to_tensors(obs: Tree, rows: np.ndarray, device: torch.device) -> Tree:
    """A copy of some rows of a batched observation. Floats become float32."""
    if isinstance(obs, dict | tuple):
        return map_leaves(lambda leaf: to_tensors(leaf, rows, device), obs)
    if isinstance(obs, torch.Tensor):
        return take(obs.float() if obs.is_floating_point() else obs, rows).to(device)
    array = obs.take(rows, axis=0)
    if array.dtype.kind == "f":
        array = array.astype(np.float32, copy=False)
    return to_device(device, array)


def as_batch(obs: Tree, device: torch.device) -> Tree:
    """One observation as a batch of one."""
    batched = map_leaves(lambda x: (x if torch.is_tensor(x) else np.asarray(x))[None], obs)
    return to_tensors(batched, np.zeros(1, int), device)
