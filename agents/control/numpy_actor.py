"""Replaces the torch actor while sampling, with the same arithmetic in NumPy."""

import math

import numpy as np
import torch
from torch import Tensor

from ppo_gym.agents.control.distributions import Categorical, Gaussian
from ppo_gym.agents.control.features import Features
from ppo_gym.agents.control.networks import Network
from ppo_gym.agents.control.numpy_mlp import NumpyMLP, view
from ppo_gym.algorithm.normalizers import EPSILON, LARGEST


class NumpyActor:
    """Acts on one Box of numbers, on the CPU.

    It holds views of the weights, so it sees every update. It draws from torch's generator, so a
    seed gives the same actions as in torch.
    """

    def __init__(
        self, features: Features, actor: Network, distribution: Categorical | Gaussian
    ) -> None:
        self._mlp = NumpyMLP(actor.mlp)
        self._moments: tuple[np.ndarray, ...] | None = None
        if (normalizer := features.normalizer) is not None:
            self._moments = view(normalizer.count), view(normalizer.mean), view(normalizer.variance)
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
        actions, log_probs = self._distribution.sample(self._mlp.forward(x.T), deterministic)
        return torch.from_numpy(actions), torch.from_numpy(log_probs)


class _NumpyCategorical:
    def __init__(self, distribution: Categorical) -> None:
        self._start = distribution.start
        self._noise = _Noise()

    def sample(self, logits: np.ndarray, deterministic: bool) -> tuple[np.ndarray, np.ndarray]:
        rows = logits.shape[1]
        log_cumulative = np.logaddexp.accumulate(logits)
        log_total = log_cumulative[-1]
        if deterministic:
            index = logits.argmax(0)
        else:
            tensor, uniform = self._noise.buffer(rows)
            tensor.uniform_()
            index = (log_cumulative >= np.log(uniform) + log_total).argmax(0)
        log_probs = logits[index, np.arange(rows)] - log_total
        if self._start:
            index += self._start
        return index, log_probs


class _NumpyGaussian:
    def __init__(self, distribution: Gaussian) -> None:
        self._shape = distribution.shape
        self._log_std = view(distribution.log_std)
        self._center, self._scale = view(distribution.center), view(distribution.scale)
        self._is_scaled = distribution.is_scaled
        self._constant = distribution.size * 0.5 * math.log(2 * math.pi) + distribution.log_volume
        self._noise = _Noise()

    def sample(self, outputs: np.ndarray, deterministic: bool) -> tuple[np.ndarray, np.ndarray]:
        means, std = outputs.T, np.exp(self._log_std)
        tensor, noise = self._noise.buffer(*means.shape)
        tensor.zero_() if deterministic else tensor.normal_()
        actions = noise * std + means
        if self._is_scaled:
            actions = self._center + self._scale * actions
            noise = ((actions - self._center) / self._scale - means) / std
        log_normalizer = sum(self._log_std.tolist()) + self._constant
        return actions.reshape(-1, *self._shape), -0.5 * np.vecdot(noise, noise) - log_normalizer


class _Noise:
    def __init__(self) -> None:
        self._shape: tuple[int, ...] = ()

    def buffer(self, *shape: int) -> tuple[Tensor, np.ndarray]:
        """Memory for torch to draw into and NumPy to read, reused from step to step."""
        if shape != self._shape:
            tensor = torch.empty(shape)
            self._shape, self._buffer = shape, (tensor, tensor.numpy())
        return self._buffer
