"""Sends the curves to more places than TensorBoard. One that fails warns, and training goes on."""

import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol

from ppo_gym.config.fields import Values
from ppo_gym.config.runner import LoggerName
from ppo_gym.errors import InputWarning, brief
from ppo_gym.runs.metrics_csv import MetricsCSV
from ppo_gym.runs.paths import METRICS
from ppo_gym.secrets import hidden
from ppo_gym.training.trackers import Tracker


class Logger(Protocol):
    def write(self, numbers: Mapping[str, float], step: int) -> None:
        """It may be called several times for one step."""

    def close(self, succeeded: bool) -> None: ...


class Loggers:
    def __init__(self, names: Iterable[LoggerName], run_dir: Path) -> None:
        self._names, self._run_dir = dict.fromkeys(names), run_dir
        self._open: dict[str, Logger] = {}

    def open_csv(self, resumed_at: int | None) -> None:
        if "csv" in self._names:
            with self._guarded("csv"):
                self._open["csv"] = MetricsCSV(self._run_dir / METRICS, resumed_at)

    def open_trackers(self, settings: Values) -> None:
        """They also get what was logged before."""
        for name in self._names:
            if name != "csv":
                with self._guarded(name):
                    self._open[name] = Tracker(name, self._run_dir, settings)

    def write(self, numbers: Mapping[str, float], step: int) -> None:
        for name, logger in list(self._open.items()):
            with self._guarded(name):
                logger.write(numbers, step)

    def close(self, succeeded: bool) -> None:
        while self._open:
            name, logger = self._open.popitem()
            with self._guarded(name):
                logger.close(succeeded)

    @contextmanager
    def _guarded(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # each client has its own ways to fail
            self._open.pop(name, None)
            advice = "TensorBoard has all the curves."
            if isinstance(error, ImportError):
                advice = f"Install it: pip install {name}"
            message = (
                f"Logging to {name} has stopped for {self._run_dir} ({brief(error)}). {advice}"
            )
            warnings.warn(hidden(message), InputWarning, stacklevel=1)
