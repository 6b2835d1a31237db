"""The agent for text: a causal language model whose actions are tokens, and a value head."""

import copy
import os
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, cast

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ppo_gym.agents.categorical import categorical_entropy, log_prob_of, sample_categorical
from ppo_gym.agents.language import checks, loading, scoring
from ppo_gym.agents.language.fast_passes import FastPasses
from ppo_gym.agents.language.passes import (
    Decoder,
    LongRopeDecoder,
    Passes,
    PlainPasses,
    long_rope_hidden,
)
from ppo_gym.agents.language.precision import PrecisionChoice
from ppo_gym.agents.language.sampling.sampler import NextTokens, Sampler, Streams, TokenSampler
from ppo_gym.agents.language.sampling.server_actor import ServerActor, connect
from ppo_gym.agents.language.sampling.weight_folders import WeightFolders
from ppo_gym.agents.language.tokens import (
    KEPT_IDS,
    TokenBatch,
    TokenStore,
    legal_ids,
    padded_ids,
    unpadded,
)
from ppo_gym.agents.language.value_head import new_critic
from ppo_gym.config.agents import LanguageSettings, usual_seed
from ppo_gym.config.fields import keywords_of
from ppo_gym.distributed.devices import (
    FreedMemory,
    cuda_kernels,
    explaining_memory,
)
from ppo_gym.distributed.launch import is_distributed
from ppo_gym.errors import InputError
from ppo_gym.hooks import overrides
from ppo_gym.models import causal_lm, lora, narrow, rope
from ppo_gym.models.hub import pinned
from ppo_gym.models.pretrained import in_dtype, save_model, text_config_value, usual_end_tokens
from ppo_gym.rollout.chunks import Chunk, Request
from ppo_gym.tensors import to_device

if TYPE_CHECKING:
    from peft import PeftModel


class LanguageAgent(nn.Module):
    """A causal model of transformers as a policy over its tokens, with a value head.

    It works on any env whose observation has `input_ids` and `attention_mask`, and whose actions
    are the tokenizer's ids. If the observation has `allowed_ids`, it chooses among those.

    Args:
        model: A name, a folder, or the model itself, which is then changed in place. Given a LoRA
            adapter, the agent goes on training that.
        tokenizer: A name, a folder or the tokenizer itself. None takes the one beside the model.
        shard: Under torchrun, load it for `PPO` to shard, so that no rank holds all of it in fp32.
            It cannot be used before that.
        **settings: Any of `LanguageSettings`, such as `temperature`, `lora_rank` or `critic`.

    Raises:
        InputError: For a model that it cannot load or train, a bad value or an unknown keyword.
    """

    observes_on_cpu = True  # it compares token ids there, and sends the device only the new ones
    is_sharded = False
    is_masked = False  # whether its env says which tokens are legal
    memory_advice = (
        "Or set --gradient-checkpointing, --lora-rank, --train-blocks or --frozen-dtype, lower "
        "--micro-batch-tokens, --max-new-tokens or --max-prompt-tokens, move the reward model with "
        "--reward-device, or --shard under torchrun."
    )

    @keywords_of(LanguageSettings)
    def __init__(
        self,
        model: "str | os.PathLike | PreTrainedModel | PeftModel",
        tokenizer: str | os.PathLike | PreTrainedTokenizerBase | None = None,
        *,
        shard: bool = False,
        **settings: Any,
    ) -> None:
        super().__init__()
        asked = LanguageSettings.of({"seed": usual_seed.get()} | settings)
        new_actor = self._connect(asked, model) if asked.sampler else None
        self.must_be_sharded = shard and is_distributed()
        with explaining_memory("Name a smaller model, or lower lora_rank (--lora-rank)."):
            policy = loading.load_policy(model, tokenizer, asked, self.must_be_sharded)
        self.model = policy.model
        self.tokenizer = policy.tokenizer
        self.settings = policy.settings
        self.defaults = self.settings.ppo_defaults()
        self._precision = PrecisionChoice(self.settings.precision)

        self.eval()  # dropout would fail the checks below
        self._is_narrow = policy.is_narrow
        with self._being_checked([self._trunk]):
            hidden_size = checks.checked_hidden_size(self._lm)
        self._vocabulary_size = len(self.tokenizer)
        self._num_embeddings = len(cast(Tensor, self._lm.get_input_embeddings().weight))
        context = text_config_value(self._lm.config, "max_position_embeddings")
        self.longest_sequence = context if context and context > 0 else None
        self.critic = new_critic(self._trunk, hidden_size, self.settings, asked.seed)
        self.frozen_fingerprint = loading.frozen_fingerprint(self)
        self._checksums = loading.weight_checksums(self, policy)

        self._passes: Passes
        if self.settings.fast_paths:
            with self._being_checked(self._trunks):
                self._passes = FastPasses(self.model, self._trunks, self.settings)
        else:
            self._passes = PlainPasses(self.settings.gradient_checkpointing)
        self.eval()  # for the modules that are new since
        self.remote_actor = new_actor and new_actor(self)

    def act(
        self,
        obs: dict[str, Tensor],
        env_ids: np.ndarray,
        cache: dict[str, Any],
        deterministic: bool,
    ) -> tuple[Tensor, ...]:
        sequences = unpadded(obs)
        checks.check_token_ids(sequences, self._num_embeddings)
        legal = legal_ids(obs.get("allowed_ids"))
        tokens, log_probs, values, kept = self._next_tokens(
            cache, deterministic, sequences, env_ids.tolist(), legal
        )
        if kept is not None:
            obs[KEPT_IDS] = kept
        return (tokens, log_probs) if values is None else (tokens, log_probs, values)

    def act_in_chunks(
        self, requests: list[Request], cache: dict[str, Any], deterministic: bool
    ) -> list[Chunk]:
        if requests:
            checks.check_token_ids([x.sequence for x in requests], self._num_embeddings)
        if "sampler" not in cache:
            cache["sampler"] = self.new_sampler(deterministic)
        return cache["sampler"].sample(requests)

    @property
    def takes_chunks(self) -> bool:
        """An `act` or a store of a script's own sees every step."""
        if self.is_sharded:  # which has wrapped the methods
            return self._took_chunks
        return self.settings.fast_paths and not overrides(self, LanguageAgent, "act", "new_store")

    def new_sampler(self, deterministic: bool) -> Sampler:
        return TokenSampler(partial(self._next_tokens, {}, deterministic))

    def evaluate(self, batch: TokenBatch, actions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        hidden, (log_prob, entropy) = self._policy_pass(batch, actions, with_entropy=True)
        if self.critic is not None and self.critic.trunk is None:
            return log_prob, entropy, self.critic(hidden)
        return log_prob, entropy, self.value(batch)

    def log_prob(self, batch: TokenBatch, actions: Tensor) -> Tensor:
        _, [log_prob, *_] = self._policy_pass(batch, actions, with_entropy=False)
        return log_prob

    def value(self, batch: TokenBatch) -> Tensor:
        if self.critic is None:
            return torch.zeros_like(batch.position, dtype=torch.float32)
        return self.critic(self._hidden(self.critic.trunk or self._trunk, batch))

    def describe_actions(self, actions: list[int]) -> dict[str, list[str]]:
        return {"token": [cast(str, self.tokenizer.decode([token])) for token in actions]}

    def vocabulary(self) -> dict[str, int]:
        return self.tokenizer.get_vocab()

    def new_store(self) -> TokenStore:
        return TokenStore(self.model.device)

    def blocks_to_shard(self) -> Iterable[nn.Module]:
        self._took_chunks: bool = self.takes_chunks
        if self.critic is not None and self.critic.trunk is not None:
            # FSDP2 cannot share a frozen weight between two blocks.
            self.critic.trunk = copy.deepcopy(self.critic.trunk)
        blocks = [block for trunk in self._trunks for block in causal_lm.blocks_of(trunk)]
        return narrow.widened(blocks, self) if self._is_narrow else blocks

    def kernel_settings(self) -> AbstractContextManager[None]:
        """Where bf16 is good enough for the trunk, TF32 is for the head."""
        if self.model.device.type != "cuda":
            return nullcontext()
        return cuda_kernels(tf32=self.precision == "bf16")

    @property
    def precision(self) -> str:
        """`"fp32"` or `"bf16"`: what the setting comes to on the device that the agent is on."""
        return self._precision.on(self.model.device, self)

    def check_spaces(self, observation_space: Space, action_space: Space) -> None:
        checks.check_spaces(observation_space, action_space, len(self.tokenizer))
        self.is_masked = "allowed_ids" in cast(spaces.Dict, observation_space).spaces

    def describe(self) -> dict[str, Any]:
        return {"precision": self.precision, **self.describe_weights()}

    def describe_weights(self) -> dict[str, object]:
        """Checksums of those that it was built with, by which a run notices a changed base."""
        return {"frozen_weights": self.frozen_fingerprint, **self._checksums}

    def export(
        self,
        folder: str | os.PathLike,
        adapter: bool = False,
        *,
        end_tokens: Collection[int] | None = None,
        max_new_tokens: int | None = None,
        dtype: Literal["fp32", "bf16", "fp16"] = "fp32",
    ) -> None:
        """Write the policy and its tokenizer as a plain transformers folder.

        A LoRA adapter is merged in. With `adapter`, it is written alone, for peft to load.
        `generate` will stop at `end_tokens`, which default to those at which a text env stops,
        and will sample as the agent does. After training under masks it samples as the model did
        before, since a temperature that suits a few legal tokens does not suit them all.
        `max_new_tokens` would cap the replies of every later user, so none is set unless you ask.
        """
        if self.is_sharded:
            raise InputError(
                "This agent is sharded. Export its run: ppo-gym export RUN_DIR OUT_DIR"
            )
        has_adapter = self.settings.lora_rank is not None
        if adapter and not has_adapter:
            raise InputError("This model was trained without LoRA, so it has no adapter to export.")
        model = self.model
        if not adapter:
            model = in_dtype(lora.merged(model) if has_adapter else model, dtype)
        elif dtype != "fp32":
            model = in_dtype(model, dtype)
        if end_tokens is None:
            end_tokens = usual_end_tokens(self.tokenizer)
        sampling = {"do_sample": True, "temperature": self.settings.temperature}
        sampling |= {"top_k": self.settings.top_k or 0, "top_p": self.settings.top_p}
        own = None if self.is_masked else sampling
        save_model(model, self.tokenizer, Path(folder), end_tokens, own, max_new_tokens)

    @property
    def _lm(self) -> PreTrainedModel:
        return loading.transformers_model(self.model, self.settings)

    @property
    def _trunk(self) -> PreTrainedModel:
        return causal_lm.trunk_of(self._lm)

    @property
    def _trunks(self) -> list[PreTrainedModel]:
        if self.critic is None or self.critic.trunk is None:
            return [self._trunk]
        return [self._trunk, self.critic.trunk]

    def _connect(
        self, settings: LanguageSettings, model: Any
    ) -> Callable[["LanguageAgent"], ServerActor]:
        """Before the model loads, so that a server that will not do is refused at once."""
        if overrides(type(self), LanguageAgent, "act", "new_store"):
            raise InputError(
                f"A server would skip {type(self).__name__}.act. Leave out sampler (--sampler)."
            )
        is_named = isinstance(model, str | os.PathLike)
        adapter = (
            lora.adapter_base(pinned(model, settings.revision)) if is_named else lora.rank_of(model)
        )
        folders = WeightFolders(settings.sampler_folder)
        servers = connect(settings, for_adapters=bool(settings.lora_rank or adapter))
        return partial(ServerActor, servers=servers, folders=folders)

    @contextmanager
    def _being_checked(self, trunks: list[PreTrainedModel]) -> Iterator[None]:
        """In exact fp32, whatever a script has allowed and however the weights are stored."""
        widened: AbstractContextManager[None] = nullcontext()
        if self._is_narrow:
            blocks = (block for trunk in trunks for block in causal_lm.blocks_of(trunk))
            widened = narrow.widened_while_running(self, blocks)
        with widened, cuda_kernels(tf32=False):
            yield

    def _next_tokens(
        self,
        cache: dict[str, Any],
        deterministic: bool,
        sequences: list[np.ndarray],
        env_ids: list[int],
        legal: list[np.ndarray],
    ) -> NextTokens:
        self._check_length(self._trunk, max(map(len, sequences)))
        if "weights" not in cache:
            cache["weights"] = [] if self.is_sharded else list(self.parameters())
            cache["freed"] = FreedMemory()
        if (versions := [weight._version for weight in cache["weights"]]) != cache.get("versions"):
            cache.pop("decoder", None)  # it holds copies and keys
            cache["versions"] = versions
        # This may run the bf16 trial, whose decoder would displace ours if it came second.
        with self._autocast():
            if "decoder" not in cache:
                cache["decoder"] = self._new_decoder()
            hidden = cache["decoder"].last_hidden(sequences, env_ids)
        allowed = padded_ids(legal, hidden.device)
        is_truncated = self.settings.top_k or self.settings.top_p < 1
        shortlist = None if is_truncated else self._shortlist(allowed)
        logits = self._logits(hidden, shortlist)
        width, allowed = self._columns(allowed, shortlist)
        log_probs = scoring.token_log_probs(logits, width, self.settings.temperature, allowed)
        cache["freed"].trim_if_grown()
        kept = uniform = values = None
        if is_truncated:
            kept = scoring.top_k_top_p(log_probs, self.settings.top_k, self.settings.top_p)
            log_probs = scoring.token_log_probs(log_probs, self._vocabulary_size, 1, kept)
        if not deterministic:
            if "streams" not in cache:
                cache["streams"] = Streams()
            uniform = to_device(log_probs.device, cache["streams"].uniform(env_ids))
        choice = sample_categorical(log_probs, deterministic, uniform)
        if self.critic is not None and self.critic.trunk is None:
            values = self.critic(hidden.float())
        tokens = choice if shortlist is None else shortlist[choice]
        return NextTokens(tokens, log_prob_of(log_probs, choice), values, kept)

    def _policy_pass(
        self, batch: TokenBatch, actions: Tensor, with_entropy: bool
    ) -> tuple[Tensor, list[Tensor]]:
        """The trunk's output, and the scores of the actions."""
        shortlist = self._shortlist(batch.allowed)
        width, allowed = self._columns(batch.allowed, shortlist)
        if shortlist is not None:
            actions = scoring.indices_in(shortlist, actions)
        temperature = self.settings.temperature

        def score(hidden: Tensor, actions: Tensor, allowed: Tensor | None) -> list[Tensor]:
            logits = self._logits(hidden, shortlist)
            log_probs = scoring.token_log_probs(logits, width, temperature, allowed)
            entropy = [categorical_entropy(log_probs)] if with_entropy else []
            return [log_prob_of(log_probs, actions), *entropy]

        with self._passes.around_policy(self._lm, self.is_sharded):
            hidden, scores = self._hidden(self._trunk, batch), None
            if allowed is None and not self.is_sharded:
                sampling = scoring.Sampling(temperature, self.precision)
                scores = self._passes.scores(self._lm, hidden, actions, width, sampling)
            return hidden, scores or scoring.in_chunks(score, hidden, actions, allowed, width)

    def _new_decoder(self) -> Decoder:
        new = partial(self._passes.new_decoder, self._trunk, self.is_sharded)
        limit = rope.short_context(self._trunk.config)
        return new() if limit is None else LongRopeDecoder(new, limit)

    def _hidden(self, trunk: PreTrainedModel, batch: TokenBatch) -> Tensor:
        self._check_length(trunk, length := batch.input_ids.shape[1])
        hidden = partial(self._passes.hidden, trunk, is_sharded=self.is_sharded)
        limit = rope.short_context(trunk.config)
        with self._autocast():
            return (
                long_rope_hidden(hidden, batch, limit)
                if limit and length > limit
                else hidden(batch)
            )

    def _check_length(self, trunk: PreTrainedModel, length: int) -> None:
        checks.check_length(length, self.longest_sequence)
        if self.is_sharded and (limit := rope.short_context(trunk.config)) and length > limit:
            raise rope.refuse_sharding(limit)

    def _shortlist(self, allowed: Tensor | None) -> Tensor | None:
        return None if self.is_sharded else self._passes.shortlist(self._lm, allowed)

    def _columns(
        self, allowed: Tensor | None, shortlist: Tensor | None
    ) -> tuple[int, Tensor | None]:
        """How many columns of the logits are actions, and each row's legal columns."""
        if shortlist is None or allowed is None:
            return self._vocabulary_size, allowed
        return len(shortlist), scoring.indices_in(shortlist, allowed)

    def _logits(self, hidden: Tensor, shortlist: Tensor | None) -> Tensor:
        """Of all tokens or of `shortlist`. They stay in fp32, where bf16 would do the most harm."""
        return causal_lm.head_of(self._lm, shortlist)(hidden.float())

    def _autocast(self) -> torch.autocast:
        enabled = self.precision == "bf16"
        # Its cache would keep a copy of every block that a sharded pass gathers.
        keeps = not self.is_sharded
        return torch.autocast(self.model.device.type, torch.bfloat16, enabled, cache_enabled=keeps)
