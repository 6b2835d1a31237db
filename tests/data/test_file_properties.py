"""Whatever a library wrote comes back, and whatever else is in a file is refused in words."""

import csv
import io
import json
import warnings

import pandas
from hypothesis import given
from hypothesis import strategies as st

from ppo_gym import InputError
from ppo_gym.data.columns import PackedColumn
from ppo_gym.data.prompts import Prompts

# A file's line ends all become "\n", and a cell's control characters make it a binary file.
LETTERS = st.characters(exclude_categories=["C"]) | st.sampled_from(list(' \n",;\t|\\{['))
CELLS = st.text(LETTERS, max_size=12).map(lambda text: f"q{text}")
ROWS = st.lists(st.fixed_dictionaries({"prompt": CELLS, "answer": CELLS}), min_size=1, max_size=80)
ENCODINGS = st.sampled_from(["utf-8", "utf-8-sig", "utf-16"])


def as_csv(rows, delimiter=","):
    text = io.StringIO()
    writer = csv.DictWriter(text, ["prompt", "answer"], delimiter=delimiter, lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


WRITERS = {
    "a.csv": as_csv,
    "b.csv": lambda rows: as_csv(rows, ";"),
    "a.tsv": lambda rows: as_csv(rows, "\t"),
    "a.jsonl": lambda rows: "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows),
    "a.json": lambda rows: json.dumps(rows, ensure_ascii=False, indent=1),
    "b.json": lambda rows: json.dumps(pandas.DataFrame(rows).to_dict("list")),
}
NAMES = st.sampled_from(list(WRITERS))


def read(source):
    prompts = Prompts(source, "prompt")
    return [prompts[number] for number in range(len(prompts))]


@given(ROWS, NAMES, ENCODINGS, st.sampled_from(["\n", "\r\n"]))
def test_rows_come_back_from_any_format(tmp_path_factory, rows, name, encoding, newline):
    path = tmp_path_factory.mktemp("rows") / name
    path.write_text(WRITERS[name](rows), encoding, newline=newline)
    assert read(path) == read(rows)


@given(ROWS)
def test_rows_come_back_from_parquet(tmp_path_factory, rows):
    path = tmp_path_factory.mktemp("rows") / "a.parquet"
    pandas.DataFrame(rows).to_parquet(path)
    assert read(path) == read(rows)


@given(ROWS, NAMES, st.floats(0, 1), st.binary(max_size=6), st.booleans())
def test_a_damaged_file_is_read_or_named(tmp_path_factory, rows, name, where, junk, is_cut):
    path, data = tmp_path_factory.mktemp("rows") / name, WRITERS[name](rows).encode()
    at = int(where * len(data))
    path.write_bytes(data[:at] + junk + (b"" if is_cut else data[at:]))
    with warnings.catch_warnings(action="ignore"):
        try:
            outcome = read(path)
        except InputError as error:
            outcome = str(error)
    assert name in outcome if isinstance(outcome, str) else all(type(x) is str for x, _ in outcome)


@given(st.integers(0, 200), st.slices(200))
def test_a_packed_column_reads_as_a_list(length, rows):
    cells = list(range(length))
    packed = PackedColumn(cells)
    assert (list(packed), packed[rows]) == (cells, cells[rows])
    assert [packed[i] for i in range(-length, length)] == 2 * cells
