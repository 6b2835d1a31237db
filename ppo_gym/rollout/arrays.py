"""An env may speak in NumPy's arrays, torch's tensors or JAX's. Neither library is imported here
before an env has used it."""

import sys
from collections import defaultdict
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv

from ppo_gym.spaces import Tree, leaves, map_leaves


def is_tensor(value: object) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def is_jax(value: object) -> bool:
    return "jax" in sys.modules and isinstance(value, sys.modules["jax"].Array)


def foreign_leaf(obs: Tree) -> Any:
    """A part of an observation that is torch's or JAX's, if there is one."""
    return next((x for x in leaves(obs) if is_tensor(x) or is_jax(x)), None)


def like(example: Any, arrays: Tree) -> Tree:
    """NumPy's, in the library and on the device of `example`, which `foreign_leaf` gave."""
    if example is None:
        return arrays
    if is_jax(example):
        return map_leaves(sys.modules["jax"].numpy.asarray, arrays)
    return map_leaves(lambda x: sys.modules["torch"].tensor(x, device=example.device), arrays)


def to_numpy(value: Any) -> Any:
    """At any depth. All of a device's tensors of one dtype come to the host in one copy."""
    on_device: dict[object, dict[int, Any]] = defaultdict(dict)

    def note(x: Any) -> None:
        if is_tensor(x) and not x.is_cpu:
            on_device[x.device, x.dtype][id(x)] = x

    map_nested(note, value)
    copies: dict[int, Any] = {}
    for alike in on_device.values():
        flat = sys.modules["torch"].cat([x.detach().flatten() for x in alike.values()]).cpu()
        parts = flat.split([x.numel() for x in alike.values()])
        copies |= {k: part.view(x.shape) for (k, x), part in zip(alike.items(), parts, strict=True)}

    def converted(x: Any) -> Any:
        if not is_tensor(x):
            return np.array(x) if is_jax(x) else x
        x = copies.get(id(x), x).detach()
        return (x.float() if x.dtype == sys.modules["torch"].bfloat16 else x).numpy()

    return map_nested(converted, value)


def map_nested(function: Any, value: Any) -> Any:
    """Like `map_leaves`, and through lists too, as infos have them."""
    if isinstance(value, dict):
        return {key: map_nested(function, x) for key, x in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map_nested(function, x) for x in value)
    return function(value)


def device_of_envs(envs: VectorEnv) -> str | None:
    """The torch device that they name, as simulators on a GPU do, unless that is the CPU."""
    for layer in (envs, getattr(envs, "unwrapped", envs)):
        device = getattr(layer, "device", None)
        if isinstance(device, str) or type(device).__module__ == "torch":
            return None if str(device) == "cpu" else str(device)
    return None
