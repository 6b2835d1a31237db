"""Writes sharded tensors to one safetensors file, with no rank holding more than a small piece."""

import json
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor

from ppo_gym.distributed import ranks
from ppo_gym.distributed.sharding import is_dtensor, local_shard, shard_of

_PIECE = 2**26  # bytes
_DTYPES = {
    **{torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"},
    **{torch.int64: "I64", torch.int32: "I32", torch.int16: "I16", torch.int8: "I8"},
    **{torch.uint8: "U8", torch.bool: "BOOL"},
}


class Stream:
    """A rank's shard is a run of rows, so the shards in order are the tensor's bytes."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        # The widest come first, so that each is aligned.
        self._tensors = dict(sorted(tensors.items(), key=lambda x: -x[1].element_size()))
        self._pieces = self._exchange()

    def save(self, path: Path) -> None:
        """On rank 0. The library's own writer wants all tensors in memory at once."""
        header, end = dict[str, object](__metadata__={"format": "pt"}), 0
        for name, x in self._tensors.items():
            start, end = end, end + x.numel() * x.element_size()
            header[name] = {
                "dtype": _DTYPES[x.dtype],
                "shape": x.shape,
                "data_offsets": [start, end],
            }
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        with path.open("wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            for piece in self._pieces:
                file.write(piece.numpy().data)

    def finish(self) -> None:
        deque(self._pieces, maxlen=0)

    def _exchange(self) -> Iterator[Tensor]:
        for tensor in self._tensors.values():
            own = local_shard(tensor).detach().contiguous().view(-1).view(torch.uint8)
            pieces = (piece.cpu() for piece in own.split(_PIECE) if len(piece))
            if ranks.rank() == 0:
                yield from pieces
                yield from _of_other_ranks(tensor) if is_dtensor(tensor) else ()
            elif is_dtensor(tensor):
                for piece in pieces:
                    ranks.send_to_rank_zero(piece)


def to_rank_zero(write: Callable[..., object], *files: Mapping[str, Tensor]) -> None:
    """Every rank calls this. Rank 0 calls `write` with a `Stream` for each of `files`."""
    streams = list(map(Stream, files))

    def work() -> None:
        try:
            if ranks.rank() == 0:
                write(*streams)
        finally:  # after a full disk too, or the other ranks would wait
            for stream in streams:
                stream.finish()

    if ranks.rank() > 0:
        work()
    ranks.on_rank_zero(work)


def _of_other_ranks(tensor: Tensor) -> Iterator[Tensor]:
    whole = torch.empty(tensor.shape, device="meta")
    for sender in range(1, ranks.world_size()):
        size = shard_of(whole, tensor, sender).numel() * tensor.element_size()
        for start in range(0, size, _PIECE):
            yield ranks.receive(torch.empty(min(_PIECE, size - start), dtype=torch.uint8), sender)
