"""Reads and writes JSON and tensors."""

import json
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from ppo_gym import writing
from ppo_gym.distributed import ranks
from ppo_gym.distributed.sharding import is_dtensor, local_shard, shard_of
from ppo_gym.distributed.streaming import Stream, to_rank_zero
from ppo_gym.errors import InputError, brief

Tensors = Mapping[str, Tensor] | Stream


def write_json(data: object, path: Path, indent: int | None = 2) -> None:
    writing.write_bytes((json.dumps(data, indent=indent) + "\n").encode(), path)


def write_tensors(tensors: Tensors, path: Path) -> None:
    with writing.replacing(path) as partial:
        if isinstance(tensors, Stream):
            tensors.save(Path(partial))
        else:
            save_file({name: x.detach().contiguous() for name, x in tensors.items()}, partial)


def from_all_ranks(write: Callable[..., object], *files: Mapping[str, Tensor]) -> None:
    """Every rank calls this. Rank 0 calls `write` with the `Tensors` of each of `files`."""
    if any(is_dtensor(x) for tensors in files for x in tensors.values()):
        to_rank_zero(write, *files)
    else:
        ranks.on_rank_zero(lambda: write(*files))


def tensor_shapes(path: Path) -> dict[str, tuple[int, ...]]:
    with _opened(path) as file:
        return {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118


@torch.no_grad()
def read_tensors(
    tensors: Mapping[str, Tensor],
    path: Path,
    skip: Collection[str] = (),
    convert: Callable[[dict[str, Tensor]], dict[str, Tensor]] | None = None,
) -> None:
    """Fill `tensors` from the file, or change none. Either may have or lack the names in `skip`."""
    with _opened(path) as file:
        stored = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (mapped)
        stored = convert(stored) if convert else stored
        names = sorted({*tensors, *stored}.difference(skip))
        for name in names:
            if not (
                name in tensors and name in stored and stored[name].shape == tensors[name].shape
            ):
                raise InputError(
                    f'{path} does not fit this agent: they differ at "{name}". Build the agent as '
                    "it was built for training, on an env with the same spaces."
                )
        for name in names:
            local_shard(tensors[name]).copy_(shard_of(stored[name], like=tensors[name]))


@contextmanager
def _opened(path: Path) -> Iterator[safe_open]:
    try:
        with safe_open(path, "pt") as file:
            yield file
    except (OSError, SafetensorError) as error:
        raise InputError(
            f"{path} is missing or damaged ({brief(error)}). Restore it, or train again."
        ) from error


def checksum(path: Path) -> int:
    crc = 0
    with path.open("rb") as file:
        while block := file.read(2**20):
            crc = zlib.crc32(block, crc)
    return crc
