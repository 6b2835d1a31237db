"""The runner: it owns a run's folder, its callbacks and its signals, for PPO and the stages alike.

A trainer knows nothing of it, and it knows a trainer only by the protocol `Trainer`.
"""

import errno
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from functools import partial
from typing import Protocol, Self, cast

from ppo_gym.algorithm.optimizer import Optimizer
from ppo_gym.config.fields import Values
from ppo_gym.config.runner import RunnerSettings
from ppo_gym.distributed import ranks
from ppo_gym.distributed.sharding import is_dtensor
from ppo_gym.errors import RankError
from ppo_gym.escapes import for_terminal
from ppo_gym.runs import own_state, storage
from ppo_gym.runs.checkpoints import OPTIMIZER, WEIGHTS
from ppo_gym.runs.differences import short_settings
from ppo_gym.runs.folder import RunFolder
from ppo_gym.runs.journal import Journal
from ppo_gym.runs.migrations import FORMAT_VERSION
from ppo_gym.runs.record import read_record
from ppo_gym.runs.tensorboard import TensorBoardWriter, write_hparams
from ppo_gym.tensors import trained_tensors
from ppo_gym.training.callbacks import Callback, R, RunnerCallback, Status, call_each
from ppo_gym.training.console import ProgressBar
from ppo_gym.training.interrupts import Interrupts
from ppo_gym.training.loggers import Loggers

_LONGEST_UNSAVED = 600  # seconds


class Trainer(Protocol):
    @property
    def progress(self) -> float:
        """The share of the budget that is spent."""

    def iterate(self) -> Iterator[Status]: ...

    def state_dict(self) -> Values:
        """JSON, with `iteration` and `steps`. Weights and Adam's moments are saved beside it."""

    def load_state_dict(self, state: Values) -> None: ...


class Runner:
    """A context manager, which takes over a folder that `RunFolder.claim` gave.

    It marks the state between iterations. Only a marked state is ever saved, and only while the
    optimiser has taken no step since, so every checkpoint resumes exactly.
    """

    curves: TensorBoardWriter  # set by `start`

    def __init__(
        self,
        folder: RunFolder,
        trainer: Trainer,
        optimizer: Optimizer,
        settings: RunnerSettings,
        own_parts: Values | None = None,
    ) -> None:
        """`own_parts` are a script's, by name, and each has a `state_dict` to checkpoint."""
        self._own_parts = own_parts or {}
        self.folder, self.journal = folder, Journal(folder.path)
        self._trainer, self._optimizer, self._settings = trainer, optimizer, settings
        self._callbacks: Sequence[RunnerCallback] = ()
        self._interrupts = Interrupts(self._may_stop_now, self._save_and_exit)
        self._loggers = Loggers(settings.log_to, folder.path)
        self._marked: Values = {"iteration": 0, "eval_score": None}
        self._marked_at_step = optimizer.steps
        self._saved_iteration, self._saved_at = 0, time.monotonic()
        self._progress = 0.0  # before the latest iteration
        self._is_ending = self._saving = self._has_published = False

    def __enter__(self) -> Self:
        self._interrupts.install()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        with closing(self.folder), closing(self.journal), closing(self._interrupts):
            if error is None:
                self._publish_settings()
            else:
                self._rescue(error)
            self._loggers.close(succeeded=error is None)
            has_trained = self._marked["iteration"] > 0
            if error and self.folder.is_new and not has_trained and ranks.rank() == 0:
                self.journal.close()
                self.folder.discard()  # the corrected command needs the name

    def start(self, callbacks: Sequence[RunnerCallback]) -> None:
        """Load the last whole checkpoint into the trainer and the callbacks, or else begin."""
        self._callbacks = callbacks
        own_state.check_can_save(self._own_parts)
        checkpoint, state = ranks.on_rank_zero(self.folder.checkpoints.to_resume), None
        if checkpoint is not None:
            checkpoint.load(WEIGHTS, trained_tensors(self._optimizer.module))
            checkpoint.load(OPTIMIZER, self._optimizer.tensors())
            own_state.load(self._own_parts, checkpoint.path)
            self._marked = state = checkpoint.state()
            self._saved_iteration = checkpoint.iteration
            self.say(f"Resuming from {checkpoint.path}")
        ranks.on_rank_zero(lambda: self.journal.rewind(state["files"] if state else {}))

        resumed_at = state["steps"] if state else None
        self.curves = TensorBoardWriter(self.journal, resumed_at)
        if ranks.rank() == 0:
            self._loggers.open_csv(resumed_at)
        if state:
            self._trainer.load_state_dict(state)
            for callback in callbacks:
                callback.load_state_dict(state)
        else:
            for callback in callbacks:
                callback.on_start()

    def run(
        self, of_script: Sequence[Callback[R]], status: Callable[[R], str], checkpoints: int
    ) -> None:
        """Train until the budget is spent or a callback asks to stop. `status` words the progress
        bar, and `checkpoints` says how many a run has unless its settings do."""
        self._record_changes()
        self._progress = self._trainer.progress
        is_quiet = self._settings.quiet or ranks.rank() > 0
        with closing(ProgressBar(is_quiet, self._progress)) as bar:
            for report in cast(Iterator[R], self._trainer.iterate()):
                stops = [callback.on_iteration(report) for callback in self._callbacks]
                self.log(report.metrics, report.steps)
                bar.move(report.progress, status(report))
                self.mark()
                for callback in self._callbacks:
                    callback.on_marked(report)
                stops.append(self._call_script(of_script, report))

                self._is_ending = report.progress >= 1 or any(stops)
                if self._is_ending:
                    for callback in self._callbacks:
                        callback.on_end(report)
                if self._is_time_to_save(report, checkpoints):
                    self._save_marked()
                if self._is_ending:
                    break
                self._progress = report.progress

    def is_due(self, report: Status, every: int | None, parts: int) -> bool:
        """`every` iterations, or else as each of `parts` of the budget is spent."""
        if every:
            return report.iteration % every == 0
        return int(report.progress * parts) > int(self._progress * parts)

    def log(self, numbers: Mapping[str, float], step: int) -> None:
        self.curves.add_numbers(numbers, step)
        self._loggers.write(numbers, step)

    def say(self, message: str) -> None:
        if not self._settings.quiet and ranks.rank() == 0:
            print(for_terminal(message), flush=True)

    def mark(self, eval_score: float | None = None) -> None:
        """Note the state as it is now. An iteration keeps its `eval_score` through later marks."""
        state = {"format_version": FORMAT_VERSION, **self._trainer.state_dict()}
        for callback in self._callbacks:
            state |= callback.state_dict()
        if eval_score is None and state["iteration"] == self._marked["iteration"]:
            eval_score = self._marked["eval_score"]
        self._marked = state | {"eval_score": eval_score, "files": dict(self.journal.sizes)}
        self._marked_at_step = self._optimizer.steps
        self._interrupts.check()

    @property
    def is_evaluated(self) -> bool:
        """Whether the last marked iteration has a held-out score."""
        return self._marked["eval_score"] is not None

    def _record_changes(self) -> None:
        """Only once it is clear that a resumed run has training left to do."""
        self.folder.record_changes(self._marked["iteration"])
        for change in self.folder.tuned:
            self.say(f"{change.setting} changes from {change.then} to {change.now}.")
        self._publish_settings()

    def _publish_settings(self) -> None:
        """To TensorBoard and the trackers, once, as `config.json` has them."""
        if ranks.rank() == 0 and not self._has_published:
            settings = short_settings(read_record(self.folder.path, follow_move=False))
            write_hparams(settings, self.folder.path)
            self._loggers.open_trackers(settings)
        self._has_published = True

    def _call_script(self, callbacks: Sequence[Callback[R]], report: R) -> bool:
        """Whether a callback on any rank asks to stop."""
        stop, failure = False, None
        try:
            stop, added = call_each(callbacks, report)
            if added:
                self.log(added, report.steps)
        except Exception as error:  # the other ranks must hear of it, because saving takes all
            failure = error
        outcomes = ranks.all_gather((bool(callbacks), stop, failure is not None))
        any_called, any_stop, any_failed = map(any, zip(*outcomes, strict=True))
        if any_failed:
            self._interrupts.stopped_together = True
            raise failure or RankError("A callback has raised an error on another rank.")
        if any_called:
            self.mark()
        return any_stop

    def _is_time_to_save(self, report: Status, checkpoints: int) -> bool:
        every = self._settings.checkpoint_every
        is_late = every is None and time.monotonic() - self._saved_at > _LONGEST_UNSAVED
        is_due = any(ranks.all_gather(is_late)) or self.is_due(report, every, checkpoints)
        return is_due or self.is_evaluated or self._is_ending

    def _save_marked(self) -> None:
        self._saving = True
        self._save()
        self._saving = False
        self._interrupts.check()

    def _rescue(self, error: BaseException) -> None:
        """Save what can be saved, and say on the error how to go on."""
        self._saving = True  # which holds back signals
        with suppress(OSError):
            together = self._interrupts.stopped_together or ranks.is_on_all_ranks(error)
            if self._can_save() and together:
                self._save()
            elif self._can_save() and not self._saving_takes_all() and ranks.rank() == 0:
                self._save(alone=True)  # the other ranks may be gone
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            error.add_note(f"Make room for {self.folder.path}.")
        if self._saved_iteration:
            error.add_note(
                f"The run is saved up to iteration {self._saved_iteration}. To go on: ppo-gym "
                f"resume {self.folder.path}, or train(resume=True) in its script."
            )

    def _save_and_exit(self) -> None:
        self._rescue(error := KeyboardInterrupt())
        notes = getattr(error, "__notes__", ())
        print(
            for_terminal(" ".join(["ppo-gym: interrupted.", *notes])), file=sys.stderr, flush=True
        )
        os._exit(130)

    def _can_save(self) -> bool:
        return self._marked_at_step == self._optimizer.steps

    def _may_stop_now(self) -> bool:
        if self._optimizer.outlasts_signals:
            return True
        return self._can_save() and not self._saving and not self._saving_takes_all()

    def _saving_takes_all(self) -> bool:
        """Each rank has a part of what is saved."""
        has_own_state = bool(self._own_parts) and ranks.world_size() > 1
        return has_own_state or any(map(is_dtensor, self._optimizer.weights.values()))

    def _save(self, alone: bool = False) -> None:
        if self._marked["iteration"] <= self._saved_iteration:
            return
        files = trained_tensors(self._optimizer.module), self._optimizer.tensors()
        write = partial(self._write, own_state.gathered(self._own_parts) if self._own_parts else [])
        if alone:
            write(*files)
        else:
            storage.from_all_ranks(write, *files)
        self._saved_iteration, self._saved_at = self._marked["iteration"], time.monotonic()
        keep, score = self._settings.keep_checkpoints, self._marked["eval_score"]
        prune = partial(self.folder.checkpoints.prune, keep, self._saved_iteration, score)
        if alone:
            prune()
        else:
            ranks.on_rank_zero(prune)

    def _write(self, parts: list[Values], weights: storage.Tensors, adam: storage.Tensors) -> None:
        self.journal.sync()
        state = self._marked | {"is_last": self._is_ending}
        self.folder.checkpoints.save(weights, adam, state, parts)
