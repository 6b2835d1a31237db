"""The one supervised loop: shuffled batches, a step on each, and PPO's run folder around it."""

import math
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing

import numpy as np
import torch

from ppo_gym.compute.optimizer import Optimizer
from ppo_gym.errors import InputError, InputWarning
from ppo_gym.runs.curves import Curves
from ppo_gym.runs.recorded import short_settings
from ppo_gym.supervised.encoding import Example
from ppo_gym.supervised.objectives import Objective
from ppo_gym.supervised.settings import StageSettings
from ppo_gym.training.console import ProgressBar
from ppo_gym.training.session import Session

_WARM_UP = 0.05  # of the run
_MOST_SKIPPED = 10  # steps in a row


class Loop:
    def __init__(self, objective: Objective, settings: StageSettings, learning_rate: float) -> None:
        self._objective, self._settings, self._learning_rate = objective, settings, learning_rate
        self.optimizer = Optimizer(objective.model, settings.max_grad_norm, epsilon=1e-8)
        self.iteration = self.rows = 0
        self._skipped = 0

    def train(
        self, session: Session, training: list[Example], held_out: list[Example]
    ) -> dict[str, float]:
        """To the end, from the session's checkpoint if it has one. Gives the held-out metrics."""
        settings, state = self._settings, session.restore()
        curves = Curves(session.journal, state["steps"] if state else None)
        if state:
            self.iteration, self.rows = state["iteration"], state["steps"]
        else:
            curves.add_settings(short_settings(session.folder.config), session.folder.path)
        total = settings.epochs * math.ceil(len(training) / settings.batch_size)
        if self.iteration < total:
            session.folder.record_changes()
        with closing(ProgressBar(settings.quiet, min(1.0, self.iteration / total))) as bar:
            for batch in self._batches(training):
                metrics = self._step(batch, total)
                self.iteration, self.rows = self.iteration + 1, self.rows + len(batch)
                curves.add_numbers({f"train/{k}": v for k, v in metrics.items()}, self.rows)
                bar.move(self.iteration / total, f"{self.rows:,} rows, loss {metrics['loss']:.3f}")
                score, every = None, settings.eval_every
                if held_out and every and self.iteration % every == 0 and self.iteration < total:
                    score = -self._evaluate(held_out, curves)["loss"]
                session.mark({"iteration": self.iteration, "steps": self.rows}, score)
                session.save_if_due((self.iteration - 1) / total, self.iteration / total, parts=4)
        self._objective.finish(training)
        return self._evaluate(held_out, curves) if held_out else {}

    def _batches(self, examples: list[Example]) -> Iterator[list[Example]]:
        """Those that are still to come. Their order depends on the seed and the epoch alone."""
        size = self._settings.batch_size
        first_epoch, done = divmod(self.iteration, math.ceil(len(examples) / size))
        for epoch in range(first_epoch, self._settings.epochs):
            order = np.random.default_rng([self._settings.seed, epoch]).permutation(len(examples))
            for start in range(done * size if epoch == first_epoch else 0, len(examples), size):
                yield [examples[i] for i in order[start : start + size]]

    def _step(self, batch: list[Example], total: int) -> dict[str, float]:
        metrics = self._means(batch)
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

    @torch.no_grad()
    def _evaluate(self, examples: list[Example], curves: Curves) -> dict[str, float]:
        metrics = self._means(examples)
        curves.add_numbers({f"eval/{name}": value for name, value in metrics.items()}, self.rows)
        return metrics

    def _means(self, examples: list[Example]) -> dict[str, float]:
        """The mean of each term and, unless gradients are off, the gradient of the mean loss."""
        count, size = self._objective.count(examples), self._settings.micro_batch_size
        # Rows of like length go together, so that little is padding.
        examples = sorted(examples, key=lambda example: max(len(x.ids) for x in example))
        sums: dict[str, float] = defaultdict(float)
        for start in range(0, len(examples), size):
            terms = self._objective.terms(examples[start : start + size])
            if torch.is_grad_enabled():
                (terms["loss"].sum() / count).backward()
            for name, values in terms.items():
                sums[name] += float(values.detach().sum())
        return {name: value / count for name, value in sums.items()}
