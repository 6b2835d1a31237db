"""The settings and curves of a run, read back from our folders and from CleanRL's."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from google.protobuf.message import DecodeError
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboard.compat.proto.event_pb2 import Event

from ppo_gym.algorithm.config import BUDGETS
from ppo_gym.errors import InputError
from ppo_gym.runs.format import read_config
from ppo_gym.runs.inputs import relocated
from ppo_gym.runs.paths import EVENTS, user_path
from ppo_gym.runs.recorded import short_settings
from ppo_gym.settings import Values

RETURN = "charts/episodic_return"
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


@dataclass(frozen=True)
class History:
    path: Path
    settings: Values
    """Without the seed."""
    curves: dict[str, Curve]
    """By tag. `time/total` is the seconds of training so far."""

    @property
    def is_finished(self) -> bool:
        numbers = {name: x for name, x in self.settings.items() if isinstance(x, int | float)}
        clock, (steps, iterations) = self.curves["time/total"], map(numbers.get, BUDGETS)
        target = numbers.get("stop_at_return")
        if target is not None and self.curves[RETURN].values[-1] >= target:
            return True
        if self.settings.get("library") != "ppo-gym":  # theirs end with their last episode
            return not steps or clock.steps[-1] >= 0.9 * steps
        return clock.steps[-1] >= (steps or np.inf) or len(clock.steps) >= (iterations or np.inf)


def read_runs(folders: Iterable[str | os.PathLike]) -> list[History]:
    """The runs in or below `folders` that have played an episode."""
    runs: dict[bytes, History] = {}
    for folder in map(user_path, folders):
        below = sorted({path.parent for path in folder.rglob(EVENTS)}) if folder.is_dir() else []
        played = [run for run in map(_read_run, below) if RETURN in run.curves]
        if not played:
            raise InputError(
                f"{folder} holds no PPO run with a finished episode. Name a run's folder, ours or "
                "CleanRL's, or a folder of runs. The stages before PPO compare in TensorBoard."
            )
        for run in played:  # a copy of a run is not another seed: it has the same clock
            runs.setdefault(
                run.curves["time/total"].values.tobytes() + run.curves[RETURN].values.tobytes(), run
            )
    return list(runs.values())


def _read_run(path: Path) -> History:
    points: dict[str, list[tuple[int, float]]] = defaultdict(list)
    clock, table, started = [], "", None
    for event in _events(path):
        started = started or event.wall_time
        for value in event.summary.value:
            if value.HasField("simple_value") and np.isfinite(value.simple_value):
                points[value.tag].append((event.step, value.simple_value))
                if value.tag == RETURN:
                    clock.append((event.step, event.wall_time - started))
            elif value.tag.startswith("hyperparameters") and value.tensor.string_val:
                table = value.tensor.string_val[0].decode(errors="replace")
    points.setdefault("time/total", clock)
    if (path / "config.json").exists() and not table:
        settings = {"library": "ppo-gym", **short_settings(relocated(read_config(path), path))}
    else:
        settings = {"library": "CleanRL", **_from_table(table)} if table else {"run": str(path)}
    settings.pop("seed", None)
    curves = {tag: Curve(*np.array(sorted(xy)).T) for tag, xy in points.items() if xy}
    return History(path, settings, curves)


def _events(path: Path) -> Iterator[Event]:
    """A file that a kill cut short gives what it has."""
    for file in sorted(path.glob(EVENTS)):
        with suppress(DecodeError):
            yield from LegacyEventFileLoader(str(file.absolute())).Load()


def _from_table(markdown: str) -> Values:
    rows = re.findall(r"^\|(\w+)\|(.*)\|$", markdown, re.MULTILINE)[1:]  # after the header
    return {name: _parsed(text) for name, text in rows if name not in _NOT_SETTINGS}


def _parsed(text: str) -> object:
    for kind in (int, float):
        with suppress(ValueError):
            return kind(text)
    return {"True": True, "False": False, "None": None}.get(text, text)
