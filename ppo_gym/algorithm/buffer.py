"""Records a rollout step by step, then lays it out as `[steps, envs]`."""

import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppo_gym.algorithm.agent import Agent, observation_device
from ppo_gym.algorithm.observations import as_batch, new_store, to_tensors
from ppo_gym.algorithm.stepping import Transition
from ppo_gym.errors import InputWarning


class Tape:
    """Each env has its own clock, which stops while it waits for an outcome. So an action and its
    outcome share a step, and an episode has no gaps."""

    # Set by `stop`:
    row: np.ndarray  # [steps, envs]: the row in `store`, or -1 where no action was taken
    rewards: np.ndarray  # [steps, envs]
    ends: np.ndarray  # [steps, envs]
    cut: np.ndarray  # [steps, envs]
    infos: list[dict[str, Any]]  # of each end
    actions: Any  # [rows, ...]
    log_probs: Any  # [rows]
    values: Any  # [rows], or None if the agent gave none

    def __init__(self, agent: Agent, num_envs: int) -> None:
        self.device = observation_device(agent)
        self.store, self.cut_store = new_store(agent), new_store(agent)
        self._choices: list[tuple[Tensor, ...]] = []
        self._clock = np.zeros(num_envs, int)
        self._steps: list[tuple[np.ndarray, ...]] = []
        self._finals: dict[tuple[int, int], tuple[Any, dict[str, Any]]] = {}  # by (step, env)

    def add_choice(self, obs: Any, env_ids: np.ndarray, choice: tuple[Tensor, ...]) -> None:
        self.store.add(obs, env_ids)
        self._choices.append(choice)

    def add_outcome(self, live: np.ndarray, step: Transition) -> None:
        for env, final in step.finals.items():
            self._finals[self._clock[env], env] = final
        self._steps.append((self._clock, live, step.rewards, step.terminated, step.truncated))
        self._clock = self._clock + ~step.waiting

    def stop(self, obs: Any, truncate: bool) -> None:
        """Cut the episodes that are still going, and keep the observation after every cut."""
        choices = [torch.cat(parts) for parts in zip(*self._choices, strict=True)]
        self.actions, self.log_probs, self.values = (*(choices or [torch.empty(0)] * 2), None)[:3]
        clock, live, *outcomes = map(np.array, zip(*self._steps, strict=True))
        where = clock, np.arange(clock.shape[1])
        self.row = np.full(clock.shape, -1)
        self.row[clock[live], live.nonzero()[1]] = np.arange(live.sum())
        self.rewards, terminated, truncated = (_by_clock(outcome, where) for outcome in outcomes)
        self.ends, self.cut = terminated | truncated, truncated & ~terminated

        last = clock[-1], where[1]
        going = (self.row[last] >= 0) & ~self.ends[last]
        self.cut[last] |= going
        if truncate and going.any():
            self.ends[last] |= going
            warnings.warn(
                f"An episode was truncated at the episode_step_limit of {len(live):,} steps. "
                "Raise it, or give the env a time limit.",
                InputWarning,
                stacklevel=1,
            )
        for t, env in np.argwhere(self.cut):
            env_ids, final = np.array([env]), self._finals.get((t, env))
            after = (
                as_batch(final[0], self.device) if final else to_tensors(obs, env_ids, self.device)
            )
            self.cut_store.add(after, env_ids)
        self.infos = [self._finals.get((t, env), (0, {}))[1] for t, env in np.argwhere(self.ends)]


def _by_clock(outcome: np.ndarray, where: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
    """A waiting env's outcomes are zero until the real one, so adding them up gives that."""
    laid_out = np.zeros_like(outcome)
    np.add.at(laid_out, where, outcome)
    return laid_out
