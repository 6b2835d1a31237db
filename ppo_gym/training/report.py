"""What an iteration tells about itself."""

import time
from collections import defaultdict
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import numpy as np
from torch import Tensor

from ppo_gym.algorithm.advantages import Rollout
from ppo_gym.algorithm.agent import Agent
from ppo_gym.algorithm.experience import Episode, Experience
from ppo_gym.algorithm.update import Targets
from ppo_gym.analysis.trace import Trace
from ppo_gym.compute import ranks
from ppo_gym.errors import InputError


class Steps:
    """The numbers of each valid step, without the observations, which may be large."""

    def __init__(self, experience: Experience, targets: Targets, agent: Agent) -> None:
        self.episodes = experience.episodes
        self._numbers = experience.episode[experience.ends & experience.valid]
        self._episode = experience.episode[experience.valid]
        self._rewards = experience.rewards[experience.valid]
        self._actions, self._targets = experience.actions, targets
        self._describe: Any = getattr(agent, "describe_actions", lambda actions: {})

    def trace(self, index: int) -> Trace:
        targets = self._targets
        own = (self._episode == self._numbers[index]).nonzero().flatten()
        reference = targets.reference_log_prob
        tensors = {
            "reward": self._rewards,
            "kl": None if reference is None else targets.old_log_prob - reference,
            "value": None if targets.returns is None else targets.old_value,
            "advantage": targets.advantage,
        }
        actions = self._actions[own].tolist()
        columns = {"step": range(len(own)), "action": actions, **self._describe(actions)}
        columns |= {name: x[own].tolist() for name, x in tensors.items() if x is not None}
        scale = 2 * float(targets.advantage.square().mean().sqrt())
        return Trace.of(columns, self.episodes[index].info, scale)


@dataclass(frozen=True, kw_only=True)
class Report:
    iteration: int
    """Iterations so far, this one included."""
    steps: int
    """Valid environment steps so far."""
    progress: float
    """The share of the budget that is spent."""
    metrics: dict[str, float]
    """By TensorBoard tag. Those about episodes are absent if none ended."""
    episodes: list[Episode]
    """The episodes that ended in this rollout, on this rank. `metrics` are of all ranks."""
    rollout: Rollout
    all_episodes: list[Episode] = field(repr=False)
    _steps: Steps = field(repr=False)

    def inspect(self, episode: int = 0) -> Trace:
        """Each step that this rollout has of `episodes[episode]`."""
        if not -len(self.episodes) <= episode < len(self.episodes):
            raise InputError(
                f"There is no episode {episode}: {len(self.episodes)} ended in this iteration."
            )
        return self._steps.trace(episode)


class Stopwatch:
    def __init__(self) -> None:
        self.laps: dict[str, float] = {}
        self._last = time.perf_counter()

    def lap(self, name: str) -> None:
        now = time.perf_counter()
        self.laps[f"time/{name}"], self._last = now - self._last, now


def episode_metrics(episodes: list[Episode]) -> dict[str, float]:
    """Mean return and length, and the mean of whatever the env put in `info["metrics"]`."""
    values = defaultdict(list)
    for episode in episodes:
        values["charts/episodic_return"].append(episode.score)
        values["charts/episodic_length"].append(episode.length)
        own = episode.info.get("metrics")
        for tag, value in own.items() if isinstance(own, dict) else ():
            if isinstance(value, Real):
                values[tag].append(float(value))
    return {tag: float(np.mean(numbers)) for tag, numbers in values.items()}


def critic_metrics(values: Tensor, returns: Tensor | None) -> dict[str, float]:
    """Explained variance, 1 - Var(R - V) / Var(R), where returns vary at all."""
    if returns is None:
        return {}
    values, returns = ranks.all_gather_cat(values), ranks.all_gather_cat(returns)
    if not returns.var(correction=0) > 0:
        return {}
    unexplained = (returns - values).var(correction=0) / returns.var(correction=0)
    return {"losses/explained_variance": 1 - float(unexplained)}
