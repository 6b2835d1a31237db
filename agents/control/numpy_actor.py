"""Replaces the torch actor while sampling, with the same arithmetic in NumPy.

For a few rows and a small network, the time goes on the overhead of each call. NumPy's is lower.
"""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from ppo_gym.agents.control.distributions import Categorical, Gaussian
from ppo_gym.agents.control.features import Features
from ppo_gym.agents.control.networks import Network
from ppo_gym.algorithm.normalizers import EPSILON, LARGEST


class NumpyActor:
    """Acts on one Box of numbers, on the CPU.

    It holds views of the weights, so it sees every update. It draws from torch's generator, so a
    seed gives the same actions as in torch.
    """

    def __init__(
        self,
        features: Features,
        actor: Network,
        activation: str,
        distribution: Categorical | Gaussian,
    ) -> None:
        linear = [layer for layer in actor.mlp if isinstance(layer, nn.Linear)]
        layers = [(_view(layer.weight).T, _view(layer.bias)) for layer in linear]
        self._hidden_layers, self._last_layer = layers[:-1], layers[-1]
        self._activation = _ACTIVATIONS[activation]
        self._moments: tuple[np.ndarray, ...] | None = None
        if (normalizer := features.normalizer) is not None:
            self._moments = (
                _view(normalizer.count),
                _view(normalizer.mean),
                _view(normalizer.variance),
            )
            self._clips_at_once = normalizer.clips_at_once
        self._distribution: _NumpyCategorical | _NumpyGaussian
        if isinstance(distribution, Gaussian):
            self._distribution = _NumpyGaussian(distribution)
        else:
            self._distribution = _NumpyCategorical(distribution)

    @np.errstate(all="ignore")  # Torch is silent too. The collector reports what is not finite.
    def __call__(self, obs: Tensor, deterministic: bool) -> tuple[Tensor, Tensor]:
        x = obs.numpy()
        if x.ndim != 2 or x.dtype != np.float32:
            x = x.reshape(len(x), -1).astype(np.float32)
        if self._moments is not None and (self._clips_at_once or self._moments[0]):
            _, mean, variance = self._moments
            x = (x - mean) / np.sqrt(variance + EPSILON)
            x = np.maximum(np.minimum(x, LARGEST), -LARGEST)  # np.clip has more overhead
        for weight, bias in self._hidden_layers:
            x = self._activation(x.dot(weight) + bias)
        weight, bias = self._last_layer
        actions, log_probs = self._distribution.sample(x.dot(weight) + bias, deterministic)
        return torch.from_numpy(actions), torch.from_numpy(log_probs)


class _NumpyCategorical:
    def __init__(self, distribution: Categorical) -> None:
        self._start = distribution.start
        self._uniform = torch.empty(0)  # [rows], reused from step to step
        self._uniform_view = self._uniform.numpy()

    def sample(self, logits: np.ndarray, deterministic: bool) -> tuple[np.ndarray, np.ndarray]:
        log_cumulative = np.logaddexp.accumulate(logits, 1)
        log_total = log_cumulative[:, -1]
        if deterministic:
            index = logits.argmax(1)
        else:
            threshold = self._log_uniform(len(logits)) + log_total
            index = (log_cumulative >= threshold[:, None]).argmax(1)
        log_probs = logits[np.arange(len(index)), index] - log_total
        if self._start:
            index += self._start
        return index, log_probs

    def _log_uniform(self, rows: int) -> np.ndarray:
        if len(self._uniform_view) != rows:
            self._uniform = torch.empty(rows)
            self._uniform_view = self._uniform.numpy()
        self._uniform.uniform_()
        return np.log(self._uniform_view)


class _NumpyGaussian:
    def __init__(self, distribution: Gaussian) -> None:
        self._shape = distribution.shape
        self._log_std = _view(distribution.log_std)
        self._center, self._scale = _view(distribution.center), _view(distribution.scale)
        self._is_scaled, self._log_volume = distribution.is_scaled, distribution.log_volume

    def sample(self, means: np.ndarray, deterministic: bool) -> tuple[np.ndarray, np.ndarray]:
        noise = np.zeros_like(means) if deterministic else torch.randn(means.shape).numpy()
        std = np.exp(self._log_std)
        actions = means + noise * std
        if self._is_scaled:
            actions = self._center + self._scale * actions
            noise = ((actions - self._center) / self._scale - means) / std
        log_density = -0.5 * noise * noise - (self._log_std + 0.5 * math.log(2 * math.pi))
        return actions.reshape(-1, *self._shape), log_density.sum(1) - self._log_volume


def _relu(x: np.ndarray) -> np.ndarray:
    return np.maximum(x, 0)


_ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {"tanh": np.tanh, "relu": _relu}


def _view(tensor: Tensor) -> np.ndarray:
    return tensor.detach().numpy()
