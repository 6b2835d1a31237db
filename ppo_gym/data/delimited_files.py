"""Reads CSV and TSV: finds the header and the delimiter, and refuses rows that do not fit."""

import csv
import io
import re
import warnings
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from ppo_gym.data.text_files import LONGEST_LINE, lines_of, read_text
from ppo_gym.errors import InputError, InputWarning, excerpt

_MOST_TITLE_ROWS = 20
_DELIMITERS = ",;\t|"


def read_delimited(path: Path, key: str) -> dict[str, Sequence[Any]]:
    text = read_text(path)
    if not sum(1 for _ in lines_of(path, text)):
        return {}
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_LINE))
    delimiter, titles, header = _find_header(path, text, key)
    names = [name.strip() for name in header]
    if len(named := [name.casefold() for name in names if name]) > len(set(named)):
        raise InputError(f"{path} has two columns of one name ({', '.join(names)}). Rename one.")
    spaced = len(header) > 1 and all(name.startswith(" ") for name in header[1:])  # a, b, c
    lines = islice(io.StringIO(text), titles, None)
    unquoted = delimiter == "\t" and '"' in text and _quotes_are_text(text, titles, len(names))
    reader = csv.reader(
        lines,
        delimiter=delimiter,
        skipinitialspace=spaced,
        quoting=csv.QUOTE_NONE if unquoted else csv.QUOTE_MINIMAL,
        strict=True,
    )
    at = next(i for i, name in enumerate(names) if same_name(name, key))
    columns: list[list[str]] = [[] for _ in names]
    try:
        for row in reader:
            if (
                row in (header, names) or not "".join(row).strip()
            ):  # joined files repeat their header
                continue
            if len(row) != len(names) or not row[at].strip():
                row = _mend(row, names, at, f"Line {titles + reader.line_num} of {path}")
            for column, cell in zip(columns, row, strict=True):
                column.append(cell)
    except csv.Error as error:
        raise InputError(
            f"{path} cannot be read at line {titles + reader.line_num} ({error}). Close every "
            'quote, and write a quote inside a cell as "".'
        ) from error
    return {name: column for name, column in zip(names, columns, strict=True) if name}


def _find_header(path: Path, text: str, key: str) -> tuple[str, int, list[str]]:
    """The delimiter, the number of lines above the header, and the header: of the rows near the
    top that have a cell called `key`, the one that looks most like a header."""
    usual = "\t" if path.suffix.lower() == ".tsv" else ","
    rows = {
        (delimiter, number - 1): next(csv.reader([line], delimiter=delimiter))
        for number, line in islice(lines_of(path, text), _MOST_TITLE_ROWS)
        for delimiter in dict.fromkeys(usual + _DELIMITERS)
    }

    def names_in(place: tuple[str, int]) -> int:
        return sum(0 < len(cell.split()) < 3 for cell in rows.get(place, []))  # titles are wordier

    places = [place for place, cells in rows.items() if any(same_name(c, key) for c in cells)]
    delimiter, above = best = max(places or rows, key=names_in)
    # Under two rows as full as itself, it is a row of data that happens to hold that word.
    widths = [sum(map(bool, rows.get((delimiter, above - up), []))) for up in range(3)]
    if not places or min(widths) >= max(2, widths[0]):
        raise no_such_column(path, key, rows[max(rows, key=names_in)])
    if widths[1] >= max(2, widths[0]):
        message = f"Line {above + 1} of {path} was taken as the header, and all above it as titles."
        warnings.warn(message, InputWarning, stacklevel=1)
    return delimiter, above, rows[best]


def _quotes_are_text(text: str, titles: int, width: int) -> bool:
    """Tab-separated files are often written without quoting: every line is then a whole row, and
    some quote is not one of a pair around a cell."""
    rows = [line.split("\t") for line in text.split("\n")[titles:] if line.strip()]
    quoted = (cell for row in rows for cell in row if cell.startswith('"'))
    is_stray = any(not re.fullmatch(r'"([^"]|"")*"', cell) for cell in quoted)
    return is_stray and width > 1 and all(len(row) == width for row in rows)


def _mend(row: list[str], names: list[str], at: int, where: str) -> list[str]:
    """A row with as many cells as the header, where only empty ones are missing or spare."""
    if "".join(row[len(names) :]).strip():
        raise InputError(
            f"{where} has {len(row)} cells, and the header has {len(names)}. Put quotes around a "
            "cell that contains the delimiter."
        )
    if "".join(names[len(row) :]):
        raise InputError(
            f"{where} has {len(row)} cells, and the header has {len(names)}: {excerpt(row)}. "
            "Complete the row, or remove it."
        )
    if not row[at].strip():
        raise InputError(f'{where} has nothing under "{names[at]}". Fill it in, or remove the row.')
    return (row + [""] * len(names))[: len(names)]


def same_name(name: object, other: str) -> bool:
    return str(name).strip().casefold() == other.strip().casefold()


class MissingColumnError(InputError):
    found: Sequence[object] = ()


def no_such_column(source: object, key: str, found: Sequence[object]) -> MissingColumnError:
    names = ", ".join(excerpt(str(name), 40)[1:-1] for name in found[:12])
    error = MissingColumnError(
        f'{source} has no "{key}" column (found: {names}). Name one with --prompt-column.'
    )
    error.found = found
    return error
