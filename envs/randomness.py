"""Gives code that draws from Python's and NumPy's global generators a stream of its own."""

import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

# Those of evaluation. Training's are lower, and an episode without a seed draws a far larger one.
HELD_OUT_SEEDS = range(2**31, 2**32)

_lock = threading.RLock()  # the generators are shared by all threads


class OwnRandomness:
    """So a seed decides an episode, however many others are played between its turns."""

    def __init__(self, seed: int) -> None:
        self._python = random.Random(seed).getstate()
        self._numpy = np.random.RandomState(seed % 2**32).get_state()

    @contextmanager
    def in_use(self) -> Iterator[None]:
        with _lock:
            self._swap()
            try:
                yield
            finally:
                self._swap()

    def _swap(self) -> None:
        python, numpy = random.getstate(), np.random.get_state()
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        self._python, self._numpy = python, numpy
