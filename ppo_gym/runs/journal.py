"""The files that a run appends to. A checkpoint notes their sizes, and resuming cuts them back."""

import os
from pathlib import Path
from typing import BinaryIO

from ppo_gym.compute import ranks
from ppo_gym.runs.paths import JOURNAL_FILES


class Journal:
    """Every rank reads, and rank 0 alone writes."""

    def __init__(self, run_dir: Path) -> None:
        self._run_dir, self._writes = run_dir, ranks.rank() == 0
        self._open: dict[str, BinaryIO] = {}
        self.sizes: dict[str, int] = {}

    def append(self, name: str, data: bytes) -> None:
        if not self._writes:
            return
        if name not in self._open:
            self._open[name] = (self._run_dir / name).open("ab")
        self._open[name].write(data)
        self._open[name].flush()
        self.sizes[name] = self.sizes.get(name, 0) + len(data)

    def read(self, name: str) -> bytes:
        path = self._run_dir / name
        return path.read_bytes() if path.exists() else b""

    def rewind(self, sizes: dict[str, int]) -> None:
        """Drop what was written after a checkpoint: training is about to write it again."""
        for pattern in JOURNAL_FILES:
            for path in self._run_dir.glob(pattern):
                if path.name in sizes:
                    self.sizes[path.name] = min(sizes[path.name], path.stat().st_size)
                    os.truncate(path, self.sizes[path.name])
                else:
                    path.unlink()

    def sync(self) -> None:
        for file in self._open.values():
            os.fsync(file.fileno())

    def close(self) -> None:
        for file in self._open.values():
            try:
                file.close()
            except OSError:  # a full disk, which the write that failed has reported
                continue
