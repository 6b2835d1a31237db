"""Splits an agent's weights over the ranks with FSDP2, and keeps the ranks' passes in step."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ppo_gym.compute import ranks

_PASSES = ("act", "evaluate", "value", "log_prob")


def shard(agent: Any, device: torch.device) -> None:
    """Each of `agent.blocks_to_shard()` is gathered only while it runs, and the rest for a pass."""
    from torch.distributed.device_mesh import init_device_mesh  # slow to import
    from torch.distributed.fsdp import fully_shard

    blocks = list(getattr(agent, "blocks_to_shard", list)())
    for weight in agent.parameters():
        weight.data = weight.data.contiguous()
    mesh, root = init_device_mesh(device.type, (ranks.world_size(),)), _Root(agent)
    for module in (*blocks, root):
        fully_shard(module, mesh=mesh, reshard_after_forward=True)
    for name in _PASSES:
        if hasattr(agent, name):
            setattr(agent, name, partial(root.run, getattr(agent, name)))
    agent.is_sharded = True
    # It fears that an output is changed in place, which PPO never does.
    warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")


class _Root(nn.Module):
    """FSDP2 gathers weights around `forward`, and an agent has several methods in its place."""

    def __init__(self, agent: nn.Module) -> None:
        super().__init__()
        self.agent, self._is_running = agent, False

    def run(self, method: Callable[..., Any], *args: Any) -> Any:
        # The arguments are bound first, or FSDP2 would hand the method a copy of `cache`.
        return method(*args) if self._is_running else self(partial(method, *args))

    def forward(self, call: Callable[[], Any]) -> Any:
        self._is_running = True
        try:
            return call()
        finally:
            self._is_running = False


@contextmanager
def lockstep(agent: Any, dummy_pass: Callable[[], object]) -> Iterator[Callable[[], object]]:
    """A sharded pass needs every rank. Call what this yields before each of yours: a rank that has
    run out of them makes dummy passes until all have."""
    if not getattr(agent, "is_sharded", False):
        yield lambda: None
        return
    yield lambda: ranks.all_gather(True)
    while any(ranks.all_gather(False)):
        dummy_pass()


def is_dtensor(tensor: Tensor) -> bool:
    return type(tensor).__name__ == "DTensor"  # importing the class would take a second


def local_shard(tensor: Any) -> Tensor:
    """This rank's part, in the same memory."""
    return tensor.detach().to_local() if is_dtensor(tensor) else tensor


def shard_of(whole: Tensor, like: Any) -> Tensor:
    """What `local_shard(like)` holds of such a tensor."""
    if not is_dtensor(like):
        return whole
    rows = -(-len(whole) // ranks.world_size())
    return whole[ranks.rank() * rows :][:rows]


def full_tensors(tensors: Mapping[str, Any]) -> dict[str, Tensor]:
    """Whole tensors on rank 0, for saving. The other ranks help, and keep none."""
    kept = {}
    for name, tensor in tensors.items():
        whole = tensor.detach().full_tensor() if is_dtensor(tensor) else tensor
        if ranks.rank() == 0:
            kept[name] = whole.cpu() if is_dtensor(tensor) else whole
    return kept
