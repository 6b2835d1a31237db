"""The record of one rollout. It is data, and runs no network."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ppo_gym.errors import InputWarning
from ppo_gym.rollout.env import Info
from ppo_gym.rollout.recurrent import States
from ppo_gym.rollout.stepper import Final, Transition
from ppo_gym.rollout.stores import Batch, Store, as_batch, to_tensors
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


class RolloutBuffer:
    """Takes a rollout step by step, and `finish` lays it out as `[steps, envs]`.

    Each env has its own clock, which stops while it waits for an outcome. So an action and its
    outcome share a step, and an episode has no gaps. The valid steps are numbered in the order of
    `tensor[valid]`: by time, then by env.
    """

    acted: np.ndarray  # [steps, envs]: an action was taken
    valid: Tensor  # [steps, envs]: an action was taken, and its episode is not excluded
    rewards: Tensor  # [steps, envs], in float64 so that scores add up exactly
    log_probs: Tensor  # [steps, envs]
    values: Tensor | None  # [steps, envs], if the agent gave them while it acted
    discounts: Tensor  # [steps, envs]: the env's own, on top of gamma
    ends: Tensor  # [steps, envs]
    needs_bootstrap: Tensor  # [steps, envs]: the episode was truncated, or the rollout ran out
    episode: Tensor  # [steps, envs]: a number for each episode of the rollout
    final_infos: list[Info]  # in the order of `ends.nonzero()`
    episodes: list[Episode]  # the valid ones that ended, in that order
    dropped: Sequence[Episode] = ()  # those of groups that were refilled
    row: np.ndarray  # [steps, envs]: each step's row in `store`, or -1

    all_actions: Tensor  # [rows of the store, ...]
    actions: Tensor  # [valid steps, ...]
    rows: np.ndarray  # [valid steps]: each step's row in `store`
    sequence_ids: np.ndarray  # [valid steps]: steps with the same number are never separated

    def __init__(
        self,
        states: States,
        new_store: Callable[[], Store],
        device: torch.device,
        store: Store | None = None,
    ) -> None:
        """A `store` of earlier rollouts keeps their rows, and `concatenate` joins them."""
        self.store = store or new_store()
        self.bootstrap_store = new_store()  # the observation after each step that `needs_bootstrap`
        self._device, self._states = device, states
        self._choices: list[tuple[Tensor, ...]] = []
        self._transitions: list[Transition] = []
        self._clocks = [np.zeros(len(states.is_first), int)]  # at each transition, and at the next
        self._finals: dict[tuple[int, int], Final] = {}  # by step and env

    def add_actions(self, obs: Tree, env_ids: np.ndarray, choice: tuple[Tensor, ...]) -> None:
        """`choice` is what `agent.act` gave for `obs`."""
        self.store.add(obs, env_ids)
        self._choices.append(choice)

    def add_transition(self, transition: Transition) -> None:
        clock = self._clocks[-1]
        for env, final in transition.finals.items():
            env_ids = np.array([env])
            if not transition.terminated[env]:  # with the state as it is before the restart
                obs = self._states.attached(as_batch(final.obs, self._device), env_ids)
                final = final._replace(obs=obs)
            self._finals[clock[env], env] = final
            self._states.restart(env_ids)
        self._transitions.append(transition)
        self._clocks.append(clock + ~transition.waiting)

    def finish(self, last_obs: Tree, whole_episodes: bool) -> None:
        clocks = np.array(self._clocks[:-1])
        self.row = row = self._lay_out_outcomes(clocks, whole_episodes)
        self._keep_bootstrap_observations(last_obs)

        ends = self.ends.numpy()
        finals = [self._finals.get((t, env)) for t, env in np.argwhere(ends)]
        self.final_infos = [final.info if final else {} for final in finals]
        excluded = np.array([info.get("exclude_episode", False) for info in self.final_infos], bool)
        num_envs = ends.shape[1]
        episode = (ends.cumsum(0) - ends) * num_envs + np.arange(num_envs)
        valid = self.acted & ~np.isin(episode, episode[ends][excluded])
        self.episode, self.valid = torch.from_numpy(episode), torch.from_numpy(valid)

        self.rows = row[valid]
        if whole_episodes:
            self.sequence_ids = renumber(episode[valid])
        else:
            labels = self.store.sequence_ids()
            self.sequence_ids = renumber(self.rows if labels is None else labels[self.rows])
        self._lay_out_choices()

    def batch(self, steps: np.ndarray) -> Batch:
        """The observations of these valid steps."""
        return self.store.batch(self.rows[steps])

    def ran_out(self) -> Tensor:
        """`[steps, envs]`: the step's episode ended for lack of steps."""
        said = torch.tensor(
            [info.get("ran_out", False) for info in self.final_infos], dtype=torch.bool
        )
        return torch.isin(
            self.episode, self.episode[self.ends][said | self.needs_bootstrap[self.ends]]
        )

    def _lay_out_outcomes(self, clocks: np.ndarray, whole_episodes: bool) -> np.ndarray:
        """Gives each step's row in `store`, or -1 where no action was taken."""
        transitions, envs = self._transitions, np.arange(clocks.shape[1])

        def by_clock(outcomes: list[np.ndarray]) -> np.ndarray:
            # A waiting env's outcomes are zero until the real one, so their sum is that one.
            laid_out = np.zeros(clocks.shape, outcomes[0].dtype)
            np.add.at(laid_out, (clocks, envs), np.array(outcomes))
            return laid_out

        acted = np.array([x.acted for x in transitions])
        row = np.full(clocks.shape, -1)
        row[clocks[acted], acted.nonzero()[1]] = np.arange(acted.sum())
        terminated = by_clock([x.terminated for x in transitions])
        truncated = by_clock([x.truncated for x in transitions])
        ends, needs_bootstrap = terminated | truncated, truncated & ~terminated

        last = clocks[-1], envs
        unfinished = (row[last] >= 0) & ~ends[last]
        needs_bootstrap[last] |= unfinished
        if whole_episodes and unfinished.any():
            ends[last] |= unfinished
            warnings.warn(
                f"An episode was truncated at the episode_step_limit of {len(clocks):,} steps. "
                "Raise it, or give the env a time limit.",
                InputWarning,
                stacklevel=1,
            )
        self.acted = row >= 0
        self.rewards = torch.from_numpy(by_clock([x.rewards for x in transitions]))
        self.discounts = 1 - torch.from_numpy(by_clock([x.decay for x in transitions])).float()
        self.ends, self.needs_bootstrap = torch.from_numpy(ends), torch.from_numpy(needs_bootstrap)
        return row

    def _keep_bootstrap_observations(self, last_obs: Tree) -> None:
        for row, (t, env) in enumerate(np.argwhere(self.needs_bootstrap.numpy())):
            final, env_ids = self._finals.get((t, env)), np.array([env])
            if final is None:
                obs = self._states.attached(to_tensors(last_obs, env_ids, self._device), env_ids)
            self.bootstrap_store.add(final.obs if final else obs, np.array([row]))  # each by itself

    def _lay_out_choices(self) -> None:
        def laid_out(by_row: Tensor) -> Tensor:
            zeros = torch.zeros(self.valid.shape)
            return zeros.masked_scatter(self.valid, by_row.float().cpu()[self.rows])

        self.all_actions = log_probs = torch.empty(0)  # every step may have been a reset
        values: list[Tensor] = []
        if self._choices:
            self.all_actions, log_probs, *values = map(torch.cat, zip(*self._choices, strict=True))
        self.actions = take(self.all_actions, self.rows)
        self.log_probs = laid_out(log_probs)
        self.values = laid_out(values[0]) if values else None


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


def renumber(labels: np.ndarray) -> np.ndarray:
    """The same grouping, numbered from 0 without gaps."""
    return np.unique(labels, return_inverse=True)[1]
