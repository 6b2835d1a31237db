"""The record of one rollout: its trajectories, and their steps laid out as `[steps, envs]`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ppo_gym.rollout.chunks import Info
from ppo_gym.rollout.stores import Batch, Store
from ppo_gym.spaces import Tree
from ppo_gym.tensors import take


@dataclass(frozen=True)
class Episode:
    """A finished episode."""

    score: float
    """The sum of the environment's own rewards."""
    length: int
    info: Info
    """What the environment said on the last step."""


class Steps(NamedTuple):
    """All that were taken, in the order of the store's rows."""

    actions: Tensor
    log_probs: np.ndarray
    values: np.ndarray | None  # if the agent gave them while it acted
    rewards: np.ndarray  # in float64, so that scores add up exactly
    discounts: np.ndarray  # the env's own, on top of gamma
    mid_turn: np.ndarray


@dataclass(slots=True)
class Trajectory:
    """What a rollout has of one episode."""

    env: int
    start: int  # the time of its first step
    rows: np.ndarray  # of `Steps`
    info: Info | None  # of the episode's last step, if it has ended
    needs_bootstrap: bool  # it was truncated, or the rollout ran out
    group: int  # those with the same number began from the same start
    policy_version: int  # the iterations that the policy had been trained for
    task: str | None = None  # as the env's last info names it
    player: str | int | None = None  # likewise
    final_obs: Tree = None  # if it terminated, and the env gave one
    is_valid: bool = True  # it is learned from
    episode: Episode | None = None  # once it has ended, unless the env excludes it

    @property
    def last(self) -> int:
        return self.start + len(self.rows) - 1


class RolloutBuffer:
    """It is data, and runs no network. The valid steps are numbered in the order of
    `tensor[valid]`: by time, then by env."""

    row: np.ndarray  # [steps, envs]: of `steps` and `store`, or -1
    acted: np.ndarray  # [steps, envs]: an action was taken
    valid: Tensor  # [steps, envs]: an action was taken, and its trajectory is valid
    rewards: Tensor  # [steps, envs]
    log_probs: Tensor  # [steps, envs]
    values: Tensor | None  # [steps, envs]
    discounts: Tensor  # [steps, envs]
    mid_turn: Tensor | None  # [steps, envs], if any step is
    ends: Tensor  # [steps, envs]
    needs_bootstrap: Tensor  # [steps, envs]
    episode: Tensor  # [steps, envs]: a number for each episode of the rollout
    group: Tensor  # [envs]

    actions: Tensor  # [valid steps, ...]
    rows: np.ndarray  # [valid steps]: each step's row in `store`
    sequence_ids: np.ndarray  # [valid steps]: steps with the same number are never separated

    def __init__(
        self,
        trajectories: Sequence[Trajectory],
        steps: Steps,
        store: Store,
        bootstrap_store: Store,
        num_envs: int,
        num_steps: int | None,
    ) -> None:
        """`bootstrap_store` has the observation after each step that `needs_bootstrap`. Without
        `num_steps`, each env has played one whole episode."""
        self.trajectories = sorted(trajectories, key=lambda x: (x.last, x.env))
        self.steps, self.store, self.bootstrap_store = steps, store, bootstrap_store
        self.num_envs, self.num_steps = num_envs, num_steps
        self._lay_out()

    @property
    def final_infos(self) -> list[Info]:
        """In the order of `ends.nonzero()`."""
        return [x.info for x in self.trajectories if x.info is not None]

    @property
    def episodes(self) -> list[Episode]:
        """The valid ones that ended, in that order."""
        return [x.episode for x in self.trajectories if x.episode and x.is_valid]

    @property
    def dropped(self) -> list[Episode]:
        """Those that were scored, and then filtered out."""
        return [x.episode for x in self.trajectories if x.episode and not x.is_valid]

    def batch(self, steps: np.ndarray) -> Batch:
        """The observations of these valid steps."""
        return self.store.batch(self.rows[steps])

    def ran_out(self) -> Tensor:
        """`[steps, envs]`: the step's episode ended for lack of steps."""
        ran_out = np.zeros(self.acted.shape, bool)
        for x in self.trajectories:
            if x.info is not None and (x.needs_bootstrap or x.info.get("ran_out")):
                ran_out[x.start : x.last + 1, x.env] = True
        return torch.from_numpy(ran_out)

    def filtered(self, keep: Callable[[Trajectory], bool]) -> "RolloutBuffer":
        """The other trajectories stay in their places, and are no longer valid."""
        marked = [replace(x, is_valid=x.is_valid and keep(x)) for x in self.trajectories]
        stores = self.store, self.bootstrap_store
        return RolloutBuffer(marked, self.steps, *stores, self.num_envs, self.num_steps)

    def joined(self, later: "RolloutBuffer") -> "RolloutBuffer":
        """With their envs side by side. The later one has gone on in the same store, and neither
        is bootstrapped from."""
        rows, groups = len(self.steps.actions), int(self.group.max()) + 1
        moved = [
            replace(x, env=x.env + self.num_envs, rows=x.rows + rows, group=x.group + groups)
            for x in later.trajectories
        ]
        steps = Steps(*map(_concatenated, self.steps, later.steps))
        stores, num_envs = (self.store, self.bootstrap_store), self.num_envs + later.num_envs
        return RolloutBuffer(self.trajectories + moved, steps, *stores, num_envs, self.num_steps)

    def _lay_out(self) -> None:
        shape = self.num_steps or self.trajectories[-1].last + 1, self.num_envs
        row, group = np.full(shape, -1), np.arange(self.num_envs)
        valid, ends, needs_bootstrap = np.zeros((3, *shape), bool)
        for x in self.trajectories:
            own, last = (slice(x.start, x.last + 1), x.env), (x.last, x.env)
            row[own], valid[own], group[x.env] = x.rows, x.is_valid, x.group
            ends[last], needs_bootstrap[last] = x.info is not None, x.needs_bootstrap
        episode = (ends.cumsum(0) - ends) * self.num_envs + np.arange(self.num_envs)
        self.valid, self.ends, self.needs_bootstrap, self.episode, self.group = map(
            torch.from_numpy, (valid, ends, needs_bootstrap, episode, group)
        )
        self.row, self.acted, self.rows = row, row >= 0, row[valid]

        def laid_out(by_row: np.ndarray, where: np.ndarray, elsewhere: int = 0) -> Tensor:
            table = np.full(shape, elsewhere, by_row.dtype)
            table[where] = by_row[row[where]]
            return torch.from_numpy(table)

        steps = self.steps
        self.rewards = laid_out(steps.rewards, self.acted)
        self.discounts = laid_out(steps.discounts, self.acted, elsewhere=1)
        self.mid_turn = laid_out(steps.mid_turn, self.acted) if steps.mid_turn.any() else None
        self.log_probs = laid_out(steps.log_probs, valid)
        self.values = None if steps.values is None else laid_out(steps.values, valid)
        self.actions = take(steps.actions, self.rows)
        if self.num_steps is None:
            self.sequence_ids = _renumbered(episode[valid])
        else:
            labels = self.store.sequence_ids()
            self.sequence_ids = _renumbered(self.rows if labels is None else labels[self.rows])


class EpisodeTotals:
    """Adds up a quantity over each episode, across the rollouts that an episode spans."""

    def __init__(self, num_envs: int) -> None:
        self.running = np.zeros(num_envs)

    def add(self, per_step: np.ndarray, ends: np.ndarray) -> np.ndarray:
        """The totals of the episodes that ended, in the order of `ends.nonzero()`."""
        if len(self.running) != ends.shape[1]:  # whole episodes, with more of them in a refill
            self.running = np.zeros(ends.shape[1])
        cumulative = self.running + per_step.cumsum(0, dtype=float)
        counted = np.zeros_like(self.running)
        totals = []
        for t, env in zip(*ends.nonzero(), strict=True):
            totals.append(cumulative[t, env] - counted[env])
            counted[env] = cumulative[t, env]
        self.running = cumulative[-1] - counted
        return np.array(totals)


def _concatenated(first: Any, second: Any) -> Any:
    if first is None:
        return None
    return (torch.cat if isinstance(first, Tensor) else np.concatenate)([first, second])


def _renumbered(labels: np.ndarray) -> np.ndarray:
    """The same grouping, numbered from 0 without gaps."""
    return np.unique(labels, return_inverse=True)[1]
