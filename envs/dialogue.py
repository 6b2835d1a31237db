"""An environment written in text alone: it sets a task, and may answer between turns."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Protocol, cast

import numpy as np

from ppo_gym.data.messages import Prompt, checked_prompt
from ppo_gym.envs import user_code
from ppo_gym.envs.calls import guarded, run_concurrently, where_raised
from ppo_gym.envs.reward_functions import as_number
from ppo_gym.errors import InputError, excerpt

Response = tuple[str | None, float]  # the answer, and the reward for the reply


class Dialogue(Protocol):
    """One episode. The env makes a new one for each, so it may keep what it likes on `self`."""

    def start(self, rng: np.random.Generator) -> Prompt | Awaitable[Prompt]:
        """The prompt. Draw from `rng` alone, so that a seed decides the episode."""

    def respond(self, reply: str) -> Response | Awaitable[Response]:
        """An answer, or None to end the episode, and the reward for this reply. May be async."""


DialogueSource = Callable[[], Dialogue] | str  # a class, or `file.py:Class`


class Dialogues:
    """Makes a user's dialogues, calls them, and checks what they give."""

    def __init__(self, source: DialogueSource, workers: int) -> None:
        make: object = source
        if isinstance(source, str) and user_code.names_code(source):
            make = user_code.import_named(source)
        if not callable(make):
            raise InputError(
                f"dialogue must be a class with start and respond, or file.py:Class, not "
                f"{excerpt(source)}. Each episode gets an instance of its own."
            )
        self._make: Callable[[], object] = make
        self._workers = workers
        self.name = user_code.name_of(make, otherwise="dialogue")

    def start(self, rng: np.random.Generator) -> tuple[Dialogue, Prompt]:
        """A new dialogue and its prompt."""
        made = self._guarded(self._make, "when it was made")
        # From Python 3.12, `isinstance` with the protocol would refuse a wrapper that delegates.
        if not all(hasattr(made, method) for method in ("start", "respond")):
            raise InputError(f"{self.name} needs the methods start(rng) and respond(reply).")
        dialogue = cast(Dialogue, made)
        start = partial(self._guarded, partial(dialogue.start, rng), "in start")
        [prompt] = run_concurrently([start], workers=1)  # which awaits it, if it is async
        return dialogue, checked_prompt(prompt, f"What {self.name}.start gave")

    def respond(self, dialogues: list[Dialogue], replies: list[str]) -> list[Response]:
        """Each dialogue's response to its reply."""
        calls = [
            partial(self._guarded, partial(dialogue.respond, reply), f"for {excerpt(reply)}")
            for dialogue, reply in zip(dialogues, replies, strict=True)
        ]
        results = run_concurrently(calls, self._workers)
        return list(map(self._checked, results, replies))

    def _guarded(self, call: Callable[[], object], when: str) -> object:
        def explain(error: BaseException) -> str:
            return f"{self.name} raised {where_raised(error)}, {when}. Fix it."

        return guarded(call, explain)

    def _checked(self, result: object, reply: str) -> Response:
        match result:
            case (str() | None as answer, value) if (reward := as_number(value)) is not None:
                return answer, reward
        raise InputError(
            f"{self.name}.respond gave {excerpt(result)} for the reply {excerpt(reply)}. Return "
            "an answer (text, or None to end the episode) and a finite number."
        )
