"""Mends where reasoning-gym pays in full for a wrong answer, hangs, or does not follow its seed."""

import json
import math
import re
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

from ppo_gym.envs.suites import class_names, suite

Entry = dict[str, Any]

# They prepare every item when they are made, or have a limit of their own.
LARGEST_SIZES = {
    "GSMSymbolicDataset": 100_000,
    "ListFunctionsDataset": 100_000,
    "ACREDataset": 2_000,
    "WordLadderDataset": 20_000,
}


def is_wrong(answer: str, entry: Entry, dataset: object) -> bool:
    """For an answer that the scorer paid in full. It may raise for one of another form."""
    if entry["answer"] is not None and _has_extra_words(answer, str(entry["answer"])):
        return True
    checks = [_CHECKS[name] for name in class_names(dataset) if name in _CHECKS]
    return not all(check(answer, entry) for check in checks)


def repair(dataset: Any) -> None:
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


def _has_extra_words(answer: str, right: str) -> bool:
    """Many scorers pick what they look for out of any text, such as a list of guesses."""
    said, wanted = (re.findall(r"[^\s,]+", text) for text in (answer, right))
    for start in range(len(said) - len(wanted) + 1):
        if said[start : start + len(wanted)] == wanted:
            return bool(re.search(r"\w", "".join(said[:start] + said[start + len(wanted) :])))
    return False


def _same_text(answer: str, entry: Entry) -> bool:
    return answer.lower() == str(entry["answer"]).lower()


def _same_number(answer: str, entry: Entry) -> bool:
    number = float(re.sub(r"[,$%]|\.$", "", answer))
    return math.isclose(number, float(entry["answer"]), rel_tol=1e-14, abs_tol=1e-6)


def _same_numbers(answer: str, entry: Entry) -> bool:
    said, right = (json.loads(text.replace("'", '"')) for text in (answer, entry["answer"]))
    return list(map(float, said)) == list(map(float, right))


def _makes_24_of_its_numbers(answer: str, entry: Entry) -> bool:
    used = sorted(map(int, re.findall(r"\d+", answer)))
    value = float(suite("sympy", "reasoning-gym").parse_expr(answer))  # as its scorer has done
    return used == sorted(entry["metadata"]["numbers"]) and math.isclose(value, 24)


_CHECKS: dict[str, Callable[[str, Entry], bool]] = {
    "GameOfLifeHaltingDataset": _same_text,  # it pays for any text
    "SpellBackwardDataset": _same_text,  # for letters too many
    "GSMSymbolicDataset": _same_number,  # for the first number, whatever its sign
    "NumberFormatDataset": _same_number,  # for another candidate that is near
    "NumberSortingDataset": _same_numbers,  # for numbers that are off by 1
    "Puzzle24Dataset": _makes_24_of_its_numbers,  # for any four numbers, and for 24.9
    "ComplexArithmeticDataset": lambda answer, _: "nan" not in answer.lower().replace(" ", ""),
}


class _SortedSet(set[str]):
    def __iter__(self) -> Iterator[str]:
        return iter(sorted(super().__iter__()))

    def __sub__(self, other: Any) -> "_SortedSet":
        return _SortedSet(super().__sub__(other))


def _give_up_on_solid_mazes(dataset: Any) -> None:
    """It would look for a free cell for ever."""
    search = dataset._random_floor_cell

    def floor_cell(rng: object, grid: list[list[str]]) -> tuple[int, int]:
        if not any(dataset.path_char in row for row in grid):
            raise ValueError("The maze has no free cell.")
        return search(rng, grid)

    dataset._random_floor_cell = floor_cell


@cache
def _limit_sequences() -> None:
    """Some rules square a number dozens of times. The task drops them, but hours later."""
    rule = suite("reasoning_gym.cognition.number_sequences", "reasoning-gym").PatternRule
    unlimited = rule.apply

    def apply(self: object, sequence: list[int], position: int) -> int:
        if abs(sequence[position]) > 10**100:
            raise OverflowError  # on which it tries the next rule
        return unlimited(self, sequence, position)

    rule.apply = apply
