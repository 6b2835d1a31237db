"""Loggers for experiment trackers. Each is an extra, and is imported only when it is asked for.

Where they send to is the client's own business: `WANDB_PROJECT`, `MLFLOW_TRACKING_URI` and so on.
"""

import json
import os
import re
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import Protocol

from ppo_gym.runs import storage
from ppo_gym.runs.paths import TRACKER_ID
from ppo_gym.settings import Values

_PROJECT = "ppo-gym"
_LONGEST_WAIT = 30  # seconds for one call, once training is over


class Tracker(Protocol):
    def start(self, settings: Values) -> None: ...

    def write(self, numbers: Mapping[str, float], step: int) -> None: ...

    def close(self, succeeded: bool) -> None: ...


class Threaded:
    """Calls a tracker in a thread, so that training never waits for a server. What the tracker
    raises comes out of the next call."""

    def __init__(self, tracker: Tracker, settings: Values) -> None:
        self._tracker = tracker
        self._calls: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._error: Exception | None = None
        self._calls.put(partial(tracker.start, settings))
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    def write(self, numbers: Mapping[str, float], step: int) -> None:
        if self._error:
            raise self._error
        self._calls.put(partial(self._tracker.write, dict(numbers), step))

    def close(self, succeeded: bool) -> None:
        self._calls.put(partial(self._tracker.close, succeeded))
        self._calls.put(None)
        while self._thread.is_alive():
            waiting = self._calls.qsize()
            self._thread.join(_LONGEST_WAIT)
            if self._thread.is_alive() and self._calls.qsize() == waiting:
                raise TimeoutError(f"no answer in {_LONGEST_WAIT} seconds")
        if self._error:
            raise self._error

    def _work(self) -> None:
        try:
            while call := self._calls.get():
                call()
        except Exception as error:
            self._error = error
            with suppress(Exception):  # it may never have started
                self._tracker.close(succeeded=False)


class WandB:
    def __init__(self, run_dir: Path) -> None:
        import wandb

        self._wandb, self._run_dir = wandb, run_dir.absolute()

    def start(self, settings: Values) -> None:
        self._run = self._wandb.init(
            project=os.environ.get("WANDB_PROJECT", _PROJECT),
            name=_run_name(self._run_dir),
            id=_recorded_id(self._run_dir, "wandb"),
            resume="allow",
            dir=self._run_dir,
            config=settings,
            reinit="create_new",  # a script may have a run of its own open
            settings=self._wandb.Settings(console="off"),  # else it takes over the progress bar
        )
        _record_id(self._run_dir, "wandb", self._run.id)

    def write(self, numbers: Mapping[str, float], step: int) -> None:
        self._run.log(dict(numbers), step=step)

    def close(self, succeeded: bool) -> None:
        self._run.finish(exit_code=0 if succeeded else 1)


class MLflow:
    def __init__(self, run_dir: Path) -> None:
        import mlflow

        self._mlflow, self._run_dir = mlflow, run_dir.absolute()

    def start(self, settings: Values) -> None:
        self._client = self._mlflow.MlflowClient()
        self._id = self._earlier_run() or self._new_run(settings)

    def write(self, numbers: Mapping[str, float], step: int) -> None:
        now = int(1000 * time.time())
        metric = self._mlflow.entities.Metric
        self._client.log_batch(
            self._id, [metric(_key(k), x, now, step) for k, x in numbers.items()]
        )

    def close(self, succeeded: bool) -> None:
        self._client.set_terminated(self._id, "FINISHED" if succeeded else "FAILED")

    def _earlier_run(self) -> str | None:
        if run_id := _recorded_id(self._run_dir, "mlflow"):
            with suppress(self._mlflow.MlflowException):  # it is in another store
                self._client.update_run(run_id, "RUNNING")
                return run_id
        return None

    def _new_run(self, settings: Values) -> str:
        client, name = self._client, os.environ.get("MLFLOW_EXPERIMENT_NAME", _PROJECT)
        if client.get_experiment_by_name(name) is None:
            with suppress(self._mlflow.MlflowException):  # another seed may be first
                client.create_experiment(name)
        experiment = client.get_experiment_by_name(name)
        if experiment is None:
            raise PermissionError(f'cannot create the experiment "{name}"')
        run = client.create_run(experiment.experiment_id, run_name=_run_name(self._run_dir))
        params = [self._mlflow.entities.Param(_key(k), str(x)) for k, x in settings.items()]
        client.log_batch(run.info.run_id, params=params)
        _record_id(self._run_dir, "mlflow", run.info.run_id)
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


def _recorded_id(run_dir: Path, tracker: str) -> str | None:
    """So that a resumed run goes on with the tracker's run."""
    path = run_dir / TRACKER_ID.format(tracker=tracker)
    return json.loads(path.read_bytes()) if path.exists() else None


def _record_id(run_dir: Path, tracker: str, run_id: str) -> None:
    storage.write_json(run_id, run_dir / TRACKER_ID.format(tracker=tracker))
