"""Calls a user's functions, plain or async: side by side, within a time limit, and again."""

import asyncio
import inspect
import math
import os
import threading
import time
import traceback
import warnings
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any, cast

import anyio
import tenacity

from ppo_gym.config.envs import TextSettings
from ppo_gym.errors import InputError, InputWarning, brief, name_and_flag

STALL_SECONDS = 30.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 60.0  # seconds before a retry

_RunSync = Callable[[Callable[[], object]], Awaitable[object]]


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
    """Follows the settings `call_timeout`, `call_retries` and `on_call_failure`.

    Each call is a task on an event loop. Its function runs in a worker thread or, where there is
    neither a time limit nor a second worker, in the thread that waits for it.
    """

    def __init__(self, settings: TextSettings, expects_failures: bool = False) -> None:
        """With `expects_failures`, each is only handed back: not retried, raised or warned of."""
        self._timeout, self._retries = settings.call_timeout, settings.call_retries
        self._skips = settings.on_call_failure == "skip"
        self._expects_failures = expects_failures
        self._warned: set[tuple[str, str]] = set()
        self._not_before = 0.0  # when a server that refused a call wants the next

    def run(self, calls: Sequence[Call], workers: int) -> list[object]:
        """The result of each call, in order. It is a `Failure` only if those are to be skipped.

        At most `workers` plain functions run at a time, and any number of async ones.
        """
        if not calls:
            return []
        here = _WaitingThread()
        # Some functions use signals, which work only in the main thread.
        is_inline = self._timeout is None and min(workers, len(calls)) == 1
        all_calls = self._gather(calls, workers, here.run_sync if is_inline else _in_a_thread)
        future = asyncio.run_coroutine_threadsafe(all_calls, _event_loop(os.getpid()))
        try:
            return here.wait_for(future)
        except _StopError as stop:
            raise stop.error from stop.error.__cause__
        finally:
            future.cancel()

    async def _gather(
        self, calls: Sequence[Call], workers: int, run_sync: _RunSync
    ) -> list[object]:
        slots = asyncio.Semaphore(workers)
        tasks = [asyncio.create_task(self._retried(call, slots, run_sync)) for call in calls]
        try:
            return await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    async def _retried(self, call: Call, slots: asyncio.Semaphore, run_sync: _RunSync) -> object:
        def may_retry(result: object) -> bool:
            if not isinstance(result, Failure):
                return False
            if isinstance(result.error, KeyboardInterrupt):
                raise _StopError(result.error)
            if self._expects_failures:
                return False
            if isinstance(result.error, InputError):
                raise _StopError(result.error)
            self._not_before = max(self._not_before, time.monotonic() + _retry_after(result.error))
            return not (call.has_state and result.goes_on)

        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_result(may_retry),
            stop=tenacity.stop_after_attempt(self._retries + 1),
            wait=tenacity.wait_exponential(_FIRST_PAUSE, _LONGEST_PAUSE),
            retry_error_callback=lambda state: state.outcome and state.outcome.result(),
        )
        result: object = await retrying(self._attempt, call, slots, run_sync)
        if isinstance(result, Failure) and not self._expects_failures:
            self._give_up(call, result.error, retrying.statistics["attempt_number"] - 1)
        return result

    async def _attempt(self, call: Call, slots: asyncio.Semaphore, run_sync: _RunSync) -> object:
        if (pause := self._not_before - time.monotonic()) > 0:
            await asyncio.sleep(min(pause, _LONGEST_PAUSE))
        with ExitStack() as limits:
            async with slots:  # the clock starts once the call may
                stall = asyncio.get_running_loop().call_later(
                    STALL_SECONDS, self._report_stall, call
                )
                limits.callback(stall.cancel)
                limits.enter_context(anyio.move_on_after(self._timeout))
                timed_out = Failure(None, goes_on=True)
                result = await run_sync(partial(_guarded, call.function))
            if inspect.isawaitable(result):  # an async function has only just begun
                timed_out = Failure(None)
                result = await _awaited(result)
            return result
        return timed_out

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


class _StopError(Exception):
    """Carries an error to the waiting thread. A KeyboardInterrupt would end the event loop."""

    def __init__(self, error: BaseException) -> None:
        self.error = error


class _WaitingThread:
    """Runs functions for the event loop while it waits for a result from there."""

    def __init__(self) -> None:
        self._jobs: SimpleQueue[tuple[Callable[[], object], Future] | None] = SimpleQueue()

    def run_sync(self, function: Callable[[], object]) -> Awaitable[object]:
        self._jobs.put((function, future := Future[object]()))
        return asyncio.wrap_future(future)

    def wait_for(self, result: Future[list[object]]) -> list[object]:
        result.add_done_callback(lambda _: self._jobs.put(None))
        for function, future in iter(self._jobs.get, None):
            if future.set_running_or_notify_cancel():
                future.set_result(function())
        return result.result()


def _in_a_thread(function: Callable[[], object]) -> Awaitable[object]:
    """anyio's threads are daemons, so the exit never waits for one that hangs."""
    any_number = anyio.CapacityLimiter(math.inf)
    return anyio.to_thread.run_sync(function, abandon_on_cancel=True, limiter=any_number)


def _guarded(function: Callable[[], object]) -> object:
    try:
        return function()
    except BaseException as error:  # a reward may run generated code that calls `exit()`
        return Failure(error)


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
        if cast(
            asyncio.Task, asyncio.current_task()
        ).cancelling():  # by us, and not by the function
            raise
        return Failure(error)


def _retry_after(error: BaseException | None) -> float:
    """The seconds that an HTTP error asks its client to wait."""
    response = getattr(error, "response", error)  # requests and httpx have one, and urllib is one
    with suppress(AttributeError, KeyError, TypeError, ValueError):
        return float(response.headers["Retry-After"])  # type: ignore[union-attr]
    return 0.0


def _where_raised(error: BaseException) -> str:
    """The error with its line in the user's code, which stands in for a traceback."""
    our_folder = Path(__file__).parents[1].resolve()
    for frame, line in traceback.walk_tb(error.__traceback__):
        file = Path(frame.f_code.co_filename)
        if not file.resolve().is_relative_to(our_folder):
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
