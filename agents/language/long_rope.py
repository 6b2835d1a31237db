"""Under longrope, a step gets what the model gives for that step's tokens alone.

So a sequence is read with the short factors until it outgrows them, as `generate` reads it.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ppo_gym.agents.language.passes import Decoder
from ppo_gym.agents.language.tokens import TokenBatch
from ppo_gym.models import rope


class SplitDecoder:
    """One decoder for the sequences of up to `limit` tokens, and one for the longer ones."""

    def __init__(self, new_decoder: Callable[[], Decoder], limit: int) -> None:
        self._short, self._long, self._limit = new_decoder(), new_decoder(), limit

    def last_hidden(self, sequences: list[np.ndarray], env_ids: list[int]) -> Tensor:
        is_long = np.array([len(tokens) > self._limit for tokens in sequences])
        parts = [
            decoder.last_hidden([sequences[i] for i in rows], [env_ids[i] for i in rows])
            for decoder, chosen in ((self._short, ~is_long), (self._long, is_long))
            if (rows := chosen.nonzero()[0].tolist())
        ]
        return rope.in_order(parts, torch.tensor(is_long, device=parts[0].device))


def split_hidden(hidden: Callable[[TokenBatch], Tensor], batch: TokenBatch, limit: int) -> Tensor:
    """`hidden` of the steps that saw up to `limit` tokens, and then of the others."""
    is_long, parts = batch.position >= limit, []
    for steps, width in ((~is_long, limit), (is_long, None)):
        if steps.any():
            rows, sequence = batch.sequence[steps].unique(return_inverse=True)
            ids = batch.input_ids[rows, :width]
            parts.append(hidden(TokenBatch(ids, sequence, batch.position[steps])))
    return rope.in_order(parts, is_long)
