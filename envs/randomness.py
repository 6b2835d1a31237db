"""Gives code that draws from Python's and NumPy's global generators a stream of its own."""

import random
import threading
import types
from collections.abc import Awaitable, Callable, Generator, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

# Those of evaluation. Training's are lower, and an episode without a seed draws a far larger one.
HELD_OUT_SEEDS = range(2**31, 2**32)

_lock = threading.RLock()  # the generators are shared by all threads
_PATIENCE = 1.0  # seconds


class OwnRandomness:
    """So a seed decides an episode, however many others are played between its turns."""

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._states: tuple[Any, Any] | None = None  # made at first use, which may never come

    @contextmanager
    def in_use(self, patiently: bool = True) -> Iterator[None]:
        """Without patience it goes on without its stream, where another call has hung in one."""
        if not _lock.acquire(timeout=-1 if patiently else _PATIENCE):
            yield
            return
        with ExitStack() as stack:
            stack.callback(_lock.release)
            self._swap()
            stack.callback(self._swap)
            yield

    @types.coroutine
    def around(self, awaitable: Awaitable[object]) -> Generator[Any, Any, object]:
        """The same awaitable, with the stream in use whenever it runs."""
        steps = _as_coroutine(awaitable)
        resume: Callable[[Any], Any] = steps.send
        given: object = None
        while True:
            try:
                with self.in_use(patiently=False):
                    awaited = resume(given)
            except StopIteration as stop:
                return stop.value
            try:
                resume, given = steps.send, (yield awaited)
            except BaseException as error:
                resume, given = steps.throw, error

    def _swap(self) -> None:
        own, self._states = self._states, (random.getstate(), np.random.get_state())
        if own is None:
            random.seed(self._seed)
            np.random.seed(self._seed % 2**32)
        else:
            random.setstate(own[0])
            np.random.set_state(own[1])


async def _as_coroutine(awaitable: Awaitable[object]) -> object:
    return await awaitable
