"""TensorBoard events. They go through the journal, so a resumed run has one clean curve."""

import io
import json
import time
from collections.abc import Mapping
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.record_writer import RecordWriter

from ppo_gym.escapes import for_utf8
from ppo_gym.runs.journal import Journal


class Curves:
    def __init__(self, journal: Journal, resumed_at: int | None) -> None:
        self._journal = journal
        self._file = f"events.out.tfevents.{int(time.time())}.{len(journal.sizes):04d}"
        self._write(file_version="brain.Event:2")
        if resumed_at is not None:  # a TensorBoard that is open has already read what was cut off
            self._write(step=resumed_at + 1, session_log=SessionLog(status=SessionLog.START))

    def add_settings(self, settings: Mapping[str, object], run_dir: Path) -> None:
        """For the HParams tab."""
        plain = {
            name: value if isinstance(value, bool | int | float) else _as_text(value)
            for name, value in settings.items()
        }
        self._write(summary=hparams_pb(plain, trial_id=for_utf8(str(run_dir))))

    def add_numbers(self, numbers: Mapping[str, float], step: int) -> None:
        values = [Summary.Value(tag=for_utf8(k), simple_value=v) for k, v in numbers.items()]
        self._write(step=step, summary=Summary(value=values))

    def add_markdown(self, tag: str, markdown: str, step: int) -> None:
        self._write(step=step, summary=text_pb(tag, for_utf8(markdown)))

    def _write(self, **fields: object) -> None:
        record = io.BytesIO()
        RecordWriter(record).write(Event(wall_time=time.time(), **fields).SerializeToString())
        self._journal.append(self._file, record.getvalue())


def _as_text(value: object) -> str:
    return for_utf8(value if isinstance(value, str) else json.dumps(value))
