"""A task of reasoning-gym as a one-turn dialogue, with workarounds for the library's bugs.

Some of its tasks give full reward for a wrong answer, hang, or do not follow their seed.
"""

import json
import math
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np

from ppo_gym.envs.randomness import OwnRandomness
from ppo_gym.envs.suites import (
    check_is_known,
    checked_kwarg,
    class_names,
    explaining_failure,
    isolated,
    with_instruction,
)
from ppo_gym.envs.suites.split import HELD_OUT_SHARE, QuestionSplit
from ppo_gym.envs.suites.trust import check_no_code_execution
from ppo_gym.envs.user_code import import_suite
from ppo_gym.errors import InputError, brief

_INSTRUCTION = "Reply with the answer alone, or put it between <answer> and </answer>."
_ANSWER = re.compile(r"<answer>(.*?)</answer>", re.DOTALL)
_MAX_FAILURES = 20  # in a row, of a task's generator


class ReasoningGym:
    """The reward is 1 if the reply, or what is in its last `<answer>` tags, is correct.

    Without `strict` it is the task's own score, which often gives partial credit for a wrong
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
            check_no_code_execution(task, self._dataset, "score_answer")
        self._size = self._dataset.size
        self.split = QuestionSplit(task, self._question_for, held_out_share)
        self.check_held_out = self.split.check

    def start(self, rng: np.random.Generator, seed: int) -> str:
        return with_instruction(self.split.draw(seed), self._instruction)

    def respond(self, reply: str) -> tuple[None, float]:
        answer = self._answer_in(reply)
        entry, scorer = self.entry, self._dataset
        if parts := _parts(scorer):
            scorer = parts[entry["metadata"]["source_dataset"]]
        score, self.is_success = 0.0, False
        # Some scorers raise on an answer of the wrong form.
        with suppress(Exception), isolated(OwnRandomness(0)):
            score = float(self._dataset.score_answer(answer, entry))
            self.is_success = score >= 1 and not (
                answer is None or _is_false_positive(answer, entry, scorer)
            )
        return None, float(self.is_success) if self._strict else score

    def _answer_in(self, reply: str) -> str | None:
        return [reply, *_ANSWER.findall(reply)][-1].strip()

    def _index(self, seed: int) -> int:
        return seed % self._size

    def _question_for(self, seed: int) -> str | None:
        try:
            with isolated(OwnRandomness(seed)):
                self.entry = self._dataset[self._index(seed)]
        except Exception as error:  # some generators give up on a few seeds
            self._dataset.size = self._size  # word_ladder then shrinks itself
            self._failures += 1
            if self._failures < _MAX_FAILURES:
                return None
            raise InputError(
                f'"{self._task}" makes no question ({brief(error)}). Check --env-kwargs.'
            ) from error
        self._failures = 0
        return self.entry["question"]


def _dataset(task: str, config: dict[str, Any]) -> Any:
    library = import_suite("reasoning_gym", "reasoning-gym")
    tasks = [task]
    if "datasets" in config:  # of a composite, which the command line gives as plain values
        spec = library.composite.DatasetSpec
        parts = [
            spec(**{"weight": 1.0, "config": {}} | part) if isinstance(part, dict) else part
            for part in config["datasets"]
        ]
        config = config | {"datasets": parts}
        tasks += [part.name for part in parts]
    known = library.factory.DATASETS
    for name in tasks:
        check_is_known(name, known, "reasoning-gym", "Its GALLERY.md")
    classes = [kind.__name__ for name in tasks for kind in known[name][0].__mro__]
    size = min(_MAX_SIZES.get(name, 2**32) for name in classes)
    dataset = library.create_dataset(task, **{"size": size, "seed": 0} | config)
    for part in (dataset, *_parts(dataset).values()):
        _repair(part)
    return dataset


def _parts(dataset: Any) -> dict[str, Any]:
    """The datasets in a composite."""
    composite = import_suite("reasoning_gym.composite", "reasoning-gym").CompositeDataset
    return dataset.datasets if isinstance(dataset, composite) else {}


Entry = dict[str, Any]

# These datasets generate every item up front, or have a size limit of their own.
_MAX_SIZES = {
    "GSMSymbolicDataset": 100_000,
    "ListFunctionsDataset": 100_000,
    "ACREDataset": 2_000,
    "WordLadderDataset": 20_000,
}


def _is_false_positive(answer: str, entry: Entry, dataset: object) -> bool:
    """Whether an answer with a full score is in fact wrong. It may raise for a malformed one."""
    if entry["answer"] is not None and _has_extra_words(answer, str(entry["answer"])):
        return True
    checks = [_CHECKS[name] for name in class_names(dataset) if name in _CHECKS]
    return not all(check(answer, entry) for check in checks)


def _repair(dataset: Any) -> None:
    names = class_names(dataset)
    # These draw from sets, whose order differs from process to process.
    if names & {"IsomorphicStringsDataset", "RansomNoteDataset"}:
        dataset.letters = _SortedSet(dataset.letters)
    if "PolynomialMultiplicationDataset" in names:
        monomials = dataset._get_monomials
        dataset._get_monomials = lambda rng: sorted(monomials(rng), key=str)
    if "NumberSequenceDataset" in names:
        _limit_sequences()
    if "MazeDataset" in names:
        _give_up_on_solid_mazes(dataset)


def _has_extra_words(answer: str, correct: str) -> bool:
    """Many scorers pick what they look for out of any text, such as a list of guesses."""
    given, wanted = (re.findall(r"[^\s,]+", text) for text in (answer, correct))
    for start in range(len(given) - len(wanted) + 1):
        if given[start : start + len(wanted)] == wanted:
            return bool(re.search(r"\w", "".join(given[:start] + given[start + len(wanted) :])))
    return False


def _same_text(answer: str, entry: Entry) -> bool:
    return answer.lower() == str(entry["answer"]).lower()


def _same_number(answer: str, entry: Entry) -> bool:
    number = float(re.sub(r"[,$%]|\.$", "", answer))
    return math.isclose(number, float(entry["answer"]), rel_tol=1e-14, abs_tol=1e-6)


def _same_numbers(answer: str, entry: Entry) -> bool:
    given, correct = (json.loads(text.replace("'", '"')) for text in (answer, entry["answer"]))
    return list(map(float, given)) == list(map(float, correct))


def _makes_24_of_its_numbers(answer: str, entry: Entry) -> bool:
    used = sorted(map(int, re.findall(r"\d+", answer)))
    value = float(
        import_suite("sympy", "reasoning-gym").parse_expr(answer)
    )  # as its scorer has done
    return used == sorted(entry["metadata"]["numbers"]) and math.isclose(value, 24)


# Stricter checks, each with what the task's own scorer wrongly accepts.
_CHECKS: dict[str, Callable[[str, Entry], bool]] = {
    "GameOfLifeHaltingDataset": _same_text,  # any text
    "SpellBackwardDataset": _same_text,  # extra letters
    "GSMSymbolicDataset": _same_number,  # the first number, whatever its sign
    "NumberFormatDataset": _same_number,  # another candidate that is near
    "NumberSortingDataset": _same_numbers,  # numbers that are off by 1
    "Puzzle24Dataset": _makes_24_of_its_numbers,  # any four numbers, and 24.9
    "ComplexArithmeticDataset": lambda answer, _: "nan" not in answer.lower().replace(" ", ""),
}


class _SortedSet(set[str]):
    def __iter__(self) -> Iterator[str]:
        return iter(sorted(super().__iter__()))

    def __sub__(self, other: Any) -> "_SortedSet":
        return _SortedSet(super().__sub__(other))


def _give_up_on_solid_mazes(dataset: Any) -> None:
    """Raises for a maze with no free cell, in which the dataset would search for ever."""
    search = dataset._random_floor_cell

    def floor_cell(rng: object, grid: list[list[str]]) -> tuple[int, int]:
        if not any(dataset.path_char in row for row in grid):
            raise ValueError("The maze has no free cell.")
        return search(rng, grid)

    dataset._random_floor_cell = floor_cell


@cache
def _limit_sequences() -> None:
    """Some rules square a number dozens of times. The task drops them, but hours later."""
    rule = import_suite("reasoning_gym.cognition.number_sequences", "reasoning-gym").PatternRule
    unlimited = rule.apply

    def apply(self: object, sequence: list[int], position: int) -> int:
        if abs(sequence[position]) > 10**100:
            raise OverflowError  # on which it tries the next rule
        return unlimited(self, sequence, position)

    rule.apply = apply
