"""What an iteration tells about itself."""

from collections import defaultdict
from dataclasses import dataclass
from numbers import Real

import numpy as np
from torch import Tensor

from ppo_gym.algorithm.advantages import Rollout
from ppo_gym.algorithm.experience import Episode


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
    """The episodes that ended in this rollout."""
    rollout: Rollout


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
    if returns is None or not returns.var(correction=0) > 0:
        return {}
    unexplained = (returns - values).var(correction=0) / returns.var(correction=0)
    return {"losses/explained_variance": 1 - float(unexplained)}
