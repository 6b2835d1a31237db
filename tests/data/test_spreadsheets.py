"""A sheet reads as it is shown, or the cell that would not is named."""

import datetime
import re
from pathlib import Path
from zipfile import ZipFile

import openpyxl
import pytest

from ppo_gym import InputError
from ppo_gym.data.prompts import Prompts


def answers(source):
    prompts = Prompts(source, "prompt")
    return {prompts[i][0]: prompts[i][1]["answer"] for i in range(len(prompts))}


def book_of(*cells):
    book = openpyxl.Workbook()
    for row in [("prompt", "answer"), *((f"q{i}", cell) for i, cell in enumerate(cells))]:
        book.active.append(row)
    return book


def saved(book, old=b"", new=b""):
    """With the pattern `old` replaced in its XML, for what openpyxl does not write."""
    book.save("first.xlsx")
    with ZipFile("first.xlsx") as first, ZipFile("d.xlsx", "w") as second:
        assert any(re.search(old, first.read(name)) for name in first.namelist())
        for name in first.namelist():
            second.writestr(name, re.sub(old, new, first.read(name)))
    return "d.xlsx"


@pytest.mark.parametrize(
    ("cell", "number_format", "shown"),
    [
        (42, None, "42"),
        (0.1 + 0.2, None, "0.3"),
        (123456789012, None, "123456789012"),
        (True, None, "TRUE"),
        ("007", None, "007"),
        ("a_x000D_\nb", None, "a\nb"),
        (datetime.date(2024, 1, 2), None, "2024-01-02"),
        (datetime.datetime(2024, 1, 2, 13, 4, 5), None, "2024-01-02 13:04:05"),
        (datetime.timedelta(hours=26, minutes=5), None, "26:05:00"),
        (0.125, "0%", "13%"),
        (7, "000", "007"),
        (-1234.5, "#,##0.00", "-1,234.50"),
    ],
)
def test_a_cell_is_read_as_it_is_shown(cell, number_format, shown):
    book = book_of(cell)
    if number_format:
        book.active["B2"].number_format = number_format
    assert answers(saved(book)) == {"q0": shown}


@pytest.mark.parametrize(
    ("cell", "number_format", "message"),
    [
        ("=6*7", "General", "formula without a saved value"),
        ("#DIV/0!", "General", "error #DIV/0!"),
        (0.5, "# ?/?", "number format"),
        (datetime.date(2024, 1, 2), "d mmm", "number format"),
    ],
)
def test_a_cell_that_would_be_misread_is_named(cell, number_format, message):
    book = book_of(cell)
    book.active["B2"].number_format = number_format
    with pytest.raises(InputError, match=rf"Cell B2 of d\.xlsx .*{message}"):
        answers(saved(book))


def test_a_formula_gives_its_saved_value_but_not_a_writer_s_placeholder():
    assert answers(saved(book_of("=6*7"), b"<v ?/>|<v></v>", b"<v>42</v>")) == {"q0": "42"}
    with pytest.raises(InputError, match="formula"):
        answers(saved(book_of("=6*7"), b"<v ?/>|<v></v>", b"<v>0</v>"))


def test_a_stale_dimension_loses_no_row():
    assert len(answers(saved(book_of(*"abcde"), b'"A1:B6"', b'"A1:B2"'))) == 5


def test_a_merged_cell_belongs_to_each_of_its_rows():
    book = book_of("yes", None, "no")
    book.active.merge_cells("B2:B3")
    assert answers(saved(book)) == {"q0": "yes", "q1": "yes", "q2": "no"}


def test_of_several_sheets_one_must_be_named():
    book = book_of("old")
    book.create_sheet("Empty")
    sheet = book.create_sheet("My quiz")
    sheet["A1"], sheet["B3"], sheet["C3"], sheet["B4"], sheet["C4"] = (
        "Quiz",
        "prompt",
        "answer",
        "q",
        1,
    )
    with pytest.raises(InputError, match=r"several sheets \(found: Sheet, My quiz\)"):
        answers(saved(book))
    assert answers(Path("d.xlsx#My quiz")) == {"q": "1"}
    with pytest.raises(InputError, match='no sheet "Other"'):
        answers("d.xlsx#Other")


def test_a_stray_cell_far_away_is_refused_before_it_takes_memory():
    book = book_of("a")
    book.active["XFD1000000"] = "x"
    with pytest.raises(InputError, match="farthest cells"):
        answers(saved(book))


def test_hidden_rows_are_refused():
    book = book_of("shown", "hidden")
    book.active.row_dimensions[3].hidden = True
    with pytest.raises(InputError, match="hidden or filtered rows"):
        answers(saved(book))
