import json
from pathlib import Path

import pandas
import pytest

from ppo_gym import InputError, InputWarning
from ppo_gym.data.prompts import Prompts
from ppo_gym.data.rows import read_rows


def test_a_spreadsheet_s_table_is_read():
    Path("d.csv").write_text("My data\n\nPrompt;Completion\r\nQ:;é\r\n", encoding="utf-16")
    [row] = read_rows("d.csv", "demonstrations")
    assert (row.prompt, row.completions) == ("Q:", ["é"])
    with pytest.raises(InputError, match=r'"chosen" and "rejected" \(found: Prompt, Completion\)'):
        read_rows("d.csv", "pairs")


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([], "is empty"),
        ([{"question": "q"}], r"needs the columns .*\(found: question\)"),
        ([{"text": "a"}, {"text": 5}], 'Record 2 of the data, under "text", has 5'),
        ([{"prompt": "q", "completion": None}], 'under "completion", has None'),
        (
            [{"messages": [{"role": "user", "content": "q"}]}],
            'no message with the role "assistant"',
        ),
    ],
)
def test_a_bad_row_is_named(rows, message):
    with pytest.raises(InputError, match=message):
        read_rows(rows, "demonstrations")


ASKED = [{"role": "user", "content": "q"}]
CHAT = [*ASKED, {"role": "assistant", "content": "r"}]


def calling(name, arguments):
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        ({"question": "q", "answer": "r"}, "q"),
        ({"instruction": "q", "input": "x", "output": "r"}, "q\n\nx"),
        ({"messages": CHAT}, ASKED),
        ({"messages": ASKED}, ASKED),
        (
            {"conversations": [{"from": "human", "value": "q"}, {"from": "gpt", "value": "r"}]},
            ASKED,
        ),
        ({"chosen": CHAT, "rejected": CHAT}, ASKED),
        ({"chosen": "\n\nHuman: q\n\nAssistant: y", "rejected": "n"}, "\n\nHuman: q\n\nAssistant:"),
        ({"input": {"messages": ASKED}, "preferred_output": CHAT[1:]}, ASKED),
        ({"prompt": json.dumps(ASKED)}, ASKED),
    ],
)
@pytest.mark.parametrize("name", ["d.json", "d.jsonl", "d.parquet"])
def test_train_takes_its_prompts_from_any_layout(row, prompt, name):
    if name == "d.parquet":
        pandas.DataFrame([row]).to_parquet(name)
    else:
        Path(name).write_text(json.dumps(row), "utf-8")
    assert Prompts(name, "prompt")[0][0] == prompt


def test_verl_s_parquet_keeps_its_ground_truth():
    row = {"data_source": "gsm8k", "prompt": ASKED, "reward_model": {"ground_truth": "4"}}
    pandas.DataFrame([row]).to_parquet("d.parquet")
    assert Prompts("d.parquet", "prompt")[0] == (row.pop("prompt"), row)


@pytest.mark.parametrize("name", ["d.csv", "d.xlsx", "d.parquet", "frame"])
def test_calls_and_tools_survive_a_table(name):
    chats = [[*ASKED, calling("f", {"x": 1})], [*ASKED, calling("g", {"y": "a"})]]
    tools = [[{"type": "function", "function": {"name": x, "parameters": {x: 1}}}] for x in "fg"]
    frame = pandas.DataFrame({"messages": chats, "tools": tools})
    frame.to_csv("d.csv"), frame.to_excel("d.xlsx"), frame.to_parquet("d.parquet")
    rows = read_rows(
        pandas.read_parquet("d.parquet") if name == "frame" else name, "demonstrations"
    )
    assert [(*row.completions, row.tools) for row in rows] == list(zip(chats, tools, strict=True))


@pytest.mark.parametrize(
    "message",
    [
        calling("f", '{"x": 1}') | {"content": None},
        {"role": "assistant", "function_call": {"name": "f", "arguments": '{"x": 1}'}},
        {"from": "function_call", "value": '{"name": "f", "arguments": {"x": 1}}'},
    ],
)
def test_any_library_s_call_is_read(message):
    [row] = read_rows([{"messages": [*ASKED, message]}], "demonstrations")
    assert row.completions == [[*ASKED, calling("f", {"x": 1})]]


def test_text_that_is_left_out_is_named():
    row = {"id": "a1", "score": "4.5", "source": "A book", "prompt": "q", "completion": "r"}
    with pytest.warns(InputWarning, match=r"left out of training: source\.$"):
        read_rows([row], "demonstrations")


def test_unusual_columns_are_named_by_flags():
    Path("d.csv").write_text("Frage,gut,schlecht\nq,y,n\n", "utf-8")
    [row] = read_rows(
        "d.csv", "pairs", {"prompt": "frage", "chosen": "gut", "rejected": "schlecht"}
    )
    assert (row.prompt, row.completions) == ("q", ["y", "n"])
    with pytest.raises(InputError, match=r'no "bad" column.*--rejected-column'):
        read_rows("d.csv", "pairs", {"chosen": "gut", "rejected": "bad"})


def test_keys_in_another_letter_case_are_the_same_column():
    prompts = Prompts([{"prompt": "a", "answer": 1}, {"Prompt": "b", "ANSWER": 2}], "prompt")
    assert sorted([prompts[0], prompts[1]]) == [("a", {"answer": 1}), ("b", {"answer": 2})]


def test_a_list_beside_other_things_is_not_the_prompts():
    Path("d.json").write_text('{"title": "Quiz", "tags": ["a", "b"]}', "utf-8")
    with pytest.raises(InputError, match="found: title, tags"):
        Prompts("d.json", "prompt")
    Path("d.json").write_text('{"question": "Which?", "choices": ["a", "b"]}', "utf-8")
    assert Prompts("d.json", "prompt")[0][0] == "Which?"


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ('[{"role": "user", "content": "cut', "not valid JSON"),
        ([{"role": "user", "content": [{"type": "image"}]}], "Only text"),
        ([*ASKED, CHAT[1] | {"weight": 0.5}], "Use 0 or 1"),
    ],
)
def test_a_chat_that_cannot_be_trained_on_is_named(cell, message):
    with pytest.raises(InputError, match=f"Record 1 .*{message}"):
        read_rows([{"messages": cell}], "demonstrations")


def test_parquet_that_pandas_saved_again_as_csv():
    pandas.DataFrame({"messages": [CHAT]}).to_parquet("d.parquet")
    pandas.read_parquet("d.parquet").to_csv("d.csv")
    assert read_rows("d.csv", "demonstrations")[0].completions == [CHAT]
