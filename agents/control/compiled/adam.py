"""`Optimizer.step` in one compiled call, on the optimiser's own moments."""

import math
from dataclasses import dataclass

from torch import Tensor

from ppo_gym.agents.control.compiled.jit import Float, Floats, Int, Record, Vectors, kernel, vectors
from ppo_gym.agents.control.compiled.tracing import (
    LANES,
    VECTOR,
    Variable,
    at_most,
    expm1,
    loop,
    sqrt,
    total,
    when,
)
from ppo_gym.algorithm.optimizer import BETAS, Optimizer


@dataclass(eq=False)
class _Weight(Record):
    size: Int
    values: Floats
    gradient: Floats
    mean: Floats
    square: Floats
    steps: Floats  # a critic may have had more
    rate_factor: Float
    decay: Float


@dataclass(eq=False)
class _State(Record):
    weights: list[_Weight]
    count: Int
    gradients: Vectors  # all of them
    length: Int
    norm: Floats
    max_norm: Float
    epsilon: Float


class CompiledAdam:
    """For one update. `gradients` are zero after each step, and others add to them."""

    def __init__(self, optimizer: Optimizer) -> None:
        # Each has its own vectors, so that two threads never write to one cache line.
        lengths = [math.ceil(weight.numel() / LANES) for weight in optimizer.weights.values()]
        flat, weights = vectors(sum(lengths)), []
        self.gradients: dict[Tensor, Tensor] = {}
        for (name, x), own in zip(optimizer.weights.items(), flat.split(lengths), strict=True):
            self.gradients[x] = own
            (mean, square, steps), (factor, decay) = (
                optimizer.moments[name],
                optimizer.options[name],
            )
            weights.append(_Weight(x.numel(), x, own, mean, square, steps, factor, decay))
        self._optimizer, self._norm = optimizer, flat.new_zeros(())
        limits = optimizer.max_grad_norm, optimizer.epsilon
        self._state = _State(weights, len(weights), flat, len(flat), self._norm, *limits)

    def step(self, learning_rate: float) -> float:
        """Uses up the gradients, and gives their norm before clipping."""
        self._optimizer.steps += 1  # first, since a signal may come as the kernel returns
        _step(self._state, learning_rate)
        norm = self._norm.item()
        self._optimizer.steps -= not math.isfinite(norm)
        return norm


@kernel
def _step(state: _State, learning_rate: Float) -> None:
    squares = Variable(VECTOR)
    for i in loop(state.length):
        squares += state.gradients[i] * state.gradients[i]
    state.norm[0] = norm = sqrt(total(squares))
    clipping = at_most(state.max_norm / (norm + 1e-6), 1)
    with when(norm < math.inf):
        for index in loop(state.count):
            x = state.weights[index]
            x.steps[0] += 1
            unbias_1, unbias_2 = (-1 / expm1(x.steps[0] * math.log(beta)) for beta in BETAS)
            rate = x.rate_factor * learning_rate
            for i in loop(x.size):
                gradient = x.gradient[i] * clipping
                x.mean[i] = mean = BETAS[0] * x.mean[i] + (1 - BETAS[0]) * gradient
                x.square[i] = square = BETAS[1] * x.square[i] + (1 - BETAS[1]) * gradient * gradient
                change = mean * unbias_1 / (sqrt(square * unbias_2) + state.epsilon)
                x.values[i] = x.values[i] * (1 - rate * x.decay) - rate * change
    for i in loop(state.length):
        state.gradients[i] = 0
