"""The two kinds of callback: a script's plain functions, and the runner's own, which keep state."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

import numpy as np
import torch

from ppo_gym.config.fields import Values
from ppo_gym.errors import InputError, excerpt


class Status(Protocol):
    """What every loop reports after an iteration."""

    @property
    def iteration(self) -> int: ...
    @property
    def steps(self) -> int: ...
    @property
    def progress(self) -> float: ...
    @property
    def metrics(self) -> dict[str, float]: ...


R = TypeVar("R", bound=Status)

Callback = Callable[[R], object]
"""Gets each iteration's report, and returns True to save and stop."""


class RunnerCallback:
    """What a trainer's run does besides training. `Runner.run` shows when each method is called."""

    def on_start(self) -> None:
        """A new run begins. A resumed one calls `load_state_dict` in its place."""

    def on_iteration(self, report: Any) -> bool | None:
        """It may add to the report's metrics, which are logged next. True stops the run."""
        return None

    def on_marked(self, report: Any) -> None:
        """For slow work, such as an evaluation: from here on, an error loses no training."""

    def on_end(self, report: Any) -> None:
        """The last iteration is over, and is about to be saved."""

    def state_dict(self) -> Values:
        """Its entries in a checkpoint's `state.json`."""
        return {}

    def load_state_dict(self, state: Values) -> None:
        """`state` has the entries of the trainer and of all callbacks."""


def call_each(callbacks: Sequence[Callback[R]], report: R) -> tuple[bool, dict[str, float]]:
    """Whether one of a script's callbacks asks to stop, and the metrics that they have added."""
    before = dict(report.metrics)
    # Only a truth value stops a run: a lambda gives back whatever its last call did.
    stop = [_is_true(callback(report)) for callback in callbacks]
    added = {tag: value for tag, value in report.metrics.items() if before.get(tag) is not value}
    return any(stop), {str(tag): _as_metric(tag, value) for tag, value in added.items()}


def checked_callbacks(callbacks: Sequence[Callback[R]]) -> list[Callback[R]]:
    """Refuse now what would fail only after the first iteration."""
    if not isinstance(callbacks, list | tuple) or not all(map(callable, callbacks)):
        raise InputError(
            f"callbacks must be a list of functions of the report, not {excerpt(callbacks)}."
        )
    return list(callbacks)


def _is_true(result: object) -> bool:
    if isinstance(result, np.generic | torch.Tensor) and result.ndim == 0:
        result = result.item()
    return result is True


def _as_metric(tag: str, value: float) -> float:
    try:
        return float(value)
    except (TypeError, ValueError, RuntimeError):
        raise InputError(
            f'A callback set the metric "{tag}" to {excerpt(value)}. Give it one number.'
        ) from None
