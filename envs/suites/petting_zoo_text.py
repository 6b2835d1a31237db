"""A game of PettingZoo with Discrete actions, in words."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress
from typing import Any

import numpy as np
from gymnasium import spaces

from ppo_gym.envs import user_code
from ppo_gym.envs.games.match import Match, Shown, speaker
from ppo_gym.envs.games.petting_zoo import PettingZooGame
from ppo_gym.envs.games.table import Move, Turn
from ppo_gym.envs.suites.gymnasium_game import (
    actions_by_name,
    check_is_readable,
    generic_wording,
    worded,
)
from ppo_gym.errors import InputError, excerpt
from ppo_gym.rollout.actions import MASK


class PettingZooText(Match):
    """`wording` and `choices` are as for a Gymnasium env. The model names only legal actions."""

    def __init__(
        self,
        task: str,
        wording: Callable[..., str] | str | None = None,
        choices: Sequence[str] | None = None,
        opponent: Any = None,
        **env_kwargs: Any,
    ) -> None:
        super().__init__(partial(_InWords, task, wording, choices, env_kwargs), opponent)
        game: Any = self._table.game
        # As for an MLP, the observation is all that the policy sees.
        self.env_defaults = {"history": False, "choices": tuple(game.actions)}

    def legal_replies(self) -> Sequence[str] | None:
        return self.legal


class _InWords:
    def __init__(
        self, task: str, wording: Any, choices: Sequence[str] | None, env_kwargs: dict[str, Any]
    ) -> None:
        self._game = game = PettingZooGame(task, **env_kwargs)
        self.players, self.reset, self.close = game.players, game.reset, game.close
        if not isinstance(game.action_space, spaces.Discrete):
            raise InputError(
                f"A language model can play a game whose actions are Discrete, and {task} has "
                f"{excerpt(game.action_space)}. Leave out --model."
            )
        self._wording = user_code.import_named(wording) if isinstance(wording, str) else wording
        known = _WORDINGS.get(game.env.metadata.get("name"))
        self._usual = known[0] if known else None
        names = known[1] if known else None
        self.actions = actions_by_name(task, game.action_space, choices or names)
        if not (wording or self._usual):
            check_is_readable(game.observation_space)

    def turn(self) -> Turn | None:
        turn = self._game.turn()
        if turn is None or turn.is_last:
            return turn
        seen, legal = turn.observation, list(self.actions)
        if isinstance(seen, dict) and MASK in seen:
            legal = list(compress(legal, seen[MASK]))
        if self._wording:
            text = worded(self._wording, seen, env=self._game.env.unwrapped)
        elif self._usual:
            text = self._usual(seen["observation"], list(self.actions))
        else:
            if isinstance(seen, dict):
                seen = {key: x for key, x in seen.items() if key != MASK}
            text = f"Say {' or '.join(legal)}. {generic_wording(seen, None)}"
        return turn._replace(observation=Shown(text, legal))

    def play(self, reply: str) -> None:
        self._game.play(self.actions[reply])

    def random_move(self, rng: np.random.Generator) -> str:
        action = self._game.random_move(rng)
        return next(name for name, x in self.actions.items() if x == action)

    def player_of(self, policy: Any) -> Move:
        return speaker(policy, has_history=False)


def _tic_tac_toe(board: np.ndarray, squares: list[str]) -> str:
    ours, theirs = (" ".join(compress(squares, x)) or "none" for x in board.reshape(9, 2).T)
    return f"Tic-tac-toe. Theirs: {theirs}. Yours: {ours}. Take square"


def _connect_four(board: np.ndarray, columns: list[str]) -> str:
    rows = [" ".join(".XO"[ours + 2 * theirs] for ours, theirs in row) for row in board]
    return "\n".join(["Connect four. You are X.", " ".join(columns), *rows, "Take column"])


_WORDINGS: dict[str, tuple[Callable[[np.ndarray, list[str]], str], list[str]]] = {
    "tictactoe_v3": (_tic_tac_toe, list("123456789")),
    "connect_four_v3": (_connect_four, list("1234567")),
}
