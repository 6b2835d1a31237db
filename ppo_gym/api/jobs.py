"""Runs jobs side by side, each in a new Python process with its share of the cores.

`multiprocessing` would import the user's script again in each, and cannot pass it a lambda.
"""

import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Generic, TypeVar

import cloudpickle
import gymnasium as gym
import torch
from gymnasium.envs.registration import EnvSpec

from ppo_gym.distributed.launch import check_single_process, leave_hung_threads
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
    threads = max(1, torch.get_num_threads() // at_once)
    waiting, results = list(jobs), {}
    running: dict[int, _Process[T]] = {}  # by the line of its progress bar
    with tempfile.TemporaryDirectory() as folder:
        try:
            while waiting or running:
                for line in range(at_once):
                    if line in running and running[line].has_ended():
                        process = running.pop(line)
                        results[process.name] = process.result()
                    if line not in running and waiting:
                        name = waiting.pop(0)
                        file = Path(folder, str(len(waiting)))
                        running[line] = _Process(name, jobs[name], envs, file, threads, line)
                time.sleep(0.05)
        except BaseException as error:
            _stop(list(running.values()), error)
            if waiting:
                error.add_note(f"Not begun: {', '.join(waiting)}.")
            raise
    return [results[name] for name in jobs]


class _Process(Generic[T]):
    def __init__(
        self,
        name: str,
        job: Callable[[], T],
        envs: Sequence[EnvSpec],
        file: Path,
        threads: int,
        line: int,
    ) -> None:
        self.name, self._file = name, file
        try:
            file.write_bytes(cloudpickle.dumps((job, envs)))
        except Exception as error:
            raise InputError(
                f"A setting or a callback cannot be sent to another process ({brief(error)}). "
                "Leave out jobs (--jobs)."
            ) from error
        variables = {
            "OMP_NUM_THREADS": str(threads),
            "MKL_NUM_THREADS": str(threads),
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
            "PYTHONIOENCODING": "utf-8",
            "TQDM_DESC": f"{name}: ",
        }
        if sys.stderr.isatty():
            variables["TQDM_POSITION"] = str(line)
        with file.with_suffix(".out").open("wb") as printed:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, file],
                env=os.environ | variables,
                stdin=subprocess.PIPE,
                stdout=printed,
                start_new_session=True,  # so that Ctrl-C comes once, through `ask_to_stop`
                creationflags=vars(subprocess).get("CREATE_NEW_PROCESS_GROUP", 0),  # on Windows
            )

    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def ask_to_stop(self) -> None:
        if self._process.stdin:
            self._process.stdin.close()

    def kill(self) -> None:
        self._process.kill()

    def result(self) -> T:
        """Waits, prints what the job printed, and gives its result or raises its error."""
        code = self._process.wait()
        self.ask_to_stop()
        if printed := self._file.with_suffix(".out").read_text("utf-8", "replace"):
            print(f"\n{self.name}\n{printed}", end="", flush=True)
        outcome = self._file.with_suffix(".result")
        if not outcome.exists():
            raise ChildProcessError(
                f"The process of {self.name} ended with code {code}. If it ran out of memory, "
                "lower jobs (--jobs)"
            )
        result = cloudpickle.loads(outcome.read_bytes())
        if isinstance(result, BaseException):
            raise result
        return result


def _stop(processes: list[_Process], cause: BaseException) -> None:
    """Their notes on how to go on join the error that ends all."""
    try:
        for process in processes:
            process.ask_to_stop()
        for process in processes:
            try:
                process.result()
            except BaseException as error:
                if not process.has_ended():  # a second Ctrl-C
                    return
                for note in vars(error).get("__notes__", ()):
                    cause.add_note(note)
    finally:
        for process in processes:
            process.kill()


def _work(file: Path) -> None:
    def stop_with_parent() -> None:
        os.read(pipe, 1)  # returns when the parent closes the pipe, or dies
        if os.name == "posix":
            os.kill(os.getpid(), signal.SIGTERM)
        else:
            signal.raise_signal(signal.SIGTERM)  # there, `kill` gives no chance to save

    pipe = os.dup(0)  # on Windows, loading a library waits for any read of the standard input
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    show_warnings_plainly()
    try:
        threading.Thread(target=stop_with_parent, daemon=True).start()
        job, envs = cloudpickle.loads(file.read_bytes())
        gym.registry.update({spec.id: spec for spec in envs})
        with hidden_in_errors():
            result = job()
    except BaseException as error:
        if not isinstance(error, InputError | OSError | KeyboardInterrupt):
            traceback.print_exc()
        result = _sendable(error)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    file.with_suffix(".result").write_bytes(cloudpickle.dumps(result))


def _sendable(error: BaseException) -> BaseException:
    """A user's own kind of error may not survive pickling."""
    try:
        return cloudpickle.loads(cloudpickle.dumps(error))
    except Exception:
        plain = ChildProcessError(brief(error))
        vars(plain)["__notes__"] = vars(error).get("__notes__", [])
        return plain


if __name__ == "__main__":
    _work(Path(sys.argv[1]))
    leave_hung_threads(0)
