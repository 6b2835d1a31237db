"""One run of a program, in a thread of its own, and what it does: it asks, returns or raises."""

import asyncio
import inspect
import os
import secrets
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Any, NamedTuple

from ppo_gym.envs.text.calls import threads
from ppo_gym.envs.text.programs.protocol import APIError, ChatRequest

GRACE = 2.0  # seconds for a program to wind up, once its episode is over


class Asked(NamedTuple):
    request: ChatRequest
    answer: Future[dict[str, Any]]


class Returned(NamedTuple):
    value: object


class Session:
    def __init__(self) -> None:
        self.key = f"sk-{secrets.token_urlsafe(24)}"
        self._loop = threads.event_loop(os.getpid())
        self._events: asyncio.Queue[Asked | Returned | BaseException] = asyncio.Queue()
        self._error: BaseException | None = None
        self._asked: list[Asked] = []
        self._lock, self._is_closed = threading.Lock(), False
        self._worker = threads.Worker()

    def run(self, program: Callable[[], object]) -> None:
        def work() -> None:
            try:
                result = program()
                if inspect.isawaitable(result):
                    result = asyncio.run(_awaited(result))
                self._tell(Returned(result))
            except BaseException as error:
                self._tell(error)

        self._running = self._worker.submit(work)

    async def handle(self, request: ChatRequest, is_retry: bool) -> dict[str, Any]:
        """In the server's thread. A client whose patience has run out gets the first answer."""
        with self._lock:
            if self._is_closed:
                raise _over()
            asked = next(
                (x for x in reversed(self._asked) if is_retry and x.request == request), None
            )
            if asked is None:
                self._asked.append(asked := Asked(request, Future()))
                asked.answer.set_running_or_notify_cancel()  # a client that leaves cancels nothing
                self._tell(asked)
        return await asyncio.wrap_future(asked.answer)

    async def next_event(self) -> Asked | Returned:
        """Raises what the program has raised, however often it is tried."""
        event = self._error or await self._events.get()
        if isinstance(event, BaseException):
            self._error = event
            raise event
        return event

    def close(self) -> None:
        """A program that waits for an answer gets an error, and is ended if it goes on."""
        with self._lock:
            self._is_closed = True
            unanswered = [x.answer for x in self._asked if not x.answer.done()]
        for answer in unanswered:
            answer.set_exception(_over())
        if not self._running.done():
            timer = threading.Timer(GRACE if unanswered else 0, self._end)
            timer.daemon = True
            timer.start()

    def _end(self) -> None:
        if not self._running.done():
            self._worker.end()

    def _tell(self, event: Asked | Returned | BaseException) -> None:
        self._loop.call_soon_threadsafe(self._events.put_nowait, event)


def _over() -> APIError:
    return APIError(
        400, "The episode is over: it has no tokens or turns left.", "context_length_exceeded"
    )


async def _awaited(awaitable: Awaitable[object]) -> object:
    return await awaitable
