"""Small operations on tensors and modules."""

import numpy as np
import torch
from torch import Tensor, nn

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


def has_hook(module: nn.Module) -> bool:
    """Whether it has one of its own, which a shortcut around it would skip."""
    kinds = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
    return any(vars(module).get(kind, True) for kind in kinds)  # if renamed, assume the worst


def is_hooked(module: nn.Module) -> bool:
    """Whether it or any of its parts has one."""
    return any(map(has_hook, module.modules()))
