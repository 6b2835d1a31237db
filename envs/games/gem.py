"""An env of GEM, as a dialogue."""

import logging
from typing import Any

import numpy as np

from ppo_gym.envs.games import suite
from ppo_gym.envs.games.reasoning import check_scorer
from ppo_gym.envs.randomness import OwnRandomness
from ppo_gym.errors import InputError

_USUAL_TURNS = 50


class GEM:
    """Each observation is shown with its `info["suffix"]`."""

    def __init__(self, task: str, trust_code: bool = False, **env_kwargs: Any) -> None:
        family, _, name = task.partition(":")
        if family == "rg":
            check_scorer(name, trust_code)
        elif family == "code" and not trust_code:
            raise InputError(
                f'"{task}" runs the code that the model writes, so the model could do anything '
                "that you can. To allow that, in a sandbox, add --trust-code."
            )
        root = logging.getLogger()
        level, handlers = root.level, list(root.handlers)
        library = suite("gem", "gem-llm")
        root.level, root.handlers = level, handlers  # importing it turns on every library's chatter
        with OwnRandomness(0).in_use():
            self._env = library.make(task, **env_kwargs)
        self.is_reusable = family != "game"  # the others are slow to load their data
        self.env_defaults = {"max_turns": max(vars(self._env).get("max_turns") or 0, _USUAL_TURNS)}

    def start(self, rng: np.random.Generator, seed: int) -> str:
        self._randomness = OwnRandomness(seed)
        with self._randomness.in_use():
            return _text(*self._env.reset(seed=seed % 2**32))

    def respond(self, reply: str) -> tuple[str | None, float]:
        with self._randomness.in_use():
            observation, reward, terminated, truncated, info = self._env.step(reply)
        return None if terminated or truncated else _text(observation, info), reward


def _text(observation: str, info: dict[str, Any]) -> str:
    return "\n".join(filter(None, [observation.rstrip("\n"), info.get("suffix")]))
