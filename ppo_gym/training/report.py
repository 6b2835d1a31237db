"""What an iteration of PPO tells about itself."""

import math
import time
import warnings
from collections import defaultdict
from dataclasses import dataclass, field
from numbers import Real
from typing import TYPE_CHECKING, cast

import numpy as np
from gymnasium import Space
from torch import Tensor

from ppo_gym.algorithm.advantages import Rollout
from ppo_gym.algorithm.losses import PolicyBatch
from ppo_gym.analysis.evaluation import OUTCOMES
from ppo_gym.analysis.trace import Trace, Tracer
from ppo_gym.distributed import ranks
from ppo_gym.errors import InputError, InputWarning
from ppo_gym.rollout.actions import has_densities, is_continuous, split_rows
from ppo_gym.rollout.buffer import Episode, RolloutBuffer
from ppo_gym.rollout.collector import Collector
from ppo_gym.rollout.env import EnvHooks, FinalInfo
from ppo_gym.spaces import leaves, parts_of

if TYPE_CHECKING:
    from ppo_gym.ppo import PPO


@dataclass(frozen=True, kw_only=True)
class Report:
    """What `PPO.iterate` yields, and a callback gets, after each iteration."""

    iteration: int
    """Iterations so far, this one included."""
    steps: int
    """Valid environment steps so far."""
    progress: float
    """The share of the budget that is spent."""
    metrics: dict[str, float]
    """By TensorBoard tag. Those about episodes are absent if none ended. What a callback adds is
    logged too."""
    episodes: list[Episode]
    """The episodes that ended in this rollout, on this rank. `metrics` are of all ranks."""
    rollout: Rollout
    all_episodes: list[Episode] = field(repr=False)
    _tracer: Tracer = field(repr=False)

    def inspect(self, episode: int = 0) -> Trace:
        """Each step that this rollout has of `episodes[episode]`."""
        if not -len(self.episodes) <= episode < len(self.episodes):
            raise InputError(
                f"There is no episode {episode}: {len(self.episodes)} ended in this iteration."
            )
        return self._tracer.trace(episode)


def tally_of(collector: Collector, buffer: RolloutBuffer) -> dict[str, float]:
    """What the collector knows of its latest rollout alone."""
    own = collector.left_out, len(buffer.episodes) + len(buffer.dropped)
    left_out, scored = map(sum, zip(*ranks.all_gather(own), strict=True))
    share = {"charts/left_out": left_out / (left_out + scored)} if left_out or scored else {}
    return share | {"time/envs": collector.env_seconds}


def report_on(
    ppo: "PPO",
    buffer: RolloutBuffer,
    rollout: Rollout,
    batch: PolicyBatch,
    metrics: dict[str, float],
) -> Report:
    episodes = ranks.all_gather_list([*buffer.episodes, *buffer.dropped])
    if ppo.config.refill_groups:
        metrics["charts/dropped"] = sum(ranks.all_gather(len(buffer.dropped))) / len(episodes)
    if batch.is_masked is not None and batch.is_masked.all():
        warnings.warn(
            "Every episode of a rollout ran into its limit, so under mask_truncated it taught "
            "nothing. Raise max_new_tokens (--max-new-tokens), or the env's time limit.",
            InputWarning,
            stacklevel=1,
        )
    metrics |= _action_metrics(buffer.actions, ppo.envs.single_action_space, metrics)
    for name, weight in (EnvHooks.of(ppo.envs.unwrapped).task_weights or {}).items():
        own = episode_metrics([x for x in episodes if x.info.get("task") == name])
        metrics |= {f"tasks/{name}/{k.removeprefix('charts/')}": x for k, x in own.items()}
        metrics[f"tasks/{name}/weight"] = float(weight)
    speed = {
        "time/total": ppo.seconds,
        "charts/SPS": ppo.steps / ppo.seconds,
    }
    return Report(
        iteration=ppo.iteration,
        steps=ppo.steps,
        progress=ppo.progress,
        metrics=episode_metrics(episodes) | metrics | _critic_metrics(batch) | speed,
        episodes=buffer.episodes,
        rollout=rollout,
        all_episodes=episodes,
        _tracer=Tracer(buffer, batch, ppo.agent),
    )


class Stopwatch:
    def __init__(self) -> None:
        self.laps: dict[str, float] = {}
        self._last = time.perf_counter()

    def lap(self, name: str) -> None:
        now = time.perf_counter()
        self.laps[f"time/{name}"] = self.laps.get(f"time/{name}", 0) + now - self._last
        self._last = now


def episode_metrics(episodes: list[Episode]) -> dict[str, float]:
    """Mean return and length, and the mean of whatever the env put in `info["metrics"]`."""
    values = defaultdict(list)
    for episode in episodes:
        values["charts/episodic_return"].append(episode.score)
        values["charts/episodic_length"].append(episode.length)
        own = cast(FinalInfo, episode.info).get("metrics")
        if isinstance(own, dict):
            for tag, value in own.items():
                if (number := _as_number(value)) is not None:
                    values[str(tag)].append(number)
        if (outcome := str(episode.info.get("outcome"))) in OUTCOMES:
            for name, plural in OUTCOMES.items():
                values[f"charts/{plural}"].append(outcome == name)
    if (rate := success_rate(episodes)) is not None:
        values["charts/success_rate"].append(rate)
    return {tag: float(np.mean(numbers)) for tag, numbers in values.items()}


def success_rate(episodes: list[Episode]) -> float | None:
    """Of the episodes whose last `info` has `is_success`."""
    numbers = [_as_number(episode.info.get("is_success")) for episode in episodes]
    known = [number for number in numbers if number is not None]
    return float(np.mean(known)) if known else None


def _as_number(value: object) -> float | None:
    """A number or a truth value, of Python, NumPy or torch, alone or as an array of one."""
    if isinstance(value, np.generic | np.ndarray | Tensor) and math.prod(value.shape) == 1:
        value = value.item()
    return float(value) if isinstance(value, Real) else None


def _action_metrics(actions: Tensor, space: Space, metrics: dict[str, float]) -> dict[str, float]:
    """Of continuous actions: the share of their entries that the env got clipped, and their spread,
    as the standard deviation of a Gaussian with the policy's entropy."""
    if not has_densities(space):
        return {}
    parts = zip(
        leaves(split_rows(actions.cpu().numpy(), space)), leaves(parts_of(space)), strict=True
    )
    boxes = [(x.reshape(-1, *box.shape), box) for x, box in parts if is_continuous(box)]
    beyond = [((x < box.low) | (x > box.high)).ravel() for x, box in boxes]
    own = sum(map(np.count_nonzero, beyond)), sum(map(len, beyond))
    clipped, entries = map(sum, zip(*ranks.all_gather(own), strict=True))
    found = {"charts/clipped_actions": float(clipped / entries)}
    if len(boxes) == len(leaves(parts_of(space))):
        each = metrics["losses/entropy"] / sum(box.low.size for _, box in boxes)
        found["charts/action_std"] = math.exp(min(each, 700)) / math.sqrt(2 * math.pi * math.e)
    return found


def _critic_metrics(batch: PolicyBatch) -> dict[str, float]:
    """Explained variance, 1 - Var(R - V) / Var(R), where returns vary at all."""
    if batch.returns is None or batch.old_value is None:
        return {}
    values, returns = ranks.all_gather_cat(batch.old_value), ranks.all_gather_cat(batch.returns)
    if not returns.var(correction=0) > 0:
        return {}
    unexplained = (returns - values).var(correction=0) / returns.var(correction=0)
    return {"losses/explained_variance": 1 - float(unexplained)}
