"""Under longrope, the longest row of a pass decides how all rows' positions are encoded.

So that no row depends on its neighbours, short and long ones go through separate passes.
Dynamic NTK changes only beyond the model's context, which no row is allowed to reach.
"""

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from ppo_gym.distributed.sharding import is_dtensor
from ppo_gym.errors import InputError


def short_context(config: PreTrainedConfig) -> int | None:
    """The most tokens that the model reads with its short factors, if it has long ones too."""
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    for kind in (rope, *rope.values()):  # some models have one for each type of layer
        if isinstance(kind, dict) and kind.get("rope_type") == "longrope":
            return kind["original_max_position_embeddings"]
    return None


def refuse_sharding(limit: int) -> InputError:
    """All ranks must run equally many passes."""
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
    """Joins the results of the short rows and then the long ones, in the order of `is_long`."""
    return torch.cat(parts)[is_long.long().argsort(stable=True).argsort()]
