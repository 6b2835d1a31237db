"""Permutes an MLPAgent's weights for Dict spaces whose keys are in another order."""

import re
from collections.abc import Mapping
from itertools import accumulate
from typing import Any

import torch
from gymnasium import Space
from torch import Tensor

from ppo_gym.agents.control.distributions import distribution_for
from ppo_gym.agents.control.features import Features
from ppo_gym.agents.control.networks import IMAGE_FEATURES
from ppo_gym.spaces import key_paths, leaves, parts_of

Widths = Mapping[Any, int]  # the width of each part of a vector, by key path, in order


def reordered(
    weights: Mapping[str, Tensor],
    features: tuple[Features, Features],
    action_spaces: tuple[Space, Space],
    last_layer: str,
) -> dict[str, Tensor]:
    """Returns the permuted weights. `features` and `action_spaces` are `(old, new)` pairs."""
    images = [dict.fromkeys(x.image_paths, IMAGE_FEATURES) for x in features]
    actions = list(map(_action_widths, action_spaces))
    inputs = _indices(
        *({**x.widths, **image_widths} for x, image_widths in zip(features, images, strict=True))
    )
    numbers = _indices(*({path: x.widths[path] for path in x.number_paths} for x in features))

    moved = {}
    for name, tensor in weights.items():
        if re.fullmatch(r"(actor|critic)\.(mlp|to_memory)\.0\.weight", name):
            # The columns for the RNN's output come last, and stay in place.
            tensor = torch.cat([tensor[:, inputs], tensor[:, len(inputs) :]], 1)
        if name.startswith(last_layer):
            tensor = tensor[_indices(*actions)]
        if name.startswith("features.normalizer.") and tensor.ndim:
            tensor = tensor[numbers]
        name = _renumbered(name, "cnns|pixel_normalizers", *images)
        moved[_renumbered(name, "parts", *actions)] = tensor
    return moved


def _action_widths(space: Space) -> Widths:
    parts = parts_of(space)
    sizes = [distribution_for(part, 0.0, False).size for part in leaves(parts)]
    return dict(zip(key_paths(parts), sizes, strict=True))


def _indices(old: Widths, new: Widths) -> list[int]:
    """For each index in the new order, its index in the old one."""
    starts = dict(zip(old, accumulate(old.values(), initial=0), strict=False))
    return [starts[path] + i for path, width in new.items() for i in range(width)]


def _renumbered(name: str, lists: str, old: Widths, new: Widths) -> str:
    """Updates the index in a weight's name, for module lists with one entry per part."""
    return re.sub(
        rf"\.({lists})\.(\d+)", lambda x: f".{x[1]}.{list(new).index(list(old)[int(x[2])])}", name
    )
