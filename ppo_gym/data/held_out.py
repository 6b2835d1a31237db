"""The train/eval split. Rows that ask the same question stay on the same side."""

import unicodedata
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from ppo_gym.data.chat.messages import Prompt, as_text
from ppo_gym.errors import InputError, InputWarning, name_and_flag

_STRAIGHT_QUOTES = str.maketrans("\u2018\u2019\u201c\u201d", "''\"\"")


@dataclass(frozen=True)
class Keys:
    """Deduplication keys, one for each row. Duplicate rows have equal keys."""

    questions: Iterable[str]
    whole_rows: Callable[[], Iterable[str]]  # used if every row has the same question


def question_key(prompt: Prompt) -> str:
    """Normalizes a prompt: ignores its form, system prompt, case, spacing and quote style."""
    if not isinstance(prompt, str):
        prompt = " ".join(as_text(x) for x in prompt if x["role"] not in ("system", "developer"))
    if not prompt.isascii():
        prompt = unicodedata.normalize("NFKC", prompt).translate(_STRAIGHT_QUOTES)
    return " ".join(prompt.casefold().split())


def hashes(texts: Iterable[str]) -> np.ndarray:
    return np.fromiter(map(hash, texts), np.int64)


def fixed_shuffle(total: int) -> np.ndarray:
    """A permutation of row numbers that ignores the run's seed, so that all runs hold out the same
    rows."""
    return np.random.default_rng(0).permutation(total)


def held_out_count(asked: float, total: int, *, at_least: int, noun: str, setting: str) -> int:
    """How many of `total` to hold out, given a share (below 1) or a count."""
    count = asked
    if 0 < asked < 1:
        count = max(at_least, round(asked * total))
    if not (at_least <= count < total and count == int(count)):
        raise InputError(
            f"Cannot hold out {asked:g} of {total} {noun}. Set {name_and_flag(setting)} to a "
            "share below 1, a smaller count or a file, or to 0 for none."
        )
    return int(count)


def held_out_mask(keys: Keys, count: int, name: str, setting: str) -> np.ndarray:
    """Returns a mask of the held-out rows.

    It takes whole groups of duplicates in shuffled order while they fit in `count`. If none fits,
    it takes one of the smallest.
    """
    [ids] = _hashed_keys([keys])
    _, group_of, sizes = np.unique(ids, return_inverse=True, return_counts=True)
    smallest = sizes.min()
    if smallest == len(ids) or smallest > max(4 * count, len(ids) / 3):
        raise InputError(
            f"The rows of {name} repeat their prompts, and those of one prompt are held out "
            f"together: at least {smallest:,} of {len(ids):,}. Set {name_and_flag(setting)} to a "
            "file, or to 0 for none."
        )
    is_held = np.zeros(len(sizes), bool)  # [groups]
    room = max(count, smallest)
    for group in group_of[fixed_shuffle(len(ids))]:
        if not is_held[group] and sizes[group] <= room:
            is_held[group] = True
            room -= sizes[group]
            if room < smallest:
                break
    return is_held[group_of]


def duplicate_mask(training: Keys, held_out: Keys, name: str, setting: str) -> np.ndarray:
    """Returns a mask of the training rows that duplicate a held-out row."""
    training_ids, held_out_ids = _hashed_keys([training, held_out])
    is_copy = np.isin(training_ids, held_out_ids)
    if is_copy.all() and not np.isin(held_out_ids, training_ids).all():
        raise InputError(
            f"Every prompt of {name} is also in {name_and_flag(setting)}, so nothing is left to "
            "train on. Name other rows there, or a share."
        )
    if is_copy.all():  # evaluating on the training data is a way to check that it is learned
        _warn(f"{name_and_flag(setting)} is the training data, so its scores are not held out.")
        return ~is_copy
    if is_copy.any():
        _warn(
            f"Rows of {name} with a held-out prompt are not trained on: {is_copy.sum():,} of them."
        )
    return is_copy


def _hashed_keys(sets: Sequence[Keys]) -> list[np.ndarray]:
    """Hashes each set's questions, or its whole rows if all questions are the same."""
    ids = [hashes(keys.questions) for keys in sets]
    if all((own == ids[0][0]).all() for own in ids):
        return [hashes(keys.whole_rows()) for keys in sets]
    return ids


def _warn(message: str) -> None:
    warnings.warn(message, InputWarning, stacklevel=1)
