"""The agent for text: a causal language model whose actions are tokens, and a value head."""

import copy
import hashlib
import os
import warnings
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ppo_gym.agents.distributions import categorical_entropy, pick, sample_categorical
from ppo_gym.agents.language import self_check
from ppo_gym.agents.language.passes import Passes
from ppo_gym.agents.language.precision import LARGEST_SAFE_GAP, has_fast_bf16, sampler_gap
from ppo_gym.agents.language.settings import LanguageSettings
from ppo_gym.agents.language.tokens import TokenBatch, TokenStore, is_token_space, unpadded
from ppo_gym.agents.language.value_head import Critic, check_critic_model, new_critic
from ppo_gym.compute.devices import keep_freed_memory
from ppo_gym.errors import InputError, InputWarning
from ppo_gym.models import causal_lm, lora
from ppo_gym.models.bf16 import with_bf16_backward
from ppo_gym.models.fast_layers import lay_out_for_decoding, speed_up, tied_head_gradient_last
from ppo_gym.models.pretrained import load_tokenizer, portable_name, quiet_transformers

_MOST_LOGITS = 2**25  # held at once in the update: 128 MB


class LanguageAgent(nn.Module):
    """Takes a causal model of transformers and `LanguageSettings`.

    `model` is a name, a folder or the model itself. Given a LoRA adapter, it goes on training that.
    `tokenizer` defaults to the one beside the model. It works on any env whose observation has
    `input_ids` and `attention_mask` and whose actions are that tokenizer's ids.
    """

    observes_on_cpu = True  # it compares token ids there, and sends the device only the new ones
    is_sharded = False
    memory_advice = (
        "Or set --gradient-checkpointing, --lora-rank or --train-blocks, lower --max-new-tokens "
        "or --max-prompt-tokens, move the reward model with --reward-device, or --shard under "
        "torchrun."
    )

    def __init__(
        self, model: Any, tokenizer: Any = None, *, seed: int = 1, **settings: Any
    ) -> None:
        super().__init__()
        self.settings = LanguageSettings.of(settings)
        self._seed = seed
        self._precision_on: dict[torch.device, str] = {}
        is_named = isinstance(model, str | os.PathLike)
        if is_named:
            self._source = portable_name(model)
            causal_lm.check_causal(model, self.settings.train_blocks)
        else:
            self._source = "" if lora.rank_of(model) else portable_name(model.name_or_path)
        self.tokenizer = _tokenizer_for(self._source or model.name_or_path, tokenizer)
        if self.settings.lora_rank:
            lora.peft()
        if self.settings.critic_model is not None:
            critic_model = portable_name(self.settings.critic_model)
            self.settings = replace(self.settings, critic_model=critic_model)
            check_critic_model(critic_model, self.tokenizer)
        model = causal_lm.load_causal(model) if is_named else model  # after the cheap checks

        rank = self.settings.lora_rank or lora.rank_of(model)
        self.settings = replace(self.settings, lora_rank=rank)
        self.defaults = self.settings.ppo_defaults()
        model.float()
        self.model = (
            lora.train_adapter(model, rank, self.settings.lora_alpha, seed) if rank else model
        )
        self.eval()
        if self.settings.train_blocks != "all":
            causal_lm.freeze_below_top(self._lm, self.settings.train_blocks)
        speed_up(self.model)
        lay_out_for_decoding(self.model)
        if rank:
            lora.fuse_layers(self.model)
        with quiet_transformers():
            width = self_check.hidden_size(self._lm)
        self._actions = len(self.tokenizer)
        self._embedded = len(self._lm.get_input_embeddings().weight)
        self._context = getattr(model.config.get_text_config(), "max_position_embeddings", None)
        self.critic = new_critic(self._trunk, width, self.settings, seed)
        self._passes = Passes(self._trunks, self.settings.gradient_checkpointing)
        keep_freed_memory()
        self.frozen_fingerprint = self._fingerprint_frozen()
        self.eval()

    def act(
        self,
        obs: Mapping[str, Tensor],
        env_ids: np.ndarray,
        cache: dict[str, Any],
        deterministic: bool,
    ) -> tuple[Tensor, ...]:
        sequences = unpadded(obs)
        self._check_length(max(map(len, sequences)))
        if (largest := max(tokens.max() for tokens in sequences)) >= self._embedded:
            raise InputError(
                f"An observation has the token id {largest}, and the model knows {self._embedded} "
                "tokens. Call model.resize_token_embeddings() after adding tokens."
            )
        with self._autocast():  # may try bf16 out, with a decoder that ours must come after
            if "decoder" not in cache:
                cache["decoder"] = self._passes.new_decoder(self._trunk, self.is_sharded)
            hidden = cache["decoder"].last_hidden(sequences, env_ids.tolist())
        log_probs = self._log_probs(hidden)
        tokens = sample_categorical(log_probs, deterministic)
        if (head := self._shared_critic) is None:
            return tokens, pick(log_probs, tokens)
        return tokens, pick(log_probs, tokens), head(hidden.float())

    def evaluate(self, batch: TokenBatch, actions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        hidden, (log_prob, entropy) = self._policy_pass(batch, actions, with_entropy=True)
        if (head := self._shared_critic) is None:
            return log_prob, entropy, self.value(batch)
        return log_prob, entropy, head(hidden)

    def log_prob(self, batch: TokenBatch, actions: Tensor) -> Tensor:
        _, [log_prob] = self._policy_pass(batch, actions, with_entropy=False)
        return log_prob

    def value(self, batch: TokenBatch) -> Tensor:
        if self.critic is None:
            return torch.zeros_like(batch.position, dtype=torch.float32)
        return self.critic(self._hidden(self.critic.trunk or self._trunk, batch))

    def describe_actions(self, actions: list[int]) -> dict[str, list[str]]:
        return {"token": [self.tokenizer.decode([token]) for token in actions]}

    def new_store(self) -> TokenStore:
        return TokenStore(self.model.device)

    def blocks_to_shard(self) -> list[nn.Module]:
        if self.critic is not None and self.critic.trunk is not None:
            # FSDP2 cannot share a frozen weight between two blocks.
            self.critic.trunk = copy.deepcopy(self.critic.trunk)
        return [block for trunk in self._trunks for block in causal_lm.blocks_of(trunk)]

    @property
    def precision(self) -> str:
        """`"fp32"` or `"bf16"`: what the setting comes to on the device that the agent is on."""
        device, asked = self.model.device, self.settings.precision
        if device not in self._precision_on:
            worth_trying = asked == "bf16" or (asked == "auto" and has_fast_bf16(device))
            self._precision_on[device] = "bf16" if worth_trying else "fp32"
            if worth_trying and not (gap := sampler_gap(self, device)) <= LARGEST_SAFE_GAP:
                if asked == "auto":
                    self._precision_on[device] = "fp32"
                else:
                    warnings.warn(
                        f"In bf16 this model's log-probs differ by {gap:.2f} between sampling "
                        "and training, which distorts the ratio. Use precision auto or fp32.",
                        InputWarning,
                        stacklevel=1,
                    )
        return self._precision_on[device]

    def check_spaces(self, observation_space: Space, action_space: Space) -> None:
        if not is_token_space(observation_space):
            raise InputError(
                f"LanguageAgent cannot observe {observation_space}: it takes a Dict with "
                "input_ids and attention_mask. Use a TextEnv, or MLPAgent."
            )
        if action_space != spaces.Discrete(len(self.tokenizer)):
            raise InputError(
                f"The env's actions are {action_space}, but the model's tokenizer has "
                f"{len(self.tokenizer)} tokens. Give the env the model's tokenizer."
            )

    def describe(self) -> dict[str, Any]:
        return {
            "settings": {
                "model": self._source,
                "tokenizer": portable_name(self.tokenizer.name_or_path),
                "seed": self._seed,
                **vars(self.settings),
            },
            "precision": self.precision,
            "frozen_weights": self.frozen_fingerprint,
        }

    def _fingerprint_frozen(self) -> str:
        """A checkpoint leaves frozen weights out. A sample of them shows if they have changed."""
        digest = hashlib.sha256()
        for weight in self.parameters():
            if not weight.requires_grad and weight.ndim:
                places = np.arange(0, weight.numel(), weight.numel() // 61 + 1)
                sample = weight[np.unravel_index(places, weight.shape)]
                digest.update(sample.cpu().numpy().tobytes())
        return digest.hexdigest()[:16]

    def export(self, folder: str | os.PathLike, adapter: bool = False) -> None:
        """Write the policy and its tokenizer as a plain transformers folder, with any LoRA
        adapter merged in. With `adapter`, write that alone, for peft to load."""
        if self.is_sharded:
            raise InputError(
                "This agent is sharded. Export its run: ppo-gym export RUN_DIR OUT_DIR"
            )
        has_adapter = self.settings.lora_rank is not None
        if adapter and not has_adapter:
            raise InputError("This model was trained without LoRA, so it has no adapter to export.")
        model = lora.merged(self.model) if has_adapter and not adapter else self.model
        with quiet_transformers():
            model.save_pretrained(folder)
            self.tokenizer.save_pretrained(folder)

    @property
    def _lm(self) -> Any:
        """The transformers model, inside peft's wrapper if there is one."""
        return self.model.get_base_model() if self.settings.lora_rank else self.model

    @property
    def _trunk(self) -> nn.Module:
        return causal_lm.trunk_of(self._lm)

    @property
    def _shared_critic(self) -> Critic | None:
        """The critic, if it reads the policy's trunk."""
        return self.critic if len(self._trunks) == 1 else None

    @property
    def _trunks(self) -> list[nn.Module]:
        own = None if self.critic is None else self.critic.trunk
        return [self._trunk] if own is None else [self._trunk, own]

    def _policy_pass(
        self, batch: TokenBatch, actions: Tensor, with_entropy: bool
    ) -> tuple[Tensor, list[Tensor]]:
        """The trunk's output, and the scores of the actions."""
        with nullcontext() if self.is_sharded else tied_head_gradient_last(self._lm):
            hidden = self._hidden(self._trunk, batch)
            return hidden, self._score(hidden, actions, with_entropy)

    def _hidden(self, trunk: nn.Module, batch: TokenBatch) -> Tensor:
        self._check_length(batch.input_ids.shape[1])
        with self._autocast():
            return self._passes.hidden(trunk, batch, self.is_sharded)

    def _log_probs(self, hidden: Tensor) -> Tensor:
        """`[rows, tokens]`. The logits stay in fp32, where bf16 would do the most harm."""
        may_round = hidden.requires_grad and hidden.is_cpu and self.precision == "bf16"
        with with_bf16_backward(self._lm.get_output_embeddings()) if may_round else nullcontext():
            logits = causal_lm.head_of(self._lm)(hidden.float())
        if logits.shape[1] > self._actions:  # a head can be wider than its tokenizer
            logits = logits[:, : self._actions]
        temperature = self.settings.temperature
        return (logits if temperature == 1 else logits / temperature).log_softmax(-1)

    def _score(self, hidden: Tensor, actions: Tensor, with_entropy: bool) -> list[Tensor]:
        """Log-prob and entropy. Many logits are taken in chunks, and made again in backward."""

        def score(hidden: Tensor, actions: Tensor) -> list[Tensor]:
            log_probs = self._log_probs(hidden)
            entropy = [categorical_entropy(log_probs)] if with_entropy else []
            return [pick(log_probs, actions), *entropy]

        rows = max(1, _MOST_LOGITS // self._actions)
        if len(hidden) <= rows:
            return score(hidden, actions)
        chunks = zip(hidden.split(rows), actions.split(rows), strict=True)
        scores = [checkpoint(score, *chunk, use_reentrant=False) for chunk in chunks]
        return [torch.cat(parts) for parts in zip(*scores, strict=True)]

    def _autocast(self) -> torch.autocast:
        enabled = self.precision == "bf16"
        return torch.autocast(self.model.device.type, torch.bfloat16, enabled=enabled)

    def _check_length(self, length: int) -> None:
        if self._context is not None and 0 < self._context < length:
            raise InputError(
                f"An episode reached {length} tokens, and the model reads at most "
                f"{self._context}. Lower max_prompt_tokens or max_new_tokens."
            )


def _tokenizer_for(model_name: str, tokenizer: Any) -> Any:
    if tokenizer is None and not model_name:
        raise InputError("This model was built in memory, so pass its tokenizer too.")
    tokenizer = causal_lm.tokenizer_beside(model_name) if tokenizer is None else tokenizer
    is_named = isinstance(tokenizer, str | os.PathLike)
    return load_tokenizer(tokenizer, "tokenizer") if is_named else tokenizer
