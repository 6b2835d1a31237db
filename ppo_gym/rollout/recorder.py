"""Takes actions and outcomes in whatever order they come, and sorts them into trajectories."""

from collections.abc import Callable
from itertools import groupby, pairwise

import numpy as np
import torch
from torch import Tensor

from ppo_gym.rollout.buffer import RolloutBuffer, Steps, Trajectory
from ppo_gym.rollout.stepper import Final, Transition
from ppo_gym.rollout.stores import Store
from ppo_gym.spaces import Tree


class Recorder:
    """Each action is a row. An outcome belongs to its env's newest one, however late it is."""

    def __init__(
        self, store: Store, num_envs: int, group_size: int, policy_version: int = 0
    ) -> None:
        self.store = store
        self._group_size, self._policy_version = group_size, policy_version
        self._count, self._newest = 0, np.full(num_envs, -1)
        self._env_ids: list[np.ndarray] = []
        self._times: list[int] = []
        self._choices: list[tuple[Tensor, ...]] = []
        self._outcomes: list[tuple[np.ndarray, ...]] = []  # each env's newest row, and what it said
        self._finals: dict[int, Final] = {}  # by row

    def add_actions(self, env_ids: np.ndarray, choice: tuple[Tensor, ...], time: int) -> None:
        """For the rows that the store has just had. `choice` is in the form that `act` gives."""
        first, self._count = self._count, self._count + len(env_ids)
        rows = np.arange(first, self._count)
        if len(rows) == len(self._newest) and env_ids.item(-1) - env_ids.item(0) == len(rows) - 1:
            self._newest = rows  # every env has acted once
        else:
            self._newest = self._newest.copy()  # each outcome keeps the one that it came under
            self._newest[env_ids] = rows  # of a chunk's, the last counts
        self._env_ids.append(env_ids)
        self._times.append(time)
        self._choices.append(choice)

    def add_outcomes(self, transition: Transition) -> None:
        told, rewards, discounts, mid_turn, finals = transition
        self._outcomes.append((self._newest, told, rewards, discounts, mid_turn))
        for env, final in finals.items():
            if self._newest[env] >= 0:  # a seat may never get a turn
                self._finals[int(self._newest[env])] = final

    def finish(
        self, observe: Callable[[np.ndarray], Tree], bootstrap_store: Store, num_steps: int | None
    ) -> RolloutBuffer:
        """`observe` gives the current observations of some envs."""
        trajectories = self._trajectories(whole_episodes=num_steps is None)
        unfinished = [x for x in trajectories if x.needs_bootstrap]
        unfinished.sort(key=lambda x: (x.last, x.env))
        finals = [self._finals.get(int(x.rows[-1])) for x in unfinished]
        for goes_on, neighbours in groupby(range(len(finals)), lambda row: finals[row] is None):
            rows = list(neighbours)
            if goes_on:
                env_ids = np.array([unfinished[row].env for row in rows])
                bootstrap_store.add(observe(env_ids), np.array(rows))
            for row in rows:
                if final := finals[row]:
                    bootstrap_store.add(final.obs, np.array([row]))
        stores = self.store, bootstrap_store
        return RolloutBuffer(trajectories, self._steps(), *stores, len(self._newest), num_steps)

    def _trajectories(self, whole_episodes: bool) -> list[Trajectory]:
        if not self._count:  # every step may have been a reset
            return []
        env = np.concatenate(self._env_ids)
        time = np.repeat(self._times, list(map(len, self._env_ids)))
        is_last = np.zeros(self._count, bool)
        is_last[[*self._finals, *self._newest[self._newest >= 0]]] = True
        by_env = env.argsort(kind="stable")
        trajectories = []
        for first, end in pairwise([0, *(is_last[by_env].nonzero()[0] + 1).tolist()]):
            rows = by_env[first:end]
            own, final = int(env[rows[0]]), self._finals.get(int(rows[-1]))
            info = final.info if final else {}
            trajectories.append(
                Trajectory(
                    env=own,
                    start=int(time[rows[0]]),
                    rows=rows,
                    info=info if final or whole_episodes else None,
                    needs_bootstrap=not (final and final.terminated),
                    group=own // self._group_size,
                    policy_version=self._policy_version,
                    task=info.get("task"),
                    player=info.get("player"),
                    final_obs=final.obs if final and final.terminated else None,
                    is_valid=not info.get("exclude_episode", False),
                )
            )
        return trajectories

    def _steps(self) -> Steps:
        choices = self._choices or [(torch.empty(0), torch.empty(0))]
        actions, *numbers = map(torch.cat, zip(*choices, strict=True))
        log_probs, *values = (x.float().cpu().numpy() for x in numbers)
        # The steps before a chunk's last have no outcome of their own, and keep these.
        rewards, discounts = np.zeros(self._count), np.ones(self._count, np.float32)
        mid_turn = np.ones(self._count, bool)
        rows, told, *said = map(np.concatenate, zip(*self._outcomes, strict=True))
        told &= rows >= 0
        tables: list[np.ndarray] = [rewards, discounts, mid_turn]
        for by_row, by_outcome in zip(tables, said, strict=True):
            by_row[rows[told]] = by_outcome[told]
        mid_turn[list(self._finals)] = False
        return Steps(
            actions, log_probs, values[0] if values else None, rewards, discounts, mid_turn
        )
