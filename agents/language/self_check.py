"""Checks the agent's shortcuts against a model's own forward pass, before they are relied on.

Transformers swallows keywords that a model does not know, so a shortcut that does not suit an
architecture gives wrong numbers more often than an error.
"""

import torch
from transformers import PreTrainedModel
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from ppo_gym.agents.language.activation_cache import ActivationCache
from ppo_gym.agents.language.checks import PROBE_TOKENS, agree
from ppo_gym.agents.language.decoding import CachedDecoder
from ppo_gym.agents.language.passes import plain_pass
from ppo_gym.agents.language.prefix_sharing import shared_prefix_pass
from ppo_gym.agents.language.tokens import TokenBatch
from ppo_gym.models.pretrained import text_config_value


@torch.no_grad()
def kv_cache_works(trunk: PreTrainedModel) -> bool:
    """Whether cached decoding, with padding and with a row that finishes, equals a plain pass."""
    expected = plain_pass(trunk, torch.tensor(PROBE_TOKENS[None], device=trunk.device))[0]
    decoder = CachedDecoder(trunk)
    try:
        for length_by_env in ({0: 4, 1: 1}, {0: 5, 1: 2}, {1: 3}, {1: 5}):
            lengths = length_by_env.values()
            hidden = decoder.last_hidden([PROBE_TOKENS[:n] for n in lengths], list(length_by_env))
            if not agree(hidden, expected[[n - 1 for n in lengths]]):
                return False
    except Exception:
        return False
    return True


@torch.no_grad()
def prefix_sharing_works(trunk: PreTrainedModel) -> bool:
    """Whether a shared prefix can go through the key-value cache, gradients included."""
    if _rope_depends_on_length(trunk):
        return False
    ids = torch.tensor(PROBE_TOKENS, device=trunk.device).repeat(2, 1)
    try:
        layers = trunk(input_ids=ids[:, :1], use_cache=True).cache.layers
        outputs = shared_prefix_pass(trunk, ids, prefix_length=2)
    except Exception:
        return False
    # Only attention will do: a recurrent state is overwritten in place, which loses its gradient.
    is_attention = all(type(x) in (DynamicLayer, DynamicSlidingWindowLayer) for x in layers)
    return is_attention and agree(outputs, plain_pass(trunk, ids)[:, 2:])


@torch.no_grad()
def replay_works(trunk: PreTrainedModel) -> bool:
    """Whether it has frozen blocks, and their output is all that the later ones need of them."""
    if _rope_depends_on_length(trunk):
        return False
    ids = torch.tensor(PROBE_TOKENS[None], device=trunk.device)
    batch = TokenBatch(ids, ids, ids, keys=(PROBE_TOKENS.tobytes(),))
    try:
        activations = ActivationCache(trunk)
        if not activations.blocks:
            return False
        CachedDecoder(trunk, activations=activations).last_hidden([PROBE_TOKENS], [0])
        plain_pass(trunk, ids.flip(1))  # overwrites whatever else one block leaves for another
        with activations.replaying(batch):
            replayed = plain_pass(trunk, ids)
    except Exception:
        return False
    return agree(replayed, plain_pass(trunk, ids))


def _rope_depends_on_length(trunk: PreTrainedModel) -> bool:
    """Then a token's activations in one pass are not valid in a pass of another length."""
    rope = str(text_config_value(trunk.config, "rope_parameters"))
    return "longrope" in rope or "dynamic" in rope
