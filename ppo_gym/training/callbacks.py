"""Training is a loop plus callbacks. These serve PPO and the supervised stages alike."""

import time
from collections.abc import Callable, Iterable, Sequence
from typing import Generic, Protocol, TypeVar

import numpy as np
import torch

from ppo_gym.distributed import ranks
from ppo_gym.errors import InputError, RankError, excerpt
from ppo_gym.training.runner import Session

_LONGEST_UNSAVED = 600  # seconds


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


def run_loop(session: Session, reports: Iterable[R], callbacks: Sequence[Callback[R]]) -> None:
    """All callbacks see the last report, even after one of them has asked to stop."""
    for report in reports:
        session.is_ending = report.progress >= 1
        for callback in callbacks:
            if callback(report) is True:
                session.is_ending = True
        if session.is_ending:
            break


class Schedule:
    """Due at the end, and `every` iterations or else as each of `parts` of the budget is spent."""

    def __init__(self, every: int | None, parts: int, progress: float) -> None:
        self._every, self._parts, self._progress = every, parts, progress

    def is_due(self, report: Status) -> bool:
        before, self._progress = self._progress, report.progress
        if report.progress >= 1:
            return True
        if self._every:
            return report.iteration % self._every == 0
        return int(report.progress * self._parts) > int(before * self._parts)


class LogMetrics:
    """Writes the report's metrics to TensorBoard and the other loggers."""

    def __init__(self, session: Session) -> None:
        self._session = session

    def __call__(self, report: Status) -> None:
        self._session.log(report.metrics, report.steps)


class UserCallbacks(Generic[R]):
    """Calls a script's callbacks, logs what they add to the metrics, and joins their wishes."""

    def __init__(self, session: Session, callbacks: Sequence[Callback[R]]) -> None:
        self._session, self._callbacks = session, callbacks

    def __call__(self, report: R) -> bool:
        stop, failure = False, None
        try:
            stop = self._call_each(report)
        except Exception as error:  # the other ranks must hear of it, because saving takes all
            failure = error
        outcomes = ranks.all_gather((bool(self._callbacks), stop, failure is not None))
        any_called, any_stop, any_failed = map(any, zip(*outcomes, strict=True))
        if any_failed:
            self._session.interrupts.stopped_together = True
            raise failure or RankError("A callback has raised an error on another rank.")
        if any_called:
            self._session.mark()
        return any_stop

    def _call_each(self, report: R) -> bool:
        before = dict(report.metrics)
        # Only a truth value stops a run: a lambda gives back whatever its last call did.
        stop = [_is_true(callback(report)) for callback in self._callbacks]
        added = {
            str(tag): _as_metric(tag, value)
            for tag, value in report.metrics.items()
            if before.get(tag) is not value
        }
        if added:
            self._session.log(added, report.steps)
        return any(stop)


class SaveCheckpoints:
    """On a schedule, after each evaluation, and at the end."""

    def __init__(self, session: Session, parts: int, progress: float) -> None:
        self._session = session
        self._schedule = Schedule(session.options.checkpoint_every, parts, progress)

    def __call__(self, report: Status) -> None:
        session = self._session
        is_late = time.monotonic() - session.saved_at > _LONGEST_UNSAVED
        is_overdue = any(ranks.all_gather(is_late and session.options.checkpoint_every is None))
        is_due = self._schedule.is_due(report)
        if is_due or is_overdue or session.is_evaluated or session.is_ending:
            session.save()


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
