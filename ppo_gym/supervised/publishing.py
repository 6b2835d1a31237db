"""Puts a stage's model in the folder above its run, if that folder is the stage's own."""

import json
import os
import warnings
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path

from ppo_gym import writing
from ppo_gym.errors import InputError, InputWarning
from ppo_gym.models.pretrained import fingerprint
from ppo_gym.runs import storage
from ppo_gym.runs.folder import RunFolder
from ppo_gym.runs.migrations import version_1
from ppo_gym.runs.paths import EXPORTED, STAGE_RUN


@dataclass(frozen=True)
class _Exported:
    """What `exported.json` says of the model that the run last wrote."""

    iteration: int
    files: list[str]
    fingerprint: int | None

    def has_its_weights_in(self, out: Path) -> bool:
        return self.fingerprint is not None and self.fingerprint == fingerprint(out)

    def is_whole_in(self, out: Path) -> bool:
        return self.has_its_weights_in(out) and all((out / name).exists() for name in self.files)


def check_own_folder(run: RunFolder, out: Path) -> None:
    """It is if the stage made it, if it holds the stage's model, or if it holds nothing else."""
    exported = _read_exported(out)
    has_not_moved = run.record.location == os.path.abspath(out / STAGE_RUN)
    others = [x.name for x in out.iterdir() if x.name != STAGE_RUN and not x.name.startswith(".")]
    if others and not has_not_moved and not (exported and exported.has_its_weights_in(out)):
        raise InputError(
            f"{run.path} writes its model to the folder above it, and {out} holds other things "
            f"({min(others)}). Move the run into an empty folder, and resume that."
        )


def publish(export: Callable[[Path], None], out: Path, iteration: int) -> None:
    """Files that are in the way are set aside: other runs may be built on an earlier model."""
    earlier = _read_exported(out)
    if earlier and earlier.iteration == iteration and earlier.is_whole_in(out):
        return
    with writing.scratch_folder(out / STAGE_RUN) as partial:
        export(partial)
        names = sorted(file.name for file in partial.iterdir())
        exported = _Exported(iteration, names, fingerprint(partial))
        if in_the_way := [name for name in names if os.path.lexists(out / name)]:
            aside = _new_folder(out / STAGE_RUN, earlier.iteration if earlier else iteration)
            for name in in_the_way:
                writing.rename(out / name, aside / name)
            message = f"{out} has a new model. The one that earlier runs used is in {aside}"
            warnings.warn(message, InputWarning, stacklevel=1)
        for name in names:
            writing.move(partial / name, out / name)
    storage.write_json(asdict(exported), out / STAGE_RUN / EXPORTED)


def _new_folder(run_dir: Path, iteration: int) -> Path:
    path = run_dir / f"model-at-step-{iteration}"
    while os.path.lexists(path):
        path = path.with_name(path.name + "-again")
    path.mkdir()
    return path


def _read_exported(out: Path) -> _Exported | None:
    path = out / STAGE_RUN / EXPORTED
    if not path.exists():
        return None
    try:
        recorded = json.loads(path.read_bytes())
    except (ValueError, RecursionError):
        recorded = None
    match version_1.exported(
        recorded, lambda: fingerprint(out) if (out / "config.json").exists() else None
    ):
        case {
            "iteration": int(iteration),
            "files": list(files),
            "fingerprint": int() | None as checksum,
        }:
            return _Exported(iteration, list(map(str, files)), checksum)
    raise InputError(f"{path} is damaged. Remove it, and resume writes the model again.")
