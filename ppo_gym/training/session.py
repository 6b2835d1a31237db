"""Keeps a run safe while it trains: saves at intervals, and on the way out."""

import errno
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any, Protocol

from torch import Tensor

from ppo_gym.compute import ranks
from ppo_gym.compute.optimizer import Optimizer
from ppo_gym.compute.sharding import full_tensors
from ppo_gym.compute.tensors import trained_tensors
from ppo_gym.runs.checkpoints import OPTIMIZER, WEIGHTS
from ppo_gym.runs.folder import RunFolder
from ppo_gym.runs.journal import Journal
from ppo_gym.runs.recorded import FORMAT_VERSION
from ppo_gym.training.interrupts import Interrupts

_LONGEST_UNSAVED = 600  # seconds


class Options(Protocol):
    @property
    def checkpoint_every(self) -> int | None: ...
    @property
    def keep_checkpoints(self) -> int: ...
    @property
    def quiet(self) -> bool: ...


class Session:
    """A trainer calls `mark` between its iterations. Only a marked state is ever saved, and only
    while the optimiser has taken no step since, so every checkpoint resumes exactly."""

    def __init__(
        self, folder: RunFolder, model: Any, optimizer: Optimizer, options: Options
    ) -> None:
        self.folder, self.journal = folder, Journal(folder.path)
        self.interrupts = Interrupts(lambda: self._can_save() and not self._saving)
        self._model, self._optimizer, self._options = model, optimizer, options
        self._marked: dict[str, Any] = {"iteration": 0}
        self._marked_at_step = optimizer.steps
        self._saved_iteration, self._saved_at = 0, time.monotonic()
        self._saving = False

    def restore(self) -> dict[str, Any] | None:
        """Load the last whole checkpoint, if there is one, and give the trainer's state."""
        checkpoint, state = ranks.on_rank_zero(self.folder.checkpoints.to_resume), None
        if checkpoint is not None:
            checkpoint.load(WEIGHTS, trained_tensors(self._model))
            checkpoint.load(OPTIMIZER, self._optimizer.tensors())
            self._marked = state = checkpoint.state()
            self._saved_iteration = checkpoint.iteration
            if not self._options.quiet and ranks.rank() == 0:
                print(f"Resuming from {checkpoint.path}", flush=True)
        ranks.on_rank_zero(lambda: self.journal.rewind(state["files"] if state else {}))
        return state

    def mark(self, state: dict[str, Any], eval_score: float | None = None) -> None:
        extra = {"eval_score": eval_score, "files": dict(self.journal.sizes)}
        self._marked = {"format_version": FORMAT_VERSION, **state, **extra}
        self._marked_at_step = self._optimizer.steps
        self.interrupts.check()

    def save_if_due(self, before: float, after: float, parts: int = 10) -> None:
        """Given the share of the budget that was spent before and after the last iteration."""
        every = self._options.checkpoint_every
        overdue = every is None and time.monotonic() - self._saved_at > _LONGEST_UNSAVED
        overdue = any(ranks.all_gather(overdue))
        evaluated = self._marked["eval_score"] is not None
        if overdue or evaluated or is_due(self._marked["iteration"], every, before, after, parts):
            self._save()
            self.interrupts.check()

    def rescue(self, error: BaseException) -> None:
        """Save what can be saved, and say on the error how to go on."""
        # Saving takes every rank, and after an error some may be gone.
        if self._can_save() and (ranks.world_size() == 1 or self.interrupts.stopped_together):
            with suppress(OSError):
                self._save()
        if self._saved_iteration:
            error.add_note(
                f"The run is saved up to iteration {self._saved_iteration}. To go on: ppo-gym "
                f"resume {self.folder.path}, or train(resume=True) in its script."
            )

    @property
    def has_trained(self) -> bool:
        return self._marked["iteration"] > 0

    def _can_save(self) -> bool:
        return self._marked_at_step == self._optimizer.steps

    def _save(self) -> None:
        if self._marked["iteration"] > self._saved_iteration:
            self._saving = True
            tensors = [
                full_tensors(x) for x in (trained_tensors(self._model), self._optimizer.tensors())
            ]
            ranks.on_rank_zero(lambda: self._write(*tensors))
            self._saved_iteration, self._saved_at = self._marked["iteration"], time.monotonic()
            ranks.on_rank_zero(
                lambda: self.folder.checkpoints.prune(self._options.keep_checkpoints)
            )
            self._saving = False

    def _write(self, weights: dict[str, Tensor], optimizer: dict[str, Tensor]) -> None:
        self.journal.sync()
        self.folder.checkpoints.save(weights, optimizer, self._marked)


@contextmanager
def open_session(
    folder: RunFolder, model: Any, optimizer: Optimizer, options: Options
) -> Iterator[Session]:
    """Takes over a folder that `RunFolder.claim` gave, and lets go of it at the end."""
    session = Session(folder, model, optimizer, options)
    with closing(folder), closing(session.journal), session.interrupts:
        try:
            yield session
        except BaseException as error:
            session.rescue(error)
            if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                error.__notes__ = [
                    f"Make room for {folder.path}.",
                    *getattr(error, "__notes__", ()),
                ]
            if folder.is_new and not session.has_trained and ranks.rank() == 0:
                session.journal.close()
                folder.discard()  # nothing was learned, and the corrected command needs the name
            raise


def is_due(iteration: int, every: int | None, before: float, after: float, parts: int) -> bool:
    """At the end, and `every` iterations or else as each of `parts` of the budget is spent."""
    return after >= 1 or (
        iteration % every == 0 if every else int(after * parts) > int(before * parts)
    )
