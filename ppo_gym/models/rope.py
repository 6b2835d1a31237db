"""LongRoPE support. The longest row of a batch decides which scaling factors all rows get.

So that no row depends on its neighbours, short and long ones go through separate passes.
Dynamic NTK changes only beyond the model's context, which no row is allowed to reach.
"""

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from ppo_gym.distributed.sharding import is_dtensor
from ppo_gym.errors import InputError


def short_context(config: PreTrainedConfig) -> int | None:
    """The longest length that uses LongRoPE's short factors, or None without LongRoPE."""
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    for kind in (rope, *rope.values()):  # some models have one for each type of layer
        if isinstance(kind, dict) and kind.get("rope_type") == "longrope":
            return kind["original_max_position_embeddings"]
    return None


def refuse_sharding(limit: int) -> InputError:
    """The error for a sharded model, whose ranks must all run equally many passes."""
    return InputError(
        f"This model (longrope) reads a text of over {limit:,} tokens in a pass of its own, which "
        "a sharded model cannot do. Leave out shard (--shard), or use shorter texts."
    )


def classify(model: PreTrainedModel, ids: Tensor, mask: Tensor) -> Tensor:
    """A classifier's logits `[rows, labels]`, for rows that are padded on the right."""
    limit = short_context(model.config)
    if limit is None or ids.shape[1] <= limit:
        return model(input_ids=ids, attention_mask=mask).logits
    if any(map(is_dtensor, model.parameters())):
        raise refuse_sharding(limit)
    is_long = mask[:, limit].bool()
    parts = [
        model(input_ids=ids[rows, :width], attention_mask=mask[rows, :width]).logits
        for rows, width in ((~is_long, limit), (is_long, None))
        if rows.any()
    ]
    return in_order(parts, is_long)


def in_order(parts: list[Tensor], is_long: Tensor) -> Tensor:
    """Concatenates the short rows' and the long rows' results, and restores the row order."""
    return torch.cat(parts)[is_long.long().argsort(stable=True).argsort()]
