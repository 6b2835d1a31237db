"""How a language agent runs its model: the interface, and the plain way that fits every model.

`fast_passes.py` has the other implementation. The setting `fast_paths` chooses between them.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from ppo_gym.agents.language.scoring import Sampling
from ppo_gym.agents.language.tokens import TokenBatch
from ppo_gym.models import causal_lm, rope


class Decoder(Protocol):
    """Computes hidden states for sampling during one rollout, usually with a KV cache."""

    def last_hidden(self, sequences: list[np.ndarray], env_ids: list[int]) -> Tensor:
        """The trunk's output at the last token of each sequence, `[rows, hidden]`."""


class Passes(Protocol):
    """The forward passes of sampling and training.

    The model is an argument of each call, because a script may replace `agent.model`.
    """

    def new_decoder(self, trunk: PreTrainedModel, is_sharded: bool) -> Decoder:
        """A decoder for one rollout."""

    def shortlist(self, model: PreTrainedModel, allowed: Tensor | None) -> Tensor | None:
        """The sorted token ids to compute logits for, or None for the whole vocabulary."""

    def hidden(self, trunk: PreTrainedModel, batch: TokenBatch, is_sharded: bool) -> Tensor:
        """The trunk's output at each step, `[steps, hidden]`, in fp32."""

    def around_policy(
        self, model: PreTrainedModel, is_sharded: bool
    ) -> AbstractContextManager[None]:
        """A context around both the trunk and the LM head, when actions are scored."""

    def scores(
        self, model: PreTrainedModel, hidden: Tensor, actions: Tensor, size: int, sampling: Sampling
    ) -> list[Tensor] | None:
        """Log-probs and entropies among the first `size` tokens, if it has a way without logits."""


class PlainPasses:
    """The model's own forward pass over whole sequences. Nothing is kept between passes."""

    def __init__(self, gradient_checkpointing: bool) -> None:
        self._gradient_checkpointing = gradient_checkpointing

    def new_decoder(self, trunk: PreTrainedModel, is_sharded: bool) -> Decoder:
        return PlainDecoder(trunk)

    def shortlist(self, model: PreTrainedModel, allowed: Tensor | None) -> Tensor | None:
        return None

    def hidden(self, trunk: PreTrainedModel, batch: TokenBatch, is_sharded: bool) -> Tensor:
        with self.recomputing(trunk, is_sharded):
            outputs = plain_pass(trunk, batch.input_ids)
        return outputs[batch.sequence, batch.position].float()

    def recomputing(
        self,
        trunk: PreTrainedModel,
        is_sharded: bool,
        around_block: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> AbstractContextManager[None]:
        """Sharded in bf16 it always does, or autograd would keep each gathered block's copy."""
        keeps_copies = is_sharded and torch.is_autocast_enabled(trunk.device.type)
        if torch.is_grad_enabled() and (self._gradient_checkpointing or keeps_copies):
            return causal_lm.gradient_checkpointing(trunk, around_block)
        return nullcontext()

    def around_policy(
        self, model: PreTrainedModel, is_sharded: bool
    ) -> AbstractContextManager[None]:
        return nullcontext()

    def scores(
        self, model: PreTrainedModel, hidden: Tensor, actions: Tensor, size: int, sampling: Sampling
    ) -> list[Tensor] | None:
        return None


class PlainDecoder:
    """A `Decoder` without a cache: it runs the whole sequence again for every token."""

    def __init__(self, trunk: PreTrainedModel) -> None:
        self._trunk = trunk

    def last_hidden(self, sequences: list[np.ndarray], env_ids: list[int]) -> Tensor:
        rows = [torch.from_numpy(tokens) for tokens in sequences]
        ids = pad_sequence(rows, batch_first=True).to(self._trunk.device)
        last = [len(row) - 1 for row in rows]
        return plain_pass(self._trunk, ids)[range(len(rows)), last]


def plain_pass(trunk: nn.Module, ids: Tensor) -> Tensor:
    """Hidden states `[rows, length, hidden]`. Causal attention needs no mask for right padding."""
    return trunk(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False)[0]


class LongRopeDecoder:
    """Decodes sequences of up to `limit` tokens apart from longer ones.

    LongRoPE picks its factors by the longest row of a batch. Split like this, a sequence uses
    the short factors until it outgrows them, as in `generate`.
    """

    def __init__(self, new_decoder: Callable[[], Decoder], limit: int) -> None:
        self._short = new_decoder()
        self._long = new_decoder()
        self._limit = limit

    def last_hidden(self, sequences: list[np.ndarray], env_ids: list[int]) -> Tensor:
        is_long = np.array([len(tokens) > self._limit for tokens in sequences])
        parts = [
            decoder.last_hidden([sequences[i] for i in rows], [env_ids[i] for i in rows])
            for decoder, chosen in ((self._short, ~is_long), (self._long, is_long))
            if (rows := chosen.nonzero()[0].tolist())
        ]
        return rope.in_order(parts, torch.tensor(is_long, device=parts[0].device))


def long_rope_hidden(
    hidden: Callable[[TokenBatch], Tensor], batch: TokenBatch, limit: int
) -> Tensor:
    """Calls `hidden` separately for steps within and beyond `limit`, as `LongRopeDecoder` does."""
    is_long = batch.position >= limit
    parts = []
    for steps, width in ((~is_long, limit), (is_long, None)):
        if steps.any():
            rows, sequence = batch.sequence[steps].unique(return_inverse=True)
            ids = batch.input_ids[rows, :width]
            parts.append(hidden(TokenBatch(ids, sequence, batch.position[steps])))
    return rope.in_order(parts, is_long)
