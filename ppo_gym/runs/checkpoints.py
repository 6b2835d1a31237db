"""The checkpoints of a run. Each is a folder, named for its iteration, that is whole or absent."""

import json
import shutil
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from ppo_gym.errors import InputError, InputWarning
from ppo_gym.runs import storage
from ppo_gym.settings import Values

WEIGHTS, OPTIMIZER, STATE = "agent.safetensors", "optimizer.safetensors", "state.json"
_CHECKSUMS = "checksums.json"


@dataclass(frozen=True)
class Checkpoint:
    path: Path

    @property
    def iteration(self) -> int:
        return int(self.path.name)

    def state(self) -> Values:
        return json.loads((self.path / STATE).read_bytes())

    def load(self, file: str, tensors: Mapping[str, Tensor]) -> None:
        storage.read_tensors(tensors, self.path / file)

    def is_whole(self, *files: str) -> bool:
        try:
            checksums = json.loads((self.path / _CHECKSUMS).read_bytes())
            return all(storage.checksum(self.path / name) == checksums[name] for name in files)
        except (OSError, ValueError, KeyError, TypeError, RecursionError):
            return False


class Checkpoints:
    def __init__(self, run_dir: Path) -> None:
        self._run_dir, self._folder = run_dir, run_dir / "checkpoints"

    def all(self) -> list[Checkpoint]:
        """Oldest first."""
        paths = [path for path in self._folder.glob("*") if path.name.isdecimal()]
        return sorted(map(Checkpoint, paths), key=lambda checkpoint: checkpoint.iteration)

    def save(
        self, weights: Mapping[str, Tensor], optimizer: Mapping[str, Tensor], state: Values
    ) -> None:
        partial = self._folder / "partial"
        shutil.rmtree(partial, ignore_errors=True)
        try:
            partial.mkdir(parents=True)
            storage.write_tensors(weights, partial / WEIGHTS)
            storage.write_tensors(optimizer, partial / OPTIMIZER)
            storage.write_json(state, partial / STATE)
            sums = {name: storage.checksum(partial / name) for name in (WEIGHTS, OPTIMIZER, STATE)}
            storage.write_json(sums, partial / _CHECKSUMS)
            storage.publish(partial, self._folder / f"{state['iteration']:08d}")
        finally:
            shutil.rmtree(partial, ignore_errors=True)

    def prune(self, keep: int) -> None:
        """Leave the newest `keep`, and the best."""
        best = self._best()
        for checkpoint in self.all()[:-keep]:
            if checkpoint != best:
                # Renamed first, so that a kill leaves no half of it under its name.
                shutil.rmtree(checkpoint.path.rename(self._folder / "partial"))

    def choose(self, which: str | int, *files: str) -> Checkpoint:
        """The last that has `files` whole, the best by evaluation, or the one of an iteration."""
        checkpoints = self.all()
        if not checkpoints:
            raise InputError(
                f"{self._run_dir} has no checkpoint yet. Wait for its training or, if that was "
                "killed, resume it."
            )
        if which == "last":
            return self._last_whole(*files)
        by_name = {str(checkpoint.iteration): checkpoint for checkpoint in checkpoints}
        by_name |= {"best": best} if (best := self._best()) else {}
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
        for newer in self.all():
            if newer.iteration > chosen.iteration:
                aside = newer.path.with_suffix(".damaged")
                shutil.rmtree(aside, ignore_errors=True)
                newer.path.rename(aside)
        return chosen

    def _last_whole(self, *files: str) -> Checkpoint:
        damaged: list[str] = []
        for checkpoint in reversed(self.all()):
            if checkpoint.is_whole(*files):
                if damaged:
                    message = f"Damaged: {', '.join(damaged)}. Using {checkpoint.path} instead."
                    warnings.warn(message, InputWarning, stacklevel=1)
                return checkpoint
            damaged.append(str(checkpoint.path))
        raise InputError(
            f"Every checkpoint in {self._folder} is damaged. Restore one, or remove that folder "
            "and resume, which starts the run again."
        )

    def _best(self) -> Checkpoint | None:
        scores = {c: c.state()["eval_score"] for c in reversed(self.all()) if c.is_whole(STATE)}
        evaluated = [checkpoint for checkpoint, score in scores.items() if score is not None]
        return max(evaluated, key=scores.__getitem__, default=None)
