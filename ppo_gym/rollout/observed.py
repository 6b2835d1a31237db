"""A rollout's observations and actions as `[steps, envs, ...]`, laid out only when asked for."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ppo_gym.algorithm.agent import Agent, AgentHooks, device_of, observation_device
from ppo_gym.errors import InputError
from ppo_gym.rollout.buffer import RolloutBuffer, Trajectory
from ppo_gym.rollout.stores import StackedStore, Store, as_batch
from ppo_gym.spaces import Tree, leaves, map_leaves
from ppo_gym.tensors import take


class Observed:
    """Zeros stand where no action was taken. Rows of unlike shapes are padded with zeros too."""

    def __init__(self, buffer: RolloutBuffer, agent: Agent) -> None:
        self._kept: tuple[RolloutBuffer, Agent] | None = buffer, agent

    def release(self) -> None:
        """Lets go of all that has not been asked for."""
        self._kept = None

    @cached_property
    def observations(self) -> Tree:
        return self._laid_out([self._rows()], self._sources()[0].row)

    @cached_property
    def actions(self) -> Tensor:
        buffer, _ = self._sources()
        return self._laid_out([buffer.steps.actions], buffer.row)

    @cached_property
    def next_observations(self) -> Tree:
        buffer, agent = self._sources()
        parts, count = [self._rows()], len(buffer.steps.actions)
        following = np.roll(buffer.row, -1, 0)
        unfinished = [x for x in buffer.trajectories if x.needs_bootstrap]
        if unfinished:
            parts.append(_read(buffer.bootstrap_store, len(unfinished)))
        terminated = [x for x in buffer.trajectories if not x.needs_bootstrap]
        parts += [_terminal(x, buffer, agent, parts[0]) for x in terminated]
        for row, x in enumerate(unfinished + terminated, count):
            following[x.last, x.env] = row
        return self._laid_out(parts, np.where(buffer.acted, following, -1))

    def _sources(self) -> tuple[RolloutBuffer, Agent]:
        if self._kept is None:
            raise InputError(
                "A report keeps its observations and actions only until the next iteration, "
                "because they may be large. Read them before that."
            )
        return self._kept

    def _rows(self) -> Tree:
        buffer, _ = self._sources()
        return _read(buffer.store, len(buffer.steps.actions))

    def _laid_out(self, parts: list[Tree], rows: np.ndarray) -> Tree:
        """`rows` counts through all of `parts`, and is -1 for zeros."""
        device = device_of(self._sources()[1])

        def lay_out(*pieces: Tensor) -> Tensor:
            shape = np.max([x.shape[1:] for x in pieces], 0).astype(int).tolist()
            padded = [_padded(x.to(device, pieces[0].dtype), shape) for x in pieces]
            table = torch.cat([padded[0].new_zeros(1, *shape), *padded])
            return take(table, rows.ravel() + 1).view(*rows.shape, *shape)

        return map_leaves(lay_out, *parts)


def _read(store: Store, count: int) -> Tree:
    obs = getattr(store, "observations", store.batch)(np.arange(count))
    if not all(isinstance(x, Tensor) and len(x) == count for x in leaves(obs)):
        raise InputError(
            f"The batches of {type(store).__name__} are no plain observations. Give it a method "
            "observations(rows), which gives them as act got them."
        )
    return obs


def _terminal(x: Trajectory, buffer: RolloutBuffer, agent: Agent, rows: Tree) -> Tree:
    """What followed the last action. Where the env did not say, the last observation stands in."""
    last, hooks = x.rows[-1:], AgentHooks.of(agent)
    if x.final_obs is not None:
        store = hooks.store() if hooks.initial_state is None else StackedStore()
        store.add(as_batch(x.final_obs, observation_device(agent)), np.zeros(1, int))
        return _read(store, 1)
    if hasattr(buffer.store, "extended"):
        return buffer.store.extended(last, take(buffer.steps.actions, last))
    return map_leaves(lambda leaf: take(leaf, last), rows)


def _padded(rows: Tensor, shape: list[int]) -> Tensor:
    if list(rows.shape[1:]) == shape:
        return rows
    table = rows.new_zeros(len(rows), *shape)
    table[tuple(map(slice, rows.shape))] = rows
    return table
