"""The run folder: JSON and safetensors, so that opening one runs no code. See docs/runs.md."""

import itertools
import os
import re
import time
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout
from torch import Tensor

from ppo_gym import writing
from ppo_gym.config.fields import Values
from ppo_gym.distributed import ranks
from ppo_gym.errors import InputError, InputWarning, brief, excerpt
from ppo_gym.runs import inputs, storage
from ppo_gym.runs.checkpoints import STATE, Checkpoint, Checkpoints
from ppo_gym.runs.format import FORMAT_VERSION, read_config
from ppo_gym.runs.paths import (
    LOCK,
    REFERENCE,
    RUN_FILES,
    STAGE_RUN,
    START,
    UNSAVED,
    WRITTEN_IN_PLACE,
    check_free,
    matching,
)
from ppo_gym.runs.recorded import (
    CHANGEABLE,
    ENDS,
    differences,
    own_name,
    short_settings,
    what_changed,
    without_secrets,
)
from ppo_gym.runs.script_parts import after_resume
from ppo_gym.writing import user_path


class RunFolder:
    def __init__(self, path: Path, config: Values) -> None:
        self.path, self.config = path, config
        self.checkpoints = Checkpoints(path)
        self.start, self.reference = path / START, path / REFERENCE
        self.is_new = False
        self._changes: list[Values] = []  # of this resume, until they are recorded
        self._lock = FileLock(path / LOCK, blocking=False)

    @classmethod
    def open(cls, run_dir: str | os.PathLike) -> "RunFolder":
        """To read."""
        path = user_path(run_dir)
        path = path / STAGE_RUN if (path / STAGE_RUN / "config.json").is_file() else path
        config = inputs.relocated(read_config(path), path)
        without_secrets(config)  # the first two releases stored them, and no message may show them
        return cls(path, config)

    @classmethod
    def claim(
        cls, run_dir: str | Path | None, description: Values, resume: bool, allow_changes: bool
    ) -> "RunFolder":
        """To write, for rank 0 alone until `close`. None picks a new folder under `runs/`."""
        if resume and run_dir is None:
            raise InputError("Resuming needs the run's folder: set run_dir.")
        claimed = []

        def claim() -> tuple[Path, Values, bool, list[Values]]:
            claimed.append(folder := cls._claim(run_dir, description, resume, allow_changes))
            return folder.path, folder.config, folder.is_new, folder._changes

        path, config, is_new, changes = ranks.on_rank_zero(claim)
        folder = claimed[0] if claimed else cls(path, config)
        folder.is_new, folder._changes = is_new, changes
        return folder

    @classmethod
    def _claim(
        cls, run_dir: str | Path | None, description: Values, resume: bool, allow_changes: bool
    ) -> "RunFolder":
        try:
            path = _new_path(description) if run_dir is None else user_path(run_dir)
            if not resume:
                check_free(path)
            path.mkdir(parents=True, exist_ok=True)
            here = {
                "location": os.path.abspath(path),
                "inputs": inputs.describe_inputs(description),
            }
            folder = cls(path, {"format_version": FORMAT_VERSION, **description, **here})
            folder.lock()
            try:
                folder.is_new = not (resume and (path / "config.json").exists())
                if folder.is_new:
                    check_free(path)  # again: another run may have come and gone before the lock
                    writing.write_bytes(b"", path / UNSAVED)
                    storage.write_json(folder.config, path / "config.json")
                else:
                    folder.checkpoints.check_none_lost()
                    folder._take_over(read_config(path), allow_changes)
            except BaseException:
                folder.close()
                raise
        except OSError as error:
            raise InputError(
                f"Cannot write a run to {run_dir or 'runs'} ({brief(error)}). Free some disk "
                "space, or choose another folder."
            ) from error
        return folder

    def record_changes(self, iteration: int) -> list[Values]:
        """Writes down the settings that a resumed run goes on with, and gives what is new."""
        if self.is_new:
            return []
        changes = [{"iteration": iteration, **change} for change in self._changes]
        if changes:
            self.config["changes"] = [*self.config.get("changes", ()), *changes]
        ranks.on_rank_zero(lambda: storage.write_json(self.config, self.path / "config.json"))
        return [change for change in changes if change["setting"] in CHANGEABLE]

    @property
    def has_new_settings(self) -> bool:
        return any(change["setting"] in CHANGEABLE for change in self._changes)

    def has_changed(self, setting: str, since: int) -> bool:
        """Whether a resume has changed it after the checkpoint of that iteration was saved."""
        recorded = [x for x in self.config.get("changes", ()) if x["iteration"] >= since]
        return any(change["setting"] == setting for change in (*recorded, *self._changes))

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

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Around code that builds things from `config`: a missing or odd entry is bad input."""
        try:
            yield
        except InputError:
            raise
        except (
            LookupError,
            TypeError,
            ValueError,
            AttributeError,
            ArithmeticError,
            AssertionError,
        ) as error:
            raise InputError(
                f"{self.path / 'config.json'} is damaged ({brief(error)}). Restore it, or train "
                "again."
            ) from error

    def discard(self) -> None:
        """Remove what this run wrote, and the folder if nothing else is in it."""
        self.close()
        for path in matching(self.path, (*RUN_FILES, LOCK, UNSAVED)):
            writing.remove(path)
        if not self.path.samefile(Path.cwd()):
            with suppress(OSError):
                self.path.rmdir()

    def _take_over(self, recorded: Values, allow_changes: bool) -> None:
        """Refuses settings that the recorded run cannot go on with."""
        if "parent" in recorded and self.checkpoints.all():  # they hold all that it gave
            self.config.setdefault("parent", recorded["parent"])
            self.config["ppo"]["init_from"] = recorded["ppo"].get("init_from")
        if "start_fingerprint" in self.config.get("agent", ()) and self.checkpoints.all():
            self.config["agent"]["start_fingerprint"] = recorded["agent"].get("start_fingerprint")
        # In a copy of the project, the script names the copies of the files.
        here = inputs.relocated(recorded, self.path)
        still_differing = differences(here, self.config)
        for name, (then, now) in differences(recorded, self.config).items():
            setting = own_name(name)
            if name not in still_differing:
                continue
            if name == "data.fingerprint" and inputs.is_released_stage_on_its_files(here):
                continue
            if setting in ENDS or (setting in CHANGEABLE and allow_changes):
                self._changes.append({"setting": setting, "from": then, "to": now})
            elif what := what_changed(name, self.config):
                way_out = (
                    f"pass revision={then!r}"
                    if name.endswith("commit")
                    else "put the original back"
                )
                raise InputError(f"Since {self.path} was trained, {what}. To resume, {way_out}.")
            else:
                other_way = "start a new run from this one with init_from (--init-from)"
                if setting in CHANGEABLE:
                    other_way = "pass allow_changes=True"
                raise InputError(
                    f"{self.path} was trained with {name} = {excerpt(then)}, and now it is "
                    f"{excerpt(now)}. To resume, put it back, or {other_way}."
                )
        if "ppo" in recorded:
            self.check_reference_for(recorded["ppo"], self.config["ppo"])
        self.warn_of_changed_files(here)
        kept = ("versions", "git_commit", "changes", "parent")
        self.config |= {name: recorded[name] for name in kept if name in recorded}
        if "parts" in self.config:
            self.config["parts"] = after_resume(recorded.get("parts"), self.config["parts"])

    def warn_of_changed_files(self, recorded: Values) -> None:
        """They may have been mended, as a reward that raised is, or only saved again."""
        for path in inputs.changed_files(recorded):
            message = (
                f"{path} has changed since {self.path} last trained, and is used as it is now."
            )
            warnings.warn(message, InputWarning, stacklevel=1)

    def checksums(self, state: Values | None) -> Values:
        """Of the weights that are saved once, for a checkpoint's `state`. It keeps those it has."""
        files = {"start_checksum": self.start, "reference_checksum": self.reference}
        return {
            name: (state or {}).get(name) or (storage.checksum(file) if file.is_file() else None)
            for name, file in files.items()
        }

    def load_start(self, tensors: Mapping[str, Tensor]) -> bool:
        """Whether the run kept its first weights, which those of the first two releases did not."""
        state = (
            self.checkpoints.read("last", Checkpoint.state, STATE) if self.checkpoints.all() else {}
        )
        recorded = state.get("start_checksum")
        if recorded is None and not self.start.exists():
            return False
        if self.start.is_file() and recorded not in (None, storage.checksum(self.start)):
            raise InputError(f"{self.start} is damaged. Restore it, or choose another checkpoint.")
        storage.read_tensors(tensors, self.start)
        return True

    def load_reference(self, tensors: Mapping[str, Tensor], state: Values) -> None:
        """`state` is a checkpoint's. One of format version 1 has no checksum of the reference."""
        recorded = state.get("reference_checksum")
        if self.reference.is_file() and recorded not in (None, storage.checksum(self.reference)):
            raise InputError(
                f"{self.reference} is damaged, so the KL would be wrong. Restore it, or start a "
                f"new run with --init-from {self.path}"
            )
        storage.read_tensors(tensors, self.reference)

    def check_reference_for(self, then: Values, now: Values) -> None:
        if now["kl_coef"] and not (then["kl_coef"] or then["log_kl"] or self.reference.exists()):
            raise InputError(
                f"{self.path} kept no reference to measure a KL from. Start a new run from it, "
                f"which becomes the reference: --init-from {self.path} --kl-coef {now['kl_coef']:g}"
            )


def _new_path(description: Values) -> Path:
    name = re.sub(
        r"[^\w.-]+", "_", str(short_settings(description)["env_id"] or "run").split("/")[-1]
    )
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
