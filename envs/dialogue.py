"""An environment written in text alone: it sets a task, and may answer between turns."""

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import numpy as np

from ppo_gym.data.messages import Prompt, checked_prompt
from ppo_gym.envs import user_code
from ppo_gym.envs.rewards import as_number
from ppo_gym.errors import InputError, excerpt


class Dialogue(Protocol):
    """One episode. The env makes a new one for each, so it may keep what it likes on `self`."""

    def start(self, rng: np.random.Generator) -> Prompt:
        """The prompt. Draw from `rng` alone, so that a seed decides the episode."""

    def respond(self, reply: str) -> tuple[str | None, float]:
        """An answer, or None to end the episode, and the reward for this reply. May be async."""


class Dialogues:
    """Makes a user's dialogues, calls them, and checks what they give."""

    def __init__(self, source: Any, workers: int) -> None:
        make = user_code.import_named(source) if user_code.names_code(source) else source
        if not callable(make):
            raise InputError(
                f"dialogue must be a class with start and respond, or file.py:Class, not "
                f"{excerpt(source)}. Each episode gets an instance of its own."
            )
        self._make: Callable[[], Dialogue] = make
        self._workers = workers
        self.name: str = getattr(getattr(make, "func", make), "__name__", "dialogue")

    def start(self, rng: np.random.Generator) -> tuple[Dialogue, Prompt]:
        dialogue = self._guarded(self._make, "when it was made")
        if not (hasattr(dialogue, "start") and hasattr(dialogue, "respond")):
            raise InputError(f"{self.name} needs the methods start(rng) and respond(reply).")
        [prompt] = user_code.side_by_side(
            [lambda: self._guarded(partial(dialogue.start, rng), "in start")], 1
        )
        checked_prompt(prompt, f"What {self.name}.start gave")
        return dialogue, prompt

    def respond(self, turns: list[tuple[Any, str]]) -> list[tuple[str | None, float]]:
        """The answer and reward for each pair of dialogue and reply."""
        calls = [
            partial(self._guarded, partial(dialogue.respond, reply), f"for {excerpt(reply)}")
            for dialogue, reply in turns
        ]
        results = user_code.side_by_side(calls, self._workers)
        return [self._checked(result, turn[1]) for result, turn in zip(results, turns, strict=True)]

    def _guarded(self, call: Callable[[], Any], when: str) -> Any:
        return user_code.guarded(
            call,
            lambda error: f"{self.name} raised {user_code.where_raised(error)}, {when}. Fix it.",
        )

    def _checked(self, result: Any, reply: str) -> tuple[str | None, float]:
        match result:
            case (str() | None as answer, value) if (reward := as_number(value)) is not None:
                return answer, reward
        raise InputError(
            f"{self.name}.respond gave {excerpt(result)} for the reply {excerpt(reply)}. Return "
            "an answer (text, or None to end the episode) and a finite number."
        )
