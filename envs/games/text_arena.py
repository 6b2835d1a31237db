"""A one-player game of TextArena, as a dialogue."""

from typing import Any

import numpy as np

from ppo_gym.envs.games import suite
from ppo_gym.envs.randomness import OwnRandomness
from ppo_gym.errors import InputError, brief

_USUAL_TURNS = 50


class TextArena:
    """The reward comes when the game is over. Each answer is what the game has said since."""

    def __init__(self, task: str, **env_kwargs: Any) -> None:
        self._library, self._task = suite("textarena", "textarena"), task
        with OwnRandomness(0).in_use():
            self._env = self._game = self._library.make(task, **env_kwargs)
            # Its wrappers repeat the whole history, which the conversation holds already.
            while isinstance(self._game, self._library.Wrapper):
                self._game = self._game.env
            self._reset(seed=0)
        turns = self._game.state.max_turns or _USUAL_TURNS
        self.env_defaults = {"max_turns": 2 * turns + 2}  # an invalid move may be made again

    def start(self, rng: np.random.Generator, seed: int) -> str:
        self._randomness = OwnRandomness(seed)
        with self._randomness.in_use():
            self._reset(seed)
            return self._news()

    def respond(self, reply: str) -> tuple[str | None, float]:
        with self._randomness.in_use():
            done, _ = self._env.step(reply)
            if not done:
                return self._news(), 0.0
            rewards, _ = self._env.close()
        return None, rewards[0]

    def _reset(self, seed: int) -> None:
        try:
            self._env.reset(num_players=1, seed=seed)
        except AssertionError as error:
            raise InputError(
                f"{self._task} cannot be played alone ({brief(error)}). Name a game for one player."
            ) from error

    def _news(self) -> str:
        own_move = self._library.ObservationType.PLAYER_ACTION
        _, messages = self._game.get_observation()
        return "\n".join(text for _, text, kind in messages if kind != own_move)
