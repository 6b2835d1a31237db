"""Decides whether bf16 is safe for a model, by measuring what it does to the probability ratio."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from ppo_gym.compute.seeding import seeded

if TYPE_CHECKING:
    from ppo_gym.agents.language.agent import LanguageAgent

LARGEST_SAFE_GAP = 0.02  # a tenth of the usual clip range
_TRIAL_TEXT = "The ferry left at noon, and by evening the people on deck could see the coast."


def has_fast_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    capabilities = torch.cpu.get_capabilities() if device.type == "cpu" else {}
    return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))


@torch.no_grad()
def sampler_gap(agent: "LanguageAgent", device: torch.device, steps: int = 16) -> float:
    """Mean |log-prob while sampling - log-prob in the update| over a short trial rollout."""
    ids, lengths = _trial_prompts(agent.tokenizer.encode(_TRIAL_TEXT) or [0], steps)
    rows = np.arange(len(ids))
    store, actions, sampled = agent.new_store(), [], []
    cache: dict[str, Any] = {}
    with seeded(0, device):
        for _ in range(steps):
            mask = torch.arange(ids.shape[1]) < lengths[:, None]
            obs = {"input_ids": ids, "attention_mask": mask}
            action, log_prob, *_ = agent.act(obs, rows, cache, False)
            store.add(obs, rows)
            actions.append(action)
            sampled.append(log_prob)
            ids[rows, lengths] = action.cpu()
            lengths = lengths + 1
    # Without its keys, no block's output is taken over from sampling.
    batch = replace(store.batch(np.arange(steps * len(rows))), keys=())
    scored = agent.log_prob(batch, torch.cat(actions))
    return float((scored - torch.cat(sampled)).abs().mean())


def _trial_prompts(tokens: Sequence[int], room: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Four prompts of unequal length, so that the trial meets padding too."""
    ids = torch.tensor([*np.resize(tokens, 12), *[0] * room]).repeat(4, 1)
    return ids, torch.tensor([3, 6, 9, 12])
