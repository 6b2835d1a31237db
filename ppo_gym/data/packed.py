"""A column that takes about as much memory as its file does. A list takes several times that."""

import pickle
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

_BLOCK = 64  # cells


class PackedColumn(Sequence[object]):
    """Cells in blocks of bytes. These pickles are made here, and never leave the process."""

    def __init__(self, cells: Iterable[object] = ()) -> None:
        self._blocks: list[bytes] = []
        self._rest: list[object] = []
        self.extend(cells)

    def append(self, cell: object) -> None:
        self._rest.append(cell)
        if len(self._rest) == _BLOCK:
            self._blocks.append(pickle.dumps(self._rest))
            self._rest = []

    def extend(self, cells: Iterable[object]) -> None:
        for cell in cells:
            self.append(cell)

    def __len__(self) -> int:
        return _BLOCK * len(self._blocks) + len(self._rest)

    def __iter__(self) -> Iterator[object]:
        for block in self._blocks:
            yield from pickle.loads(block)
        yield from self._rest

    def __getitem__(self, index: int | slice) -> Any:
        rows = range(len(self))[index]
        if isinstance(rows, int):
            return self._block(rows // _BLOCK)[rows % _BLOCK]
        blocks = {number: self._block(number) for number in {row // _BLOCK for row in rows}}
        return [blocks[row // _BLOCK][row % _BLOCK] for row in rows]

    def _block(self, number: int) -> list[object]:
        return pickle.loads(self._blocks[number]) if number < len(self._blocks) else self._rest
