"""Data as named columns: the one form that every file and dataset is read into."""

from collections.abc import Mapping, Sequence

from ppo_gym.errors import InputError, excerpt

Columns = dict[str, Sequence[object]]

_MOST_NAMES_SHOWN = 12


class MissingColumnError(InputError):
    found: Sequence[object] = ()  # the names of the columns that are there


def columns_of(items: Sequence[object], key: str) -> Columns:
    """Rows as columns. What a row lacks is None, and an item that is no dict goes under `key`."""
    # `dict` is named too because it is much quicker to check than `Mapping`.
    rows = [item if isinstance(item, dict | Mapping) else {key: item} for item in items]
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: [row.get(name) for row in rows] for name in names}


def normalized_name(name: object) -> str:
    """Column names match in any letter case, and with spaces around them."""
    return str(name).strip().casefold()


def same_name(name: object, other: str) -> bool:
    return normalized_name(name) == normalized_name(other)


def check_equal_lengths(columns: Sequence[Sequence[object]], source: str) -> None:
    if len({len(column) for column in columns}) > 1:
        raise InputError(f"The columns of {source} differ in length. Make them equal.")


def no_such_column(source: object, key: str, found: Sequence[object]) -> MissingColumnError:
    quoted = [excerpt(str(name), 40) for name in found[:_MOST_NAMES_SHOWN]]
    names = ", ".join(name[1:-1] for name in quoted)
    error = MissingColumnError(
        f'{source} has no "{key}" column (found: {names}). Name one with --prompt-column.'
    )
    error.found = found
    return error
