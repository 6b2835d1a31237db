"""A game of TextArena, as a dialogue."""

from typing import Any

import numpy as np

from ppo_gym.envs.randomness import OwnRandomness
from ppo_gym.envs.suites import (
    PARSE_ERRORS,
    check_is_known,
    checked_kwarg,
    explaining_failure,
    isolated,
)
from ppo_gym.envs.suites.split import QuestionSplit, default_held_out_share
from ppo_gym.envs.suites.text_arena_players import TextArenaMatch, fewest_players, unwrapped
from ppo_gym.envs.suites.trust import check_no_code_execution
from ppo_gym.envs.user_code import import_suite
from ppo_gym.errors import InputError, in_users_code, name_and_flag

_INVALID_MOVE = -1.0  # what TextArena pays for one, unless a game says otherwise
_PLAYERS: dict[str, int] = {}  # by game, since finding that out takes a start of it
# Not Sudoku, whose boards never come twice, and take seconds to draw.
_PUZZLES = {
    *("CountdownEnv", "CrosswordsEnv", "CryptarithmEnv", "FifteenPuzzleEnv", "FrozenLakeEnv"),
    *("LightsOutEnv", "LogicPuzzleEnv", "PegJumpEnv", "RushHourEnv", "SlitherlinkEnv"),
    *("SokobanEnv", "ThreeCardMonteEnv", "TowerOfHanoiEnv", "WordLadderEnv", "WordSearchEnv"),
}


class TextArena:
    """The reward comes at the end of the game. Each response is the game's new messages."""

    is_reusable = True

    def __new__(
        cls,
        task: str,
        trust_code: bool = False,
        held_out_share: float | None = None,
        num_players: int | None = None,
        opponent: Any = None,
        **env_kwargs: Any,
    ) -> Any:
        """A game for several is a `Match`. Left out, their number is the fewest that it allows."""
        registry = import_suite("textarena", "textarena").envs.registration.ENV_REGISTRY
        check_is_known(task, registry, "TextArena", "Its README")
        players = checked_kwarg("num_players", num_players, int | None, at_least=1)
        if not players and (key := repr((task, env_kwargs))) not in _PLAYERS:
            _PLAYERS[key] = fewest_players(task, env_kwargs)
        if (players := players or _PLAYERS[key]) > 1:
            return TextArenaMatch(task, players, opponent, trust_code, env_kwargs)
        if opponent is not None:
            raise InputError(f"{task} is played alone. Leave out {name_and_flag('opponent')}.")
        return super().__new__(cls)

    def __init__(
        self,
        task: str,
        trust_code: bool = False,
        held_out_share: float | None = None,
        num_players: int | None = None,
        **env_kwargs: Any,
    ) -> None:
        self._library = import_suite("textarena", "textarena")
        self._task, self._env_kwargs = task, env_kwargs
        self._question_for(seed=0)
        if not trust_code:
            check_no_code_execution(task, self._env, "step")
        if held_out_share is None:
            held_out_share = default_held_out_share(self._game, _PUZZLES)
        self.split = QuestionSplit(task, self._question_for, held_out_share)
        self.check_held_out = self.split.check

    def start(self, rng: np.random.Generator, seed: int) -> str:
        return self.split.draw(seed)

    def respond(self, reply: str) -> tuple[str | None, float]:
        with isolated(self._randomness):
            try:
                done, _ = self._env.step(reply)
            except PARSE_ERRORS as error:
                if in_users_code(error):
                    raise
                return None, _INVALID_MOVE
            if not done:
                return self._new_messages(), 0.0
            rewards, _ = self._env.close()
        return None, rewards[0]

    def _question_for(self, seed: int) -> str:
        """Starts a game in a new env, because some draw their puzzle when made, or keep state."""
        with explaining_failure(self._task), isolated(OwnRandomness(seed)):
            self._env = self._library.make(self._task, **self._env_kwargs)
        self._game = unwrapped(self._env)
        self._randomness = OwnRandomness(seed)
        with explaining_failure(self._task), isolated(self._randomness):
            self._reset(seed)
            return self._new_messages()

    def _reset(self, seed: int) -> None:
        self._env.reset(num_players=1, seed=seed)
        state = self._game.state
        if not isinstance(state, self._library.SinglePlayerState):
            return
        original = state.set_invalid_move

        def set_invalid_move(reason: object = None, *rest: object, **kwargs: object) -> None:
            """Some games swap `reason` and `reward`, which would make the reward a string."""
            if rest and isinstance(rest[0], str):
                original(rest[0], reason, **kwargs)
            else:
                original(reason, *rest, **kwargs)

        state.set_invalid_move = set_invalid_move

    def _new_messages(self) -> str:
        own_move = self._library.ObservationType.PLAYER_ACTION
        _, messages = self._game.get_observation()
        # Some games log the move with their arguments out of order.
        return "\n".join(text for sender, text, kind in messages if own_move not in (sender, kind))
