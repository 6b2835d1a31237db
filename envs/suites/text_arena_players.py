"""A game of TextArena for several players."""

import copy
import re
from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from ppo_gym.envs.games.match import Match, Shown, speaker
from ppo_gym.envs.games.table import Move, Turn
from ppo_gym.envs.randomness import OwnRandomness
from ppo_gym.envs.suites import PARSE_ERRORS, class_names, explaining_failure, isolated
from ppo_gym.envs.suites.trust import check_no_code_execution
from ppo_gym.envs.user_code import import_suite
from ppo_gym.errors import InputError, in_users_code, name_and_flag

_MOST_PLAYERS, _MOST_CANDIDATES = 15, 300
_IN_BRACKETS = re.compile(r"\[[^\[\]\n]{1,40}\]")


class TextArenaMatch(Match):
    def __init__(
        self, task: str, players: int, opponent: Any, trust_code: bool, env_kwargs: dict[str, Any]
    ) -> None:
        super().__init__(partial(_Arena, task, players, trust_code, env_kwargs), opponent)


def fewest_players(task: str, env_kwargs: dict[str, Any]) -> int:
    """A game refuses a number that it cannot be played by."""
    library = import_suite("textarena", "textarena")
    with explaining_failure(task), isolated(OwnRandomness(0)):
        for count in range(1, _MOST_PLAYERS + 1):
            env = unwrapped(library.make(task, **env_kwargs))
            try:
                env.reset(num_players=count, seed=0)
            except (AssertionError, ValueError) as error:
                if "player" not in str(error).lower() or count == _MOST_PLAYERS:
                    raise
                continue
            states = class_names(env.state) - {"SinglePlayerState"}
            if count > 1 or not any("Player" in name for name in states):
                break
    return count


def unwrapped(env: Any) -> Any:
    """Its wrappers repeat the whole history, which the conversation holds already."""
    while "Wrapper" in class_names(env):
        env = env.env
    return env


class _Arena:
    """The rewards come at the end. A seat is shown the messages since its last move."""

    def __init__(self, task: str, players: int, trust_code: bool, kwargs: dict[str, Any]) -> None:
        self._library = import_suite("textarena", "textarena")
        self._task, self._make = task, partial(self._library.make, task, **kwargs)
        self.players = [f"Player {seat}" for seat in range(players)]
        self.reset(0)
        if not trust_code:
            check_no_code_execution(task, self._env, "step")

    def reset(self, seed: int) -> None:
        self._randomness = OwnRandomness(seed)
        with explaining_failure(self._task), isolated(self._randomness):
            self._env = self._make()  # some draw their board when they are made
            self._env.reset(num_players=len(self.players), seed=seed)
        self._game, self._seat = unwrapped(self._env), 0
        self._last_turns: Iterator[Turn] | None = None
        self._examples: list[dict[str, None]] = [{} for _ in self.players]
        self._has_found_a_move = False

    def turn(self) -> Turn | None:
        if self._last_turns is not None:
            return next(self._last_turns, None)
        self._seat, messages = self._game.get_observation()
        action, lines = self._library.ObservationType.PLAYER_ACTION, []
        for sender, text, kind in messages:
            if kind != action:
                lines.append(text)
            elif sender != self._seat:
                lines.append(f"Player {sender}: {text}")
        shown = "\n".join(lines) or "It is your turn."
        self._examples[self._seat] |= dict.fromkeys(_IN_BRACKETS.findall(shown))
        return Turn(self._seat, Shown(shown), 0.0)

    def play(self, reply: str) -> None:
        seats = range(len(self.players))
        with isolated(self._randomness):
            try:
                done, _ = self._env.step(reply)
                rewards = self._env.close()[0] if done else None
            except PARSE_ERRORS as error:  # which loses, as an invalid move does
                if in_users_code(error):
                    raise
                done, rewards = (
                    True,
                    {x: -1 if x == self._seat else int(len(seats) == 2) for x in seats},
                )
        if done:
            paid = [float((rewards or {}).get(seat, 0)) for seat in seats]
            self._last_turns = (Turn(seat, None, paid[seat], terminated=True) for seat in seats)

    def random_move(self, rng: np.random.Generator) -> str:
        """TextArena lists no legal moves. So this tries, on a copy of the game, those in brackets
        that the seat has been shown, with other numbers too."""
        examples = list(self._examples[self._seat])[-_MOST_CANDIDATES:]
        candidates = sorted({move for example in examples for move in _variants(example)})
        for index in rng.permutation(len(candidates))[: 10 * _MOST_CANDIDATES]:
            if self._is_legal(candidates[index]):
                self._has_found_a_move = True
                return candidates[index]
        if not self._has_found_a_move:
            raise InputError(
                f"A random player finds no legal move in {self._task}. Name a run as "
                f"{name_and_flag('opponent')}, or train by self-play with --eval-episodes 0."
            )
        return ""

    def player_of(self, policy: Any) -> Move:
        return speaker(policy, has_history=True)

    def close(self) -> None: ...

    def _is_legal(self, move: str) -> bool:
        trial, refusals = copy.deepcopy(self._game), []
        trial.state.set_invalid_move = lambda *args, **kwargs: refusals.append(move)
        with isolated(OwnRandomness(0)):
            try:
                trial.step(move)
            except PARSE_ERRORS:
                return False
        return not refusals


def _variants(example: str) -> list[str]:
    words = re.split(r"\d+", example)
    if len(words) not in (2, 3):
        return [example]
    numbers = product(range(100 if len(words) == 2 else 10), repeat=len(words) - 1)
    return [
        example,
        *("".join(f"{a}{b}" for a, b in zip(words, [*x, ""], strict=True)) for x in numbers),
    ]
