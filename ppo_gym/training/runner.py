"""An open run: it logs, and keeps the run safe by saving on request and on the way out."""

import errno
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from typing import Protocol

from torch import Tensor, nn

from ppo_gym.algorithm.optimizer import Optimizer
from ppo_gym.config.fields import Values
from ppo_gym.config.ppo import LoggerName
from ppo_gym.distributed import ranks
from ppo_gym.distributed.sharding import full_tensors, is_dtensor
from ppo_gym.escapes import for_terminal
from ppo_gym.runs.checkpoints import OPTIMIZER, WEIGHTS
from ppo_gym.runs.folder import RunFolder
from ppo_gym.runs.format import FORMAT_VERSION, read_config
from ppo_gym.runs.journal import Journal
from ppo_gym.runs.recorded import short_settings
from ppo_gym.runs.tensorboard import TensorBoardWriter, write_hparams
from ppo_gym.tensors import trained_tensors
from ppo_gym.training.interrupts import Interrupts
from ppo_gym.training.loggers import Loggers


class Options(Protocol):
    """The settings that `PPOConfig` and the supervised stages have in common."""

    @property
    def checkpoint_every(self) -> int | None: ...
    @property
    def keep_checkpoints(self) -> int: ...
    @property
    def log_to(self) -> tuple[LoggerName, ...]: ...
    @property
    def quiet(self) -> bool: ...


class Session:
    """A trainer calls `mark` between its iterations. Only a marked state is ever saved, and only
    while the optimiser has taken no step since, so every checkpoint resumes exactly."""

    curves: TensorBoardWriter  # set by `start`

    def __init__(
        self, folder: RunFolder, model: nn.Module, optimizer: Optimizer, options: Options
    ) -> None:
        self.folder, self.journal, self.options = folder, Journal(folder.path), options
        self.interrupts = Interrupts(self._may_stop_now, self._save_and_exit)
        self.loggers = Loggers(options.log_to, folder.path)
        self.is_ending = False  # the budget is spent, or a callback has asked to stop
        self.saved_at = time.monotonic()
        self._model, self._optimizer = model, optimizer
        self._get_state: Callable[[], Values] = dict
        self._marked: Values = {"iteration": 0, "eval_score": None}
        self._marked_at_step = optimizer.steps
        self._saved_iteration = 0
        self._saving = self._has_published = False

    def start(self, get_state: Callable[[], Values]) -> Values | None:
        """Load the last whole checkpoint, if there is one, and give the trainer's state in it.

        `get_state` gives that state for later checkpoints, with `iteration` and `steps`.
        """
        self._get_state = get_state
        checkpoint, state = ranks.on_rank_zero(self.folder.checkpoints.to_resume), None
        if checkpoint is not None:
            checkpoint.load(WEIGHTS, trained_tensors(self._model))
            checkpoint.load(OPTIMIZER, self._optimizer.tensors())
            self._marked = state = checkpoint.state()
            self._saved_iteration = checkpoint.iteration
            self.say(f"Resuming from {checkpoint.path}")
        ranks.on_rank_zero(lambda: self.journal.rewind(state["files"] if state else {}))

        resumed_at = state["steps"] if state else None
        self.curves = TensorBoardWriter(self.journal, resumed_at)
        if ranks.rank() == 0:
            self.loggers.open_csv(resumed_at)
        return state

    def record_changes(self) -> None:
        """Once it is clear that a resumed run has training left to do."""
        for change in self.folder.record_changes(self._marked["iteration"]):
            self.say("{setting} changes from {from} to {to}.".format_map(change))
        self.publish_settings()

    def publish_settings(self) -> None:
        """To TensorBoard and the trackers, once, as `config.json` has them: a resume that trains
        nothing changes none."""
        if ranks.rank() == 0 and not self._has_published:
            settings = short_settings(read_config(self.folder.path))
            write_hparams(settings, self.folder.path)
            self.loggers.open_trackers(settings)
        self._has_published = True

    def log(self, numbers: Mapping[str, float], step: int) -> None:
        self.curves.add_numbers(numbers, step)
        self.loggers.write(numbers, step)

    def say(self, message: str) -> None:
        if not self.options.quiet and ranks.rank() == 0:
            print(for_terminal(message), flush=True)

    def mark(self, eval_score: float | None = None) -> None:
        """Note the state as it is now. An iteration keeps its `eval_score` through later marks."""
        state = self._get_state()
        if eval_score is None and state["iteration"] == self._marked["iteration"]:
            eval_score = self._marked["eval_score"]
        extra = {"eval_score": eval_score, "files": dict(self.journal.sizes)}
        self._marked = {"format_version": FORMAT_VERSION, **state, **extra}
        self._marked_at_step = self._optimizer.steps
        self.interrupts.check()

    def save(self) -> None:
        self._saving = True
        self._save()
        self._saving = False
        self.interrupts.check()

    def rescue(self, error: BaseException) -> None:
        """Save what can be saved, and say on the error how to go on."""
        self._saving = True  # which holds back signals
        with suppress(OSError):
            if self._can_save() and self.interrupts.stopped_together:
                self._save()
            elif self._can_save() and not self._is_sharded() and ranks.rank() == 0:
                self._save(on_rank_zero=lambda write: write())  # the other ranks may be gone
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            error.add_note(f"Make room for {self.folder.path}.")
        if self._saved_iteration:
            error.add_note(
                f"The run is saved up to iteration {self._saved_iteration}. To go on: ppo-gym "
                f"resume {self.folder.path}, or train(resume=True) in its script."
            )

    @property
    def has_trained(self) -> bool:
        return self._marked["iteration"] > 0

    @property
    def is_evaluated(self) -> bool:
        """Whether the last marked iteration has a held-out score."""
        return self._marked["eval_score"] is not None

    def _save_and_exit(self) -> None:
        self.rescue(error := KeyboardInterrupt())
        notes = vars(error).get("__notes__", ())
        print(
            for_terminal(" ".join(["ppo-gym: interrupted.", *notes])), file=sys.stderr, flush=True
        )
        os._exit(130)

    def _can_save(self) -> bool:
        return self._marked_at_step == self._optimizer.steps

    def _may_stop_now(self) -> bool:
        return self._can_save() and not self._saving and not self._is_sharded()

    def _is_sharded(self) -> bool:
        """Then saving takes every rank."""
        return any(map(is_dtensor, self._optimizer.weights.values()))

    def _save(
        self, on_rank_zero: Callable[[Callable[[], None]], None] = ranks.on_rank_zero
    ) -> None:
        if self._marked["iteration"] <= self._saved_iteration:
            return
        weights = full_tensors(trained_tensors(self._model))
        moments = full_tensors(self._optimizer.tensors())
        on_rank_zero(lambda: self._write(weights, moments))
        self._saved_iteration, self.saved_at = self._marked["iteration"], time.monotonic()
        keep, score = self.options.keep_checkpoints, self._marked["eval_score"]
        on_rank_zero(lambda: self.folder.checkpoints.prune(keep, self._saved_iteration, score))

    def _write(self, weights: dict[str, Tensor], moments: dict[str, Tensor]) -> None:
        self.journal.sync()
        self.folder.checkpoints.save(weights, moments, self._marked | {"is_last": self.is_ending})


@contextmanager
def open_session(
    folder: RunFolder, model: nn.Module, optimizer: Optimizer, options: Options
) -> Iterator[Session]:
    """Takes over a folder that `RunFolder.claim` gave, and lets go of it at the end."""
    session = Session(folder, model, optimizer, options)
    with closing(folder), closing(session.journal), session.interrupts:
        try:
            yield session
        except BaseException as error:
            session.rescue(error)
            session.loggers.close(succeeded=False)
            if folder.is_new and not session.has_trained and ranks.rank() == 0:
                session.journal.close()
                folder.discard()  # nothing was learned, and the corrected command needs the name
            raise
        session.publish_settings()
        session.loggers.close(succeeded=True)
