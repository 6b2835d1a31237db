"""Small operations on tensors, and checks of those that come from a user's code."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor, nn

from ppo_gym.errors import InputError

_CPU = torch.device("cpu")


def to_device(device: torch.device, array: np.ndarray) -> Tensor:
    """The array as a tensor on `device`. CUDA stages the copy, so nothing waits for it."""
    tensor = torch.from_numpy(array)
    if device == _CPU:
        return tensor
    return tensor.to(device, non_blocking=device.type == "cuda")


def take(tensor: Tensor, rows: np.ndarray) -> Tensor:
    """`tensor[rows]`, several times quicker for a small tensor."""
    return tensor.index_select(0, to_device(tensor.device, rows))


def trained_tensors(module: nn.Module) -> dict[str, Tensor]:
    """What training can change: trainable weights and saved buffers. A tied one appears once."""
    saved = module.state_dict(keep_vars=True)
    weights = {name: weight for name, weight in module.named_parameters() if weight.requires_grad}
    return weights | {name: buffer for name, buffer in module.named_buffers() if name in saved}


def check_shapes(results: Iterable[object], shape: tuple[int, ...], rule: str) -> None:
    """A `[steps, 1]` result would broadcast against `[steps]` and train on nonsense in silence."""
    for result in results:
        if not isinstance(result, Tensor):
            raise InputError(f"{rule}, of shape {list(shape)}, not a {type(result).__name__}.")
        if result.shape != shape:
            raise InputError(f"{rule}, of shape {list(shape)}, not {list(result.shape)}.")


def check_finite(rewards: Tensor, log_probs: Tensor) -> None:
    """Of a rollout, each `[steps, envs]`."""
    if not rewards.isfinite().all():
        t, env = (~rewards.isfinite()).nonzero()[0].tolist()
        raise InputError(
            f"Env {env} gave the reward {float(rewards[t, env])} at step {t} of a rollout. "
            "Make the environment return finite rewards."
        )
    if not log_probs.isfinite().all():
        t, env = (~log_probs.isfinite()).nonzero()[0].tolist()
        raise InputError(
            f"The action of env {env} at step {t} of a rollout has no finite log-prob. Check "
            "that the env's observations are finite, and lower the learning rate."
        )


def is_hooked(module: torch.nn.Module) -> bool:
    """Whether it has a forward hook anywhere, which a shortcut around it would skip."""
    kinds = "_forward_hooks", "_forward_pre_hooks"  # if torch renames them, assume the worst
    return any(vars(x).get(kind, True) for x in module.modules() for kind in kinds)
