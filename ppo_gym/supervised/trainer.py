"""The one supervised loop: shuffled batches, and a step on each."""

import math
import warnings
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from ppo_gym.algorithm.optimizer import Optimizer
from ppo_gym.config.fields import Values
from ppo_gym.config.stages import StageSettings
from ppo_gym.distributed import ranks
from ppo_gym.distributed.sharding import is_dtensor, lockstep
from ppo_gym.errors import InputError, InputWarning
from ppo_gym.supervised.encoding import Example
from ppo_gym.supervised.objectives import Objective, micro_batches

_WARM_UP = 0.05  # of the run
_MOST_SKIPPED = 10  # steps in a row


@dataclass(frozen=True)
class Report:
    """What a callback gets after each optimiser step."""

    iteration: int
    steps: int
    """Rows so far."""
    progress: float
    metrics: dict[str, float]
    """By TensorBoard tag. What a callback adds is logged too."""


class SupervisedTrainer:
    def __init__(
        self,
        objective: Objective,
        settings: StageSettings,
        learning_rate: float,
        training: list[Example],
        held_out: list[Example],
    ) -> None:
        self._objective, self._settings, self._learning_rate = objective, settings, learning_rate
        self._training, self._held_out = training, held_out
        self._total = settings.epochs * math.ceil(len(training) / settings.batch_size)
        self.optimizer = Optimizer(objective.model, settings.max_grad_norm, epsilon=1e-8)
        self.iteration = self.rows = 0
        self.is_sharded = any(map(is_dtensor, self.optimizer.weights.values()))
        self._skipped = 0

    def state_dict(self) -> Values:
        return {"iteration": self.iteration, "steps": self.rows}

    def load_state_dict(self, state: Values) -> None:
        self.iteration, self.rows = state["iteration"], state["steps"]

    @property
    def progress(self) -> float:
        return min(1.0, self.iteration / self._total)

    def iterate(self) -> Iterator[Report]:
        for batch in self._batches():
            metrics = {f"train/{name}": x for name, x in self._step(batch).items()}
            self.iteration, self.rows = self.iteration + 1, self.rows + len(batch)
            yield Report(self.iteration, self.rows, self.progress, metrics)

    @torch.no_grad()
    def evaluate(self) -> dict[str, float]:
        return self._means(self._held_out) if self._held_out else {}

    def _batches(self) -> Iterator[list[Example]]:
        """Those that are still to come. Their order depends on the seed and the epoch alone."""
        examples, size = self._training, self._settings.batch_size
        first_epoch, done = divmod(self.iteration, math.ceil(len(examples) / size))
        for epoch in range(first_epoch, self._settings.epochs):
            order = np.random.default_rng([self._settings.seed, epoch]).permutation(len(examples))
            for start in range(done * size if epoch == first_epoch else 0, len(examples), size):
                yield [examples[i] for i in order[start : start + size]]

    def _step(self, batch: list[Example]) -> dict[str, float]:
        metrics, total = self._means(batch), self._total
        warming = (self.iteration + 1) / math.ceil(_WARM_UP * total)
        rate = self._learning_rate * min(warming, 1 - self.iteration / total)
        norm = self.optimizer.step(rate)
        self._skipped = 0 if math.isfinite(norm) else self._skipped + 1
        if self._skipped == min(_MOST_SKIPPED, total):
            raise InputError(
                "The gradient is not finite, step after step. Lower the learning rate."
            )
        if self._skipped:
            message = "A step was skipped because its gradient is not finite."
            warnings.warn(message, InputWarning, stacklevel=1)
        return metrics | {"learning_rate": rate, "gradient_norm": norm}

    def _means(self, examples: list[Example]) -> dict[str, float]:
        """The mean of each term and, unless gradients are off, the gradient of the mean loss."""
        count = self._objective.count(examples)
        # Rows of like length go together, so that little is padding.
        examples = sorted(examples, key=lambda example: max(len(x.ids) for x in example.sequences))
        own = examples[ranks.rank() :: ranks.world_size()]
        sums: dict[str, float] = defaultdict(float)

        def one_pass(rows: list[Example], weight: float) -> None:
            terms = self._objective.terms(rows)
            if torch.is_grad_enabled():
                (weight * terms["loss"].sum() / count).backward()
            for name, values in terms.items():
                sums[name] += weight * float(values.detach().sum())

        with lockstep(self.is_sharded, partial(one_pass, examples[:1], 0)) as announce_pass:
            for part in micro_batches(own, self._settings):
                announce_pass()
                one_pass(part, 1)
        by_rank = ranks.all_gather(sums)
        return {name: sum(x[name] for x in by_rank) / count for name in by_rank[0]}
