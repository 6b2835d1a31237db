import csv
import json
from pathlib import Path

import datasets
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ppo_gym import InputError
from ppo_gym.data.prompts import Prompts

ROWS = [
    {"prompt": "Café, or “tea”?", "answer": "007"},
    {"prompt": 'Say "a;b"\nnow', "answer": "1,5"},
]
CSV = 'prompt,answer\n"Café, or “tea”?",007\n"Say ""a;b""\nnow","1,5"\n'
SEMICOLONS = 'prompt;answer\nCafé, or “tea”?;007\n"Say ""a;b""\nnow";1,5\n'
JSONL = "\n".join(json.dumps(row, ensure_ascii=False) for row in ROWS)


def rows_of(source, column="prompt"):
    prompts = Prompts(source, column)
    rows = [prompts[i] for i in range(len(prompts))]
    rows = [{"prompt": p, **{k.lower(): v for k, v in others.items()}} for p, others in rows]
    return sorted(rows, key=str)


def saved(name, content):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


@pytest.mark.filterwarnings("ignore:.*Windows-1252")
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252"]
)
@pytest.mark.parametrize(("name", "text"), [("p.csv", CSV), ("p.jsonl", JSONL)])
def test_any_encoding_and_line_end(name, text, encoding, newline):
    assert rows_of(saved(name, text.replace("\n", newline).encode(encoding))) == ROWS


@pytest.mark.filterwarnings("ignore:.*taken as the header")
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("p.CSV", SEMICOLONS),
        ("p.csv", "sep=;\n" + SEMICOLONS),
        (
            "p.tsv",
            SEMICOLONS.replace("prompt;", "prompt\t").replace("?;", "?\t").replace('";', '"\t'),
        ),
        ("p.csv", "My prompts, 2026\n,\n\n" + CSV),
        ("p.csv", CSV.replace("prompt,answer", " PROMPT ,Answer")),
        ("p.csv", CSV.replace("007\n", "007\n\n , \nprompt,answer\n") + ",\n\n"),
        ("p.csv", CSV.replace("answer", "answer,,").replace("007", "007,,")),
        ("p.jsonl", "\n" + JSONL.replace("\n", "\n  \n") + "\n\n"),
        ("p.jsonl", JSONL.replace('"prompt"', '"Prompt"')),
        ("p.csv", "Prompt, answer pairs for March\n" + CSV),
        ("p.csv", "Prompt,\n" + CSV),
        ("p.json", JSONL),
        ("p.jsonl", json.dumps(ROWS, indent=2)),
        ("p.csv", SEMICOLONS.replace("t;a", "t; a").replace("?;", "?; ").replace('";1', '"; 1')),
        ("p.json", json.dumps(ROWS, indent=2)),
        ("p.json", json.dumps({"version": 1, "data": ROWS})),
        ("p.json", json.dumps({key: [row[key] for row in ROWS] for key in ROWS[0]})),
    ],
)
def test_files_as_people_save_them(name, text):
    assert rows_of(saved(name, text)) == ROWS


def test_parquet_a_dataset_a_data_frame_and_a_list_agree():
    dataset = datasets.Dataset.from_list(ROWS)
    dataset.to_parquet("p.parquet")
    for source in ("p.parquet", dataset, dataset.with_format("numpy"), dataset.to_pandas(), ROWS):
        assert rows_of(source) == ROWS


def test_a_text_file_has_one_prompt_a_line():
    assert rows_of(saved("p.txt", " a, b \r\n\r\nc\u2028d")) == [
        {"prompt": "a, b"},
        {"prompt": "c\u2028d"},
    ]


def test_other_columns_keep_their_types_and_a_missing_one_is_none():
    rows = [{"question": "a", "tests": [1, {"x": None}]}, {"question": "b"}]
    found = rows_of(saved("p.jsonl", "\n".join(map(json.dumps, rows))), "question")
    assert found == [{"prompt": "a", **rows[0]}, {"prompt": "b", "tests": None, **rows[1]}]


# A tiny file that is full of control characters counts as binary.
letter = st.characters(codec="utf-8", exclude_categories=["Cc"], exclude_characters="\ufeff")
cell = st.text(letter | st.sampled_from('\n\t",;| '), max_size=8)


@given(st.lists(st.tuples(cell, cell), min_size=1, max_size=5), st.sampled_from(",;\t|"))
def test_whatever_a_csv_writer_wrote_comes_back(tmp_path_factory, cells, delimiter):
    rows = [{"prompt": "?" + prompt, "answer": answer} for prompt, answer in cells]
    path = tmp_path_factory.mktemp("csv") / "p.csv"
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, ["prompt", "answer"], delimiter=delimiter)
        writer.writeheader(), writer.writerows(rows)
    assert rows_of(path) == sorted(rows, key=str)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (
            "p.csv",
            "riddle,answer\na,b",
            r'no "prompt" column \(found: riddle, answer\).*--prompt-column',
        ),
        ("p.csv", "prompt,answer\na,b\na, b,c", "Line 3 .* 3 cells"),
        ("p.csv", "prompt,answer\na,b\nThe end", "Line 3 .* 1 cells"),
        ("p.csv", "prompt,answer\n,b", 'Line 2 .* nothing under "prompt"'),
        ("p.csv", 'prompt,answer\n"a,b\nc,d', "Close every quote"),
        ("p.csv", "line,kind\nhello,greeting\npoem,prompt\nbye,greeting", 'no "prompt" column'),
        ("p.csv", "prompt,Prompt\na,b", "two columns"),
        ("p.csv", "prompt\n", "empty"),
        ("p.txt", "\n \n", "empty"),
        ("p.txt", "", "empty"),
        ("p.csv", "", "empty"),
        ("p.jsonl", "", "empty"),
        ("p.txt", "a\n" + "a" * 1_000_001, "Line 2 .* limit is 1,000,000"),
        ("p.json", json.dumps(["a" * 1_000_001]), "limit is 1,000,000"),
        ("p.jsonl", '"a"\n{"prompt": "b",', "Line 2 .* not valid JSON"),
        ("p.jsonl", '"a"\n' + "[" * 100_000, "line 2 .* nested more than 50"),
        ("p.json", "[" * 51 + "]" * 51, "nested more than 50"),
        ("p.jsonl", '{"prompt": "a"}\n{"prompt": 7}', "Record 2 .* has 7"),
        ("p.jsonl", '{"prompt": [{"from": "human"}]}', '"role"'),
        ("p.json", "7", "Make it a list"),
        ("p.parquet", "half", "not a whole Parquet"),
        ("p.xlsx", "", "no whole .xlsx"),
        ("p.jsonl.gz", "half", "cannot be unpacked"),
        ("p.docx", "", r"Name a \.txt"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_is_ambiguous_or_damaged_is_named(name, content, message):
    with pytest.raises(InputError, match=message):
        Prompts(saved(name, content), "prompt")


def test_a_dataset_with_splits_is_refused():
    with pytest.raises(InputError, match="splits train"):
        Prompts(datasets.DatasetDict(train=datasets.Dataset.from_list(ROWS)), "prompt")


def test_a_header_of_one_column_may_stand_below_wider_titles():
    with pytest.warns(UserWarning, match="Line 3 .* taken as the header"):
        rows = rows_of(saved("p.csv", "Author,Ann\nMonth,May\nprompt,\nHello,"))
    assert rows == [{"prompt": "Hello"}]


def test_in_an_unquoted_tsv_a_quote_is_text():
    rows = rows_of(saved("p.tsv", 'prompt\tn\n"Dark night\t1\n"Hi" she said\t2\n6 foot 2"\t3'))
    assert [row["prompt"] for row in rows] == ['"Dark night', '"Hi" she said', '6 foot 2"']
