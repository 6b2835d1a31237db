"""Checks the agent's shortcuts against a model's own forward pass, before they are relied on.

Transformers swallows keywords that a model does not know, so a shortcut that does not suit an
architecture gives wrong numbers more often than an error.
"""

from collections.abc import Callable
from functools import wraps

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ppo_gym.agents.language.activation_cache import ActivationCache
from ppo_gym.agents.language.attention import WithinPass, packed_pass
from ppo_gym.agents.language.checks import PROBE_TOKENS, agree
from ppo_gym.agents.language.packing import Packing
from ppo_gym.agents.language.passes import Decoder, PlainDecoder, plain_pass
from ppo_gym.agents.language.sampling.engine import Engine
from ppo_gym.agents.language.sampling.forwards import OwnForward
from ppo_gym.agents.language.tokens import TokenBatch
from ppo_gym.models.causal_lm import head_of
from ppo_gym.models.pretrained import text_config_value

_SEQUENCES = [PROBE_TOKENS, PROBE_TOKENS[[0, 1, 4, 5]], PROBE_TOKENS[:1:-1].copy()]


def _false_if_it_raises(check: Callable[..., bool]) -> Callable[..., bool]:
    @wraps(check)
    def guarded(*args: object) -> bool:
        try:
            with torch.no_grad():
                return check(*args)
        except Exception:
            return False

    return guarded


@_false_if_it_raises
def decoder_works(trunk: PreTrainedModel, new_decoder: Callable[[], Decoder]) -> bool:
    """Whether it equals a plain pass, with rows of unequal length and one that finishes."""
    expected = plain_pass(trunk, torch.tensor(PROBE_TOKENS[None], device=trunk.device))[0]
    decoder = new_decoder()
    for length_by_env in ({0: 4, 1: 1}, {0: 5, 1: 2}, {1: 3}, {1: 5}):
        lengths = length_by_env.values()
        hidden = decoder.last_hidden([PROBE_TOKENS[:n] for n in lengths], list(length_by_env))
        if not agree(hidden, expected[[n - 1 for n in lengths]], trunk):
            return False
    return True


@_false_if_it_raises
def packing_works(trunk: PreTrainedModel) -> bool:
    """Whether tokens meet only in an attention that we can stand in for."""
    kinds = set(text_config_value(trunk.config, "layer_types") or ())
    is_plain = kinds <= {"full_attention", "sliding_attention"} and not _rope_depends_on_length(
        trunk
    )
    if not is_plain or trunk.config.get_text_config()._attn_implementation != "sdpa":
        return False
    packing, windows = Packing(_SEQUENCES), set()
    within = WithinPass(packing, trunk.device)

    def attend(
        layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None
    ) -> Tensor:
        windows.add(window)
        return within(layer, q, k, v, scale, window)

    outputs = packed_pass(trunk, *_inputs(packing, trunk), attend)
    # A short trial cannot show a window that the model would have put only into its mask.
    window = text_config_value(trunk.config, "sliding_window")
    if window and kinds != {"full_attention"} and not any(windows):
        return False
    expected = PlainDecoder(trunk).last_hidden(_SEQUENCES, [0, 1, 2])
    return agree(outputs[[int(index[-1]) for index in packing.index]], expected, trunk)


@_false_if_it_raises
def replay_works(trunk: PreTrainedModel) -> bool:
    """Whether it has frozen blocks, and their output is all that the later ones need of them."""
    ids = torch.tensor(PROBE_TOKENS[None], device=trunk.device)
    batch = TokenBatch(ids, ids, ids, keys=(PROBE_TOKENS.tobytes(),))
    activations, packing = ActivationCache(trunk), Packing([PROBE_TOKENS])
    if not activations.blocks:
        return False
    forward = OwnForward(trunk, None, activations.blocks[-1])
    Engine(forward, trunk.device, activations).last_hidden([PROBE_TOKENS], [0])
    plain_pass(trunk, ids.flip(1))  # overwrites whatever else one block leaves for another
    with activations.replaying(batch, packing):
        replayed = packed_pass(trunk, *_inputs(packing, trunk), WithinPass(packing, trunk.device))
    return agree(replayed, plain_pass(trunk, ids)[0], trunk)


@_false_if_it_raises
def shortlist_works(model: PreTrainedModel) -> bool:
    """Whether the head's rows for some tokens give their logits."""
    head = model.get_output_embeddings()
    if not isinstance(head, nn.Linear):  # as with an adapter on it
        return False
    hidden = torch.linspace(-1, 1, 2 * head.in_features).view(2, -1)
    tokens = torch.tensor([1, 4, head.out_features - 1])
    return agree(head_of(model, tokens)(hidden), head_of(model)(hidden)[:, tokens], model)


def _inputs(packing: Packing, trunk: PreTrainedModel) -> tuple[Tensor, Tensor]:
    ids, positions = torch.tensor(np.stack([packing.ids, packing.positions]), device=trunk.device)
    return ids, positions


def _rope_depends_on_length(trunk: PreTrainedModel) -> bool:
    """Then a token's activations in one pass are not valid in a pass of another length."""
    rope = str(text_config_value(trunk.config, "rope_parameters"))
    return "longrope" in rope or "dynamic" in rope
