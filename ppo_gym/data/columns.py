"""Data as named columns: the one form that every file and dataset is read into."""

import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import repeat
from typing import Any

from ppo_gym import limits
from ppo_gym.errors import InputError, excerpt

Columns = dict[str, Sequence[object]]

_MOST_NAMES_SHOWN = 12
_SLICE = 1024  # cells
_BLOCK = 64  # cells
_FEWER = "Give every row the same few keys."


class MissingColumnError(InputError):
    found: Sequence[object] = ()  # the names of the columns that are there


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


_Column = list[object] | PackedColumn


def columns_of(
    items: Iterable[object], key: str, new_column: Callable[[Iterable[None]], _Column] = list
) -> Columns:
    """Rows as columns. What a row lacks is None, and an item that is no dict goes under `key`."""
    columns: dict[str, _Column] = {}
    for number, item in enumerate(items):
        # `dict` is named too because it is much quicker to check than `Mapping`.
        row = item if isinstance(item, dict | Mapping) else {key: item}
        if not row.keys() <= columns.keys():
            row = _spelled_as(columns, row)
            columns |= {x: new_column(repeat(None, number)) for x in row if x not in columns}
            limits.COLUMNS.check(len(columns), f"Up to record {number + 1}, the data has", _FEWER)
        for name, column in columns.items():
            column.append(row.get(name))
    return dict(columns)


def _spelled_as(columns: Iterable[str], row: Mapping[str, object]) -> dict[str, object]:
    """A key in another letter case is the same column, unless the row has both."""
    known = {normalized_name(name): name for name in columns if name not in row}
    return {
        key if key in columns else known.pop(normalized_name(key), key): x for key, x in row.items()
    }


def cells_of(column: Sequence[object]) -> Iterator[object]:
    """In slices, which a Dataset reads much faster than rows."""
    for start in range(0, len(column), _SLICE):
        yield from column[start : start + _SLICE]


def normalized_name(name: object) -> str:
    """Column names match in any letter case, and with spaces around them."""
    return str(name).strip().casefold()


def same_name(name: object, other: str) -> bool:
    return normalized_name(name) == normalized_name(other)


def check_equal_lengths(columns: Sequence[Sequence[object]], source: str) -> None:
    if len({len(column) for column in columns}) > 1:
        raise InputError(f"The columns of {source} differ in length. Make them equal.")


def shown_names(names: Sequence[object]) -> str:
    return ", ".join(excerpt(str(name), 40)[1:-1] for name in names[:_MOST_NAMES_SHOWN])


def no_such_column(
    source: object, key: str, found: Sequence[object], flag: str = "--prompt-column"
) -> MissingColumnError:
    error = MissingColumnError(
        f'{source} has no "{key}" column (found: {shown_names(found)}). Name one with {flag}.'
    )
    error.found = found
    return error


def without_padded_arguments(cell: object, in_call: bool = False) -> object:
    """Arrow gives each tool call the arguments of all the others, as nulls."""
    if isinstance(cell, list):
        return [without_padded_arguments(item, in_call) for item in cell]
    if not isinstance(cell, dict):
        return cell
    return {
        key: without_padded_arguments(item, in_call or key == "arguments")
        for key, item in cell.items()
        if not (in_call and item is None)
    }
