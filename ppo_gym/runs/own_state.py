"""The `state_dict` of a script's parts, as JSON beside safetensors, since a run holds no pickle."""

import json
from collections import Counter, defaultdict, deque
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor

from ppo_gym.distributed import ranks
from ppo_gym.errors import InputError, brief
from ppo_gym.runs import storage

FILES = STRUCTURE, TENSORS = "parts.json", "parts.safetensors"
_SEQUENCES = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
_FACTORIES: dict[str, Any] = {x.__name__: x for x in (int, float, list, set, dict, Counter)}
_SAME_ON_ALL_RANKS = "optimizer"


def gathered(parts: Mapping[str, Any]) -> list[dict[str, Any]]:
    """By rank. Every rank calls it."""
    own = {k: x for k, x in parts.items() if k != _SAME_ON_ALL_RANKS or ranks.rank() == 0}
    return ranks.all_gather({name: part.state_dict() for name, part in own.items()})


def check_can_save(parts: Mapping[str, Any]) -> None:
    for part in parts.values():
        _encoded(part.state_dict(), [])


def write(states: list[dict[str, Any]], folder: Path) -> None:
    tensors: list[Tensor] = []
    structure = _encoded(states, tensors)
    storage.write_json(structure, folder / STRUCTURE, indent=None)
    copies = {str(i): x.detach().to("cpu", copy=True) for i, x in enumerate(tensors)}
    storage.write_tensors(copies, folder / TENSORS)


def load(parts: Mapping[str, Any], folder: Path) -> None:
    """A rank that the run did not have takes the state of rank 0."""
    states: list[dict[str, Any]] = [{}]
    if (folder / STRUCTURE).exists():
        states = _decoded(
            json.loads((folder / STRUCTURE).read_bytes()), load_file(folder / TENSORS)
        )
    own = states[0] | (states[ranks.rank()] if ranks.rank() < len(states) else {})
    if differing := own.keys() ^ parts.keys():
        raise InputError(
            f'{folder} and this script differ in whether "{min(differing)}" has a state. To '
            "resume, build it as it was."
        )
    for name, part in parts.items():
        try:
            part.load_state_dict(own[name])
        except (RuntimeError, ValueError, LookupError) as error:
            raise InputError(
                f'The state in {folder} does not fit "{name}" ({brief(error)}). To resume, build '
                "it as it was."
            ) from error


def _encoded(value: object, tensors: list[Tensor]) -> Any:
    """Each container is `{its kind: its items}`, so that keys and tuples come back as they were."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, int | float | str | None):
        return value
    if isinstance(value, bytes):
        return {"bytes": value.hex()}
    if isinstance(value, Tensor):
        tensors.append(value)
        return {"tensor": len(tensors) - 1}
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return {"array": _encoded(torch.from_numpy(value.copy()), tensors)}
    if isinstance(value, Mapping):
        pairs = [[_encoded(x, tensors) for x in pair] for pair in value.items()]
        if isinstance(value, defaultdict):
            if (name := getattr(value.default_factory, "__name__", "")) not in _FACTORIES:
                raise InputError(
                    "A state_dict holds a defaultdict of a function, which is code. Give a plain "
                    f"dict, or a defaultdict of {', '.join(_FACTORIES)}."
                )
            return {"defaultdict": [name, {"dict": pairs}]}
        return {"Counter" if isinstance(value, Counter) else "dict": pairs}
    if isinstance(value, deque):
        return {"deque": _encoded([list(value), value.maxlen], tensors)}
    for name, kind in _SEQUENCES.items():
        if isinstance(value, kind):
            return {name: [_encoded(item, tensors) for item in value]}
    raise InputError(
        f"A state_dict holds a {type(value).__name__}, and a run folder holds no pickle. Give "
        "numbers, text, tensors and arrays, in dicts, lists, tuples and sets."
    )


def _decoded(stored: Any, tensors: Mapping[str, Tensor]) -> Any:
    if not isinstance(stored, dict):
        return stored
    [(kind, items)] = stored.items()
    match kind:
        case "bytes":
            return bytes.fromhex(items)
        case "tensor":
            return tensors[str(items)].clone()
        case "array":
            return _decoded(items, tensors).numpy()
        case "deque":
            return deque(*_decoded(items, tensors))
        case "defaultdict":
            return defaultdict(_FACTORIES[items[0]], _decoded(items[1], tensors))
        case "dict" | "Counter":
            plain = {_decoded(key, tensors): _decoded(x, tensors) for key, x in items}
            return plain if kind == "dict" else Counter(plain)
    return _SEQUENCES[kind](_decoded(item, tensors) for item in items)
