"""Reads CSV and TSV: finds the header and the delimiter, and refuses rows that do not fit."""

import csv
import re
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from ppo_gym import limits
from ppo_gym.data.columns import Columns, PackedColumn, no_such_column, same_name
from ppo_gym.data.text_files import TextFile
from ppo_gym.errors import InputError, InputWarning, excerpt

_MAX_TITLE_ROWS = 20
_DELIMITERS = ",;\t|"
_QUOTED_CELL = re.compile(r'"([^"]|"")*"')


@dataclass(frozen=True)
class _Line:
    """A line near the top, split at one delimiter: a candidate for the header."""

    number: int  # from 1
    delimiter: str
    cells: list[str]

    def name_count(self) -> int:
        """Counts cells of one or two words. Titles and data are wordier than a header."""
        return sum(len(cell.split()) in (1, 2) for cell in self.cells)

    def filled_count(self) -> int:
        return sum(cell != "" for cell in self.cells)


def read_delimited(file: TextFile, keys: Sequence[str]) -> Columns:
    """Reads the columns below the header: the line with a cell named one of `keys`."""
    path = file.path
    line_count = sum(1 for _ in file.filled_lines())  # which also checks every line's length
    if line_count == 0:
        return {}
    csv.field_size_limit(max(csv.field_size_limit(), limits.LINE.most))
    header, key = _find_header(file, keys)
    names = [name.strip() for name in header.cells]
    folded = [name.casefold() for name in names if name]
    if len(folded) > len(set(folded)):
        raise InputError(f"{path} has two columns of one name ({', '.join(names)}). Rename one.")

    key_index = next(i for i, name in enumerate(names) if same_name(name, key))
    columns = [PackedColumn() for _ in names]
    for number, row in _rows(file, header):
        is_header = row in (header.cells, names)  # concatenated files repeat it
        if is_header or not "".join(row).strip():
            continue
        if len(row) != len(names) or not row[key_index].strip():
            row = _fit_to_header(row, names, key_index, f"Line {number} of {path}")
        for column, cell in zip(columns, row, strict=True):
            column.append(cell)
    return {name: column for name, column in zip(names, columns, strict=True) if name}


def _find_header(file: TextFile, keys: Sequence[str]) -> tuple[_Line, str]:
    """Returns the most header-like line near the top that has one of `keys`, and that key."""
    path = file.path
    usual = "\t" if file.suffix == ".tsv" else ","
    delimiters = dict.fromkeys(usual + _DELIMITERS)  # the usual one comes first, and wins a tie
    lines = [
        _Line(number, delimiter, next(csv.reader([line], delimiter=delimiter)))
        for number, line in islice(file.filled_lines(), _MAX_TITLE_ROWS)
        for delimiter in delimiters
    ]
    for key in keys:
        with_key = [line for line in lines if any(same_name(cell, key) for cell in line.cells)]
        header = max(with_key, key=_Line.name_count, default=None)
        if header is not None and not _is_row_of_data(header, lines, keys):
            break
    else:
        raise no_such_column(path, keys[0], max(lines, key=_Line.name_count).cells)
    if _has_full_line_above(header, lines, 1):
        message = (
            f"Line {header.number} of {path} was taken as the header, and all above it as titles."
        )
        warnings.warn(message, InputWarning, stacklevel=1)
    return header, key


def _is_row_of_data(line: _Line, lines: list[_Line], keys: Sequence[str]) -> bool:
    """Whether a line only happens to contain a key: it lies below another header, or below two
    lines with as many filled cells."""
    above = [x for x in lines if x.number < line.number and x.delimiter == line.delimiter]
    for other in (x for x in above if x.name_count() >= line.name_count()):
        if any(same_name(cell, key) for cell in other.cells for key in keys):
            return True
    return line.filled_count() >= 2 and all(_has_full_line_above(line, lines, up) for up in (1, 2))


def _has_full_line_above(header: _Line, lines: list[_Line], distance: int) -> bool:
    """Whether the line `distance` above fills as many cells as the header. Titles seldom do."""
    for line in lines:
        if line.number == header.number - distance and line.delimiter == header.delimiter:
            return line.filled_count() >= max(2, header.filled_count())
    return False


def _rows(file: TextFile, header: _Line) -> Iterator[tuple[int, list[str]]]:
    """Yields the rows from the header on, each with the number of its last line."""
    titles = header.number - 1
    later_names = header.cells[1:]
    is_spaced = bool(later_names) and all(name.startswith(" ") for name in later_names)  # a, b, c
    reader = csv.reader(
        islice(file, titles, None),
        delimiter=header.delimiter,
        skipinitialspace=is_spaced,
        quoting=csv.QUOTE_NONE if _is_unquoted_tsv(file, header) else csv.QUOTE_MINIMAL,
        strict=True,
    )
    try:
        for row in reader:
            yield titles + reader.line_num, row
    except csv.Error as error:
        raise InputError(
            f"{file.path} cannot be read at line {titles + reader.line_num} ({error}). Close every "
            'quote, and write a quote inside a cell as "".'
        ) from error


def _is_unquoted_tsv(file: TextFile, header: _Line) -> bool:
    """Whether a TSV file was written without quoting: every line is a whole row, and some cell has
    an unbalanced quote."""
    width = len(header.cells)
    if header.delimiter != "\t" or width == 1:
        return False
    has_stray_quote = False
    for number, line in file.filled_lines():
        if number >= header.number:
            row = line.split("\t")
            if len(row) != width:
                return False
            opened = (cell for cell in row if cell.startswith('"'))
            has_stray_quote |= not all(map(_QUOTED_CELL.fullmatch, opened))
    return has_stray_quote


def _fit_to_header(row: list[str], names: list[str], key_index: int, where: str) -> list[str]:
    """Pads or trims a row to the header's width. Only empty cells may be added or dropped."""
    spare_cells = row[len(names) :]
    if "".join(spare_cells).strip():
        raise InputError(
            f"{where} has {len(row)} cells, and the header has {len(names)}. Put quotes around a "
            "cell that contains the delimiter."
        )
    missing_names = names[len(row) :]
    if any(missing_names):
        raise InputError(
            f"{where} has {len(row)} cells, and the header has {len(names)}: {excerpt(row)}. "
            "Complete the row, or remove it."
        )
    if not row[key_index].strip():
        raise InputError(
            f'{where} has nothing under "{names[key_index]}". Fill it in, or remove the row.'
        )
    return row[: len(names)] + [""] * len(missing_names)
