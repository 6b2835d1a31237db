"""The checkpoints of a run. Each is a folder, named for its iteration, that is whole or absent."""

import json
import os
import warnings
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from torch import Tensor

from ppo_gym import writing
from ppo_gym.config.fields import Values
from ppo_gym.errors import InputError, InputWarning
from ppo_gym.runs import own_state, storage
from ppo_gym.runs.migrations import migrated_state
from ppo_gym.runs.paths import JOURNAL_FILES, UNSAVED, matching

WEIGHTS, OPTIMIZER, STATE = "agent.safetensors", "optimizer.safetensors", "state.json"
_CHECKSUMS = "checksums.json"

T = TypeVar("T")


@dataclass(frozen=True)
class Checkpoint:
    path: Path

    @property
    def iteration(self) -> int:
        return int(self.path.name)

    def state(self) -> Values:
        return migrated_state(json.loads((self.path / STATE).read_bytes()), self.path.parents[1])

    def load(self, file: str, tensors: Mapping[str, Tensor]) -> None:
        storage.read_tensors(tensors, self.path / file)

    def is_whole(self, *files: str) -> bool:
        try:
            checksums = json.loads((self.path / _CHECKSUMS).read_bytes())
            if OPTIMIZER in files:  # to resume
                files += tuple(name for name in own_state.FILES if name in checksums)
            return all(storage.checksum(self.path / name) == checksums[name] for name in files)
        except (OSError, ValueError, KeyError, TypeError, RecursionError):
            return False


class Checkpoints:
    def __init__(self, run_dir: Path) -> None:
        self._run_dir, self._folder = run_dir, run_dir / "checkpoints"
        self._newest: deque[Checkpoint] | None = None
        self._older: list[Checkpoint] = []  # out of `_newest`, and kept for being the best
        self._leader: tuple[Checkpoint, float] | None = None

    def all(self) -> list[Checkpoint]:
        """Oldest first."""
        paths = [path for path in self._folder.glob("*") if path.name.isdecimal()]
        return sorted(map(Checkpoint, paths), key=lambda checkpoint: checkpoint.iteration)

    def save(
        self,
        weights: storage.Tensors,
        optimizer: storage.Tensors,
        state: Values,
        of_parts: list[Values] | None = None,
    ) -> None:
        partial, final = self._folder / "partial", self._folder / f"{state['iteration']:08d}"
        writing.remove(partial)
        try:
            partial.mkdir(parents=True)
            storage.write_tensors(weights, partial / WEIGHTS)
            storage.write_tensors(optimizer, partial / OPTIMIZER)
            storage.write_json(state, partial / STATE)
            if of_parts:
                own_state.write(of_parts, partial)
            sums = {file.name: storage.checksum(file) for file in sorted(partial.iterdir())}
            storage.write_json(sums, partial / _CHECKSUMS)
            writing.move(partial, final)
        finally:
            writing.remove(partial)
        writing.remove(self._run_dir / UNSAVED)

    def prune(self, keep: int, newest: int, eval_score: float | None) -> None:
        """After each `save`: leave the newest `keep`, and the best. It reads the folder once."""
        if self._newest is None:
            self._newest, self._leader = deque(self.all()), self._best_and_score()
        else:
            self._newest.append(Checkpoint(self._folder / f"{newest:08d}"))
            if eval_score is not None and (self._leader is None or eval_score >= self._leader[1]):
                self._leader = self._newest[-1], eval_score
        while len(self._newest) > keep:
            self._older.append(self._newest.popleft())
        for checkpoint in list(self._older):
            if self._leader is None or checkpoint != self._leader[0]:
                self._older.remove(checkpoint)
                self._remove(checkpoint)

    def choose(self, which: str | int, *files: str) -> Checkpoint:
        """The last that has `files` whole, the best by evaluation, or the one of an iteration."""
        return self.read(which, lambda checkpoint: checkpoint, *files)

    def read(self, which: str | int, reader: Callable[[Checkpoint], T], *files: str) -> T:
        """Chooses and reads. A run that is training may prune it meanwhile, and has a newer one."""
        while True:
            there = self.all()
            try:
                return reader(self._choose(which, *files))
            except (InputError, OSError):
                if self.all() == there:
                    raise

    def _choose(self, which: str | int, *files: str) -> Checkpoint:
        checkpoints = self.all()
        if not checkpoints:
            self.check_none_lost()
            raise InputError(
                f"{self._run_dir} has no checkpoint yet. Wait for its training or, if that was "
                "killed, resume it."
            )
        if which == "last":
            return self._last_whole(*files)
        by_name = {str(checkpoint.iteration): checkpoint for checkpoint in checkpoints}
        if best := self._best_and_score():
            by_name["best"] = best[0]
        if (chosen := by_name.get(str(which).lstrip("0"))) is None:
            raise InputError(
                f'{self._run_dir} has no checkpoint "{which}". Use last, {", ".join(by_name)}.'
            )
        if not chosen.is_whole(*files):
            raise InputError(f"{chosen.path} is damaged. Choose another checkpoint.")
        return chosen

    def to_resume(self) -> Checkpoint | None:
        """The last whole one. Newer ones are set aside, because training will need their names."""
        if not self.all():
            return None
        chosen = self._last_whole(WEIGHTS, OPTIMIZER, STATE)
        writing.remove(self._run_dir / UNSAVED)  # a kill may have come just after the first save
        for newer in self.all():
            if newer.iteration > chosen.iteration:
                aside = newer.path.with_suffix(".damaged")
                writing.remove(aside)
                writing.rename(newer.path, aside)
        return chosen

    def check_none_lost(self) -> None:
        """A run that never got to a checkpoint may start again. One that has lost them may not."""
        has_curves = bool(matching(self._run_dir, JOURNAL_FILES))
        if has_curves and not self.all() and not (self._run_dir / UNSAVED).exists():
            raise InputError(
                f"{self._run_dir} has curves and no checkpoint, and starting again would replace "
                f"its results. Put {self._folder} back, or train in a new folder."
            )

    def _remove(self, checkpoint: Checkpoint) -> None:
        """Renamed first, so that a kill leaves no half of it under its name."""
        if checkpoint.path.exists():  # its owner may have moved it away meanwhile
            writing.rename(checkpoint.path, self._folder / "partial")
            writing.remove(self._folder / "partial")

    def _last_whole(self, *files: str) -> Checkpoint:
        damaged: list[str] = []
        for checkpoint in reversed(self.all()):
            if checkpoint.is_whole(*files):
                if damaged:
                    message = f"Damaged: {', '.join(damaged)}. Using {checkpoint.path} instead."
                    warnings.warn(message, InputWarning, stacklevel=1)
                return checkpoint
            if not os.path.lexists(checkpoint.path):  # pruned, and not damaged
                return self._last_whole(*files)
            damaged.append(str(checkpoint.path))
        raise InputError(
            f"Every checkpoint in {self._folder} is damaged. Restore one, or train in a new folder."
        )

    def _best_and_score(self) -> tuple[Checkpoint, float] | None:
        """Of equals, the newest."""
        scores = [(c, c.state()["eval_score"]) for c in reversed(self.all()) if c.is_whole(STATE)]
        return max((x for x in scores if x[1] is not None), key=lambda x: x[1], default=None)
