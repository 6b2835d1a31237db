"""Turns off one fast path at a time, by patching what it rests on."""

from contextlib import ExitStack, contextmanager, nullcontext
from unittest.mock import patch

_LANGUAGE, _CONTROL = "ppo_gym.agents.language.", "ppo_gym.agents.control."
_FAST, _EMBEDDINGS = _LANGUAGE + "fast_passes.", _LANGUAGE + "cpu.embeddings."


def _gives(value):
    return lambda *_, **__: value


def _padded(passes, trunk, batch, is_sharded):
    return passes._plain.hidden(trunk, batch, is_sharded)


def _transformers_cache(passes, trunk, is_sharded):
    from ppo_gym.agents.language.sampling.transformers_cache import TransformersCacheDecoder

    return TransformersCacheDecoder(trunk)


def _in_torch(agent):
    return agent._sample_in_torch


_ATTENTION = {
    _LANGUAGE + x + ".suits_products": _gives(False) for x in ("packing", "sampling.engine")
}
_DENSE = {
    _EMBEDDINGS + "sparse_embedding_gradient": _gives(nullcontext()),
    _EMBEDDINGS + "tied_head_gradient_last": _gives(nullcontext(False)),
}
# By name: the case that it is measured on, and the patches.
SWITCHES = {
    "compiled-act": ("cartpole-small", {_CONTROL + "mlp.MLPAgent._new_sampler": _in_torch}),
    "compiled-step": ("cartpole-small", {_CONTROL + "mlp.MLPAgent.closed_form": _gives(None)}),
    "compiled-values": ("cartpole-wide", {_CONTROL + "mlp._FEWEST_VALUES_TO_COMPILE": 2**62}),
    "critic-thread": ("cartpole-wide", {_CONTROL + "compiled.step._WORTH_A_THREAD": 2**62}),
    "packing": ("demo", {_FAST + "FastPasses.hidden": _padded}),
    "engine": ("demo", {_FAST + "FastPasses.new_decoder": _transformers_cache}),
    "copies": ("demo", {_FAST + "FastPasses._dtype_of_copies": _gives(None)}),
    "activations": ("demo", {_FAST + "_replay_works": _gives(False)}),
    "sliced-head": ("demo", {_FAST + "FastPasses.scores": _gives(None)}),
    "onednn": ("demo", {"ppo_gym.models.onednn.onednn_pays": _gives(False)}),
    "shortlist": ("blackjack", {_FAST + "FastPasses.shortlist": _gives(None)}),
    "sparse-gradient": ("ppo", _DENSE),
    "malloc": ("ppo", {_FAST + "keep_freed_memory": _gives(None)}),
    "fused-forward": ("ppo-long", {_FAST + "FusedForward.fits": _gives(False)}),
    "attention": ("ppo-long", _ATTENTION),
}


@contextmanager
def switched_off(name):
    with ExitStack() as stack:
        for target, replacement in SWITCHES[name][1].items() if name else ():
            stack.enter_context(patch(target, replacement))
        yield
