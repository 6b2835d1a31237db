"""The state that an agent with memory carries through an episode.

It is part of the observation, so sampling, the update and a bootstrap all see the same one.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ppo_gym.errors import InputError
from ppo_gym.rollout.stores import StackedStore
from ppo_gym.spaces import Tree
from ppo_gym.tensors import take, to_device


class States:
    """One row for each env. Without an `initial` state, observations pass through unchanged."""

    def __init__(self, initial: Tensor | None, num_envs: int, device: torch.device) -> None:
        self._initial = None if initial is None else initial.detach().float().to(device)
        self._device = device
        self.is_first = np.ones(num_envs, bool)
        self.rows = torch.empty(0)
        if self._initial is not None:
            self.rows = self._initial.expand(num_envs, *self._initial.shape).clone()

    def attached(self, obs: Tree, env_ids: np.ndarray) -> Tree:
        if self._initial is None:
            return obs
        starts = to_device(self._device, self.is_first[env_ids])
        return {"observation": obs, "state": take(self.rows, env_ids), "episode_start": starts}

    def advance(self, obs: Tree, env_ids: np.ndarray) -> None:
        """After `act`, which has left the next state in `obs`."""
        if self._initial is None:
            return
        state = obs.pop("next_state", None)
        if not isinstance(state, Tensor) or state.shape != obs["state"].shape:
            raise InputError(
                'An agent with an initial_state must set obs["next_state"] in act, to a tensor of '
                f'the shape of obs["state"], {list(obs["state"].shape)}.'
            )
        self.rows[to_device(self._device, env_ids)], self.is_first[env_ids] = (
            state.to(self.rows),
            False,
        )

    def restart(self, env_ids: np.ndarray) -> None:
        if self._initial is not None:
            self.rows[to_device(self._device, env_ids)], self.is_first[env_ids] = (
                self._initial,
                True,
            )

    def state_dict(self) -> list[list] | None:
        return None if self._initial is None else [self.rows.tolist(), self.is_first.tolist()]

    def load_state_dict(self, saved: list[list] | None) -> None:
        if saved is not None:
            self.rows, self.is_first = self.rows.new_tensor(saved[0]), np.array(saved[1])


class Sequences(NamedTuple):
    """Steps in stretches, each of one episode. Step i is number `position[i]` of `sequence[i]`."""

    observation: Tree  # [steps, ...]
    state: Tensor  # [sequences, ...]: before each one's first step
    sequence: Tensor  # [steps]
    position: Tensor  # [steps]
    length: int  # of the longest

    def padded(self, rows: Tensor) -> Tensor:
        """From `[steps, size]` to `[length, sequences, size]`, as torch's recurrent layers take."""
        table = rows.new_zeros(self.length, self.state.shape[0], *rows.shape[1:])
        return table.index_put((self.position, self.sequence), rows)

    def unpadded(self, table: Tensor) -> Tensor:
        return table[self.position, self.sequence]


class SequenceStore:
    """The default `Store` of an agent with memory. An episode's steps stay together."""

    def __init__(self) -> None:
        self._rows = StackedStore()
        self._newest: dict[int, int] = {}  # by env: the first row of its newest sequence
        self._sequence_ids: list[int] = []

    def add(self, obs: Tree, env_ids: np.ndarray) -> None:
        self._rows.add(obs, env_ids)
        for env, starts in zip(env_ids.tolist(), obs["episode_start"].tolist(), strict=True):
            if starts or env not in self._newest:
                self._newest[env] = len(self._sequence_ids)
            self._sequence_ids.append(self._newest[env])

    def batch(self, rows: np.ndarray) -> Sequences:
        labels = [self._sequence_ids[row] for row in rows]
        _, sequence, lengths = np.unique(labels, return_inverse=True, return_counts=True)
        order, firsts = np.lexsort((rows, sequence)), lengths.cumsum() - lengths
        position = order.argsort() - firsts[sequence]
        obs = self._rows.batch(rows)
        indices = (to_device(obs["state"].device, x) for x in (sequence, position))
        state = take(obs["state"], order[firsts])
        return Sequences(
            obs["observation"], state, next(indices), next(indices), int(lengths.max())
        )

    def sequence_ids(self) -> np.ndarray:
        return np.array(self._sequence_ids, int)
