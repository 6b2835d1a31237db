"""Runs jobs side by side, each in a new Python process with its share of the cores.

loky starts them. `multiprocessing` would import the user's script again in each, and cannot pass it
a lambda.
"""

import io
import multiprocessing
import os
import signal
import sys
import threading
import traceback
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import redirect_stdout, suppress
from typing import Any, TypeVar

import cloudpickle
import gymnasium as gym
import loky
import torch
from gymnasium.envs.registration import EnvSpec

from ppo_gym.distributed.launch import check_single_process
from ppo_gym.errors import InputError, brief, show_warnings_plainly
from ppo_gym.secrets import hidden_in_errors

T = TypeVar("T")


def run_jobs(jobs: Mapping[str, Callable[[], T]], at_once: int, envs: Sequence[EnvSpec]) -> list[T]:
    """The results, in order. If one fails, or on Ctrl-C, the others save and stop.

    `envs` are registered in each process, as the script may have registered them itself.
    """
    at_once = min(at_once, len(jobs))
    if at_once == 1:
        return [job() for job in jobs.values()]
    check_single_process("A command with jobs (--jobs)")
    threads = str(max(1, torch.get_num_threads() // at_once))
    waiting, results = deque(jobs), {}
    running: dict[Future, _Job] = {}
    try:
        while waiting or running:
            while waiting and len(running) < at_once:
                name, line = (
                    waiting.popleft(),
                    min({*range(at_once)} - {x.line for x in running.values()}),
                )
                job = _Job(name, jobs[name], envs, threads, line)
                running[job.future] = job
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                job = running.pop(future)
                results[job.name] = job.result()
    except BaseException as error:
        _stop(list(running.values()), error)
        if waiting:
            error.add_note(f"Not begun: {', '.join(waiting)}.")
        raise
    return [results[name] for name in jobs]


class _Job:
    """It has a pool of its own, because a pool that loses one process kills the others unsaved."""

    def __init__(
        self,
        name: str,
        work: Callable[[], object],
        envs: Sequence[EnvSpec],
        threads: str,
        line: int,
    ) -> None:
        self.name, self.line = name, line  # of its progress bar
        try:
            pickled = cloudpickle.dumps((work, envs))
        except Exception as error:
            raise InputError(
                f"A setting or a callback cannot be sent to another process ({brief(error)}). "
                "Leave out jobs (--jobs)."
            ) from error
        variables = {
            "OMP_NUM_THREADS": threads,
            "MKL_NUM_THREADS": threads,
            "TQDM_DESC": f"{name}: ",
        }
        if sys.stderr.isatty():
            variables["TQDM_POSITION"] = str(line)
        theirs, self.lifeline = multiprocessing.Pipe(duplex=False)
        self.pool = loky.ProcessPoolExecutor(
            1, initializer=_set_up, initargs=[theirs], env=variables
        )
        self.future = self.pool.submit(_work, pickled, os.getpid())

    def result(self) -> Any:
        """Waits, prints what the job printed, and gives its result or raises its error."""
        try:
            result, printed = self.future.result()
        except BrokenProcessPool as error:
            raise ChildProcessError(
                f"The process of {self.name} has died. If it ran out of memory, lower jobs (--jobs)"
            ) from error
        self.pool.shutdown(kill_workers=True)  # it may have threads that hang
        if printed:
            print(f"\n{self.name}\n{printed}", end="", flush=True)
        if isinstance(result, BaseException):
            raise result
        return result


def _stop(jobs: list[_Job], cause: BaseException) -> None:
    """Their notes on how to go on join the error that ends all."""
    try:
        for job in jobs:
            job.lifeline.close()
        for job in jobs:
            try:
                job.result()
            except BaseException as error:
                if not job.future.done():  # a second Ctrl-C
                    return
                for note in getattr(error, "__notes__", ()):
                    cause.add_note(note)
    finally:
        for job in jobs:
            job.pool.shutdown(kill_workers=True)


_lifeline: Any = None  # in a job's process


def _set_up(lifeline: Any) -> None:
    global _lifeline
    _lifeline = lifeline
    if os.name == "posix":
        os.setsid()  # so that Ctrl-C comes once, from the parent
    multiprocessing.set_start_method(None, force=True)  # async envs start as they do in the parent


def _work(pickled: bytes, parent: int) -> tuple[object, str]:
    def stop_with_parent() -> None:
        with suppress(EOFError):
            _lifeline.recv()  # ends when the parent closes the pipe, or dies
        if os.name == "posix":
            os.kill(os.getpid(), signal.SIGTERM)
        else:
            signal.raise_signal(signal.SIGTERM)  # there, `kill` gives no chance to save

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    show_warnings_plainly()
    printed = io.StringIO()
    try:
        threading.Thread(target=stop_with_parent, daemon=True).start()
        job, envs = cloudpickle.loads(pickled)
        gym.registry.update({spec.id: spec for spec in envs})
        with hidden_in_errors(), redirect_stdout(printed):
            result = job()
    except BaseException as error:
        if not isinstance(error, InputError | OSError | KeyboardInterrupt):
            traceback.print_exc()
        result = _sendable(error)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if os.getppid() != parent:  # it has died, and the pool's process would wait for it for ever
        os._exit(1)
    return result, printed.getvalue()


def _sendable(error: BaseException) -> BaseException:
    """A user's own kind of error may not survive pickling."""
    try:
        return cloudpickle.loads(cloudpickle.dumps(error))
    except Exception:
        plain = ChildProcessError(brief(error))
        plain.__notes__ = getattr(error, "__notes__", [])
        return plain
