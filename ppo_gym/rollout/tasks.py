"""The weights of a mix of tasks, and which task an episode gets."""

import math
from bisect import bisect_right
from collections.abc import Mapping
from itertools import accumulate
from numbers import Real

import numpy as np

from ppo_gym.config.fields import Values
from ppo_gym.errors import InputError, excerpt

_GOLDEN = (math.sqrt(5) - 1) / 2
_FIRST_HELD_OUT = 2**31


class TaskWeights(dict[str, float]):
    """By task. A callback may change them, and they count from the next episode on.

    A run by steps resumes by playing its actions again from its reset. So this keeps the weights
    that each step since then had.
    """

    def __init__(self, weights: Mapping[str, float], is_held_out: bool = False) -> None:
        super().__init__(weights)
        self._names, self._is_held_out = list(weights), is_held_out
        self._seed: object = None
        self._step = self._known_steps = 0
        self._changes: list[list] = [[0, self._checked()]]  # each with its first step

    def on_reset(self, seed: object) -> None:
        if seed is None or seed != self._seed:
            self._seed, self._known_steps, self._changes = seed, 0, [[0, self._checked()]]
        self._step = 0

    def on_step(self) -> None:
        self._step += 1
        if self._step > self._known_steps:
            self._known_steps = self._step
            if list(self.values()) != self._changes[-1][1]:
                self._changes.append([self._step, self._checked()])

    def choose(self, seed: int | None, rng: np.random.Generator) -> tuple[str, int]:
        """A task, and the seed for it. Equal seeds get the same, so a group never mixes tasks."""
        if seed is not None and self._is_held_out:  # they take turns, and each goes through its own
            number = (seed - _FIRST_HELD_OUT) // len(self)
            return self._names[seed % len(self)], _FIRST_HELD_OUT + number
        weights = self._changes[bisect_right(self._changes, self._step, key=lambda x: x[0]) - 1][1]
        # Consecutive seeds fall evenly, so that each rollout has the shares that were asked for.
        point = (rng.random() if seed is None else seed * _GOLDEN % 1) * sum(weights)
        name = self._names[bisect_right(list(accumulate(weights)), point)]
        return name, int(rng.integers(2**30)) if seed is None else seed

    def for_held_out(self) -> "TaskWeights":
        return TaskWeights(dict.fromkeys(self._names, 1.0), is_held_out=True)

    def state_dict(self) -> Values:
        return {
            "weights": self._checked(),
            "seed": self._seed,
            "steps": self._known_steps,
            "changes": list(self._changes),
        }

    def load_state_dict(self, state: Values) -> None:
        self.update(zip(self._names, state["weights"], strict=True))
        self._seed, self._known_steps, self._changes = (
            state["seed"],
            state["steps"],
            state["changes"],
        )

    def _checked(self) -> list[float]:
        weights = list(self.values())
        are_numbers = all(isinstance(x, Real) and 0 <= float(x) < math.inf for x in weights)
        if list(self) != self._names or not (are_numbers and any(weights)):
            raise InputError(
                f"The weights of the tasks are {excerpt(dict(self))}. Give each of "
                f"{', '.join(self._names)} a number of at least 0, and one of them more."
            )
        return list(map(float, weights))


class HasTaskWeights:
    """For a mix, so that assigning a dict to its weights changes them in place."""

    _weights: TaskWeights

    @property
    def task_weights(self) -> TaskWeights:
        return self._weights

    @task_weights.setter
    def task_weights(self, weights: Mapping[str, float]) -> None:
        self._weights.update(weights)
