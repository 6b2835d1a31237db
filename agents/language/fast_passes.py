"""Replaces `PlainPasses` with the fastest passes that are correct for the model.

Each fast path is first checked against the model's own forward pass. Transformers ignores unknown
keywords, so one that does not suit an architecture gives wrong numbers more often than an error.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial, wraps

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ppo_gym.agents.language.activation_cache import ActivationCache
from ppo_gym.agents.language.checks import PROBE_TOKENS, agree
from ppo_gym.agents.language.cpu import embeddings
from ppo_gym.agents.language.cpu.linear_scores import linear_scores
from ppo_gym.agents.language.forwards import FusedForward, TransformersForward
from ppo_gym.agents.language.fused_linear import FrozenCopies
from ppo_gym.agents.language.packing import PackedAttention, Packing, packed, packed_pass
from ppo_gym.agents.language.passes import Decoder, PlainDecoder, PlainPasses, plain_pass
from ppo_gym.agents.language.sampling.engine import Engine, Forward
from ppo_gym.agents.language.sampling.transformers_cache import TransformersCacheDecoder
from ppo_gym.agents.language.scoring import Sampling
from ppo_gym.agents.language.tokens import TokenBatch, padded
from ppo_gym.config.agents import LanguageSettings
from ppo_gym.distributed.devices import cuda_kernels, keep_freed_memory
from ppo_gym.errors import InputWarning
from ppo_gym.models import onednn
from ppo_gym.models.causal_lm import head_of
from ppo_gym.models.pretrained import quiet_transformers, text_config_value
from ppo_gym.tensors import has_hook, to_device

_PROBE_SEQUENCES = [PROBE_TOKENS, PROBE_TOKENS[[0, 1, 4, 5]], PROBE_TOKENS[:1:-1].copy()]
_FEW_LOGITS = 2**19  # which fit the cache as they are
_MAX_WEIGHTS_COPIED = 2**29  # in fp32, which is 2 GB


@dataclass(frozen=True)
class _Support:
    """Which fast paths reproduce a trunk's own output."""

    packing: bool
    engine: bool
    fused: bool
    replay: bool
    transformers_cache: bool


class FastPasses:
    """Patches `model` in place, and uses the fast paths that pass their checks.

    `trunks` are the policy's, and the critic's if it has one. Under gradient checkpointing or
    sharding memory is short, so neither activations nor copies of weights are kept.
    """

    def __init__(
        self, model: nn.Module, trunks: list[PreTrainedModel], settings: LanguageSettings
    ) -> None:
        self._gradient_checkpointing = settings.gradient_checkpointing
        self._frozen_copies: FrozenCopies = {}
        self._plain = PlainPasses(settings.gradient_checkpointing)
        self._has_plain_head: dict[int, bool] = {}
        self._has_shortlist: bool | None = None  # checked when it is first wanted
        self._activations: ActivationCache | None = None  # of the latest rollout
        for module in (model, *trunks[1:]):
            onednn.use_onednn(module)
        keep_freed_memory()

        self._supports: dict[tuple[int, torch.device], _Support] = {}
        self._unsharded = {(type(x), x.config.name_or_path): self._support(x) for x in trunks}
        support = self._support(trunks[0])
        if not (support.engine or support.transformers_cache):
            message = f"{type(trunks[0]).__name__} is sampled without a cache, which is slower."
            warnings.warn(message, InputWarning, stacklevel=3)

    @torch.no_grad()
    def new_decoder(self, trunk: PreTrainedModel, is_sharded: bool) -> Decoder:
        self._activations = None
        self._frozen_copies = {}  # since a change through `.data` leaves no trace
        support = self._support(trunk, is_sharded)
        if is_sharded or not support.engine:
            if not support.transformers_cache:
                return self._plain.new_decoder(trunk, is_sharded)
            # All ranks must run the trunk equally often, however long their prompts are.
            return TransformersCacheDecoder(trunk, chunked_prefill=not is_sharded)
        last_frozen = None
        if support.replay and not self._gradient_checkpointing:
            activations = ActivationCache(trunk)
            if activations.blocks:  # a script may have unfrozen them since the check
                self._activations, last_frozen = activations, activations.blocks[-1]
        forward: Forward
        dtype = self._dtype_of_copies(trunk)
        if dtype and support.fused and FusedForward.fits(trunk):
            forward = FusedForward(trunk, dtype, last_frozen, self._kept_copies(trunk, dtype))
        else:
            forward = TransformersForward(trunk, dtype, last_frozen)
        return Engine(forward, trunk.device, self._activations)

    def shortlist(self, model: PreTrainedModel, allowed: Tensor | None) -> Tensor | None:
        """The legal tokens, if every row has a mask. On a GPU, finding them would force a sync."""
        if allowed is None or not allowed.is_cpu or (allowed[:, 0] < 0).any():
            return None
        if self._has_shortlist is None:
            self._has_shortlist = _shortlist_works(model)
        head = model.get_output_embeddings()
        tokens = allowed[allowed >= 0].unique().long()
        if not self._has_shortlist or head.weight.requires_grad or tokens[-1] >= len(head.weight):
            return None
        return tokens if 2 * len(tokens) <= len(head.weight) else None

    def hidden(self, trunk: PreTrainedModel, batch: TokenBatch, is_sharded: bool) -> Tensor:
        can_pack = batch.tokens and self._support(trunk, is_sharded).packing
        with nullcontext() if is_sharded else embeddings.sparse_embedding_gradient(trunk):
            if not can_pack:
                return self._plain.hidden(trunk, batch, is_sharded)
            packing, activations = Packing(batch.tokens), self._activations
            ids, positions, index = (
                to_device(trunk.device, x).long()
                for x in (packing.ids, packing.positions, padded(packing.index))
            )
            attend = PackedAttention(packing, trunk.device)
            replay: AbstractContextManager[None] | None = None
            if activations and activations.trunk is trunk and activations.covers(batch):
                replay = activations.replaying(batch, packing)
            if not (replay or is_sharded) and (fused := self._fused(trunk)):
                outputs, _ = fused(ids, positions, attend)
            else:
                recomputing = self._plain.recomputing(trunk, is_sharded, partial(packed, trunk))
                with replay or nullcontext(), recomputing:
                    outputs = packed_pass(trunk, ids, positions, attend)
            return outputs.index_select(0, index[batch.sequence, batch.position]).float()

    @contextmanager
    def around_policy(self, model: PreTrainedModel, is_sharded: bool) -> Iterator[None]:
        with ExitStack() as stack:
            is_tied = stack.enter_context(embeddings.tied_head_gradient_last(model))
            if is_sharded and is_tied:  # FSDP2 wants a dense gradient, which the head's makes it
                stack.enter_context(embeddings.sparse_embedding_gradient(model))
            yield

    def scores(
        self, model: PreTrainedModel, hidden: Tensor, actions: Tensor, size: int, sampling: Sampling
    ) -> list[Tensor] | None:
        head = model.get_output_embeddings()
        if not (hidden.is_cpu and isinstance(head, nn.Linear) and len(hidden) * size > _FEW_LOGITS):
            return None
        if not onednn.is_linear(head) or has_hook(head) or has_hook(model):
            return None
        if id(model) not in self._has_plain_head:
            self._has_plain_head[id(model)] = _logits_are_the_heads(model)
        if not self._has_plain_head[id(model)]:
            return None
        bias = None if head.bias is None else head.bias / sampling.temperature
        dtype = torch.bfloat16 if sampling.precision == "bf16" else torch.float32
        size = min(size, len(head.weight))
        return linear_scores(hidden / sampling.temperature, head.weight, bias, actions, size, dtype)

    def _fused(self, trunk: PreTrainedModel) -> FusedForward | None:
        """For the update and the reference."""
        dtype = self._dtype_of_copies(trunk)
        copies = self._kept_copies(trunk, dtype)
        if copies is None or not (self._support(trunk).fused and FusedForward.fits(trunk)):
            return None
        return FusedForward(trunk, dtype, frozen=copies)

    def _kept_copies(
        self, trunk: PreTrainedModel, dtype: torch.dtype | None
    ) -> FrozenCopies | None:
        """In bf16 on the CPU, all passes share them, where autocast would make its own in each."""
        is_kept = dtype == torch.bfloat16 and trunk.device.type == "cpu"
        return self._frozen_copies if is_kept else None

    def _dtype_of_copies(self, module: nn.Module) -> torch.dtype | None:
        """The dtype of the weight copies for sampling, or None if copying does not pay."""
        weights = list(module.parameters())
        if self._gradient_checkpointing or any(x.dtype != torch.float32 for x in weights):
            return None
        if torch.is_autocast_enabled(weights[0].device.type):
            return torch.bfloat16  # or autocast would round them all again for every token
        is_small = sum(weight.numel() for weight in weights) <= _MAX_WEIGHTS_COPIED
        return torch.float32 if is_small and weights[0].is_cpu else None

    def _support(self, trunk: PreTrainedModel, is_sharded: bool = False) -> _Support:
        """Runs the checks once for each trunk and device."""
        if is_sharded:  # a check would need every rank, so the result from before sharding stands
            return self._unsharded[type(trunk), trunk.config.name_or_path]
        key = id(trunk), trunk.device
        if key not in self._supports:
            in_fp32 = torch.autocast(trunk.device.type, enabled=False)
            with quiet_transformers(), in_fp32, cuda_kernels(tf32=False):
                self._supports[key] = self._check(trunk)
        return self._supports[key]

    def _check(self, trunk: PreTrainedModel) -> _Support:
        def engine_works(new_forward: Callable[[], Forward]) -> bool:
            return _decoder_works(trunk, lambda: Engine(new_forward(), trunk.device))

        packing = _packing_works(trunk)
        engine = packing and engine_works(lambda: TransformersForward(trunk, None, None))
        fused = engine and FusedForward.fits(trunk)
        return _Support(
            packing=packing,
            engine=engine,
            fused=fused and engine_works(lambda: FusedForward(trunk, None, None)),
            replay=engine and _replay_works(trunk),
            transformers_cache=_decoder_works(trunk, lambda: TransformersCacheDecoder(trunk)),
        )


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
def _decoder_works(trunk: PreTrainedModel, new_decoder: Callable[[], Decoder]) -> bool:
    """Whether the decoder matches a plain pass, as rows of unequal length grow and finish."""
    expected = plain_pass(trunk, torch.tensor(PROBE_TOKENS[None], device=trunk.device))[0]
    decoder = new_decoder()
    for length_by_env in ({0: 4, 1: 1}, {0: 5, 1: 2}, {1: 3}, {1: 5}):
        lengths = length_by_env.values()
        hidden = decoder.last_hidden([PROBE_TOKENS[:n] for n in lengths], list(length_by_env))
        if not agree(hidden, expected[[n - 1 for n in lengths]], trunk):
            return False
    return True


@_false_if_it_raises
def _packing_works(trunk: PreTrainedModel) -> bool:
    """Whether tokens interact only through SDPA attention, which packing can replace."""
    layer_types = set(text_config_value(trunk.config, "layer_types") or ())
    if not layer_types <= {"full_attention", "sliding_attention"} or _rope_depends_on_length(trunk):
        return False
    if trunk.config.get_text_config()._attn_implementation != "sdpa":
        return False
    packing = Packing(_PROBE_SEQUENCES)
    windows = set()
    attention = PackedAttention(packing, trunk.device)

    def attend(
        layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None
    ) -> Tensor:
        windows.add(window)
        return attention(layer, q, k, v, scale, window)

    outputs = packed_pass(trunk, *_inputs(packing, trunk), attend)
    # The probe is too short to reveal a sliding window that the model applies only by its mask.
    window = text_config_value(trunk.config, "sliding_window")
    if window and layer_types != {"full_attention"} and not any(windows):
        return False
    expected = PlainDecoder(trunk).last_hidden(_PROBE_SEQUENCES, [0, 1, 2])
    return agree(outputs[[int(index[-1]) for index in packing.index]], expected, trunk)


@_false_if_it_raises
def _replay_works(trunk: PreTrainedModel) -> bool:
    """Whether the trunk has frozen blocks, and their cached output can replace running them."""
    ids = torch.tensor(PROBE_TOKENS[None], device=trunk.device)
    batch = TokenBatch(ids, ids, ids, keys=(PROBE_TOKENS.tobytes(),))
    activations, packing = ActivationCache(trunk), Packing([PROBE_TOKENS])
    if not activations.blocks:
        return False
    forward = TransformersForward(trunk, None, activations.blocks[-1])
    Engine(forward, trunk.device, activations).last_hidden([PROBE_TOKENS], [0])
    plain_pass(trunk, ids.flip(1))  # overwrites any other state that blocks share
    with activations.replaying(batch, packing):
        replayed = packed_pass(
            trunk, *_inputs(packing, trunk), PackedAttention(packing, trunk.device)
        )
    return agree(replayed, plain_pass(trunk, ids)[0], trunk)


@_false_if_it_raises
def _shortlist_works(model: PreTrainedModel) -> bool:
    """Whether a subset of the LM head's rows gives those tokens' logits."""
    head = model.get_output_embeddings()
    if not isinstance(head, nn.Linear):  # as with an adapter on it
        return False
    hidden = torch.linspace(-1, 1, 2 * head.in_features).view(2, -1)
    tokens = torch.tensor([1, 4, head.out_features - 1])
    return agree(head_of(model, tokens)(hidden), head_of(model)(hidden)[:, tokens], model)


@_false_if_it_raises
def _logits_are_the_heads(model: PreTrainedModel) -> bool:
    """Some models scale them, or cap them, which only large ones show."""
    head = model.get_output_embeddings()
    hidden = torch.linspace(-1, 1, head.in_features) * torch.tensor([[1], [1e4]])
    return all(map(partial(agree, model=model), head_of(model)(hidden), head(hidden)))


def _inputs(packing: Packing, trunk: PreTrainedModel) -> tuple[Tensor, Tensor]:
    ids, positions = torch.tensor(np.stack([packing.ids, packing.positions]), device=trunk.device)
    return ids, positions


def _rope_depends_on_length(trunk: PreTrainedModel) -> bool:
    """Whether RoPE varies with the length of the batch, so that activations cannot be reused."""
    rope = str(text_config_value(trunk.config, "rope_parameters"))
    return "longrope" in rope or "dynamic" in rope
