"""Says when each rollout is played: just before its update, or during the one before that."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import nullcontext
from typing import TypeVar

import torch

from ppo_gym.algorithm.agent import device_of
from ppo_gym.algorithm.optimizer import Optimizer
from ppo_gym.config.fields import Values
from ppo_gym.distributed import ranks
from ppo_gym.rollout.actor import Actor
from ppo_gym.rollout.buffer import RolloutBuffer
from ppo_gym.rollout.collector import Collector

T = TypeVar("T")


class Pacer:
    """It is never more than one rollout ahead, so none is dropped, and a run repeats.

    The envs stay in the thread that trains, as users' code may need. The update gets another.
    """

    def __init__(self, collector: Collector, actor: Actor, optimizer: Optimizer) -> None:
        self._collector, self._actor, self._optimizer = collector, actor, optimizer
        self._device = device_of(actor.agent)
        self._ahead: Future[RolloutBuffer] | None = None
        self._before: Values | None = None  # the collector's state without that rollout

    def next_rollout(self, iteration: int, progress: float) -> RolloutBuffer:
        ahead, self._ahead, self._before = self._ahead, None, None
        if ahead is not None:
            return ahead.result()
        with ranks.failing_together() if self._actor.is_apart else nullcontext():
            self._actor.keep_up(iteration, trained_in=iteration)
            return self._collector.next_rollout(iteration, progress, self._actor.version)

    def while_collecting(self, update: Callable[[], T], iteration: int, progress: float) -> T:
        """Runs the update of `iteration`, and plays the next rollout, which starts at `progress`.

        An error or a signal in that waits for `next_rollout`, so that the update is still saved.
        """
        with ranks.failing_together():
            self._actor.keep_up(iteration, trained_in=iteration + 1)
        self._before = self._collector.state_dict()
        result, self._ahead = Future[T](), Future[RolloutBuffer]()
        self._optimizer.steps += 1  # from here on, no earlier state may be saved
        threading.Thread(target=self._settle, args=[result, update], daemon=True).start()
        try:
            self._optimizer.outlasts_signals = True
            with ranks.failing_together():
                buffer = self._collector.next_rollout(iteration + 1, progress, self._actor.version)
            self._optimizer.outlasts_signals = False
            self._ahead.set_result(buffer)
        except BaseException as error:
            self._optimizer.outlasts_signals = False
            self._ahead.set_exception(error)
        return result.result()

    def state_dict(self) -> Values:
        """A checkpoint holds no rollout. Whole episodes that were played ahead are played again
        after a resume, and a run by steps goes on from where its envs are."""
        has_failed = self._ahead is not None and self._ahead.exception() is not None
        if self._before is not None and (self._collector.plays_whole_episodes or has_failed):
            return self._before
        return self._collector.state_dict()

    def load_state_dict(self, state: Values) -> None:
        self._ahead = self._before = self._actor.version = None
        self._collector.load_state_dict(state)

    def drop_episodes(self) -> None:
        self._collector.drop_episodes()

    def _settle(self, result: Future[T], work: Callable[[], T]) -> None:
        try:
            if self._device.type == "cuda" and self._device.index is not None:
                torch.cuda.set_device(self._device)  # each thread has its own
            result.set_result(work())
        except BaseException as error:
            result.set_exception(error)
