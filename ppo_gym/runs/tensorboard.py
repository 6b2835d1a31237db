"""TensorBoard events. They go through the journal, so a resumed run has one clean curve."""

import io
import json
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from google.protobuf.message import DecodeError
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.record_writer import RecordWriter

from ppo_gym import writing
from ppo_gym.escapes import for_utf8
from ppo_gym.runs.journal import Journal
from ppo_gym.runs.paths import EVENTS, HPARAMS

_VERSION = "brain.Event:2"


class Point(NamedTuple):
    numbers: Mapping[str, float]
    step: int
    time: float


class TensorBoardWriter:
    def __init__(self, journal: Journal, resumed_at: int | None) -> None:
        self._journal = journal
        self._file = f"events.out.tfevents.{int(time.time())}.{len(journal.sizes):04d}"
        self._write(file_version=_VERSION)
        if resumed_at is not None:  # a TensorBoard that is open has already read what was cut off
            self._write(step=resumed_at + 1, session_log=SessionLog(status=SessionLog.START))

    def add_numbers(self, numbers: Mapping[str, float], step: int) -> None:
        values = [Summary.Value(tag=for_utf8(k), simple_value=v) for k, v in numbers.items()]
        self._write(step=step, summary=Summary(value=values))

    def add_markdown(self, tag: str, markdown: str, step: int) -> None:
        self._write(step=step, summary=text_pb(tag, for_utf8(markdown)))

    def _write(self, **fields: object) -> None:
        self._journal.append(self._file, _record(**fields))


def write_hparams(settings: Mapping[str, object], run_dir: Path) -> None:
    """TensorBoard shows the first settings that it finds in a run. So they have a file that sorts
    first, and that a resume replaces."""
    plain = {
        name: value if isinstance(value, bool | int | float) else _as_text(value)
        for name, value in settings.items()
    }
    summary = hparams_pb(plain, trial_id=for_utf8(str(run_dir)))
    records = _record(file_version=_VERSION) + _record(summary=summary)
    writing.write_bytes(records, run_dir / HPARAMS)


def read_points(run_dir: Path) -> Iterator[Point]:
    for event in read_events(run_dir):
        values = [x for x in event.summary.value if x.HasField("simple_value")]
        if values:
            yield Point({x.tag: x.simple_value for x in values}, event.step, event.wall_time)


def read_events(run_dir: Path) -> Iterator[Event]:
    """A file that a kill cut short gives what it has."""
    for file in sorted(run_dir.glob(EVENTS)):
        with suppress(DecodeError):
            yield from LegacyEventFileLoader(str(file.absolute())).Load()


def _record(**fields: object) -> bytes:
    record = io.BytesIO()
    RecordWriter(record).write(Event(wall_time=time.time(), **fields).SerializeToString())
    return record.getvalue()


def _as_text(value: object) -> str:
    return for_utf8(value if isinstance(value, str) else json.dumps(value))
