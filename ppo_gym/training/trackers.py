"""Loggers for experiment trackers. Each is an extra, and is imported only when it is asked for.

Where they send to is the client's own business: `WANDB_PROJECT`, `MLFLOW_TRACKING_URI` and so on.
"""

import json
import os
import re
import threading
import time
import uuid
import zlib
from collections.abc import Mapping
from contextlib import suppress
from functools import reduce
from pathlib import Path
from queue import SimpleQueue
from typing import Any, Protocol

import numpy as np

from ppo_gym import writing
from ppo_gym.config.fields import Values
from ppo_gym.escapes import for_utf8
from ppo_gym.runs import storage
from ppo_gym.runs.paths import TRACKER_ID, TRACKER_SENT, matching
from ppo_gym.runs.tensorboard import Point, read_points

_PROJECT = "ppo-gym"
_LONGEST_WAIT = 30  # seconds for one call, once training is over
_BATCH = 30  # points, of some thirty numbers each: MLflow takes a thousand in a request
_FOLDER_TAG = "ppo_gym.run_dir"


class Client(Protocol):
    def start(self, settings: Values, run_id: str | None) -> str:
        """Goes on with that run if it can, or else starts one. Gives the id."""

    def retire(self, run_id: str) -> None:
        """Takes away a run that the started one replaces."""

    def write(self, points: list[Point]) -> None: ...

    def close(self, succeeded: bool) -> None: ...


class Tracker:
    """Keeps a tracker's run equal to ours. Neither service lets a client take points back, so a
    resume goes on with the same run only if that has exactly our settings and points. Otherwise
    a new run gets them all, and replaces it.

    The client is called in a thread, since both block on a server that is down: at the start and,
    even with MLflow's asynchronous logging, at the exit. What it raises comes out of the next call.
    """

    def __init__(self, name: str, run_dir: Path, settings: Values) -> None:
        self._client: Client = (WandB if name == "wandb" else MLflow)(run_dir.absolute())
        self._id_file = run_dir.absolute() / TRACKER_ID.format(tracker=name)
        self._sent_file = run_dir.absolute() / TRACKER_SENT.format(tracker=name)
        self._settings = settings
        self._sent = zlib.crc32(
            json.dumps([str(run_dir.resolve()), settings], sort_keys=True).encode()
        )
        self._points: SimpleQueue[Point | None] = SimpleQueue()
        self._calls, self._succeeded = 0, False
        self._error: Exception | None = None
        earlier = list(read_points(run_dir))
        self._thread = threading.Thread(target=self._work, args=[earlier], daemon=True)
        self._thread.start()

    def write(self, numbers: Mapping[str, float], step: int) -> None:
        if self._error:
            raise self._error
        self._points.put(Point({for_utf8(k): x for k, x in numbers.items()}, step, time.time()))

    def close(self, succeeded: bool) -> None:
        self._succeeded = succeeded
        self._points.put(None)
        while self._thread.is_alive():
            calls = self._calls
            self._thread.join(_LONGEST_WAIT)
            if self._thread.is_alive() and self._calls == calls:
                raise TimeoutError(f"no answer in {_LONGEST_WAIT} seconds")
        if self._error:
            raise self._error

    def _work(self, earlier: list[Point]) -> None:
        try:
            self._start(earlier)
            while point := self._points.get():
                self._send([point])
            self._client.close(self._succeeded)
            storage.write_json(self._sent, self._sent_file)
        except Exception as error:
            self._error = error
            with suppress(Exception):  # it may never have started
                self._client.close(succeeded=False)

    def _start(self, earlier: list[Point]) -> None:
        old_id, whole = _read(self._id_file), reduce(_checksum, earlier, self._sent)
        agrees = _read(self._sent_file) == whole
        writing.remove(self._sent_file)  # after a kill, nobody knows what has arrived
        run_id = self._client.start(self._settings, old_id if agrees else None)
        if run_id == old_id:
            self._sent = whole
            return
        storage.write_json(run_id, self._id_file)
        if old_id:
            self._client.retire(old_id)
        for start in range(0, len(earlier), _BATCH):
            self._send(earlier[start : start + _BATCH])

    def _send(self, points: list[Point]) -> None:
        self._client.write(points)
        self._sent, self._calls = reduce(_checksum, points, self._sent), self._calls + 1


class WandB:
    def __init__(self, run_dir: Path) -> None:
        import wandb

        self._wandb, self._run_dir = wandb, run_dir

    def start(self, settings: Values, run_id: str | None) -> str:
        own_settings = self._wandb.Settings(
            console="off",  # else it takes over the progress bar
            finish_timeout=_LONGEST_WAIT,
            # The command line, the code, git's remote and the list of packages may hold secrets.
            x_disable_meta=True,
            x_save_requirements=False,
            disable_git=True,
            save_code=False,
        )
        self._run = self._wandb.init(
            project=os.environ.get("WANDB_PROJECT", _PROJECT),
            name=_run_name(self._run_dir),
            id=run_id or uuid.uuid4().hex[:12],  # not WANDB_RUN_ID, which all seeds would share
            resume="allow" if run_id else None,
            dir=self._run_dir,
            config=settings,
            reinit="create_new",  # a script may have a run of its own open
            settings=own_settings,
        )
        return self._run.id

    def retire(self, run_id: str) -> None:
        for folder in matching(self._run_dir / "wandb", ["offline-run-*"]):
            if folder.name.endswith(f"-{run_id}"):
                writing.remove(folder)  # or `wandb sync` would send it
        if not self._run.offline:
            with suppress(Exception):  # it was never synced, or is in another project
                old: Any = self._wandb.Api().run(f"{self._run.entity}/{self._run.project}/{run_id}")
                if old.name == self._run.name:  # and not of the run that this one is a copy of
                    old.name, old.tags = f"{old.name} (superseded)", [*old.tags, "superseded"]
                    old.update()

    def write(self, points: list[Point]) -> None:
        for point in points:
            self._run.log(dict(point.numbers), step=point.step)

    def close(self, succeeded: bool) -> None:
        self._run.finish(exit_code=0 if succeeded else 1)


class MLflow:
    def __init__(self, run_dir: Path) -> None:
        import mlflow

        self._mlflow, self._run_dir = mlflow, run_dir

    def start(self, settings: Values, run_id: str | None) -> str:
        self._client = self._mlflow.MlflowClient()
        self._id = run_id if run_id and self._reopen(run_id) else self._new_run(settings)
        return self._id

    def retire(self, run_id: str) -> None:
        with suppress(self._mlflow.MlflowException):  # it is in another store
            old = self._client.get_run(run_id)
            folder = old.data.tags.get(_FOLDER_TAG)
            if folder is None and old.info.run_name != _run_name(self._run_dir):
                return
            if folder and os.path.exists(folder) and not self._run_dir.samefile(folder):
                return  # this run is a copy of that one
            for key in old.data.tags.keys() - {_FOLDER_TAG}:  # such as a note on it
                self._client.set_tag(self._id, key, old.data.tags[key])
            self._client.delete_run(run_id)  # which can be restored

    def write(self, points: list[Point]) -> None:
        metrics = [
            self._mlflow.entities.Metric(_key(tag), x, int(1000 * point.time), point.step)
            for point in points
            for tag, x in point.numbers.items()
        ]
        self._client.log_batch(self._id, metrics)

    def close(self, succeeded: bool) -> None:
        self._client.set_terminated(self._id, "FINISHED" if succeeded else "FAILED")

    def _reopen(self, run_id: str) -> bool:
        with suppress(self._mlflow.MlflowException):  # it is in another store, or was deleted
            self._client.update_run(run_id, "RUNNING")
            return True
        return False

    def _new_run(self, settings: Values) -> str:
        client, name = self._client, os.environ.get("MLFLOW_EXPERIMENT_NAME", _PROJECT)
        if client.get_experiment_by_name(name) is None:
            with suppress(self._mlflow.MlflowException):  # another seed may be first
                client.create_experiment(name)
        experiment = client.get_experiment_by_name(name)
        if experiment is None:
            raise PermissionError(f'cannot create the experiment "{name}"')
        tags = {_FOLDER_TAG: for_utf8(str(self._run_dir.resolve()))}
        run = client.create_run(
            experiment.experiment_id, tags=tags, run_name=_run_name(self._run_dir)
        )
        params = [self._mlflow.entities.Param(_key(k), str(x)) for k, x in settings.items()]
        client.log_batch(run.info.run_id, params=params)
        return run.info.run_id


def create_mlflow_store() -> None:
    """Before several jobs start: they would race to create the tables of a new local store."""
    with suppress(Exception):  # each job will say what is wrong
        import mlflow

        mlflow.MlflowClient()


def _key(tag: str) -> str:
    """MLflow refuses a whole batch for one name with other characters."""
    return re.sub(r"[^\w./ -]", "_", tag)


def _run_name(run_dir: Path) -> str:
    return f"{run_dir.parent.name}/{run_dir.name}"  # the name alone may be just "seed1"


def _checksum(so_far: int, point: Point) -> int:
    """Of the numbers as TensorBoard's events keep them."""
    with np.errstate(over="ignore"):
        numbers = {tag: float(np.float32(x)) for tag, x in point.numbers.items()}
    return zlib.crc32(json.dumps([point.step, numbers]).encode(), so_far)


def _read(path: Path) -> Any:
    return json.loads(path.read_bytes()) if path.exists() else None
