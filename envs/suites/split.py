"""Splits a suite's questions into a training set and a held-out set.

Separate seeds are not enough, because many tasks have few questions or a fixed dataset. So a
question's hash assigns it to a set, and an episode draws again until it gets one from its set.
"""

import hashlib
import math
import random
from collections.abc import Callable, Iterable

from ppo_gym.envs.randomness import HELD_OUT_SEEDS
from ppo_gym.envs.suites import checked_kwarg, class_names
from ppo_gym.errors import InputError

HELD_OUT_SHARE = 0.1
_MAX_DRAWS = 500


def default_held_out_share(env: object, question_classes: set[str]) -> float:
    """The share to hold out. It is 0 unless `env` is one of `question_classes`.

    Their first observation is the whole question. In other games it is partly hidden or random.
    """
    # A large room of Sokoban never comes twice, and takes seconds to draw.
    is_large = min(getattr(env, "dim_room", None) or [0]) >= 8
    return HELD_OUT_SHARE if class_names(env) & question_classes and not is_large else 0.0


class QuestionSplit:
    """Draws training or held-out questions by rejection sampling.

    `question_for(seed)` resets the env and returns its question, or None if that seed has none.
    Given `dataset`, which lists every question, the share is exact.
    """

    def __init__(
        self,
        task: str,
        question_for: Callable[[int], str | None],
        share: float,
        dataset: Iterable[str] | None = None,
    ) -> None:
        self._task, self._question_for = task, question_for
        share = checked_kwarg("held_out_share", share, float, at_least=0, at_most=0.9)
        self.share = self._threshold = share
        self._first_hash = None
        if self.share and (first := question_for(0)) is not None:
            self._first_hash = _unit_hash(first)  # never held out, so that training has a question
        if self.share and dataset is not None:
            hashes = sorted(set(map(_unit_hash, dataset)) - {self._first_hash})
            self._threshold = [*hashes, 1.0][math.ceil(self.share * len(hashes))]

    def draw(self, seed: int) -> str:
        """Returns a question from the set of `seed`, and leaves the env reset to that question."""
        is_held_out = seed in HELD_OUT_SEEDS
        later_seeds = random.Random(seed)
        for _ in range(_MAX_DRAWS):
            question = self._question_for(seed)
            if question is not None and (
                not self.share or self._is_held_out(question) == is_held_out
            ):
                return question
            seed = later_seeds.getrandbits(31)
        raise InputError(
            f'"{self._task}" has too few different questions to keep some for evaluation. Vary it '
            "with --env-kwargs or, to evaluate on what it trains on, add --env-kwargs "
            "held_out_share=0."
        )

    def check(self) -> None:
        self.draw(HELD_OUT_SEEDS.start)

    def _is_held_out(self, question: str) -> bool:
        value = _unit_hash(question)
        return value < self._threshold and value != self._first_hash


def _unit_hash(question: str) -> float:
    """A hash in [0, 1) that is the same in every process."""
    text = " ".join(question.split()).encode(errors="replace")
    return int.from_bytes(hashlib.sha256(text).digest()[:6]) / 2**48
