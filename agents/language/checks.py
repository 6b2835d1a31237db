"""Refuses a model that a language agent cannot train, and an env that does not fit the model."""

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor
from transformers import PreTrainedModel

from ppo_gym.agents.language.passes import plain_pass
from ppo_gym.agents.language.tokens import is_token_space
from ppo_gym.errors import InputError, brief
from ppo_gym.models.causal_lm import head_of, trunk_of
from ppo_gym.models.frozen import is_quantized
from ppo_gym.models.pretrained import quiet_transformers

PROBE_TOKENS = np.array([3, 1, 4, 1, 5, 2])  # low enough for any vocabulary


@torch.no_grad()
@quiet_transformers()
def checked_hidden_size(model: PreTrainedModel) -> int:
    """Returns the trunk's hidden size.

    Also checks that the model is causal, and that its logits are `head(trunk(ids))`.
    """
    ids = torch.tensor(PROBE_TOKENS[None], device=model.device)
    prefix = ids[:, :4]
    try:
        hidden = plain_pass(trunk_of(model), ids)[0]
        output = model(input_ids=prefix, attention_mask=torch.ones_like(prefix), use_cache=False)
        if agree(head_of(model)(hidden[:4]), output.logits[0], model):
            return hidden.shape[1]
        reason = "its logits change with later tokens, or bypass its head"
    except Exception as error:
        reason = brief(error)
    if any(weight.dtype == torch.bfloat16 for weight in model.parameters()):
        raise InputError(
            f"A {type(model).__name__} does not run with weights in bf16 ({reason}). Leave out "
            "frozen_dtype (--frozen-dtype)."
        )
    raise InputError(
        f"LanguageAgent cannot train a {type(model).__name__} ({reason}). Name a causal text "
        "model with a trunk and a head, such as GPT-2, Llama or Qwen."
    )


def agree(actual: Tensor, expected: Tensor, model: PreTrainedModel) -> bool:
    """Whether two outputs match up to rounding, which is coarser in a quantised model."""
    if actual.shape != expected.shape:
        return False
    tolerance = 0.05 if is_quantized(model) else 1e-3
    return bool((actual - expected).norm() <= tolerance * expected.norm())


def check_spaces(observation_space: Space, action_space: Space, vocabulary_size: int) -> None:
    if not is_token_space(observation_space):
        raise InputError(
            f"LanguageAgent cannot observe {observation_space}: it takes a Dict with "
            "input_ids and attention_mask. Use a TextEnv, or MLPAgent."
        )
    if action_space != spaces.Discrete(vocabulary_size):
        raise InputError(
            f"The env's actions are {action_space}, but the model's tokenizer has "
            f"{vocabulary_size} tokens. Give the env the model's tokenizer."
        )


def check_length(length: int, context_length: int | None) -> None:
    if context_length is not None and context_length < length:
        raise InputError(
            f"An episode reached {length} tokens, and the model reads at most "
            f"{context_length}. Lower max_prompt_tokens or max_new_tokens."
        )


def check_token_ids(sequences: list[np.ndarray], num_embeddings: int) -> None:
    largest = max(tokens.max() for tokens in sequences)
    if largest >= num_embeddings:
        raise InputError(
            f"An observation has the token id {largest}, and the model knows {num_embeddings} "
            "tokens. Call model.resize_token_embeddings() after adding tokens."
        )
