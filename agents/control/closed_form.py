"""A step on PPO's loss for two plain MLPs, by the chain rule in NumPy.

Autograd's bookkeeping takes several times as long as the arithmetic of networks this small.
"""

import math
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
from torch import Tensor, nn

from ppo_gym.agents.control.distributions import Categorical, Gaussian
from ppo_gym.agents.control.flat_adam import FlatAdam
from ppo_gym.agents.control.numpy_mlp import NumpyMLP, view
from ppo_gym.algorithm.losses import PolicyBatch
from ppo_gym.algorithm.optimizer import Optimizer
from ppo_gym.config.ppo import PPOConfig

_HALF_LOG_2_PI = 0.5 * math.log(2 * math.pi)
_WORTH_A_THREAD = 2**22  # rows times weights

Terms = dict[str, np.ndarray]


class MLPStep:
    """A `ClosedForm`. Each `d_x` is the derivative of the mean loss by x.

    `inputs` gives the networks' input at some steps, `[steps, features]`.
    """

    def __init__(
        self,
        networks: tuple[nn.Sequential, nn.Sequential],
        distribution: Categorical | Gaussian,
        optimizer: Optimizer,
        inputs: Callable[[np.ndarray], np.ndarray],
        actions: Tensor,
        has_second_core: bool,
    ) -> None:
        self._adam = adam = FlatAdam(optimizer)
        self._actor, self._critic = (NumpyMLP(mlp, adam.gradients) for mlp in networks)
        self._inputs, self._has_second_core = inputs, has_second_core
        self._batch: PolicyBatch | None = None
        self._head: _CategoricalHead | _GaussianHead
        if isinstance(distribution, Gaussian):
            self._head = _GaussianHead(distribution, actions, adam.gradients[distribution.log_std])
        else:
            self._head = _CategoricalHead(distribution, actions)

    @np.errstate(all="ignore")  # a gradient that is not finite is skipped, as autograd's is
    def __call__(
        self,
        steps: np.ndarray,
        batch: PolicyBatch,
        normalizes: bool,
        config: PPOConfig,
        learning_rate: float,
    ) -> tuple[float, Terms]:
        if batch is not self._batch:
            self._batch, self._table = batch, _table_of(batch)
        old_log_prob, advantage, importance, returns, old_value = self._table.take(steps, 1)
        x = self._inputs(steps).T
        critic = None
        if self._has_second_core and len(steps) * self._critic.size >= _WORTH_A_THREAD:
            critic = _thread_of(os.getpid()).submit(self._value_loss, x, returns, old_value, config)

        log_prob, entropy = self._head.forward(self._actor.forward(x), steps)
        if normalizes:
            advantage = _normalized(advantage)
        if batch.importance is not None:  # the loss is linear in the advantage
            advantage *= importance
        log_ratio = log_prob - old_log_prob
        ratio = np.exp(log_ratio)
        highest = 1 + (batch.clip_coef_high or batch.clip_coef)
        unclipped = ratio * advantage
        clipped = np.minimum(np.maximum(ratio, 1 - batch.clip_coef), highest) * advantage
        d_log_prob = unclipped * (unclipped <= clipped) * (-1 / len(steps))
        self._actor.backward(self._head.backward(d_log_prob, -config.ent_coef / len(steps)))

        errors = critic.result() if critic else self._value_loss(x, returns, old_value, config)
        return self._adam.step(learning_rate), {
            "log_ratio": log_ratio,
            "policy_loss": -np.minimum(unclipped, clipped),
            "entropy": entropy,
            "value_loss": errors,
        }

    @np.errstate(all="ignore")  # each thread has its own
    def _value_loss(
        self, x: np.ndarray, returns: np.ndarray, old_value: np.ndarray, config: PPOConfig
    ) -> np.ndarray:
        [value] = self._critic.forward(x)
        error = slope = value - returns
        if config.clip_vloss:
            change = value - old_value
            excess = change - np.minimum(np.maximum(change, -config.clip_coef), config.clip_coef)
            is_clipped = np.abs(error - excess) > np.abs(error)
            slope = error * ~is_clipped
            error = np.where(is_clipped, error - excess, error)
        self._critic.backward(slope[None] * (config.vf_coef / len(value)))
        return 0.5 * error * error


class _CategoricalHead:
    def __init__(self, distribution: Categorical, actions: Tensor) -> None:
        self._actions = actions.numpy() - distribution.start
        self._choices = np.arange(distribution.size)[:, None]

    def forward(self, logits: np.ndarray, steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The log-prob of each step's action, and the entropy."""
        logits -= np.maximum.reduce(logits)
        self._probs = np.exp(logits)
        total = np.add.reduce(self._probs)
        self._probs /= total
        self._log_probs = logits - np.log(total)
        self._is_taken = (self._choices == self._actions[steps]).astype(np.float32)
        self._entropy = -np.add.reduce(self._probs * self._log_probs)
        return np.add.reduce(self._is_taken * self._log_probs), self._entropy

    def backward(self, d_log_prob: np.ndarray, d_entropy: float) -> np.ndarray:
        d_logits = (self._is_taken - self._probs) * d_log_prob
        if d_entropy:
            d_logits -= d_entropy * self._probs * (self._log_probs + self._entropy)
        return d_logits


class _GaussianHead:
    def __init__(self, distribution: Gaussian, actions: Tensor, d_log_std: np.ndarray) -> None:
        actions = (actions.reshape(len(actions), -1) - distribution.center) / distribution.scale
        self._actions = actions.T.contiguous().numpy()
        self._log_std, self._d_log_std = view(distribution.log_std), d_log_std
        self._constant = distribution.size * _HALF_LOG_2_PI + distribution.log_volume

    def forward(self, means: np.ndarray, steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        self._inverse_std = np.exp(-self._log_std)[:, None]
        self._noise = (self._actions.take(steps, 1) - means) * self._inverse_std
        self._squares = self._noise * self._noise
        log_normalizer = sum(self._log_std.tolist()) + self._constant
        entropy = np.full(len(steps), log_normalizer + len(means) / 2, np.float32)
        return -0.5 * np.add.reduce(self._squares) - log_normalizer, entropy

    def backward(self, d_log_prob: np.ndarray, d_entropy: float) -> np.ndarray:
        self._d_log_std[:] = (self._squares - 1).dot(d_log_prob) + d_entropy * len(d_log_prob)
        return self._noise * self._inverse_std * d_log_prob


def _table_of(batch: PolicyBatch) -> np.ndarray:
    """`[5, steps]`, so that one call selects a minibatch."""
    rows = batch.old_log_prob, batch.advantage, batch.importance, batch.returns, batch.old_value
    return np.stack([np.ones(len(rows[0]), np.float32) if x is None else view(x) for x in rows])


def _normalized(advantage: np.ndarray) -> np.ndarray:
    """As `advantages.normalize`."""
    shifted = advantage - advantage[0]
    shifted -= np.add.reduce(shifted) / len(shifted)
    wide = shifted.astype(float)  # its squares may not fit float32
    return shifted / (math.sqrt(wide.dot(wide) / max(1, len(wide) - 1)) + 1e-8)


@cache
def _thread_of(process_id: int) -> ThreadPoolExecutor:
    """By process, since a fork has none of its parent's threads."""
    return ThreadPoolExecutor(1, "critic")
