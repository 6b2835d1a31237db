"""Reads a sheet of an .xlsx workbook as it is displayed, and refuses cells where it cannot."""

import re
from collections.abc import Iterator, Sequence
from datetime import timedelta
from decimal import ROUND_HALF_UP, Decimal, localcontext
from pathlib import Path
from xml.etree import ElementTree
from zipfile import ZipFile

from ppo_gym import limits
from ppo_gym.errors import InputError

_CELL_REFERENCE = re.compile(r"([A-Z]+)(\d+)")
_BUILT_IN_FORMATS = {
    **{"0": "General", "49": "@", "1": "0", "2": "0.00", "3": "#,##0", "4": "#,##0.00"},
    **{"9": "0%", "10": "0.00%", "21": "h:mm:ss", "46": "[h]:mm:ss"},
    **{"14": "yyyy-mm-dd", "22": "yyyy-mm-dd h:mm:ss"},  # each locale shows these in its own way
}
_PLAIN_FORMAT = re.compile(r"general|@|yyyy-mm-dd( hh?:mm:ss)?|(hh?|\[hh?\]):mm:ss")
_DECIMAL_FORMAT = re.compile(r"(?:#(,)##)?(0+)(?:\.(0+))?(%?)")


def sheet_rows(path: Path, sheet: str | None) -> Iterator[Sequence[object]]:
    """Reads the named sheet, or the only one that is not empty."""
    try:
        from python_calamine import CalamineWorkbook
    except ImportError as error:
        raise InputError(f"Reading {path} needs calamine: pip install python-calamine") from error
    with ZipFile(path) as archive:
        size = sum(part.file_size for part in archive.infolist())
        limits.DATA_FILE.check(size, f"Unpacked, {path} has", "Take a part of it.")
        parts = _sheet_parts(archive)
        filled = [name for name, part in parts.items() if any(_cells(archive, part))]
        if sheet not in parts and (sheet is not None or len(filled) > 1):
            problem = "several sheets" if sheet is None else f'no sheet "{sheet}"'
            raise InputError(
                f"{path} has {problem} (found: {', '.join(filled)}). Put all rows on one sheet, or "
                f'name the one to read, as in "{path}#SHEET".'
            )
        sheet = sheet or next(iter(filled or parts))
        if re.search(rb'<row [^>]*hidden="(1|true)"[^>/]*>', archive.read(parts[sheet])):
            raise InputError(
                f"{path} has hidden or filtered rows, which may or may not be meant as data. Show "
                "them, or delete them."
            )
        formatted = _formatted_cells(archive, parts[sheet], path)
    with CalamineWorkbook.from_path(path) as book:
        table = book.get_sheet_by_name(sheet)
        rows = table.to_python(skip_empty_area=False)
        for (y, x), text in formatted.items():
            rows[y][x] = text
        for (top, left), (bottom, _) in table.merged_cell_ranges or ():
            for row in rows[top + 1 : bottom + 1]:  # repeat a merged cell in each of its rows
                row[left : left + 1] = rows[top][left : left + 1]
    return (list(map(_as_text, row)) for row in rows)


def _as_text(cell: object) -> str:
    if isinstance(cell, bool):
        return str(cell).upper()
    if isinstance(cell, float):
        return f"{cell:.15g}"  # a spreadsheet shows 15 digits, and no ".0"
    if isinstance(cell, timedelta):
        minutes, seconds = divmod(round(cell.total_seconds()), 60)
        return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"
    return str(cell)


def _formatted_cells(archive: ZipFile, part: str, path: Path) -> dict[tuple[int, int], str]:
    """Validates a sheet's XML, and returns its formatted numbers as text, by (row, column).

    calamine ignores number formats, reads errors and formulas without a value as empty cells, and
    allocates every cell up to the last one.
    """
    formats = _number_formats(archive)
    # XlsxWriter, which pandas uses, sets this and gives every formula the value 0.
    is_stale = re.search(rb'fullCalcOnLoad="(1|true)"', archive.read("xl/workbook.xml"))
    formatted, height, width = {}, 0, 0
    for cell in _cells(archive, part):
        kind, value = cell.get("t", "n"), cell.findtext("{*}v")
        where = f"Cell {cell.get('r', '?')} of {path}"
        if kind == "e":
            raise InputError(f"{where} has the error {value}. Fix it, or remove the row.")
        lacks_value = value is None or (not value and kind != "str") or (is_stale and value == "0")
        if cell.find("{*}f") is not None and lacks_value:
            raise InputError(
                f"{where} has a formula without a saved value. Open the file in a spreadsheet "
                "program and save it, or write the value itself."
            )
        if position := _position(cell):
            height, width = max(height, position[0] + 1), max(width, position[1] + 1)
        code = formats.get(cell.get("s", "0"), "general")
        if kind == "n" and value and not _PLAIN_FORMAT.fullmatch(code):
            if not (position and (digits := _DECIMAL_FORMAT.fullmatch(code))):
                raise InputError(
                    f"{where} has a number format that cannot be read as it is shown. Save the "
                    "sheet as CSV, or format such cells as General or as yyyy-mm-dd."
                )
            formatted[position] = _format_number(value, *digits.groups(""))
    limits.SHEET.check(height * width, f"The sheet of {path} spans", "Clear its farthest cells.")
    return formatted


def _position(cell: ElementTree.Element) -> tuple[int, int] | None:
    """Converts a cell reference such as "B3" to a zero-based (row, column)."""
    if not (position := _CELL_REFERENCE.fullmatch(cell.get("r", ""))):
        return None
    column = sum(26**i * (ord(x) - ord("@")) for i, x in enumerate(reversed(position[1])))
    return int(position[2]) - 1, column - 1


def _format_number(value: str, comma: str, zeros: str, decimals: str, percent: str) -> str:
    number = Decimal(_as_text(float(value))) * (100 if percent else 1)
    with localcontext(rounding=ROUND_HALF_UP):
        whole, point, rest = f"{abs(number):{comma}.{len(decimals)}f}".partition(".")
    return f"{'-' * (number < 0)}{whole.zfill(len(zeros))}{point}{rest}{percent}"


def _cells(archive: ZipFile, part: str) -> Iterator[ElementTree.Element]:
    """Yields the non-empty cells."""
    with archive.open(part) as file:
        for _, element in ElementTree.iterparse(file):
            if element.tag.endswith("}row"):
                yield from (cell for cell in element if len(cell))
                element.clear()


def _sheet_parts(archive: ZipFile) -> dict[str, str]:
    """The file in the archive that holds each sheet, by the sheet's name."""
    links = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
    targets = {link.attrib["Id"]: link.attrib["Target"] for link in links}
    parts = {}
    for sheet in ElementTree.fromstring(archive.read("xl/workbook.xml")).iterfind(".//{*}sheet"):
        [target] = [targets[link] for key, link in sheet.items() if key.endswith("}id")]
        parts[sheet.attrib["name"]] = target[1:] if target.startswith("/") else f"xl/{target}"
    return parts


def _number_formats(archive: ZipFile) -> dict[str, str]:
    """Maps each cell style's index to its number format."""
    if "xl/styles.xml" not in archive.namelist():
        return {}
    styles = ElementTree.fromstring(archive.read("xl/styles.xml"))
    own = styles.iterfind("{*}numFmts/{*}numFmt")
    codes = _BUILT_IN_FORMATS | {x.attrib["numFmtId"]: x.attrib["formatCode"] for x in own}
    used = [codes.get(x.get("numFmtId", "0"), "?") for x in styles.iterfind("{*}cellXfs/{*}xf")]
    return {str(i): x.lower().replace("\\", "").removesuffix(";@") for i, x in enumerate(used)}
