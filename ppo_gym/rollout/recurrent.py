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
        self.initial = None if initial is None else initial.detach().float().to(device)
        self.device = device
        self.is_first = np.ones(num_envs, bool)
        self.rows = torch.empty(0)
        if self.initial is not None:
            self.rows = self.initial.expand(num_envs, *self.initial.shape).clone()

    def attached(self, obs: Tree, env_ids: np.ndarray) -> Tree:
        if self.initial is None:
            return obs
        starts = to_device(self.device, self.is_first[env_ids])
        return {"observation": obs, "state": take(self.rows, env_ids), "episode_start": starts}

    def advance(self, obs: Tree, env_ids: np.ndarray) -> None:
        """After `act`, which has left the next state in `obs`."""
        if self.initial is None:
            return
        self.rows[to_device(self.device, env_ids)] = self.next_state(obs)
        self.is_first[env_ids] = False
        del obs["next_state"]

    def next_state(self, obs: Tree) -> Tensor:
        state = obs.get("next_state")
        if not isinstance(state, Tensor) or state.shape != obs["state"].shape:
            raise InputError(
                'An agent with an initial_state must set obs["next_state"] in act, to a tensor of '
                f'the shape of obs["state"], {list(obs["state"].shape)}.'
            )
        return state.to(self.rows)

    def restart(self, env_ids: np.ndarray) -> None:
        if self.initial is not None:
            self.rows[to_device(self.device, env_ids)], self.is_first[env_ids] = (
                self.initial,
                True,
            )

    def state_dict(self) -> list[list] | None:
        return None if self.initial is None else [self.rows.tolist(), self.is_first.tolist()]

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
        self._env_ids: list[np.ndarray] = []
        self._starts: list[Tensor] = []  # read all at once, since that waits for the device
        self._labels = np.zeros(0, int)

    def add(self, obs: Tree, env_ids: np.ndarray) -> None:
        self._rows.add(obs, env_ids)
        self._env_ids.append(env_ids)
        self._starts.append(obs["episode_start"])
        self._labels = np.zeros(0, int)

    def observations(self, rows: np.ndarray) -> Tree:
        return self._rows.batch(rows)["observation"]

    def batch(self, rows: np.ndarray) -> Sequences:
        labels = self.sequence_ids()[rows]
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
        """Each row's is the first row of its sequence."""
        if self._env_ids and not len(self._labels):
            envs, starts = np.concatenate(self._env_ids).tolist(), torch.cat(self._starts).tolist()
            newest, self._labels = dict[int, int](), np.zeros(len(envs), int)
            for row, (env, is_start) in enumerate(zip(envs, starts, strict=True)):
                newest[env] = self._labels[row] = row if is_start else newest.get(env, row)
        return self._labels
