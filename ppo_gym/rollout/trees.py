"""The dicts and tuples that observations and actions nest their arrays in. It needs no torch."""

from collections.abc import Callable
from typing import Any

Tree = Any
"""An array or a tensor, or dicts and tuples of them, nested as a Gymnasium space is."""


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


def info_of(env: int, infos: Tree) -> Tree:
    """One env's share of a vector env's info, where `_key` says which envs gave `key`."""
    if isinstance(infos, list):  # under DictInfoToList
        return infos[env]
    return {
        key: info_of(env, value) if isinstance(value, dict) else value[env]
        for key, value in infos.items()
        if f"_{key}" in infos and infos[f"_{key}"][env]
    }
