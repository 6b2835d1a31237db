"""The run folder: JSON and safetensors, so that opening one runs no code. See docs/api.md."""

import itertools
import os
import re
import time
import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from filelock import FileLock, Timeout
from torch import Tensor

from ppo_gym import writing
from ppo_gym.config.ppo import PPOConfig
from ppo_gym.config.spec import RunSpec
from ppo_gym.distributed import ranks
from ppo_gym.errors import InputError, InputWarning, brief, excerpt
from ppo_gym.runs import inputs, storage
from ppo_gym.runs.checkpoints import STATE, Checkpoint, Checkpoints
from ppo_gym.runs.differences import Difference, differences, short_settings, what_changed
from ppo_gym.runs.paths import (
    LOCK,
    REFERENCE,
    RUN_FILES,
    START,
    UNSAVED,
    WRITTEN_IN_PLACE,
    check_free,
    matching,
)
from ppo_gym.runs.record import Record, read_record, run_path
from ppo_gym.runs.script_parts import after_resume
from ppo_gym.writing import user_path


class RunFolder:
    def __init__(self, path: Path, record: Record) -> None:
        self.path, self.record = path, record
        self.checkpoints = Checkpoints(path)
        self.is_new = False
        self._changes: list[Difference] = []  # of this resume, until they are recorded
        self._lock = FileLock(path / LOCK, blocking=False)

    @classmethod
    def open(cls, run_dir: str | os.PathLike) -> "RunFolder":
        """To read."""
        path = run_path(run_dir)
        return cls(path, read_record(path))

    @classmethod
    def claim(
        cls, run_dir: str | Path | None, record: Record, resume: bool, allow_changes: bool
    ) -> "RunFolder":
        """To write, for rank 0 alone until `close`. None picks a new folder under `runs/`."""
        if resume and run_dir is None:
            raise InputError("Resuming needs the run's folder: set run_dir.")
        claimed = []

        def claim() -> tuple[Path, bool, list[Difference]]:
            claimed.append(folder := cls._claim(run_dir, record, resume, allow_changes))
            return folder.path, folder.is_new, folder._changes

        path, is_new, changes = ranks.on_rank_zero(claim)
        folder = claimed[0] if claimed else cls(path, record)
        folder.is_new, folder._changes = is_new, changes
        return folder

    @classmethod
    def _claim(
        cls, run_dir: str | Path | None, record: Record, resume: bool, allow_changes: bool
    ) -> "RunFolder":
        try:
            path = _new_path(record) if run_dir is None else user_path(run_dir)
            if not resume:
                check_free(path)
            path.mkdir(parents=True, exist_ok=True)
            named = inputs.describe_inputs(record.parts().values())
            folder = cls(path, replace(record, location=os.path.abspath(path), inputs=named))
            folder.lock()
            try:
                folder.is_new = not (resume and (path / "config.json").exists())
                if folder.is_new:
                    check_free(path)  # again: another run may have come and gone before the lock
                    writing.write_bytes(b"", path / UNSAVED)
                    folder._write_record()
                else:
                    folder.checkpoints.check_none_lost()
                    folder._take_over(allow_changes)
            except BaseException:
                folder.close()
                raise
        except OSError as error:
            raise InputError(
                f"Cannot write a run to {run_dir or 'runs'} ({brief(error)}). Free some disk "
                "space, or choose another folder."
            ) from error
        return folder

    @property
    def spec(self) -> RunSpec:
        """Refuses a supervised stage."""
        if isinstance(self.record.spec, RunSpec):
            return self.record.spec
        if (self.path.absolute().parent / "config.json").exists():
            raise InputError(f"{self.path} is no PPO run. Its model is in the folder above it.")
        raise InputError(f"{self.path} is no PPO run, and has written no model yet. Resume it.")

    @property
    def tuned(self) -> list[Difference]:
        """What this resume changes, besides the budget."""
        return [change for change in self._changes if change.resume == "tunable"]

    def record_changes(self, iteration: int) -> None:
        """Writes down the settings that a resumed run goes on with."""
        if not self.is_new:
            self.record.changes += [
                {"iteration": iteration, "setting": x.setting, "from": x.then, "to": x.now}
                for x in self._changes
            ]
            ranks.on_rank_zero(self._write_record)

    def lock(self) -> None:
        """The system lets go of the lock when the process dies, so none is ever stale."""
        for path in matching(self.path, WRITTEN_IN_PLACE):
            writing.check_not_link(path)
        try:
            self._lock.acquire()
        except Timeout:
            raise InputError(
                f"Another process is training in {self.path}. Wait for it, or stop it."
            ) from None

    def close(self) -> None:
        self._lock.release()

    def discard(self) -> None:
        """Remove what this run wrote, and the folder if nothing else is in it."""
        self.close()
        for path in matching(self.path, (*RUN_FILES, LOCK, UNSAVED)):
            writing.remove(path)
        if not self.path.samefile(Path.cwd()):
            with suppress(OSError):
                self.path.rmdir()

    def warn_of_changed_files(self, record: Record) -> None:
        """They may have been mended, as a reward that raised is, or only saved again."""
        for path in inputs.changed_files(record.parts().values(), record.inputs):
            message = (
                f"{path} has changed since {self.path} last trained, and is used as it is now."
            )
            warnings.warn(message, InputWarning, stacklevel=1)

    def load_start(self, tensors: Mapping[str, Tensor]) -> bool:
        """Whether the run has kept its first weights."""
        recorded, file = self._checksum_of("start"), self.path / START
        if recorded is None and not file.exists():
            return False
        if file.is_file() and recorded not in (None, storage.checksum(file)):
            raise InputError(f"{file} is damaged. Restore it, or choose another checkpoint.")
        storage.read_tensors(tensors, file)
        return True

    def load_reference(self, tensors: Mapping[str, Tensor]) -> None:
        recorded, file = self._checksum_of("reference"), self.path / REFERENCE
        if file.is_file() and recorded not in (None, storage.checksum(file)):
            raise InputError(
                f"{file} is damaged, so the KL would be wrong. Restore it, or start a new run with "
                f"--init-from {self.path}"
            )
        storage.read_tensors(tensors, file)

    def check_reference_for(self, then: PPOConfig, now: PPOConfig) -> None:
        if now.kl_coef and not (then.kl_coef or then.log_kl or (self.path / REFERENCE).exists()):
            raise InputError(
                f"{self.path} kept no reference to measure a KL from. Start a new run from it, "
                f"which becomes the reference: --init-from {self.path} --kl-coef {now.kl_coef:g}"
            )

    def _checksum_of(self, weights: str) -> int | None:
        if not self.checkpoints.all():
            return None
        return self.checkpoints.read("last", Checkpoint.state, STATE)["checksums"][weights]

    def _write_record(self) -> None:
        storage.write_json(self.record.to_json(), self.path / "config.json")

    def _take_over(self, allow_changes: bool) -> None:
        """Refuses settings that the stored run cannot go on with."""
        stored, now = read_record(self.path), self.record
        is_ppo = isinstance(stored.spec, RunSpec) and isinstance(now.spec, RunSpec)
        if is_ppo and self.checkpoints.all():  # they hold all that it started from
            now.parent = now.parent or stored.parent
            now.spec = replace(
                now.spec, ppo=replace(now.spec.ppo, init_from=stored.spec.ppo.init_from)
            )
            if "start_fingerprint" in now.built["agent"]:
                now.built["agent"]["start_fingerprint"] = stored.built["agent"].get(
                    "start_fingerprint"
                )
        # In a copy of the project, a script may name the copies of the files, or the originals.
        unmoved = {x.name for x in differences(read_record(self.path, follow_move=False), now)}
        for difference in differences(stored, now):
            if difference.name not in unmoved:
                continue
            if difference.resume != "budget" and not (
                difference.resume == "tunable" and allow_changes
            ):
                raise self._refusal(difference)
            self._changes.append(difference)
        if is_ppo:
            self.check_reference_for(stored.spec.ppo, now.spec.ppo)
        self.warn_of_changed_files(stored)
        now.versions, now.git_commit = stored.versions, stored.git_commit
        now.changes, now.parent = stored.changes, stored.parent
        now.script_parts = after_resume(stored.script_parts, now.script_parts or {})

    def _refusal(self, difference: Difference) -> InputError:
        if what := what_changed(difference.name, self.record):
            way_out = "put the original back"
            if difference.setting == "revision":
                way_out = f"pass revision={difference.then!r}"
            return InputError(f"Since {self.path} was trained, {what}. To resume, {way_out}.")
        other_way = "start a new run from this one with init_from (--init-from)"
        if difference.resume == "tunable":
            other_way = "pass allow_changes=True"
        return InputError(
            f"{self.path} was trained with {difference.name} = {excerpt(difference.then)}, and now "
            f"it is {excerpt(difference.now)}. To resume, put it back, or {other_way}."
        )


def _new_path(record: Record) -> Path:
    name = re.sub(r"[^\w.-]+", "_", str(short_settings(record)["env_id"] or "run").split("/")[-1])
    stem = f"{name}-seed{record.spec.ppo.seed}-{time.strftime('%Y%m%d-%H%M%S')}"
    Path("runs").mkdir(exist_ok=True)
    for attempt in itertools.count(1):
        path = Path("runs", stem if attempt == 1 else f"{stem}-{attempt}")
        try:
            path.mkdir()
        except FileExistsError:
            continue
        break
    return path
