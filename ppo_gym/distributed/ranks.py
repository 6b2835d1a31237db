"""The processes that train together under torchrun. One process is a world of size one.

Every rank must call these functions in the same order, or the others wait for it.
"""

import atexit
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cache
from typing import TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

from ppo_gym.distributed.launch import is_distributed
from ppo_gym.errors import InputError, RankError, brief

T = TypeVar("T")

_own = threading.local()


class _OtherRankError(RankError): ...


def join(device: torch.device) -> None:
    """Meet the other ranks, if torchrun has started some and the script has not met them yet."""
    if is_distributed() and not _has_joined():
        if device.type == "mps":
            raise InputError("torch.distributed does not run on MPS. Set device (--device) to cpu.")
        # A later job of this process may be on a GPU. NCCL does nothing until it is first used.
        has_nccl = torch.cuda.is_available() and dist.is_nccl_available()
        dist.init_process_group("cpu:gloo,cuda:nccl" if has_nccl else "gloo")
        atexit.register(_leave)
    if is_distributed() and device.type == "cuda":
        torch.cuda.set_device(device)
        atexit.unregister(_leave)  # after an error, NCCL would wait there for the other ranks


@contextmanager
def failing_together() -> Iterator[None]:
    """An error on one rank is then raised on all, and `is_on_all_ranks`. Within this, `all_gather`
    keeps out of the way of another thread's exchanges."""
    _own.group = _second_group() if world_size() > 1 else None
    try:
        yield
        all_gather(None)
    except BaseException as error:
        if not isinstance(error, RankError):
            with suppress(_OtherRankError):  # it takes the place of what the others wait for
                all_gather(_OtherRankError(f"Rank {rank()} has stopped: {brief(error)}"))
        vars(error)["is_on_all_ranks"] = type(error) is not RankError
        raise
    finally:
        _own.group = None


def is_on_all_ranks(error: BaseException) -> bool:
    return bool(vars(error).get("is_on_all_ranks"))


def join_to_leave() -> None:
    """For a rank that fails before it has met the others. On another host they would wait for it
    for half an hour, and after this they fail at their first exchange."""
    if not _has_joined():
        with suppress(RuntimeError, ValueError):
            dist.init_process_group("gloo", timeout=timedelta(minutes=2))


def rank() -> int:
    return dist.get_rank() if _has_joined() else 0


def world_size() -> int:
    return dist.get_world_size() if _has_joined() else 1


def all_gather(value: T) -> list[T]:
    """Each rank's value, in the order of the ranks."""
    values = [value] * world_size()
    if len(values) > 1:
        _communicate(dist.all_gather_object, values, value, getattr(_own, "group", None))
    for other in values:
        if isinstance(other, _OtherRankError):
            raise other
    return values


def all_gather_list(items: list[T]) -> list[T]:
    """All ranks' items."""
    return [item for part in all_gather(items) for item in part]


def all_gather_cat(rows: Tensor) -> Tensor:
    """All ranks' rows."""
    return rows if world_size() == 1 else torch.cat(all_gather(rows.cpu().clone())).to(rows.device)


def gather_cat(rows: Tensor) -> Tensor:
    """On rank 0, all ranks' rows, of which each has as many. The others get their own back."""
    if rank() > 0:
        _communicate(dist.gather, rows, None, 0)
        return rows
    parts = [torch.empty_like(rows) for _ in range(world_size())]
    _communicate(dist.gather, rows, parts, 0)
    return torch.cat(parts)


def send_to_rank_zero(tensor: Tensor) -> None:
    _communicate(dist.send, tensor, 0)


def receive(tensor: Tensor, sender: int) -> Tensor:
    """Fills it."""
    _communicate(dist.recv, tensor, sender)
    return tensor


def apply_globally(function: Callable[[Tensor], Tensor], rows: Tensor) -> Tensor:
    """This rank's part of `function(all ranks' rows)`."""
    if world_size() == 1:
        return function(rows)
    parts = all_gather(rows.cpu().clone())
    return function(torch.cat(parts)).split([len(part) for part in parts])[rank()].to(rows.device)


def on_rank_zero(function: Callable[[], T]) -> T:
    """Rank 0 calls `function`. All get its result or, if the input was bad, its error."""
    result = None
    error = None
    if rank() == 0:
        try:
            result = function()
        except (InputError, OSError) as caught:
            error = caught
    result, error = all_gather((result, error))[0]
    if error is not None:
        raise error
    return cast(T, result)


def all_reduce_sum(tensors: list[Tensor]) -> None:
    """In place, each becomes its sum over the ranks."""
    if world_size() > 1:
        for work in [_communicate(dist.all_reduce, x, async_op=True) for x in tensors]:
            _communicate(work.wait)


@torch.no_grad()
def broadcast(tensors: Iterable[Tensor]) -> None:
    """In place, each takes the values that it has on rank 0."""
    if world_size() == 1:
        return
    for tensor in tensors:
        dense = tensor.contiguous()
        _communicate(dist.broadcast, dense, 0)
        tensor.copy_(dense)


@cache
def _second_group() -> object:
    return dist.new_group(backend="gloo")


def _leave() -> None:
    # Gloo's threads free the last tensors that were sent, and need the interpreter for that. If it
    # is already shutting down, the process aborts.
    time.sleep(0.5)
    if _has_joined():
        dist.destroy_process_group()


def _has_joined() -> bool:
    return dist.is_available() and dist.is_initialized()


def _communicate(operation: Callable[..., T], *args: object, **kwargs: object) -> T:
    try:
        return operation(*args, **kwargs)
    except RuntimeError as error:
        raise RankError(
            f"Rank {rank()} has lost touch with the others ({brief(error)[:160]}). Look for the "
            "error of the one that stopped first, and then resume the run."
        ) from error
