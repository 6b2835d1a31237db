"""Calls a user's functions, plain or async: side by side, within a time limit, and again."""

import asyncio
import inspect
import math
import os
import threading
import time
import traceback
import warnings
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from ppo_gym.config.envs import TextSettings
from ppo_gym.errors import InputError, InputWarning, brief, name_and_flag

STALL_SECONDS = 30.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 60.0  # seconds before a retry


@dataclass(frozen=True)
class Call:
    name: str  # as a message begins with it
    function: Callable[[], object]
    about: str  # what it was called on
    advice: str = "Fix it."  # for when it raises
    has_state: bool = False  # two calls of it must not run at once


@dataclass(frozen=True)
class Failure:
    """Stands for the result of a call that raised or ran out of time."""

    error: BaseException | None  # None if it ran out of time
    goes_on: bool = False  # in a thread, which cannot be stopped


class Caller:
    """Follows the settings `call_timeout`, `call_retries` and `on_call_failure`."""

    def __init__(self, settings: TextSettings, expects_failures: bool = False) -> None:
        """With `expects_failures`, each is only handed back: not retried, raised or warned of."""
        self._timeout, self._retries = settings.call_timeout, settings.call_retries
        self._skips = settings.on_call_failure == "skip"
        self._expects_failures = expects_failures
        self._warned: set[tuple[str, str]] = set()
        self._not_before = 0.0  # when a server that refused a call wants the next

    def run(self, calls: Sequence[Call], workers: int) -> list[object]:
        """The result of each call, in order. It is a `Failure` only if those are to be skipped."""
        if not calls:
            return []
        results: dict[int, object] = {}
        pending = dict(enumerate(calls))
        for attempt in range(self._retries + 1):
            backoff = _FIRST_PAUSE * 2 ** min(attempt - 1, 10) if attempt else 0
            if (pause := max(backoff, self._not_before - time.monotonic())) > 0:
                time.sleep(min(pause, _LONGEST_PAUSE))
            again = {}
            with _Round(pending, workers, self._timeout, self._report_stall) as round_:
                while round_.is_running:
                    for index, result in round_.next_results().items():
                        results[index] = result
                        if isinstance(result, Failure) and self._retry(
                            calls[index], result, attempt
                        ):
                            again[index] = calls[index]
            if not (pending := dict(sorted(again.items()))):
                break
        return [results[index] for index in range(len(calls))]

    def _retry(self, call: Call, failure: Failure, attempt: int) -> bool:
        """Whether to try it again. If not, the failure is reported."""
        if self._expects_failures and not isinstance(failure.error, KeyboardInterrupt):
            return False
        if isinstance(failure.error, InputError | KeyboardInterrupt):
            raise failure.error
        self._not_before = max(self._not_before, time.monotonic() + _retry_after(failure.error))
        if attempt < self._retries and not (call.has_state and failure.goes_on):
            return True
        self._give_up(call, failure.error, attempt)
        return False

    def _give_up(self, call: Call, error: BaseException | None, attempt: int) -> None:
        what = f"raised {_where_raised(error)}" if error else f"took over {self._timeout:g} s"
        tries = f", in the last of {attempt + 1} tries" if attempt else ""
        problem = f"{call.name} {what}, {call.about}{tries}."
        if attempt < self._retries:
            problem += " It is still running, so it is not tried again, as an async one would be."
        if self._skips:
            self._warn_once(call.name, "skip", f"{problem} Such episodes stay out of the update.")
            return
        advice = call.advice if error else f"Raise {name_and_flag('call_timeout')}."
        raise InputError(
            f"{problem} {advice} If it fails only now and then, set {name_and_flag('call_retries')}"
            f", or {name_and_flag('on_call_failure')} to skip."
        ) from error

    def _report_stall(self, call: Call) -> None:
        message = f"{call.name} has not answered in {STALL_SECONDS:g} s, {call.about}."
        if self._timeout is None:
            message += f" Training waits for it, unless you set {name_and_flag('call_timeout')}."
        self._warn_once(call.name, "stall", message)

    def _warn_once(self, name: str, topic: str, message: str) -> None:
        if (name, topic) not in self._warned:
            self._warned.add((name, topic))
            warnings.warn(message, InputWarning, stacklevel=1)


class _Round:
    """One attempt at each call. At most `workers` plain ones run at a time, and any async ones."""

    def __init__(
        self,
        calls: dict[int, Call],
        workers: int,
        timeout: float | None,
        report_stall: Callable[[Call], None],
    ) -> None:
        self._calls, self._workers, self._timeout = calls, workers, timeout or math.inf
        # Some functions use signals, which work only in the main thread.
        self._uses_threads = timeout is not None or min(workers, len(calls)) > 1
        self._waiting = deque(calls)
        self._started: dict[int, float] = {}  # of the calls under way
        self._plain: dict[Future, int] = {}
        self._awaited: dict[Future, int] = {}
        self._is_over, self._report_stall = threading.Event(), report_stall

    def __enter__(self) -> "_Round":
        threading.Thread(target=self._watch, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._is_over.set()
        for future in self._awaited:
            future.cancel()

    @property
    def is_running(self) -> bool:
        return bool(self._waiting or self._started)

    def next_results(self) -> dict[int, object]:
        """Starts what may start, waits until something happens, and gives what has ended."""
        while self._waiting and len(self._plain) < self._workers:
            self._start(self._waiting.popleft())
        left = min(self._started.values()) + self._timeout - time.monotonic()
        wait([*self._plain, *self._awaited], min(max(left, 0), STALL_SECONDS), FIRST_COMPLETED)
        results: dict[int, object] = {}
        for index, result in (
            self._take_ended(self._plain) | self._take_ended(self._awaited)
        ).items():
            if inspect.isawaitable(result):  # an async function has only just begun
                loop = _event_loop(os.getpid())
                self._awaited[asyncio.run_coroutine_threadsafe(_awaited(result), loop)] = index
            else:
                results[index] = result
                del self._started[index]
        return results

    def _take_ended(self, futures: dict[Future, int]) -> dict[int, object]:
        ended: dict[int, object] = {}
        for future, index in list(futures.items()):
            if future.done():
                ended[futures.pop(future)] = future.result()
            elif time.monotonic() - self._started[index] >= self._timeout:
                ended[futures.pop(future)] = Failure(None, goes_on=not future.cancel())
        return ended

    def _start(self, index: int) -> None:
        future: Future = Future()
        future.set_running_or_notify_cancel()
        self._plain[future], self._started[index] = index, time.monotonic()

        def work() -> None:
            try:
                future.set_result(self._calls[index].function())
            except BaseException as error:  # a reward may run generated code that calls `exit()`
                future.set_result(Failure(error))

        if self._uses_threads:
            threading.Thread(target=work, daemon=True).start()  # the exit never waits for it
        else:
            work()

    def _watch(self) -> None:
        while not self._is_over.wait(STALL_SECONDS / 10):
            for index, started in self._started.copy().items():
                if time.monotonic() - started >= STALL_SECONDS:
                    self._report_stall(self._calls[index])


def then(result: Any, function: Callable[[Any], object]) -> object:
    """`function(result)`, or an awaitable of that if the result is still to be awaited."""
    if not inspect.isawaitable(result):
        return function(result)

    async def later() -> object:
        return function(await result)

    return later()


async def _awaited(awaitable: Awaitable[object]) -> object:
    try:
        return await awaitable
    except (Exception, SystemExit, asyncio.CancelledError) as error:
        return Failure(error)


def _retry_after(error: BaseException | None) -> float:
    """The seconds that an HTTP error asks its client to wait."""
    response = getattr(error, "response", error)  # requests and httpx have one, and urllib is one
    with suppress(AttributeError, KeyError, TypeError, ValueError):
        return float(response.headers["Retry-After"])  # type: ignore[union-attr]
    return 0.0


def _where_raised(error: BaseException) -> str:
    """The error with its line in the user's code, which stands in for a traceback."""
    our_folder = Path(__file__).parent.resolve()
    for frame, line in traceback.walk_tb(error.__traceback__):
        file = Path(frame.f_code.co_filename)
        if file.parent.resolve() != our_folder:
            return f"{brief(error)} at line {line} of {file.name}"
    return brief(error)


@cache
def _event_loop(process: int) -> asyncio.AbstractEventLoop:
    """One for each process, because async clients bind to the loop that they were first used on.

    It has a thread of its own, because a notebook already runs a loop in the main one.
    """
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop
