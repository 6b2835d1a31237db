"""`distributions.Categorical` and `distributions.Gaussian`, on a tile of an actor's outputs.

`rows` is each lane's row of the actions, and `d_x` is the loss's derivative by x.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor

from ppo_gym.agents.control.compiled.jit import Float, Floats, Int, Ints, Record, vectors
from ppo_gym.agents.control.compiled.network import log_softmax
from ppo_gym.agents.control.compiled.tracing import (
    INDICES,
    VECTOR,
    Variable,
    at_most,
    exp,
    loop,
    total,
    where,
)
from ppo_gym.agents.control.distributions import Categorical, Gaussian


@dataclass(eq=False)
class CategoricalHead(Record):
    size: Int
    start: Int

    Actions: ClassVar = Ints

    def sample(self, logits: Any, uniform: Any, is_greedy: Any, actions: Any, rows: Any) -> Any:
        """Writes the actions, and gives their log-probs."""
        log_softmax(logits, self.size)
        odds, top, likeliest = Variable(VECTOR), Variable(VECTOR, logits[0]), Variable(INDICES)
        for i in loop(self.size):
            odds += exp(logits[i])
            likeliest.set(where(logits[i] > top, i, likeliest))
            top.set(where(logits[i] > top, logits[i], top))
        draw = odds * at_most(uniform[rows], 1 - 2**-23)
        cumulative, drawn = Variable(VECTOR), Variable(INDICES)
        for i in loop(self.size - 1):
            cumulative += exp(logits[i])
            drawn += where(cumulative <= draw, 1, 0)
        index, log_prob = where(is_greedy, likeliest, drawn), Variable(VECTOR)
        for i in loop(self.size):
            log_prob += where(index.equals(i), logits[i], 0)
        actions[rows] = index + self.start
        return log_prob

    def score(self, logits: Any, actions: Any, rows: Any) -> tuple[Any, Any, Any]:
        """The log-probs, the entropies, and the function that differentiates them."""
        log_softmax(logits, self.size)
        index, log_prob, entropy = actions[rows] - self.start, Variable(VECTOR), Variable(VECTOR)
        for i in loop(self.size):
            log_prob += where(index.equals(i), logits[i], 0)
            entropy += -exp(logits[i]) * logits[i]

        def backward(d_log_prob: Any, d_entropy: Any, d_logits: Any) -> None:
            for i in loop(self.size):
                p, is_taken = exp(logits[i]), where(index.equals(i), 1.0, 0.0)
                d_logits[i] = d_log_prob * (is_taken - p) - d_entropy * p * (logits[i] + entropy)

        return log_prob, entropy, backward


@dataclass(eq=False)
class GaussianHead(Record):
    size: Int
    log_std: Floats
    d_log_std: Floats
    center: Floats
    scale: Floats
    constant: Float  # of the log of the density's normaliser

    Actions: ClassVar = Floats

    def sample(self, means: Any, normal: Any, is_greedy: Any, actions: Any, rows: Any) -> Any:
        for i in loop(self.size):
            noise = where(is_greedy, 0, normal[rows * self.size + i])
            action = means[i] + noise * exp(self.log_std[i])
            actions[rows * self.size + i] = self.center[i] + self.scale[i] * action
        return self.score(means, actions, rows)[0]  # so that it rounds as the update will

    def score(self, means: Any, actions: Any, rows: Any) -> tuple[Any, Any, Any]:
        log_normalizer, squares = Variable(VECTOR, self.constant), Variable(VECTOR)
        noises = means  # which are needed no longer
        for i in loop(self.size):
            action = (actions[rows * self.size + i] - self.center[i]) / self.scale[i]
            noises[i] = (action - means[i]) * exp(-self.log_std[i])
            squares += noises[i] * noises[i]
            log_normalizer += self.log_std[i]

        def backward(d_log_prob: Any, d_entropy: Any, d_means: Any) -> None:
            for i in loop(self.size):
                d_means[i] = d_log_prob * noises[i] * exp(-self.log_std[i])
                self.d_log_std[i] += total(d_log_prob * (noises[i] * noises[i] - 1) + d_entropy)

        return -0.5 * squares - log_normalizer, log_normalizer + 0.5 * self.size, backward


Head = CategoricalHead | GaussianHead


def head_of(
    distribution: Categorical | Gaussian, gradients: Mapping[Tensor, Tensor] | None = None
) -> Head:
    if isinstance(distribution, Categorical):
        return CategoricalHead(distribution.size, distribution.start)
    size, log_std = distribution.size, distribution.log_std
    d_log_std = gradients[log_std] if gradients else vectors(0)
    constant = 0.5 * size * math.log(2 * math.pi) + distribution.log_volume
    return GaussianHead(size, log_std, d_log_std, distribution.center, distribution.scale, constant)
