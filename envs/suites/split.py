"""Keeps a suite's evaluation questions out of training.

Other seeds are not enough: many tasks have few questions, or a fixed dataset. So a hash of each
question says on which side it is, and a seed draws until it has one of its own side.
"""

import hashlib
import math
import random
from collections.abc import Callable, Iterable

from ppo_gym.envs.randomness import HELD_OUT_SEEDS
from ppo_gym.envs.suites import checked_kwarg, class_names
from ppo_gym.errors import InputError

HELD_OUT_SHARE = 0.1
_MOST_DRAWS = 500


def usual_share(env: object, questions: set[str]) -> float:
    """`questions` names the classes whose first observation is the whole question.

    Other games hide theirs, or deal it as they go, so their evaluation is more games.
    """
    # A large room of Sokoban never comes twice, and takes seconds to draw.
    is_large = min(getattr(env, "dim_room", None) or [0]) >= 8
    return HELD_OUT_SHARE if class_names(env) & questions and not is_large else 0.0


class Split:
    """`ask` begins the episode of a seed and gives its question, or None if that seed has none.

    With `dataset`, which is every question, the share is exact.
    """

    def __init__(
        self,
        task: str,
        ask: Callable[[int], str | None],
        share: float,
        dataset: Iterable[str] | None = None,
    ) -> None:
        self._task, self._ask = task, ask
        share = checked_kwarg("held_out_share", share, float, at_least=0, at_most=0.9)
        self.share = self._below = share
        self._first = None
        if self.share and (first := ask(0)) is not None:
            self._first = _place(first)  # it is for training, which thus always has a question
        if self.share and dataset is not None:
            places = sorted(set(map(_place, dataset)) - {self._first})
            self._below = [*places, 1.0][math.ceil(self.share * len(places))]

    def draw(self, seed: int) -> str:
        """The question that `ask` gave last. The first that is tried is the seed's own."""
        is_held_out, later_seeds = seed in HELD_OUT_SEEDS, random.Random(seed)
        for _ in range(_MOST_DRAWS):
            question = self._ask(seed)
            if question is not None and (not self.share or self._holds(question) == is_held_out):
                return question
            seed = later_seeds.getrandbits(31)
        raise InputError(
            f'"{self._task}" has too few different questions to keep some for evaluation. Vary it '
            "with --env-kwargs or, to evaluate on what it trains on, add --env-kwargs "
            "held_out_share=0."
        )

    def check(self) -> None:
        self.draw(HELD_OUT_SEEDS.start)

    def _holds(self, question: str) -> bool:
        place = _place(question)
        return place < self._below and place != self._first


def _place(question: str) -> float:
    """From 0 to 1, and the same in every process."""
    text = " ".join(question.split()).encode(errors="replace")
    return int.from_bytes(hashlib.sha256(text).digest()[:6]) / 2**48
