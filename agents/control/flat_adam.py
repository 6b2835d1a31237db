"""`Optimizer.step` in NumPy, on moments that lie end to end: ten calls for all the weights."""

import math
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from ppo_gym.agents.control.numpy_mlp import view
from ppo_gym.algorithm.optimizer import BETAS, Optimizer


class FlatAdam:
    """For one update. The optimiser's moments become views of its own, so either can take the next
    step, and a checkpoint finds them where it always does."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer, names = optimizer, list(optimizer.weights)
        weights = [view(weight) for weight in optimizer.weights.values()]
        ends = np.cumsum([weight.size for weight in weights]).tolist()
        spans = [slice(end - x.size, end) for x, end in zip(weights, ends, strict=True)]
        self._flat = np.zeros((4, ends[-1]), np.float32)  # gradient, mean, square, and the step
        self._counts = np.zeros(len(names), np.float32)
        self.gradients: dict[Tensor, np.ndarray] = {}
        self._changes: list[tuple[np.ndarray, np.ndarray, float, float]] = []
        for i, (name, weight, span) in enumerate(zip(names, weights, spans, strict=True)):
            gradient, mean, square, change = self._flat[:, span].reshape(4, *weight.shape)
            moments = mean, square, self._counts[i, ...]
            for new, old in zip(moments, optimizer.moments[name], strict=True):
                new[...] = old.numpy()
            optimizer.moments[name] = tuple(map(torch.from_numpy, moments))
            self.gradients[optimizer.weights[name]] = gradient
            self._changes.append((weight, change, *optimizer.options[name]))

        # A critic may have its own rate, and have had more steps.
        self._alike: list[tuple[int, float, np.ndarray, np.ndarray]] = []
        kinds = [(optimizer.options[name][0], self._counts[i]) for i, name in enumerate(names)]
        for (factor, _), neighbours in groupby(range(len(names)), kinds.__getitem__):
            first, *_, last = 2 * list(neighbours)
            _, mean, _, change = self._flat[:, spans[first].start : spans[last].stop]
            self._alike.append((first, factor, mean, change))

    def step(self, learning_rate: float) -> float:
        """Uses up the gradients, and gives their norm before clipping."""
        optimizer, (beta_1, beta_2) = self._optimizer, BETAS
        gradient, mean, square, scratch = self._flat
        norm = math.sqrt(gradient.dot(gradient))
        if not math.isfinite(norm):
            return norm
        optimizer.steps += 1
        self._counts += 1
        gradient *= (1 - beta_1) * min(1, optimizer.max_grad_norm / (norm + 1e-6))
        mean *= beta_1
        mean += gradient
        gradient *= gradient
        gradient *= (1 - beta_2) / (1 - beta_1) ** 2
        square *= beta_2
        square += gradient
        np.sqrt(square, out=scratch)
        for first, factor, own_mean, change in self._alike:
            count = float(self._counts[first])
            correction = math.sqrt(1 - beta_2**count)
            change += optimizer.epsilon * correction
            np.divide(own_mean, change, out=change)
            change *= factor * learning_rate * correction / (1 - beta_1**count)
        for weight, change, factor, decay in self._changes:
            if decay:
                weight *= 1 - factor * learning_rate * decay
            weight -= change
        return norm
