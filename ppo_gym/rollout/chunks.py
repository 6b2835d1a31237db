"""Chunks of actions and late outcomes: two abilities that make long episodes cheap.

Until a stop, some envs' next observation is the last one plus the action. Such an env can take the
whole run of actions in one call, and answer it later. Each action is still a step, with its own
log-prob and value. The steps before a chunk's last have no reward, and are `mid_turn`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

Info = dict[str, Any]
"""Gymnasium's `info`, in which an env may put anything."""


@dataclass(frozen=True)
class Request:
    """An env asks for the actions that continue `sequence`, up to and including a stop."""

    env: int
    sequence: np.ndarray
    limit: int
    stop_actions: frozenset[int] = frozenset()
    is_stop: Callable[[list[int]], bool] | None = None
    """Given the actions so far, for a stop that no single action makes."""
    legal: Callable[[list[int]], list[int]] | None = None
    """Given the actions so far, those that may follow."""

    def is_met_by(self, actions: list[int]) -> bool:
        if len(actions) >= self.limit or actions[-1] in self.stop_actions:
            return True
        return self.is_stop is not None and self.is_stop(actions)


@dataclass(frozen=True)
class Chunk:
    """What an agent gives for a request. The arrays have one entry for each step."""

    request: Request
    actions: np.ndarray
    log_probs: np.ndarray
    values: np.ndarray | None = None
    masks: Sequence[np.ndarray] = ()
    """For its store: the actions that each one was chosen among, unless any could be."""


ActInChunks = Callable[[list[Request], dict[str, Any], bool], list[Chunk]]
"""Takes on new requests, with `act`'s cache and `deterministic`, and gives the chunks that it has
finished. It is called again while any is unfinished. A sharded agent makes one pass a call."""


class Outcome(NamedTuple):
    """Of the last action of a chunk."""

    env: int
    reward: float
    terminated: bool
    info: Info


class ChunkedEnv(Protocol):
    """One episode of each env, as `step` would play them."""

    def start(self, seeds: Sequence[int], options: Any) -> None:
        """As `reset`, with its `ResetOptions`."""

    def request(self, env: int) -> Request | None:
        """Of an env that has started, or whose outcome did not end its episode. At the start, None
        says that it waits for an outcome, as a seat does until its first turn."""

    def send(self, env: int, actions: list[int]) -> None:
        """The env may begin to work on its answer."""

    def recv(self, may_wait: bool) -> list[Outcome]:
        """`may_wait` says that the agent has nothing else to do."""
