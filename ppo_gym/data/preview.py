"""Shows token sequences as text, with the tokens that are trained on marked."""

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
    """Formats one sequence. `learned` is its loss mask, if it has one."""
    text, start = "", 0
    for is_learned, run in groupby([False] * len(ids) if learned is None else learned):
        end = start + len(list(run))
        # Decoding from the previous token on keeps the space between two parts.
        previous = max(0, start - 1)
        prefix = cast(str, tokenizer.decode(ids[previous:start]))
        part = cast(str, tokenizer.decode(ids[previous:end])).removeprefix(prefix)
        text += f"{START}{part}{END}" if is_learned else part
        start = end
    return f"--- {title}: {len(ids):,} tokens\n{text}"


def page(sequences: list[str], has_marks: bool) -> str:
    """Joins formatted sequences for the terminal."""
    key = f"What the model learns is between {START} and {END}. " if has_marks else ""
    return for_terminal("\n\n".join([*sequences, f"{key}Nothing was trained."]))
