"""A task of reasoning-gym, as a dialogue of one turn."""

import inspect
import re
from typing import Any

import numpy as np

from ppo_gym.envs.games import suite
from ppo_gym.envs.randomness import OwnRandomness
from ppo_gym.errors import InputError
from ppo_gym.settings import nearest_name

# sympy's parser calls `eval` too. What a scorer takes from its own entry is not the model's.
_RUNS_TEXT = re.compile(r"\b(eval|exec|parse_expr|sympify)\((?!entry|metadata)")
_ANSWER = re.compile(r"<answer>(.*?)</answer>", re.DOTALL)


class ReasoningGym:
    """Pays what the task's scorer gives the reply, or what is in its last `<answer>` tags.

    Most scorers give part of the credit for containing the answer. `strict` pays only full credit.
    """

    is_reusable = True
    env_defaults = {"max_turns": 1}  # noqa: RUF012

    def __init__(
        self, task: str, trust_code: bool = False, strict: bool = False, **config: Any
    ) -> None:
        library = suite("reasoning_gym", "reasoning-gym")
        check_scorer(task, trust_code)
        self._strict = strict
        with OwnRandomness(0).in_use():
            self._dataset = library.create_dataset(task, **{"size": 2**32, "seed": 0} | config)

    def start(self, rng: np.random.Generator, seed: int) -> str:
        with OwnRandomness(seed).in_use():
            self._entry = self._dataset[seed % self._dataset.size]
        return self._entry["question"]

    def respond(self, reply: str) -> tuple[None, float]:
        answer = [reply, *_ANSWER.findall(reply)][-1].strip()
        try:
            score = self._dataset.score_answer(answer, self._entry)
        except Exception:  # some scorers raise on an answer of the wrong form
            score = 0.0
        self.is_success = bool(score >= 1)
        return None, float(self.is_success) if self._strict else score


def check_scorer(task: str, trust_code: bool) -> None:
    """Refuses a task that is unknown, or whose scorer would run what the model writes."""
    known = suite("reasoning_gym.factory", "reasoning-gym").DATASETS
    if task not in known:
        nearest = nearest_name(task, known)
        advice = f"Did you mean {nearest}?" if nearest else "Its GALLERY.md lists the tasks."
        raise InputError(f'reasoning-gym has no task "{task}". {advice}')
    runs_answers = _RUNS_TEXT.search(inspect.getsource(known[task][0].score_answer))
    if (runs_answers or task == "composite") and not trust_code:  # that one has any others in it
        raise InputError(
            f'The scorer of "{task}" may run the model\'s answer as Python, so the model could do '
            "anything that you can. To allow that, in a sandbox, add --trust-code."
        )
