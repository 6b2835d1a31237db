"""Instances of a user's class, which are built once, used for many episodes, and closed."""

import inspect
import threading
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ppo_gym.envs.text.calls.caller import Call, Caller, Job
from ppo_gym.envs.text.calls.failures import Failure, where_raised


@dataclass(eq=False)
class Lease:
    instance: Any
    worker: int | None
    thread: threading.Thread  # it stays in the one that built it, as sqlite demands


class Pool:
    def __init__(self, name: str, build: Callable[[], Any], caller: Caller) -> None:
        self.name, self._build, self._caller = name, build, caller
        self._open: dict[Lease, None] = {}
        self._free: dict[threading.Thread, deque[Lease]] = defaultdict(deque)

    def take(self, worker: int | None) -> Lease:
        """From within a call in that worker."""
        thread = threading.current_thread()
        if free := self._free[thread]:
            return free.popleft()
        lease = Lease(self._build(), worker, thread)
        self._open[lease] = None
        return lease

    def give_back(self, lease: Lease, is_reusable: bool) -> None:
        if lease in self._open and is_reusable:
            self._free[lease.thread].append(lease)
        else:
            self._close([lease])

    def close(self) -> None:
        self._free.clear()
        self._close(list(self._open))

    def _close(self, leases: list[Lease]) -> None:
        leases = [lease for lease in leases if lease in self._open]
        for lease in leases:
            del self._open[lease]
        self._caller.run(self._closing(x) for x in leases if has_close(type(x.instance)))

    def _closing(self, lease: Lease) -> Job[None]:
        """A failure here costs no episode, and must not hide why a run has stopped."""
        close = lease.instance.close
        result = yield Call(self.name, close, "in close", worker=lease.worker, expects=bool)
        if isinstance(result, Failure):
            cause = where_raised(result.error) if result.error else "it took too long"
            self._caller.warn_once(self.name, "close", f"{self.name} did not close: {cause}.")


def has_close(kind: type) -> bool:
    """One that needs arguments, as for a ticket, means something else."""
    close = getattr(kind, "close", None)
    if not inspect.isfunction(close):
        return False
    named = list(inspect.signature(close).parameters.values())[1:]
    return all(
        x.default is not x.empty or x.kind in (x.VAR_KEYWORD, x.VAR_POSITIONAL) for x in named
    )
