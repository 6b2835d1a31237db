"""Gymnasium's spaces: what their shapes tell, the trees that their values nest in, and their form
as JSON. It needs no torch.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import Space, spaces

Tree = Any
"""An array or a tensor, or dicts and tuples of them, nested as a Gymnasium space is."""

_SMALLEST_IMAGE, _LARGEST_GRID = 5, 16  # on a side


def parts_of(space: Space) -> Tree:
    """The spaces that are not composite, nested as their values are."""
    if isinstance(space, spaces.Dict):
        return {key: parts_of(part) for key, part in space.items()}
    return tuple(map(parts_of, space)) if isinstance(space, spaces.Tuple) else space


def is_image(space: spaces.Box) -> bool:
    """Grey or colour frames, stacked or not. A last axis of at most 4 is colour."""
    shape = space.shape
    if space.dtype != np.uint8 or not 2 <= len(shape) <= 4 or space.high.max() != 255:
        return False
    sides = shape[-3:-1] if len(shape) > 2 and shape[-1] <= 4 else shape[-2:]
    return min(sides) >= _SMALLEST_IMAGE


def is_grid(space: spaces.Box) -> bool:
    """Cells of small whole numbers. MiniGrid declares bytes, and only its size tells."""
    shape = space.shape
    if space.dtype.kind not in "biu" or len(shape) not in (2, 3) or space.low.min() < 0:
        return False
    sides = shape[:2] if len(shape) == 2 or has_channels_last(shape) else shape[1:]
    return min(sides) >= _SMALLEST_IMAGE and (space.high.max() < 255 or max(sides) <= _LARGEST_GRID)


def has_channels_last(grid_shape: tuple[int, ...]) -> bool:
    return grid_shape[2] <= grid_shape[0] or grid_shape[0] == grid_shape[1]


def has_grid(space: Space) -> bool:
    return any(map(is_grid, _boxes(space)))


def has_images(space: Space, grids: bool) -> bool:
    """Whether a part of it goes through a CNN."""
    return any(map(is_image, _boxes(space))) or (grids and has_grid(space))


def _boxes(space: Space) -> list[spaces.Box]:
    return [part for part in leaves(parts_of(space)) if isinstance(part, spaces.Box)]


def map_leaves(function: Callable[..., object], *trees: Tree) -> Tree:
    """Apply `function` to the arrays that stand at the same place in each of `trees`."""
    first = trees[0]
    if isinstance(first, dict):
        return {key: map_leaves(function, *(tree[key] for tree in trees)) for key in first}
    if isinstance(first, tuple):
        return tuple(map_leaves(function, *parts) for parts in zip(*trees, strict=True))
    return function(*trees)


def leaves(tree: Tree) -> list[Tree]:
    found: list[Tree] = []
    map_leaves(found.append, tree)
    return found


def key_paths(tree: Tree) -> list[tuple[object, ...]]:
    """The keys that lead to each of `leaves`, in the same order."""
    if not isinstance(tree, dict | tuple):
        return [()]
    items = tree.items() if isinstance(tree, dict) else enumerate(tree)
    return [(key, *path) for key, part in items for path in key_paths(part)]


def space_to_json(space: Space) -> dict[str, Any]:
    match space:
        case spaces.Discrete():
            return {"type": "Discrete", "n": int(space.n), "start": int(space.start)}
        case spaces.MultiDiscrete():
            nvec, start = space.nvec.tolist(), space.start.tolist()
            return {"type": "MultiDiscrete", "nvec": nvec, "start": start}
        case spaces.MultiBinary():
            return {"type": "MultiBinary", "shape": list(space.shape)}
        case spaces.Box():
            bounds = {"low": _bound_to_json(space.low), "high": _bound_to_json(space.high)}
            return {"type": "Box", "shape": list(space.shape), "dtype": str(space.dtype), **bounds}
        case spaces.Dict():
            parts = {key: space_to_json(part) for key, part in space.items()}
            numbers = {"int_keys": keys} if (keys := [x for x in parts if type(x) is int]) else {}
            return {"type": "Dict", "spaces": parts, **numbers}  # JSON makes text of keys
        case spaces.Tuple():
            return {"type": "Tuple", "spaces": [space_to_json(part) for part in space]}
    return {"type": type(space).__name__}


def space_from_json(data: dict[str, Any]) -> Space:
    match data["type"]:
        case "Discrete":
            return spaces.Discrete(data["n"], start=data["start"])
        case "MultiDiscrete":
            return spaces.MultiDiscrete(data["nvec"], start=data["start"])
        case "MultiBinary":
            return spaces.MultiBinary(data["shape"])
        case "Box":
            low, high = (
                np.broadcast_to(np.array(data[bound], data["dtype"]), data["shape"]).copy()
                for bound in ("low", "high")
            )
            return spaces.Box(low, high, dtype=data["dtype"])
        case "Dict":
            keys = {str(key): key for key in data.get("int_keys", ())}
            parts = data["spaces"].items()
            return spaces.Dict([(keys.get(key, key), space_from_json(x)) for key, x in parts])
        case "Tuple":
            return spaces.Tuple([space_from_json(part) for part in data["spaces"]])
    return Space()


def _bound_to_json(bound: np.ndarray) -> object:
    """One number if all are equal. JSON has no infinity, so that is written as a string."""
    values = bound.astype(object)
    values[np.isinf(bound)] = bound[np.isinf(bound)].astype(str)
    return values.flat[0] if (bound == bound.flat[0]).all() else values.tolist()
