"""Shows token sequences as text, with what is learned marked."""

from itertools import groupby
from typing import cast

import numpy as np
from transformers import PreTrainedTokenizerBase

from ppo_gym.escapes import for_terminal

ROWS = 3
START, END = "[[", "]]"


def sequence(
    title: str, tokenizer: PreTrainedTokenizerBase, ids: np.ndarray, learned: np.ndarray | None
) -> str:
    text, start = "", 0
    for is_learned, run in groupby([False] * len(ids) if learned is None else learned):
        end = start + len(list(run))
        # Each part is decoded behind the one before it, which keeps the space between them.
        before, both = (
            cast(str, tokenizer.decode(ids[max(0, start - 1) : x])) for x in (start, end)
        )
        part = both.removeprefix(before)
        text, start = text + (f"{START}{part}{END}" if is_learned else part), end
    return f"--- {title}: {len(ids):,} tokens\n{text}"


def page(sequences: list[str], has_marks: bool) -> str:
    key = f"What the model learns is between {START} and {END}. " if has_marks else ""
    return for_terminal("\n\n".join([*sequences, f"{key}Nothing was trained."]))
