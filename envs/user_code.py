"""Finds the code that a user names as `file.py:name` or `module:name`, and runs it side by side."""

import asyncio
import importlib
import importlib.util
import inspect
import os
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from ppo_gym.errors import InputError, brief


def names_code(source: object) -> bool:
    return isinstance(source, str) and ":" in source and source.rpartition(":")[2].isidentifier()


def import_named(source: str) -> Any:
    location, _, name = source.rpartition(":")
    try:
        is_file = location.endswith(".py")
        module = _import_file(Path(location)) if is_file else import_module(location)
    except (Exception, SystemExit) as error:
        raise InputError(
            f"Cannot import {location} ({brief(error)}). Check that it is there and that it runs."
        ) from error
    if not callable(getattr(module, name, None)):
        own = [k for k, v in vars(module).items() if getattr(v, "__module__", 0) == module.__name__]
        raise InputError(
            f'{location} has no function or class "{name}" (found: {", ".join(own) or "none"}). '
            "Name one after the colon."
        )
    return getattr(module, name)


def import_module(name: str) -> ModuleType:
    """An installed module, or one in the working folder."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    return importlib.import_module(name)


def side_by_side(calls: Sequence[Callable[[], Any]], workers: int) -> list[Any]:
    """The result of each call, in order. Whatever the calls give to await is awaited together."""
    if workers == 1 or len(calls) <= 1:
        results = [call() for call in calls]
    else:
        with ThreadPoolExecutor(min(workers, len(calls))) as threads:
            results = list(threads.map(lambda call: call(), calls))
    if not any(map(inspect.isawaitable, results)):
        return results

    async def result_of(result: Any) -> Any:
        return await result if inspect.isawaitable(result) else result

    async def gather() -> list[Any]:
        return await asyncio.gather(*map(result_of, results))

    return asyncio.run_coroutine_threadsafe(gather(), _event_loop(os.getpid())).result()


def guarded(call: Callable[[], Any], explain: Callable[[BaseException], str]) -> Any:
    """The result of a user's function, plain or async. What it raises becomes an `InputError`."""

    def refusal(error: BaseException) -> Exception:
        return error if isinstance(error, InputError) else InputError(explain(error))

    async def wait_for(awaitable: Any) -> Any:
        try:
            return await awaitable
        except (Exception, SystemExit) as error:
            raise refusal(error) from error

    try:
        result = call()
    except (Exception, SystemExit) as error:  # as from generated code that a reward runs
        raise refusal(error) from error
    return wait_for(result) if inspect.isawaitable(result) else result


def where_raised(error: BaseException) -> str:
    """The error with its line in the user's code, which stands in for a traceback."""
    trace, place = error.__traceback__, ""
    while trace is not None and not place:
        file = trace.tb_frame.f_code.co_filename
        if Path(file).parent.resolve() != Path(__file__).parent.resolve():
            place = f" at line {trace.tb_lineno} of {Path(file).name}"
        trace = trace.tb_next
    return brief(error) + place


@cache
def _event_loop(process: int) -> asyncio.AbstractEventLoop:
    """One for the process, as async clients bind to theirs; in a thread, as notebooks run one."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


def _import_file(path: Path) -> ModuleType:
    path = Path(os.path.expanduser(path)).resolve(strict=True)
    return _run_file(path, path.stat().st_mtime_ns)


@cache
def _run_file(path: Path, modified: int) -> ModuleType:
    """Once for each version of the file, however many envs and rewards name it."""
    spec = importlib.util.spec_from_file_location(f"ppo_gym_user_{path.stem}", path)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.parent))  # so that it can import its neighbours
    spec.loader.exec_module(module)
    return module
