"""A task of reasoning-gym, as a dialogue of one turn."""

import re
from contextlib import suppress
from typing import Any

import numpy as np

from ppo_gym.envs.randomness import OwnRandomness
from ppo_gym.envs.suites import (
    check_is_known,
    checked_kwarg,
    explaining_failure,
    isolated,
    suite,
    with_instruction,
)
from ppo_gym.envs.suites.reasoning_repairs import LARGEST_SIZES, is_wrong, repair
from ppo_gym.envs.suites.split import HELD_OUT_SHARE, Split
from ppo_gym.envs.suites.trust import check_runs_no_text
from ppo_gym.errors import InputError, brief

_INSTRUCTION = "Reply with the answer alone, or put it between <answer> and </answer>."
_ANSWER = re.compile(r"<answer>(.*?)</answer>", re.DOTALL)
_MOST_FAILURES = 20  # in a row, of a task's generator


class ReasoningGym:
    """Pays 1 if the reply, or what is in its last `<answer>` tags, is right.

    Without `strict` it pays what the task's scorer gives, which is often something for a wrong
    answer. `instruction` follows each question.
    """

    is_reusable = True
    env_defaults = {"max_turns": 1}  # noqa: RUF012

    def __init__(
        self,
        task: str,
        trust_code: bool = False,
        strict: bool = True,
        instruction: str = _INSTRUCTION,
        held_out_share: float = HELD_OUT_SHARE,
        **config: Any,
    ) -> None:
        self._task, self._strict = task, checked_kwarg("strict", strict, bool)
        self._instruction = checked_kwarg("instruction", instruction, str)
        self._failures = 0
        with explaining_failure(task), isolated(OwnRandomness(0)):
            self._dataset = _dataset(task, config)
        if not trust_code:
            check_runs_no_text(task, self._dataset, "score_answer")
        self._size = self._dataset.size
        self.split = Split(task, self._ask, held_out_share)
        self.check_held_out = self.split.check

    def start(self, rng: np.random.Generator, seed: int) -> str:
        return with_instruction(self.split.draw(seed), self._instruction)

    def respond(self, reply: str) -> tuple[None, float]:
        answer, entry, scorer = self._answer_in(reply), self.entry, self._dataset
        if parts := _parts(scorer):
            scorer = parts[entry["metadata"]["source_dataset"]]
        score, self.is_success = 0.0, False
        # Some scorers raise on an answer of the wrong form.
        with suppress(Exception), isolated(OwnRandomness(0)):
            score = float(self._dataset.score_answer(answer, entry))
            self.is_success = score >= 1 and not (answer is None or is_wrong(answer, entry, scorer))
        return None, float(self.is_success) if self._strict else score

    def _answer_in(self, reply: str) -> str | None:
        return [reply, *_ANSWER.findall(reply)][-1].strip()

    def _index(self, seed: int) -> int:
        return seed % self._size

    def _ask(self, seed: int) -> str | None:
        try:
            with isolated(OwnRandomness(seed)):
                self.entry = self._dataset[self._index(seed)]
        except Exception as error:  # some generators give up on a few seeds
            self._dataset.size = self._size  # word_ladder then shrinks itself
            self._failures += 1
            if self._failures < _MOST_FAILURES:
                return None
            raise InputError(
                f'"{self._task}" makes no question ({brief(error)}). Check --env-kwargs.'
            ) from error
        self._failures = 0
        return self.entry["question"]


def _dataset(task: str, config: dict[str, Any]) -> Any:
    library = suite("reasoning_gym", "reasoning-gym")
    tasks = [task]
    if "datasets" in config:  # of a composite, which the command line gives as plain values
        spec = library.composite.DatasetSpec
        parts = [
            spec(**{"weight": 1.0, "config": {}} | part) if isinstance(part, dict) else part
            for part in config["datasets"]
        ]
        config, tasks = config | {"datasets": parts}, [task, *(part.name for part in parts)]
    known = library.factory.DATASETS
    for name in tasks:
        check_is_known(name, known, "reasoning-gym", "Its GALLERY.md")
    classes = [kind.__name__ for name in tasks for kind in known[name][0].__mro__]
    size = min(LARGEST_SIZES.get(name, 2**32) for name in classes)
    dataset = library.create_dataset(task, **{"size": size, "seed": 0} | config)
    for part in (dataset, *_parts(dataset).values()):
        repair(part)
    return dataset


def _parts(dataset: Any) -> dict[str, Any]:
    """The datasets in a composite."""
    composite = suite("reasoning_gym.composite", "reasoning-gym").CompositeDataset
    return dataset.datasets if isinstance(dataset, composite) else {}
