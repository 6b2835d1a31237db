"""Checks the agent's shortcuts against a model's own forward pass, before they are relied on.

Transformers swallows keywords that a model does not know, so a shortcut that does not suit an
architecture gives wrong numbers more often than an error.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from ppo_gym.agents.language.decoding import Decoder, pass_sharing_start, plain_pass
from ppo_gym.agents.language.frozen_base import FrozenBase
from ppo_gym.agents.language.tokens import TokenBatch
from ppo_gym.errors import InputError, brief
from ppo_gym.models.causal_lm import head_of, trunk_of

_TOKENS = np.array([3, 1, 4, 1, 5, 2])


@torch.no_grad()
def hidden_size(model: Any) -> int:
    """The width of the trunk's output, once it is shown that the model is causal and that trunk
    and head together are the model."""
    ids = torch.tensor(_TOKENS[None], device=model.device)
    try:
        hidden = plain_pass(trunk_of(model), ids)[0]
        own = model(input_ids=ids[:, :4], attention_mask=torch.ones_like(ids[:, :4])).logits[0]
        if _agree(head_of(model)(hidden[:4]), own):
            return hidden.shape[1]
        reason = "its logits change with later tokens, or bypass its head"
    except Exception as error:
        reason = brief(error)
    raise InputError(
        f"LanguageAgent cannot train a {type(model).__name__} ({reason}). Name a causal text "
        "model with a trunk and a head, such as GPT-2, Llama or Qwen."
    )


@torch.no_grad()
def cache_works(trunk: Any) -> bool:
    """Whether cached decoding, with padding and with a row that finishes, equals a plain pass."""
    expected = plain_pass(trunk, torch.tensor(_TOKENS[None], device=trunk.device))[0]
    decoder = Decoder(trunk)
    try:
        for lengths in ({0: 4, 1: 1}, {0: 5, 1: 2}, {1: 3}, {1: 5}):
            hidden = decoder.last_hidden([_TOKENS[:n] for n in lengths.values()], list(lengths))
            if not _agree(hidden, expected[[n - 1 for n in lengths.values()]]):
                return False
    except Exception:
        return False
    return True


@torch.no_grad()
def sharing_works(trunk: Any) -> bool:
    """Whether a start that rows share can go through the cache. Only plain attention layers will
    do: a recurrent state is overwritten in place, which loses its gradient."""
    if _rope_varies(trunk):
        return False
    ids = torch.tensor(np.stack([_TOKENS] * 2), device=trunk.device)
    try:
        layers = trunk(input_ids=ids[:, :1], use_cache=True).cache.layers
        shared = pass_sharing_start(trunk, TokenBatch(ids, ids, ids, shared=2))
    except Exception:
        return False
    is_plain = all(type(x) in (DynamicLayer, DynamicSlidingWindowLayer) for x in layers)
    return is_plain and _agree(shared, plain_pass(trunk, ids)[:, 2:])


@torch.no_grad()
def replay_works(trunk: Any) -> bool:
    """Whether it has frozen blocks, and their output is all that the later ones need of them."""
    ids, other = torch.tensor(np.stack([_TOKENS, _TOKENS[::-1]]), device=trunk.device).split(1)
    batch = TokenBatch(ids, ids, ids, keys=(_TOKENS.tobytes(),))
    try:
        if _rope_varies(trunk) or not (base := FrozenBase(trunk)).blocks:
            return False
        Decoder(trunk, base=base).last_hidden([_TOKENS], [0])
        plain_pass(trunk, other)  # overwrites whatever else one block leaves for another
        with base.replaying(batch):
            replayed = plain_pass(trunk, ids)
    except Exception:
        return False
    return _agree(replayed, plain_pass(trunk, ids))


def _rope_varies(trunk: Any) -> bool:
    """Whether its positions' frequencies depend on the length of a pass."""
    rope = str(getattr(trunk.config.get_text_config(), "rope_parameters", ""))
    return "longrope" in rope or "dynamic" in rope


def _agree(ours: Tensor, own: Tensor) -> bool:
    return ours.shape == own.shape and bool((ours - own).norm() <= 1e-3 * own.norm())
