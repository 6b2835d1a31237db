"""The files that a run appends to. A checkpoint notes their sizes, and resuming cuts them back."""

import itertools
import os
import shutil
from fnmatch import fnmatch
from pathlib import Path
from typing import BinaryIO
from zipfile import ZIP_DEFLATED, ZipFile

from ppo_gym import writing
from ppo_gym.distributed import ranks
from ppo_gym.runs.paths import ACTIONS, JOURNAL_FILES, SUPERSEDED, matching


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
            self._open[name] = writing.open_in_place(self._run_dir / name, "ab")
        self._open[name].write(data)
        self._open[name].flush()
        self.sizes[name] = self.sizes.get(name, 0) + len(data)

    def read(self, name: str) -> bytes:
        path = self._run_dir / name
        return path.read_bytes() if path.exists() else b""

    def rewind(self, sizes: dict[str, int]) -> None:
        """Set aside what was written after a checkpoint: training is about to write it again."""
        files = matching(self._run_dir, JOURNAL_FILES)
        kept = {path: min(sizes.get(path.name, 0), path.stat().st_size) for path in files}
        self._keep_tails(kept)
        for path, size in kept.items():
            if path.name not in sizes:
                writing.remove(path)
                continue
            self.sizes[path.name] = size
            with writing.open_in_place(path, "rb+") as file:
                file.truncate(size)

    def sync(self) -> None:
        for file in self._open.values():
            os.fsync(file.fileno())

    def close(self) -> None:
        for file in self._open.values():
            try:
                file.close()
            except OSError:  # a full disk, which the write that failed has reported
                continue

    def _keep_tails(self, starts: dict[Path, int]) -> None:
        """In an archive, where TensorBoard does not take them for a second run."""
        results = [path for path in starts if not fnmatch(path.name, ACTIONS.format(rank="*"))]
        longer = [path for path in results if path.stat().st_size > starts[path]]
        if not longer:
            return
        names = (self._run_dir / SUPERSEDED.format(number=n) for n in itertools.count(1))
        free = next(path for path in names if not os.path.lexists(path))
        with writing.replacing(free) as partial, ZipFile(partial, "x", ZIP_DEFLATED) as archive:
            for path in longer:
                with (
                    path.open("rb") as file,
                    archive.open(path.name, "w", force_zip64=True) as tail,
                ):
                    file.seek(starts[path])
                    shutil.copyfileobj(file, tail)
