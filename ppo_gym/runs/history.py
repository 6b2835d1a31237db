"""The settings and curves of a run, read back from our folders and from CleanRL's."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from ppo_gym.config.fields import Values
from ppo_gym.config.ppo import BUDGETS
from ppo_gym.config.spec import RunSpec
from ppo_gym.errors import InputError
from ppo_gym.runs.checkpoints import Checkpoints
from ppo_gym.runs.differences import changes_in_words, entries, short_settings
from ppo_gym.runs.paths import EVENTS, LOCK, matching
from ppo_gym.runs.record import Record, read_record
from ppo_gym.runs.tensorboard import read_events
from ppo_gym.secrets import redacted
from ppo_gym.writing import user_path

RETURN, CLOCK = "charts/episodic_return", "time/total"
# CleanRL's settings that say nothing about the result, or that follow from others.
_NOT_SETTINGS = {
    *("track", "wandb_project_name", "wandb_entity", "capture_video", "save_model", "cuda"),
    *("upload_model", "hf_entity", "torch_deterministic", "batch_size", "minibatch_size"),
    "num_iterations",
}


@dataclass(frozen=True)
class Curve:
    steps: np.ndarray
    values: np.ndarray


@dataclass(frozen=True, eq=False)
class History:
    path: Path
    settings: Values
    """Without the seed."""
    curves: dict[str, Curve]
    """By tag. `time/total` is the seconds of training so far."""
    seed: object = None
    details: Values = field(default_factory=dict)
    """What else decides the result: fingerprints of data and models, and a script's own parts."""

    @property
    def steps(self) -> int:
        return int(self.curves[CLOCK].steps[-1]) if CLOCK in self.curves else 0

    @property
    def is_finished(self) -> bool:
        numbers = {name: x for name, x in self.settings.items() if isinstance(x, int | float)}
        steps, iterations = map(numbers.get, BUDGETS)
        if self.settings.get("library") != "ppo-gym":  # theirs end with their last episode
            return not steps or self.steps >= 0.9 * steps
        done = len(self.curves[CLOCK].steps) if CLOCK in self.curves else 0
        if self.steps >= (steps or np.inf) or done >= (iterations or np.inf):
            return True
        target = numbers.get("stop_at_return", np.inf)
        if RETURN in self.curves and self.curves[RETURN].values[-1] >= target:
            return True
        with suppress(OSError, ValueError, LookupError, TypeError):  # a callback may have ended it
            state = Checkpoints(self.path).all()[-1].state()
            return state["steps"] == self.steps and state["is_last"]
        return False


def read_runs(folders: Iterable[str | os.PathLike]) -> tuple[list[History], list[Path]]:
    """The PPO runs in or below `folders`, and the folders there with curves of another kind."""
    found: dict[Path, tuple[Path, History | None]] = {}
    for folder in map(user_path, folders):
        below = {path: _read_run(path) for path in _run_folders(folder, set())}
        if not any(below.values()):
            raise InputError(
                f"{folder} holds no PPO run. Name a run's folder, ours or CleanRL's, or a folder "
                "of runs. The stages before PPO compare in TensorBoard."
            )
        for path, run in below.items():
            found.setdefault(path.resolve(), (path, run))
    return [run for _, run in found.values() if run], [x for x, run in found.values() if not run]


def _run_folders(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """Unlike `rglob`, it follows links."""
    if os.path.isdir(folder) and os.access(folder, os.R_OK) and folder.resolve() not in seen:
        seen.add(folder.resolve())
        if matching(folder, [EVENTS]) or len(matching(folder, ["config.json", LOCK])) == 2:
            yield folder
        for inner in sorted(folder.iterdir()):
            yield from _run_folders(inner, seen)


def _read_run(path: Path) -> History | None:
    points: dict[str, list[tuple[int, float]]] = defaultdict(list)
    clock, table, started = [], "", None
    for event in read_events(path):
        started = started or event.wall_time
        for value in event.summary.value:
            if value.HasField("simple_value") and np.isfinite(value.simple_value):
                points[value.tag].append((event.step, value.simple_value))
                clock.append((event.step, event.wall_time - started))
            elif value.tag.startswith("hyperparameters") and value.tensor.string_val:
                table = value.tensor.string_val[0].decode(errors="replace")
    details: Values = {}
    if (path / "config.json").exists() and not table:
        record = read_record(path)
        if not isinstance(record.spec, RunSpec):
            return None
        settings, details = {"library": "ppo-gym", **short_settings(record)}, _details(record, path)
    elif table or RETURN in points:
        settings = {"library": "CleanRL", **_from_table(table)} if table else {"run": str(path)}
        points[CLOCK] = clock
    else:
        return None
    seed = settings.pop("seed", None)
    curves = {tag: Curve(*np.array(sorted(xy)).T) for tag, xy in points.items() if xy}
    return History(path, settings, curves, seed, details)


def _details(record: Record, path: Path) -> Values:
    details = {name: x for name, x in entries(record).items() if not name.endswith(".seed")}
    details |= {Path(x["path"]).name: f"#{x['sha256'][:8]}" for x in record.inputs}
    details["ranks"] = record.ranks  # each has `num_envs` envs
    if record.spec.ppo.lr_schedule in ("linear", "cosine"):  # the rate followed the budget
        details["budget"] = changes_in_words(record, BUDGETS) or "-"
    if record.script_parts is not None:
        return details | record.script_parts
    is_built_in = not record.custom.keys() - {"eval_envs"}
    return details if is_built_in else details | {"folder": str(path)}  # nothing shows a repeat


def _from_table(markdown: str) -> Values:
    rows = re.findall(r"^\|(\w+)\|(.*)\|$", markdown, re.MULTILINE)[1:]  # after the header
    return redacted({name: _parsed(text) for name, text in rows if name not in _NOT_SETTINGS})


def _parsed(text: str) -> object:
    for kind in (int, float):
        with suppress(ValueError):
            return kind(text)
    return {"True": True, "False": False, "None": None}.get(text, text)
