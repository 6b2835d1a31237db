"""What one rollout recorded, and passes of a network over it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppo_gym.algorithm.agent import Agent, Store
from ppo_gym.algorithm.batching import micro_batches
from ppo_gym.compute.sharding import lockstep
from ppo_gym.compute.tensors import take

_MOST_STEPS_AT_ONCE = 4096  # in a pass without gradients, where no micro-batch size is set


@dataclass(frozen=True)
class Episode:
    """A finished episode."""

    score: float
    """The sum of the environment's own rewards."""
    length: int
    info: dict[str, Any]
    """What the environment said on the last step."""


@dataclass(frozen=True, kw_only=True)
class Experience:
    """Steps are numbered in the order of `tensor[valid]`: by time, then by env."""

    agent: Agent
    valid: Tensor  # [steps, envs]
    rewards: Tensor  # [steps, envs]
    log_probs: Tensor  # [steps, envs]
    known_values: Tensor | None  # [steps, envs], if the agent gave them while it acted
    ends: Tensor  # [steps, envs]
    episode: Tensor  # [steps, envs]
    actions: Tensor  # [valid steps, ...]
    any_action: Tensor  # [1, ...]
    store: Store
    rows: np.ndarray  # [valid steps]: each step's row in `store`
    units: np.ndarray  # [valid steps]: steps with the same number are never separated
    cut: Tensor  # [steps, envs]: the episode would have gone on, but was truncated or time was up
    cut_store: Store  # the observation that followed each cut step
    episodes: list[Episode]
    micro_batch_size: int | None
    env_seconds: float  # spent in the envs' `step`, rewards included

    def batch(self, steps: np.ndarray) -> Any:
        return self.store.batch(self.rows[steps])

    @torch.no_grad()
    def per_step(self, function: Callable[[Any, Tensor], Tensor]) -> Tensor:
        """`function(batch, actions)` at every valid step and 0 elsewhere, `[steps, envs]`."""
        return self._fill(
            self.valid, self.units, function, lambda x: (self.batch(x), take(self.actions, x))
        )

    @torch.no_grad()
    def values(self, use_critic: bool) -> tuple[Tensor, Tensor]:
        """V(s_t) and V(s_t+1), each `[steps, envs]`. Without a critic they are 0."""
        agent = self.agent
        if not use_critic or agent.critic is None:
            return torch.zeros(self.valid.shape), torch.zeros(self.valid.shape)

        def value(batch: Any, _: Any) -> Tensor:
            return agent.value(batch)

        values = self.per_step(value) if self.known_values is None else self.known_values
        cut_rows = np.arange(int(self.cut.sum()))
        after_cut = self._fill(self.cut, cut_rows, value, lambda x: (self.cut_store.batch(x), None))
        return values, values.roll(-1, 0).where(~(self.ends | self.cut), after_cut)

    def _fill(
        self,
        mask: Tensor,
        units: np.ndarray,
        function: Callable[[Any, Any], Tensor],
        arguments: Callable[[np.ndarray], tuple[Any, Any]],
    ) -> Tensor:
        def dummy_pass() -> Tensor:  # a rank may have no valid step at all
            return function(self.store.batch(np.zeros(1, int)), self.any_action)

        flat, size = torch.zeros(len(units)), self.micro_batch_size or _MOST_STEPS_AT_ONCE
        with lockstep(self.agent, dummy_pass) as announce_pass:
            for part in micro_batches(np.arange(len(units)), units, size) if len(units) else ():
                announce_pass()
                flat[part] = function(*arguments(part)).float().cpu()
        return torch.zeros(mask.shape).masked_scatter(mask, flat)


class EpisodeTotals:
    """Adds up a quantity over each episode, across the rollouts that an episode spans."""

    def __init__(self, num_envs: int) -> None:
        self.running = np.zeros(num_envs)

    def add(self, per_step: np.ndarray, ends: np.ndarray) -> np.ndarray:
        """The totals of the episodes that ended, in the order of `ends.nonzero()`."""
        cumulative = self.running + per_step.cumsum(0, dtype=float)
        counted = np.zeros_like(self.running)
        totals = []
        for t, env in zip(*ends.nonzero(), strict=True):
            totals.append(cumulative[t, env] - counted[env])
            counted[env] = cumulative[t, env]
        self.running = cumulative[-1] - counted
        return np.array(totals)
