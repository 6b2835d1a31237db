"""A game in words as a dialogue, in which the policy has one seat and an opponent the others."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ppo_gym.envs.games.table import SELF, Game, Move, Table, checked_opponent


class Shown(NamedTuple):
    """What a seat observes of a game in words."""

    text: str
    legal: Sequence[str] | None = None


class SelfPlay(NamedTuple):
    new_game: Callable[[], Game]
    is_held_out_too: bool


class Match:
    """Without an opponent it asks for self-play, and plays a random one where there is none."""

    is_reusable = True

    def __init__(self, new_game: Callable[[], Game], opponent: Any) -> None:
        self._opponent, self._table = checked_opponent(opponent), Table(new_game())
        self.self_play = SelfPlay(new_game, opponent == SELF) if opponent in (None, SELF) else None
        self.facts = {"opponent_fingerprint": getattr(opponent, "fingerprint", None)}
        self.legal: Sequence[str] | None = None

    def start(self, rng: np.random.Generator, seed: int) -> str:
        self.final_info: dict[str, Any] = {}
        text, self.legal = self._table.start_against(self._opponent, seed).observation
        return text

    def respond(self, reply: str) -> tuple[str | None, float]:
        [turn] = self._table.play(reply)
        if turn.is_last:
            self.final_info = self._table.final_info(turn.seat)
            return None, turn.reward
        text, self.legal = turn.observation
        return text, turn.reward

    def close(self) -> None:
        self._table.game.close()


def speaker(policy: Any, has_history: bool) -> Move:
    """A language model as an opponent in one game."""
    chat: list[dict[str, str]] = []

    def move(shown: Shown) -> str:
        chat.append({"role": "user", "content": shown.text})
        prompt: Any = list(chat) if has_history else shown.text
        if has_history and not policy.agent.tokenizer.chat_template:
            prompt = "".join(message["content"] for message in chat)
        reply = policy.generate(prompt, choices=shown.legal)
        chat.append({"role": "assistant", "content": reply})
        return reply

    return move
