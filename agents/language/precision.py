"""Decides whether bf16 is safe for a model, by measuring what it does to the probability ratio."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from ppo_gym.agents.language.cpu.attention import without_products
from ppo_gym.agents.language.tokens import TokenBatch, TokenStore
from ppo_gym.distributed.devices import cuda_kernels, has_fast_bf16, seeded
from ppo_gym.errors import InputWarning

LARGEST_SAFE_GAP = 0.02  # a tenth of the usual clip range
TRIAL_TEXT = "The ferry left at noon, and by evening the people on deck could see the coast."
_TRIAL_LENGTHS = (3, 6, 9, 12)  # of the prompts: unequal, to exercise padding


class TokenPolicy(Protocol):
    """What a trial rollout needs of the agent."""

    tokenizer: PreTrainedTokenizerBase

    def act(
        self,
        obs: dict[str, Tensor],
        env_ids: np.ndarray,
        cache: dict[str, object],
        deterministic: bool,
    ) -> tuple[Tensor, ...]: ...

    def log_prob(self, batch: TokenBatch, actions: Tensor) -> Tensor: ...

    def new_store(self) -> TokenStore: ...


class PrecisionChoice:
    """Turns the `precision` setting into `"fp32"` or `"bf16"`, once for each device."""

    def __init__(self, setting: str) -> None:
        self._setting = setting
        self._by_device: dict[torch.device, str] = {}

    def on(self, device: torch.device, policy: TokenPolicy) -> str:
        if device not in self._by_device:
            self._choose(device, policy)
        return self._by_device[device]

    def _choose(self, device: torch.device, policy: TokenPolicy) -> None:
        if self._setting == "fp32" or (self._setting == "auto" and not has_fast_bf16(device)):
            self._by_device[device] = "fp32"
            return
        self._by_device[device] = "bf16"  # set first, because the trial reads it
        with cuda_kernels(tf32=True):
            gap = sampler_gap(policy, device)
        if gap <= LARGEST_SAFE_GAP:  # false for NaN
            return
        if self._setting == "auto":
            self._by_device[device] = "fp32"
        else:
            warnings.warn(
                f"In bf16 this model's log-probs differ by {gap:.2f} between sampling "
                "and training, which distorts the ratio. Use precision auto or fp32.",
                InputWarning,
                stacklevel=1,
            )


@torch.no_grad()
def sampler_gap(policy: TokenPolicy, device: torch.device, steps: int = 16) -> float:
    """Mean |log-prob while sampling - log-prob in the update| over a short trial rollout."""
    ids, lengths = _trial_prompts(policy.tokenizer.encode(TRIAL_TEXT) or [0], steps)
    rows = np.arange(len(ids))
    store = policy.new_store()
    actions, sampled = [], []
    cache: dict[str, object] = {}
    with seeded(0, device):
        for _ in range(steps):
            mask = torch.arange(ids.shape[1]) < lengths[:, None]
            obs = {"input_ids": ids, "attention_mask": mask}
            action, log_prob, *_ = policy.act(obs, rows, cache, False)
            store.add(obs, rows)
            actions.append(action)
            sampled.append(log_prob)
            ids[rows, lengths] = action.cpu()
            lengths = lengths + 1
    # Without keys the batch misses the activation cache, which would hide part of the gap.
    batch = replace(store.batch(np.arange(steps * len(rows))), keys=())

    def gap() -> float:
        return float((policy.log_prob(batch, torch.cat(actions)) - torch.cat(sampled)).abs().mean())

    usual = gap()
    if device.type != "cpu":
        return usual
    # Long episodes are scored by another attention than sampled them, and may differ twice as much.
    with without_products():
        return max(usual, gap() / 2)


def _trial_prompts(tokens: Sequence[int], steps: int) -> tuple[Tensor, Tensor]:
    """Ids with room for `steps` more tokens in each row, and the length of each prompt."""
    longest = max(_TRIAL_LENGTHS)
    ids = torch.zeros(len(_TRIAL_LENGTHS), longest + steps, dtype=torch.long)
    ids[:, :longest] = torch.from_numpy(np.resize(tokens, longest))
    return ids, torch.tensor(_TRIAL_LENGTHS)
