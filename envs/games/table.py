"""One game at a time: who moves, what each seat is paid, and how it ends for each."""

import copy
from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple, Protocol

import numpy as np

from ppo_gym.errors import InputError, excerpt, name_and_flag

SELF, RANDOM = "self", "random"
_MOST_DEALS = 100
_MOST_MOVES_IN_A_ROW = 100_000  # of opponents

Move = Callable[[Any], Any]
"""An opponent in one game: from what it observes to its action."""


class Turn(NamedTuple):
    seat: int
    observation: Any
    reward: float  # all that has come since its last move, during the others' too
    terminated: bool = False
    truncated: bool = False

    @property
    def is_last(self) -> bool:
        return self.terminated or self.truncated


class Game(Protocol):
    """Players take turns, as in PettingZoo's AEC API."""

    players: list[str]

    def reset(self, seed: int) -> None: ...

    def turn(self) -> Turn | None:
        """Each seat has a last one, with no move. None once all have had that."""

    def play(self, action: Any) -> None: ...

    def random_move(self, rng: np.random.Generator) -> Any:
        """A legal one, for the seat whose turn it is."""

    def player_of(self, policy: Any) -> Move:
        """A trained `Policy` as an opponent, with a memory of its own."""

    def close(self) -> None: ...


class Table:
    def __init__(self, game: Game) -> None:
        self.game, self.to_move = game, 0

    def start(self, seed: int, opponents: Mapping[int, Move] | None = None) -> list[Turn]:
        """The turns of the other seats, up to the first that wants a move."""
        self.game.reset(seed)
        self._opponents, seats = opponents or {}, len(self.game.players)
        self._totals, self._owed, self._has_moved = [0.0] * seats, [0.0] * seats, [False] * seats
        return self._advance()

    def start_against(self, opponent: Any, seed: int) -> Turn:
        """Consecutive seeds go round the seats. A game that ends before our move is dealt anew."""
        game, rng = self.game, np.random.default_rng(seed)

        def new_player() -> Move:
            if opponent in (None, SELF, RANDOM):
                return lambda _: game.random_move(rng)
            return game.player_of(opponent)

        for _ in range(_MOST_DEALS):
            others = [x for x in range(len(game.players)) if x != seed % len(game.players)]
            turns = self.start(seed, {seat: new_player() for seat in others})
            if turns and not turns[0].is_last:
                return turns[0]
            seed = int(rng.integers(2**31))
        raise InputError(
            f"{_MOST_DEALS} games in a row ended before the policy's first move. Name another "
            f"{name_and_flag('opponent')}."
        )

    def play(self, action: Any) -> list[Turn]:
        self._has_moved[self.to_move] = True
        self.game.play(action)
        return self._advance()

    def final_info(self, seat: int) -> dict[str, Any]:
        """Against opponents, the seat with the highest return has won."""
        info: dict[str, Any] = {"player": self.game.players[seat]}
        if self._opponents:
            lead = self._totals[seat] - max(self._totals[x] for x in self._opponents)
            info["outcome"] = "win" if lead > 0 else "loss" if lead < 0 else "draw"
            info["is_success"] = lead > 0
        return info

    def _advance(self) -> list[Turn]:
        turns = []
        for _ in range(_MOST_MOVES_IN_A_ROW):
            if (turn := self.game.turn()) is None:
                break
            seat = turn.seat
            self._totals[seat] += turn.reward
            if seat in self._opponents:
                if not turn.is_last:
                    self.game.play(self._opponents[seat](turn.observation))
                continue
            # What comes before a seat's first move is paid with that move.
            self._owed[seat] += turn.reward
            reward = self._owed[seat] if self._has_moved[seat] else 0.0
            self._owed[seat] -= reward
            turns.append(turn._replace(reward=reward))
            if not turn.is_last:
                self.to_move = seat
                break
        return turns


def seating(seeds: Mapping[int, int], seats: int) -> list[list[int]]:
    """For self-play: each game's envs, by seat. The envs of a group, which share a seed, have the
    same seat in games that start alike. So a group's baseline is one seat's. Any that are left over
    sit out."""
    groups = [list(envs) for _, envs in groupby(seeds, seeds.get)]
    rounds = zip(*[iter(groups)] * seats, strict=False)
    return [list(envs) for together in rounds for envs in zip(*together, strict=False)]


def check_enough_envs(games: Sequence[object], seats: int) -> None:
    if not games:
        raise InputError(
            f"Self-play takes an env for each of {seats} seats, or with groups a group for each. "
            f"Raise {name_and_flag('num_envs')}."
        )


def checked_opponent(opponent: Any) -> Any:
    if opponent in (None, SELF, RANDOM) or hasattr(opponent, "predict"):
        return opponent
    raise InputError(
        f'The opponent is "{SELF}", "{RANDOM}" or a policy, and not {excerpt(opponent)}. For a '
        "run, pass ppo_gym.load(run_dir)."
    )


def with_own_memory(policy: Any) -> Any:
    own = copy.copy(policy)
    own.reset()
    return own
