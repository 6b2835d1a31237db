"""Sends the curves to more places than TensorBoard. One that fails warns, and training goes on."""

import csv
import io
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol

from ppo_gym import writing
from ppo_gym.config.fields import Values
from ppo_gym.config.runner import LoggerName
from ppo_gym.errors import InputWarning, brief
from ppo_gym.escapes import for_spreadsheet
from ppo_gym.runs.paths import METRICS
from ppo_gym.secrets import hidden
from ppo_gym.training.trackers import Tracker

Row = dict[str, object]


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


class MetricsCSV:
    """The file is whole after every write. A new tag has it written again, with a wider header."""

    def __init__(self, path: Path, resumed_at: int | None) -> None:
        self._path = path
        self._columns = ["step"]
        self._row: Row = {}  # the last, which more numbers may still join
        self._row_start = 0
        rows = []
        if resumed_at is not None and path.exists():
            rows = [row for row in self._read() if int(str(row["step"])) <= resumed_at]
        if rows:
            self._columns = list(rows[0])
        self._rewrite(rows)

    def write(self, numbers: Mapping[str, float], step: int) -> None:
        cells = {for_spreadsheet(tag): value for tag, value in numbers.items()}
        if new := [tag for tag in cells if tag not in self._columns]:
            self._columns += new
            self._rewrite(self._read())
        if self._row.get("step") != str(step):
            self._row, self._row_start = {"step": str(step)}, self._path.stat().st_size
        self._row |= cells | {"step": str(step)}
        with writing.open_in_place(self._path, "rb+") as file:
            file.seek(self._row_start)
            file.write(self._encoded([self._row]))
            file.truncate()

    def close(self, succeeded: bool) -> None:
        """No file stays open between writes."""

    def _read(self) -> list[Row]:
        text = self._path.read_bytes().decode(errors="replace")
        whole_lines = text[: text.rfind("\n") + 1]  # a kill may have cut the last
        return [dict(row) for row in csv.DictReader(io.StringIO(whole_lines, newline=""))]

    def _rewrite(self, rows: list[Row]) -> None:
        header: Row = {name: name for name in self._columns}
        before_last = self._encoded([header, *rows[:-1]])
        writing.write_bytes(before_last + self._encoded(rows[-1:]), self._path)
        self._row, self._row_start = rows[-1] if rows else {}, len(before_last)

    def _encoded(self, rows: Iterable[Row]) -> bytes:
        text = io.StringIO()
        csv.DictWriter(text, self._columns).writerows(rows)
        return text.getvalue().encode(errors="replace")
