"""Runs jobs: our own steps in the thread that trains, and between them calls of a user's code."""

import asyncio
import inspect
import os
import threading
import time
import warnings
from collections import defaultdict
from collections.abc import Awaitable, Callable, Generator, Iterable
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, TypeVar, cast

import anyio
import tenacity

from ppo_gym.config.envs import TextSettings
from ppo_gym.envs.randomness import OwnRandomness
from ppo_gym.envs.text.calls import threads
from ppo_gym.envs.text.calls.failures import Failure, where_raised
from ppo_gym.errors import InputError, InputWarning, name_and_flag

STALL_SECONDS = 30.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 60.0  # seconds before a retry
_RETRIES_OF_AN_OUTAGE = 3
_MOST_THREADS = _MOST_HUNG_THREADS = 256
_NOT_TRIED = object()

T = TypeVar("T")


@dataclass(frozen=True)
class Call:
    name: str  # as a message begins with it
    function: Callable[[], object]
    about: str  # what it was called on
    advice: str = "Fix it."  # for when it raises
    worker: int | None = None  # calls with one number share a thread; None is the one that trains
    workers: int = 1  # of those, how many may be at work
    randomness: OwnRandomness | None = None
    runs_alone: bool = False  # so even in a worker it can have the global generators
    has_state: bool = False  # two calls of it must not run at once
    expects: Callable[[Failure], bool] = lambda _: False  # those are only handed back
    earlier_tries: int = 0


Job = Generator[Call, Any, T]
"""Is sent the result of each call: a `Failure` only if that was expected, or is to be skipped."""


def worker_for(env: int, workers: int) -> int | None:
    """Each env has a thread of its own, up to a point, so that a hung call costs no other its."""
    return env % max(workers, _MOST_THREADS) if workers > 1 else None


def one(call: Call) -> Job[Any]:
    return (yield call)


class Caller:
    """Follows the settings `call_timeout`, `call_retries` and `on_call_failure`.

    A plain call without a worker runs at once. Any other is a task on an event loop, as is a retry.
    """

    def __init__(self, settings: TextSettings) -> None:
        self._timeout, self._retries = settings.call_timeout, settings.call_retries
        self._skips = settings.on_call_failure == "skip"
        self._warned: set[tuple[str, str]] = set()
        self._not_before: dict[str, float] = defaultdict(float)  # by name: as a server has asked
        self._slots: dict[int, asyncio.Semaphore] = {}
        self._workers: dict[int | None, threads.Worker] = defaultdict(threads.Worker)
        self._turns: dict[int | None, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._hung: list[threading.Thread] = []
        self._need_main_thread: set[str] = set()
        self._tasks: set[Future[Any]] = set()
        self._inbox: SimpleQueue[Callable[[], None]] = SimpleQueue()  # for the thread that trains

    def run(self, jobs: Iterable[Job[T]]) -> list[T]:
        """Side by side, where their calls allow that."""
        results = list(map(self.start, jobs))
        self.wait(lambda: all(result.done() for result in results))
        return [result.result() for result in results]

    def start(self, job: Job[T]) -> Future[T]:
        """It gets on only during `start` and `wait`."""
        result = Future[T]()
        self._or_cancel(partial(self._advance, job, result, None))
        return result

    def wait(self, is_enough: Callable[[], bool], patience: float | None = None) -> None:
        """It also ends once nothing has happened for `patience` seconds."""
        while not (self._inbox.empty() and is_enough()):
            news: list[Callable[[], None]] = []
            self._or_cancel(partial(self._listen, news, patience))
            if not news:
                return
            self._or_cancel(news[0])

    def _listen(self, news: list[Callable[[], None]], patience: float | None) -> None:
        with suppress(Empty):
            news.append(self._inbox.get(timeout=patience))

    def cancel(self) -> None:
        tasks, self._tasks = self._tasks, set()
        for task in tasks:
            task.cancel()

    def give_up(self, call: Call, failure: Failure, tries: str = "") -> None:
        """Stops the run or, if failures are skipped, warns."""
        error = failure.error
        what = f"raised {where_raised(error)}" if error else f"took over {self._timeout:g} s"
        problem = f"{call.name} {what}, {call.about}{tries}."
        if failure.goes_on and call.has_state and self._retries:
            problem += " It is still running, so it is not tried again, as an async one would be."
        if self._skips:
            self.warn_once(call.name, "skip", f"{problem} Such episodes stay out of the update.")
            return
        advice = call.advice if error else f"Raise {name_and_flag('call_timeout')}."
        if failure.is_outage:
            advice = "Check the service that it uses."
        if failure.is_in_wrong_thread:
            advice = (
                "Async code and workers have their own threads: make it plain, with one worker."
            )
        raise InputError(
            f"{problem} {advice} If it fails only now and then, set {name_and_flag('call_retries')}"
            f", or {name_and_flag('on_call_failure')} to skip."
        ) from error

    def warn_once(self, name: str, topic: str, message: str) -> None:
        if (name, topic) not in self._warned:
            self._warned.add((name, topic))
            warnings.warn(message, InputWarning, stacklevel=1)

    def retries_of(self, failure: Failure) -> int:
        if self._retries is not None:
            return self._retries
        client_gave_up = failure.error is not None and failure.is_time_out
        return _RETRIES_OF_AN_OUTAGE if failure.is_outage or client_gave_up else 0

    def _or_cancel(self, function: Callable[[], None]) -> None:
        try:
            function()
        except BaseException:
            self.cancel()
            raise

    def _advance(self, job: Job[T], result: Future[T], answer: object) -> None:
        """As far as it gets without waiting."""
        while True:
            try:
                call = job.send(answer)
            except StopIteration as stop:
                result.set_result(stop.value)
                return
            here = self._runs_here(call)
            is_due = not call.earlier_tries and time.monotonic() >= self._not_before[call.name]
            first = self._call_here(call) if here and is_due else _NOT_TRIED
            if first is _NOT_TRIED or inspect.isawaitable(first) or self._may_retry(call, first, 1):
                break
            answer = self._checked(call, first, tries=1)

        def go_on() -> None:
            if task in self._tasks:
                self._tasks.remove(task)
                self._advance(job, result, self._checked(call, *task.result()))

        retried = self._retried(call, first, threads.can_interrupt_this_thread())
        task = asyncio.run_coroutine_threadsafe(retried, threads.event_loop(os.getpid()))
        self._tasks.add(task)
        task.add_done_callback(lambda _: self._inbox.put(go_on))

    def _runs_here(self, call: Call, can_interrupt: bool | None = None) -> bool:
        if call.name in self._need_main_thread:
            return True
        if can_interrupt is None:
            can_interrupt = threads.can_interrupt_this_thread()
        return call.worker is None and (self._timeout is None or can_interrupt)

    def _call_here(self, call: Call) -> object:
        stall = threading.Timer(STALL_SECONDS, self._report_stall, [call])
        stall.daemon = True
        try:
            stall.start()
            with ExitStack() as stack:
                if call.randomness:
                    stack.enter_context(call.randomness.in_use(patiently=False))
                if self._timeout is not None and threads.can_interrupt_this_thread():
                    stack.enter_context(threads.time_limit(self._timeout))
                return call.function()
        except KeyboardInterrupt:
            raise
        except threads.TimeIsUp:
            return Failure(None)
        except BaseException as error:  # a reward may run generated code that calls `exit()`
            return Failure(error)
        finally:
            stall.cancel()

    async def _retried(self, call: Call, first: object, can_interrupt: bool) -> tuple[object, int]:
        """The last result, and the number of tries."""
        tries = call.earlier_tries

        async def attempt() -> object:
            nonlocal first, tries
            result, first, tries = first, _NOT_TRIED, tries + 1
            if result is _NOT_TRIED:
                await asyncio.sleep(self._not_before[call.name] - time.monotonic())
                result = await self._call_elsewhere(call, can_interrupt)
            if not inspect.isawaitable(result):
                return result
            with self._limits(call):  # an async function has only just begun
                return await _awaited(call.randomness.around(result) if call.randomness else result)
            return Failure(None)

        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_result(lambda result: self._may_retry(call, result, tries)),
            wait=tenacity.wait_exponential(_FIRST_PAUSE * 2**tries, _LONGEST_PAUSE),
        )
        if tries:
            await asyncio.sleep(_FIRST_PAUSE)
        result: object = await retrying(attempt)
        return result, tries

    async def _call_elsewhere(self, call: Call, can_interrupt: bool) -> object:
        if not self._runs_here(call, can_interrupt):
            slots = self._slots.setdefault(call.workers, asyncio.Semaphore(call.workers))
            async with self._turns[call.worker], slots:  # the clock starts once the call may
                result = await self._call_in_worker(call)
            if not (isinstance(result, Failure) and result.needs_main_thread):
                return result
            self._need_main_thread.add(call.name)
        future = Future[object]()
        self._inbox.put(partial(threads.do, partial(self._call_here, call), future))
        return await asyncio.wrap_future(future)

    async def _call_in_worker(self, call: Call) -> object:
        if not call.runs_alone:
            call = replace(call, randomness=None)
        worker = self._workers[call.worker]
        with self._limits(call):
            return await asyncio.wrap_future(worker.submit(partial(_guarded, call)))
        self._workers.pop(call.worker).end()
        self._hung = [thread for thread in (*self._hung, worker.thread) if thread.is_alive()]
        if len(self._hung) > _MOST_HUNG_THREADS:
            raise InputError(
                f"{call.name} has left {len(self._hung)} calls waiting in threads, where they "
                "cannot be ended. Make it async, or give its client a time-out."
            )
        return Failure(None, goes_on=True)

    def _limits(self, call: Call) -> ExitStack:
        """On the event loop. When the time is up, what follows the block runs."""
        limits = ExitStack()
        stall = asyncio.get_running_loop().call_later(STALL_SECONDS, self._report_stall, call)
        limits.callback(stall.cancel)
        limits.enter_context(anyio.move_on_after(self._timeout))
        return limits

    def _may_retry(self, call: Call, result: object, tries: int) -> bool:
        if not isinstance(result, Failure):
            return False
        again_at = time.monotonic() + min(result.retry_after, _LONGEST_PAUSE)
        self._not_before[call.name] = max(self._not_before[call.name], again_at)
        if call.expects(result) or isinstance(result.error, InputError | KeyboardInterrupt):
            return False
        return tries <= self.retries_of(result) and not (call.has_state and result.goes_on)

    def _checked(self, call: Call, result: object, tries: int) -> object:
        if not isinstance(result, Failure):
            return result
        if isinstance(result.error, KeyboardInterrupt):
            raise result.error
        if not call.expects(result):
            if isinstance(result.error, InputError):
                raise result.error
            self.give_up(call, result, f", in the last of {tries} tries" if tries > 1 else "")
        return result

    def _report_stall(self, call: Call) -> None:
        message = f"{call.name} has not answered in {STALL_SECONDS:g} s, {call.about}."
        if self._timeout is None:
            message += f" Training waits for it, unless you set {name_and_flag('call_timeout')}."
        self.warn_once(call.name, "stall", message)


def then(result: Any, function: Callable[[Any], object]) -> object:
    """`function(result)`, or an awaitable of that if the result is still to be awaited."""
    if not inspect.isawaitable(result):
        return function(result)

    async def later() -> object:
        return function(await result)

    return later()


def _guarded(call: Call) -> object:
    try:
        with call.randomness.in_use(patiently=False) if call.randomness else ExitStack():
            return call.function()
    except BaseException as error:
        return Failure(error)


async def _awaited(awaitable: Awaitable[object]) -> object:
    try:
        return await awaitable
    except BaseException as error:  # a KeyboardInterrupt would end the event loop
        task = cast(asyncio.Task, asyncio.current_task())
        if task.cancelling():  # by us, and not by the function
            raise
        return Failure(error)
