"""Where a user's function runs, and how it is ended when its time is up."""

import asyncio
import ctypes
import inspect
import re
import signal
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import cache
from queue import SimpleQueue
from typing import Any

from ppo_gym.errors import InputError

_INTERRUPT = getattr(signal, "SIGURG", None)  # math-verify and its like take SIGALRM
_SECONDS_BETWEEN_INTERRUPTS = 1.0

Work = tuple[Callable[[], object], Future[object]]


class TimeIsUp(BaseException):
    """Raised inside a call. `except Exception` lets it through."""


def can_interrupt_this_thread() -> bool:
    return _INTERRUPT is not None and threading.current_thread() is threading.main_thread()


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """Raises `TimeIsUp` in the main thread, even where that sleeps or waits on a socket."""
    assert _INTERRUPT is not None
    is_over, main = threading.Event(), threading.get_ident()

    def interrupt() -> None:
        pause = seconds
        while not is_over.wait(pause):
            signal.pthread_kill(main, _INTERRUPT)
            pause = _SECONDS_BETWEEN_INTERRUPTS

    def on_interrupt(*_: object) -> None:
        if not is_over.is_set():
            raise TimeIsUp

    earlier = signal.signal(_INTERRUPT, on_interrupt)
    try:
        threading.Thread(target=interrupt, daemon=True).start()
        yield
    finally:
        is_over.set()
        signal.signal(_INTERRUPT, earlier)


class Worker:
    """One thread, so that what a call has opened in it can be used by the next. It is a daemon,
    so the exit never waits for one that hangs."""

    def __init__(self) -> None:
        self._queue: SimpleQueue[Work | None] = SimpleQueue()
        self.thread = threading.Thread(target=_serve, args=[self._queue], daemon=True)
        self.thread.start()
        weakref.finalize(self, self._queue.put, None)

    def submit(self, function: Callable[[], object]) -> Future[object]:
        self._queue.put((function, future := Future[object]()))
        return future

    def end(self) -> None:
        """Raises `TimeIsUp` in it, as soon as it runs Python again."""
        self._queue.put(None)
        thread, error = ctypes.c_ulong(self.thread.ident or 0), ctypes.py_object(TimeIsUp)
        ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, error)


def _serve(queue: SimpleQueue[Work | None]) -> None:
    with suppress(TimeIsUp):
        for work in iter(queue.get, None):
            do(*work)
            del work  # it holds the caller, whose end is to end this thread


def do(function: Callable[[], object], future: Future[object]) -> None:
    if future.set_running_or_notify_cancel():
        future.set_result(function())


def uses_math_verify(code: object) -> bool:
    """Whether its module does. That fails outside the main thread, and rewards often take any
    error for a wrong answer."""
    if "math_verify" not in sys.modules:
        return False
    code = getattr(code, "func", code)
    names = getattr(code, "__globals__", None) or vars(inspect.getmodule(code) or object)
    return any(map(_is_of_math_verify, list(names.values())))


def check_can_be_async(function: Any) -> None:
    """An async function runs on our event loop's thread, where math-verify's time limits fail."""
    if not (inspect.iscoroutinefunction(function) and inspect.isfunction(function)):
        return
    source = function.__code__
    for code in (source, *filter(inspect.iscode, source.co_consts)):
        calls_it = any(_is_of_math_verify(function.__globals__.get(x)) for x in code.co_names)
        if calls_it and not re.search("parsing_timeout|timeout_seconds", str(code.co_consts)):
            raise InputError(
                f"{function.__name__} is async and uses math-verify, which needs the main thread. "
                "Make it a plain function."
            )


def _is_of_math_verify(thing: object) -> bool:
    home = thing if inspect.ismodule(thing) else inspect.getmodule(thing)
    return home is not None and home.__name__.startswith("math_verify")


@cache
def event_loop(process: int, purpose: str = "calls") -> asyncio.AbstractEventLoop:
    """One for each process, because async clients bind to the loop that they were first used on.

    It has a thread of its own, because a notebook already runs a loop in the main one.
    """
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop
