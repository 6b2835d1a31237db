"""Gymnasium spaces as JSON, so that a saved agent can be rebuilt without its env."""

import numpy as np
from gymnasium import Space, spaces

from ppo_gym.config.fields import Values


def space_to_json(space: Space) -> Values:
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


def space_from_json(data: Values) -> Space:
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
