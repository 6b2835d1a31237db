"""Data as named columns, the form that every file and dataset is read into."""

import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import repeat
from typing import Any

from ppo_gym import limits
from ppo_gym.errors import InputError, excerpt

Columns = dict[str, Sequence[object]]

_MAX_NAMES_SHOWN = 12
_SLICE = 1024  # cells
_BLOCK = 64  # cells


class MissingColumnError(InputError):
    found: Sequence[object] = ()  # the column names that the data has


class PackedColumn(Sequence[object]):
    """A column that takes about as much memory as its file. A list takes several times that.

    Cells are pickled in blocks. The pickles are made here and never leave the process.
    """

    def __init__(self, cells: Iterable[object] = ()) -> None:
        self._blocks: list[bytes] = []
        self._tail: list[object] = []
        self.extend(cells)

    def append(self, cell: object) -> None:
        self._tail.append(cell)
        if len(self._tail) == _BLOCK:
            self._blocks.append(pickle.dumps(self._tail))
            self._tail = []

    def extend(self, cells: Iterable[object]) -> None:
        for cell in cells:
            self.append(cell)

    def __len__(self) -> int:
        return _BLOCK * len(self._blocks) + len(self._tail)

    def __iter__(self) -> Iterator[object]:
        for block in self._blocks:
            yield from pickle.loads(block)
        yield from self._tail

    def __getitem__(self, index: int | slice) -> Any:
        rows = range(len(self))[index]
        if isinstance(rows, int):
            return self._block(rows // _BLOCK)[rows % _BLOCK]
        blocks = {number: self._block(number) for number in {row // _BLOCK for row in rows}}
        return [blocks[row // _BLOCK][row % _BLOCK] for row in rows]

    def _block(self, number: int) -> list[object]:
        return pickle.loads(self._blocks[number]) if number < len(self._blocks) else self._tail


_Column = list[object] | PackedColumn


def columns_of(
    items: Iterable[object], key: str, new_column: Callable[[Iterable[None]], _Column] = list
) -> Columns:
    """Turns rows into columns. Missing cells are None, and a non-dict item goes under `key`."""
    columns: dict[str, _Column] = {}
    for number, item in enumerate(items):
        # `dict` is named too because it is much quicker to check than `Mapping`.
        row = item if isinstance(item, dict | Mapping) else {key: item}
        if not row.keys() <= columns.keys():
            row = _match_column_names(columns, row)
            columns |= {x: new_column(repeat(None, number)) for x in row if x not in columns}
            subject = f"Up to record {number + 1}, the data has"
            limits.COLUMNS.check(len(columns), subject, "Give every row the same few keys.")
        for name, column in columns.items():
            column.append(row.get(name))
    return dict(columns)


def _match_column_names(columns: Iterable[str], row: Mapping[str, object]) -> dict[str, object]:
    """Renames a row's keys to the columns that match in another case, unless it has both."""
    known = {normalized_name(name): name for name in columns if name not in row}
    return {
        key if key in columns else known.pop(normalized_name(key), key): x for key, x in row.items()
    }


def cells_of(column: Sequence[object]) -> Iterator[object]:
    """Iterates over a column in slices, which a Dataset reads much faster than single rows."""
    for start in range(0, len(column), _SLICE):
        yield from column[start : start + _SLICE]


def records_of(columns: Columns, names: Sequence[str]) -> Iterator[dict[str, object]]:
    """Iterates over the rows, each as a dict of the named columns."""
    for cells in zip(*(cells_of(columns[name]) for name in names), strict=True):
        yield dict(zip(names, cells, strict=True))


def normalized_name(name: object) -> str:
    """Column names match in any letter case, and with spaces around them."""
    return str(name).strip().casefold()


def same_name(name: object, other: str) -> bool:
    return normalized_name(name) == normalized_name(other)


def check_equal_lengths(columns: Sequence[Sequence[object]], source: str) -> None:
    if len({len(column) for column in columns}) > 1:
        raise InputError(f"The columns of {source} differ in length. Make them equal.")


def shown_names(names: Sequence[object]) -> str:
    return ", ".join(excerpt(str(name), 40)[1:-1] for name in names[:_MAX_NAMES_SHOWN])


def no_such_column(
    source: object, key: str, found: Sequence[object], flag: str = "--prompt-column"
) -> MissingColumnError:
    error = MissingColumnError(
        f'{source} has no "{key}" column (found: {shown_names(found)}). Name one with {flag}.'
    )
    error.found = found
    return error


def without_padded_arguments(cell: object, in_call: bool = False) -> object:
    """Drops null tool-call arguments. Arrow pads each call with the keys of all other calls."""
    if isinstance(cell, list):
        return [without_padded_arguments(item, in_call) for item in cell]
    if not isinstance(cell, dict):
        return cell
    return {
        key: without_padded_arguments(item, in_call or key == "arguments")
        for key, item in cell.items()
        if not (in_call and item is None)
    }
