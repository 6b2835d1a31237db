"""The learning rate of each iteration: by the progress, or adapted to the KL of each update."""

import math

from ppo_gym.algorithm import passes
from ppo_gym.algorithm.agent import Agent
from ppo_gym.config.fields import Values
from ppo_gym.config.ppo import PPOConfig
from ppo_gym.distributed import ranks
from ppo_gym.rollout.buffer import RolloutBuffer

_USUAL_TARGET_KL, _FACTOR = 0.01, 1.5
_LOWEST, _HIGHEST = 1e-5, 1e-2


class LearningRate:
    def __init__(self, config: PPOConfig) -> None:
        self.is_adaptive = config.lr_schedule == "adaptive"
        self._adapted = self._set_to = config.at(0).learning_rate

    def at(self, config: PPOConfig, progress: float, iteration: int) -> float:
        """`config` is the one at that progress."""
        rate = self._adapted if self.is_adaptive else config.learning_rate
        return rate * rate_factor(config.lr_schedule, progress, iteration, config.warmup_iterations)

    def adapt(self, agent: Agent, buffer: RolloutBuffer, config: PPOConfig) -> dict[str, float]:
        """After an update, as rsl_rl does. A pass of its own also sees the update's last step."""
        log_ratio = (passes.log_probs(agent, buffer, config) - buffer.log_probs)[buffer.valid]
        kl = float(ranks.all_gather_cat(log_ratio.expm1() - log_ratio).mean())
        target = config.target_kl or _USUAL_TARGET_KL
        if not kl <= 2 * target:  # a language model's rate may start below the usual bound
            self._adapted = max(self._adapted / _FACTOR, min(_LOWEST, self._set_to / 10))
        elif 0 < kl < target / 2:  # a rollout that taught nothing says nothing of the rate
            self._adapted = min(self._adapted * _FACTOR, max(_HIGHEST, self._set_to))
        return {"losses/update_kl": kl}

    def state_dict(self) -> Values:
        return {"adapted": self._adapted, "set_to": self._set_to}

    def load_state_dict(self, state: Values) -> None:
        """A `learning_rate` that has been set anew replaces the adapted one."""
        if state["set_to"] == self._set_to:
            self._adapted = state["adapted"]


def rate_factor(schedule: str | float, progress: float, iteration: int, warmup: int) -> float:
    """The share of the learning rate for an iteration that starts at `progress` of the budget."""
    falling = {"linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    share = falling.get(schedule, 1) if isinstance(schedule, str) else schedule
    return share * min(1, (iteration + 1) / max(1, warmup))
