"""Calls a user's functions, plain or async: concurrently, and with errors that name their line."""

import asyncio
import inspect
import os
import threading
import traceback
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

from ppo_gym.errors import InputError, brief


def run_concurrently(calls: Sequence[Callable[[], object]], workers: int) -> list[object]:
    """The result of each call, in order. Whatever the calls give to await is awaited together."""
    if workers == 1 or len(calls) <= 1:
        results = [call() for call in calls]
    else:
        with ThreadPoolExecutor(min(workers, len(calls))) as threads:
            results = list(threads.map(lambda call: call(), calls))
    if not any(map(inspect.isawaitable, results)):
        return results

    async def result_of(result: object) -> object:
        return await result if inspect.isawaitable(result) else result

    async def gather() -> list[object]:
        return await asyncio.gather(*map(result_of, results))

    return asyncio.run_coroutine_threadsafe(gather(), _event_loop(os.getpid())).result()


def guarded(call: Callable[[], object], explain: Callable[[BaseException], str]) -> object:
    """The result of a user's function, plain or async. What it raises becomes an `InputError`.

    So does `SystemExit`, because a reward may run generated code that calls `exit()`.
    """

    def as_input_error(error: BaseException) -> InputError:
        return error if isinstance(error, InputError) else InputError(explain(error))

    async def wait_for(awaitable: Awaitable[object]) -> object:
        try:
            return await awaitable
        except (Exception, SystemExit) as error:
            raise as_input_error(error) from error

    try:
        result = call()
    except (Exception, SystemExit) as error:
        raise as_input_error(error) from error
    if inspect.isawaitable(result):
        return wait_for(result)
    return result


def where_raised(error: BaseException) -> str:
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
