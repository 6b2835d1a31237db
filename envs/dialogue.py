"""An environment written in text alone: it sets a task, and may answer between turns."""

import inspect
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Protocol, cast

import numpy as np

from ppo_gym.data.messages import Prompt, checked_prompt
from ppo_gym.envs import user_code
from ppo_gym.envs.calls import Call, Caller, Failure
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

    def __init__(self, source: DialogueSource, caller: Caller, workers: int) -> None:
        make: object = source
        if isinstance(source, str) and user_code.names_code(source):
            make = user_code.import_named(source)
        if not callable(make):
            raise InputError(
                f"dialogue must be a class with start and respond, or file.py:Class, not "
                f"{excerpt(source)}. Each episode gets an instance of its own."
            )
        self._make: Callable[[], object] = make
        self._caller, self._workers = caller, workers
        self.name = user_code.name_of(make, otherwise="dialogue")

    def start(self, seed: int) -> tuple[Dialogue, Prompt] | None:
        """A new dialogue and its prompt, or None if that failed and is skipped."""

        async def awaited(dialogue: Dialogue, prompt: Awaitable[Prompt]) -> object:
            return dialogue, await prompt

        def attempt() -> object:
            dialogue = self._new()
            prompt = dialogue.start(np.random.default_rng(seed))
            return awaited(dialogue, prompt) if inspect.isawaitable(prompt) else (dialogue, prompt)

        [started] = self._caller.run([Call(self.name, attempt, "in start")], workers=1)
        if not isinstance(started, tuple):
            return None
        return started[0], checked_prompt(started[1], f"What {self.name}.start gave")

    def respond(self, dialogues: list[Dialogue], replies: list[str]) -> list[Response | None]:
        """Each dialogue's response to its reply, or None if that failed and is skipped."""
        calls = [
            Call(
                self.name, partial(dialogue.respond, reply), f"for {excerpt(reply)}", has_state=True
            )
            for dialogue, reply in zip(dialogues, replies, strict=True)
        ]
        return list(map(self._checked, self._caller.run(calls, self._workers), replies))

    def _new(self) -> Dialogue:
        made = self._make()
        # From Python 3.12, `isinstance` with the protocol would refuse a wrapper that delegates.
        if not all(hasattr(made, method) for method in ("start", "respond")):
            raise InputError(f"{self.name} needs the methods start(rng) and respond(reply).")
        return cast(Dialogue, made)

    def _checked(self, result: object, reply: str) -> Response | None:
        if isinstance(result, Failure):
            return None
        match result:
            case (str() | None as answer, value) if (reward := as_number(value)) is not None:
                return answer, reward
        raise InputError(
            f"{self.name}.respond gave {excerpt(result)} for the reply {excerpt(reply)}. Return "
            "an answer (text, or None to end the episode) and a finite number."
        )
