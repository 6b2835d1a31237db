"""`MLPAgent.act` in NumPy. For a few rows the cost is per call, and NumPy's calls are cheaper."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from ppo_gym.agents.distributions import Categorical, Gaussian
from ppo_gym.algorithm.normalizers import EPSILON, LARGEST

if TYPE_CHECKING:
    from ppo_gym.agents.control.mlp import MLPAgent


class QuickActor:
    """Works on views of the agent's weights, and draws the same random numbers as the agent."""

    def __init__(self, agent: "MLPAgent") -> None:
        linear = [layer for layer in agent.actor.mlp if isinstance(layer, nn.Linear)]
        *self._hidden, self._last = [(_view(x.weight).T, _view(x.bias)) for x in linear]
        self._is_tanh = agent.settings.activation == "tanh"
        moments = agent.features.normalizer
        self._moments = None if moments is None else (_view(moments.mean), _view(moments.variance))
        self._distribution: Any = agent.distribution
        self._is_gaussian = isinstance(agent.distribution, Gaussian)
        self._uniform = torch.empty(0)
        self._uniform_view = self._uniform.numpy()
        if isinstance(agent.distribution, Gaussian):
            self._log_std = _view(agent.distribution.log_std)

    @staticmethod
    def suits(agent: "MLPAgent") -> bool:
        return (
            agent.features.is_plain
            and isinstance(agent.distribution, Categorical | Gaussian)
            and next(agent.parameters()).is_cpu
            and not getattr(agent, "is_sharded", False)  # its weights come and go
        )

    @np.errstate(all="ignore")  # as in torch. The collector reports what is not finite.
    def __call__(self, obs: Tensor, deterministic: bool) -> tuple[Tensor, Tensor]:
        x = obs.numpy()
        if x.ndim != 2 or x.dtype != np.float32:
            x = x.reshape(len(x), -1).astype(np.float32)
        if self._moments is not None:
            mean, variance = self._moments
            x = np.maximum(np.minimum((x - mean) / np.sqrt(variance + EPSILON), LARGEST), -LARGEST)
        for weight, bias in self._hidden:
            x = x.dot(weight) + bias
            x = np.tanh(x) if self._is_tanh else np.maximum(x, 0)
        outputs = x.dot(self._last[0]) + self._last[1]
        if self._is_gaussian:
            actions, log_probs = self._gaussian(outputs, deterministic)
            actions = actions.reshape(-1, *self._distribution.shape)
        else:
            actions, log_probs = self._categorical(outputs, deterministic)
            if start := self._distribution.start:
                actions += start
        return torch.from_numpy(actions), torch.from_numpy(log_probs)

    def _categorical(self, logits: np.ndarray, deterministic: bool) -> tuple[np.ndarray, ...]:
        cumulative = np.logaddexp.accumulate(logits, 1)
        total = cumulative[:, -1]
        if deterministic:
            index = logits.argmax(1)
        else:
            index = (cumulative >= (self._draw(len(logits)) + total)[:, None]).argmax(1)
        return index, logits[np.arange(len(index)), index] - total

    def _draw(self, count: int) -> np.ndarray:
        """Logs of uniform numbers."""
        if len(self._uniform_view) != count:
            self._uniform = torch.empty(count)
            self._uniform_view = self._uniform.numpy()
        self._uniform.uniform_()
        return np.log(self._uniform_view)

    def _gaussian(self, means: np.ndarray, deterministic: bool) -> tuple[np.ndarray, ...]:
        noise = np.zeros_like(means) if deterministic else torch.randn(means.shape).numpy()
        log_density = -0.5 * noise * noise - (self._log_std + 0.5 * math.log(2 * math.pi))
        return means + noise * np.exp(self._log_std), log_density.sum(1)


def _view(tensor: Tensor) -> np.ndarray:
    return tensor.detach().numpy()
