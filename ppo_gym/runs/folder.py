"""The run folder: JSON and safetensors, so that opening one runs no code. See docs/runs.md."""

import itertools
import re
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from ppo_gym.compute import ranks
from ppo_gym.errors import InputError, brief, excerpt
from ppo_gym.runs import storage
from ppo_gym.runs.checkpoints import Checkpoints
from ppo_gym.runs.paths import LOCK, RUN_FILES, STAGE_RUN, check_free, user_path
from ppo_gym.runs.recorded import FORMAT_VERSION, changes_to_training, read_config

_FINGERPRINTS = {
    "fingerprint": "the rows of its data or eval_data have",
    "model_fingerprint": "the model that it started from has",
    "reward_fingerprints": "its reward model has",
    "training_fingerprint": "its prompts have",
    "held_out_fingerprint": "its held-out prompts have",
    "frozen_weights": "the model that it started from has",
}


class RunFolder:
    def __init__(self, path: Path, config: dict[str, Any]) -> None:
        self.path, self.config = path, config
        self.checkpoints = Checkpoints(path)
        self.reference = path / "reference.safetensors"
        self.is_new = False
        self._lock = FileLock(path / LOCK, blocking=False)

    @classmethod
    def open(cls, run_dir: str | Path) -> "RunFolder":
        """To read."""
        path = user_path(run_dir)
        path = path / STAGE_RUN if (path / STAGE_RUN / "config.json").is_file() else path
        return cls(path, read_config(path))

    @classmethod
    def claim(
        cls, run_dir: str | Path | None, description: dict[str, Any], resume: bool
    ) -> "RunFolder":
        """To write, for rank 0 alone until `close`. None picks a new folder under `runs/`."""
        claimed = []

        def claim() -> tuple[Path, dict[str, Any], bool]:
            claimed.append(folder := cls._claim(run_dir, description, resume))
            return folder.path, folder.config, folder.is_new

        path, config, is_new = ranks.on_rank_zero(claim)
        folder = claimed[0] if claimed else cls(path, config)
        folder.is_new = is_new
        return folder

    @classmethod
    def _claim(
        cls, run_dir: str | Path | None, description: dict[str, Any], resume: bool
    ) -> "RunFolder":
        if resume and run_dir is None:
            raise InputError("Resuming needs the run's folder: set run_dir.")
        try:
            path = _new_path(description) if run_dir is None else user_path(run_dir)
            if not resume:
                check_free(path)
            path.mkdir(parents=True, exist_ok=True)
            folder = cls(path, {"format_version": FORMAT_VERSION, **description})
            folder.lock()
            try:
                folder._record(resume)
            except BaseException:
                folder.close()
                raise
        except OSError as error:
            raise InputError(
                f"Cannot write a run to {run_dir or 'runs'} ({brief(error)}). Free some disk "
                "space, or choose another folder."
            ) from error
        return folder

    def record_changes(self) -> None:
        """Such as a new budget, once it is clear that a resumed run has training left to do."""
        if not self.is_new:
            ranks.on_rank_zero(lambda: storage.write_json(self.config, self.path / "config.json"))

    def lock(self) -> None:
        """The system lets go of the lock when the process dies, so none is ever stale."""
        try:
            self._lock.acquire()
        except Timeout:
            raise InputError(
                f"Another process is training in {self.path}. Wait for it, or stop it."
            ) from None

    def close(self) -> None:
        self._lock.release()

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Around code that builds things from `config`: a missing or odd entry is bad input."""
        try:
            yield
        except (KeyError, TypeError, AttributeError) as error:
            raise InputError(
                f"{self.path / 'config.json'} is damaged ({brief(error)}). Restore it, or train "
                "again."
            ) from error

    def discard(self) -> None:
        """Remove what this run wrote, and the folder if nothing else is in it."""
        self.close()
        for pattern in (*RUN_FILES, LOCK, "reference.safetensors.partial"):
            for path in self.path.glob(pattern):
                shutil.rmtree(path) if path.is_dir() else path.unlink()
        if not self.path.samefile(Path.cwd()):
            with suppress(OSError):
                self.path.rmdir()

    def _record(self, resume: bool) -> None:
        file = self.path / "config.json"
        self.is_new = not (resume and file.exists())
        if self.is_new:
            check_free(self.path)  # again: another run may have come and gone before the lock
            storage.write_json(self.config, file)
        else:
            recorded = read_config(self.path)
            for name, (then, now) in changes_to_training(recorded, self.config).items():
                if (what := _FINGERPRINTS.get(name.rpartition(".")[2])) is not None:
                    raise InputError(
                        f"Since {self.path} was trained, {what} changed. To resume, put the "
                        "original back."
                    )
                raise InputError(
                    f"{self.path} was trained with {name} = {excerpt(then)}, and now it is "
                    f"{excerpt(now)}. To resume, put it back. Only the budget may change."
                )
            self.config |= {name: recorded[name] for name in ("versions", "git_commit")}


def _new_path(description: dict[str, Any]) -> Path:
    name = re.sub(r"[^\w.-]+", "_", (description["env"]["id"] or "run").split("/")[-1])
    stem = f"{name}-seed{description['ppo']['seed']}-{time.strftime('%Y%m%d-%H%M%S')}"
    Path("runs").mkdir(exist_ok=True)
    for attempt in itertools.count(1):
        path = Path("runs", stem if attempt == 1 else f"{stem}-{attempt}")
        try:
            path.mkdir()
        except FileExistsError:
            continue
        break
    return path
