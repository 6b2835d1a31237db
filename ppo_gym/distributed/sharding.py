"""Splits a module's weights over the ranks with FSDP2, and keeps the ranks' passes in step."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, TypeGuard

import torch
from torch import Tensor, nn

from ppo_gym.distributed import ranks
from ppo_gym.distributed.devices import return_freed_memory

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


def shard(
    module: nn.Module,
    blocks: Iterable[nn.Module],
    passes: Sequence[str],
    device: torch.device,
) -> None:
    """Each of `blocks` is gathered only while it runs, and the rest of `module` for one of
    `passes`: the methods, by name, that it has in place of `forward`."""
    from torch.distributed.device_mesh import init_device_mesh  # slow to import
    from torch.distributed.fsdp import fully_shard

    return_freed_memory()
    mesh, root = init_device_mesh(device.type, (ranks.world_size(),)), _Root(module)
    for part in chain(blocks, [root]):  # one by one, because a block may only now be made whole
        weights = [weight for weight in part.parameters() if not is_dtensor(weight)]
        for weight in weights:
            weight.data = weight.data.contiguous()
        ranks.broadcast(weights)
        fully_shard(part, mesh=mesh, reshard_after_forward=True)
    for name in passes:
        setattr(module, name, partial(root.run, getattr(module, name)))
    # FSDP2 warns about in-place edits of outputs. PPO makes none.
    warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")


class _Root(nn.Module):
    """FSDP2 gathers weights around `forward`, so each pass goes through this one."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module, self._is_running = module, False

    def run(self, method: Callable[..., object], *args: object, **kwargs: object) -> object:
        if self._is_running:
            return method(*args, **kwargs)
        # The arguments are bound first, or FSDP2 would hand the method a copy of its cache.
        return self(partial(method, *args, **kwargs))

    def forward(self, call: Callable[[], object]) -> object:
        self._is_running = True
        try:
            return call()
        finally:
            self._is_running = False


@contextmanager
def lockstep(is_sharded: bool, dummy_pass: Callable[[], object]) -> Iterator[Callable[[], object]]:
    """A sharded pass needs every rank. Call what this yields before each of yours: a rank that has
    run out of them makes dummy passes until all have."""
    if not is_sharded:
        yield lambda: None
        return
    yield lambda: ranks.all_gather(True)
    while any(ranks.all_gather(False)):
        dummy_pass()


def is_dtensor(tensor: Tensor) -> TypeGuard["DTensor"]:
    return type(tensor).__name__ == "DTensor"  # importing the class would take a second


def local_shard(tensor: Tensor) -> Tensor:
    """This rank's part, in the same memory."""
    detached = tensor.detach()
    return detached.to_local() if is_dtensor(detached) else tensor


def shard_of(whole: Tensor, like: Tensor, rank: int | None = None) -> Tensor:
    """What `local_shard(like)` holds of such a tensor, on this rank or another."""
    if not is_dtensor(like):
        return whole
    rows = -(-len(whole) // ranks.world_size())
    return whole[(ranks.rank() if rank is None else rank) * rows :][:rows]


def full_tensors(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Whole tensors on rank 0. The other ranks help, and keep none."""
    kept = {}
    for name, tensor in tensors.items():
        whole = tensor.detach()
        if is_dtensor(whole):
            whole = _gathered(whole)
        if ranks.rank() == 0:
            kept[name] = whole
    return kept


def _gathered(tensor: "DTensor") -> Tensor:
    """Whole on rank 0. Called often over gloo, `DTensor.full_tensor` has corrupted the heap."""
    own = tensor.to_local()
    padded = own.new_zeros(-(-len(tensor) // ranks.world_size()), *tensor.shape[1:])
    padded[: len(own)] = own
    return ranks.gather_cat(padded)[: len(tensor)].cpu()


def place(
    module: nn.Module,
    device: torch.device,
    blocks: Callable[[], Iterable[nn.Module]] | None,
    passes: list[str],
) -> None:
    """With the same weights on every rank or, given `blocks`, split over them."""
    blocks = blocks if ranks.world_size() > 1 else None
    module.to("cpu" if blocks else device)  # whole, it may not fit on the device
    ranks.broadcast([*(() if blocks else module.parameters()), *module.buffers()])
    if blocks:
        shard(module, blocks(), passes, device)
        vars(module)["is_sharded"] = True
