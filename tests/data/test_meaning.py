"""A column that a reply depends on reaches the model, or the data is refused."""

import json
from pathlib import Path

import pytest

from helpers import byte_tokenizer
from ppo_gym import InputError
from ppo_gym.data.rows import read_rows
from ppo_gym.envs import TextEnv

ASKED = [{"role": "user", "content": "q"}]
REPLY = [{"role": "assistant", "content": "r"}]


def env_on(row, reward=lambda completions, **others: [0.0], **settings):
    return TextEnv(tokenizer=byte_tokenizer(), prompts=[row], reward=reward, **settings)


@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        ({"question": "q", "context": "C"}, "C\n\nq"),
        ({"question": "q", "Passage": ["C", "D"]}, "C\n\nD\n\nq"),
        ({"question": "Given C, q", "context": "C"}, "Given C, q"),
        ({"question": "q", "context": None}, "q"),
        ({"question": ASKED, "context": "C"}, [{"role": "user", "content": "C\n\nq"}]),
        ({"instruction": "q", "input": "x", "context": "C"}, "q\n\nx\n\nC"),
        ({"instruction": "Answer.", "question": "q"}, "Answer.\n\nq"),
    ],
)
def test_a_context_is_part_of_the_prompt(row, prompt):
    assert read_rows([row | {"answer": "r"}], "demonstrations")[0].prompt == prompt
    assert read_rows([row | {"chosen": "y", "rejected": "n"}], "pairs")[0].prompt == prompt


@pytest.mark.parametrize("history", [[["q", "r"]], '[["q", "r"]]', ASKED + REPLY])
def test_a_history_comes_before_the_prompt(history):
    row = {"history": history, "instruction": "q", "input": "", "output": "r"}
    first, second = read_rows([row, row | {"history": []}], "demonstrations")
    assert (first.prompt, first.completions) == (ASKED + REPLY + ASKED, [REPLY])
    assert second.prompt == "q"


@pytest.mark.parametrize(
    "column",
    [
        {"image": "cat.png"},
        {"Images": [{"bytes": b"PNG"}]},
        {"audio_path": "a.wav"},
        {"choices": ["red", "blue"]},
        {"input": "3 4"},
        {"system": {"text": "Be brief."}},
    ],
    ids=str,
)
def test_a_column_that_the_model_would_not_read_is_refused(column):
    message = f'Record 1 .* under "{next(iter(column))}", which the model would not be shown'
    with pytest.raises(InputError, match=message):
        env_on({"prompt": "q"} | column)
    with pytest.raises(InputError, match=message):
        read_rows([{"prompt": "q", "completion": "red blue"} | column], "demonstrations")


@pytest.mark.parametrize("column", ["context", "history"])
def test_a_reward_may_take_such_a_column_by_name(column):
    rewards = {"context": lambda context: [0.0], "history": lambda history: [0.0]}
    with pytest.raises(InputError, match=column):
        env_on({"question": "q", column: "C"})
    observation, _ = env_on({"question": "q", column: "C"}, rewards[column]).reset(seed=0)
    assert observation["attention_mask"].sum() == 1


def test_such_a_column_may_be_empty_or_repeat_the_prompt():
    row = {"prompt": "red or blue?", "choices": ["red", "blue"], "image": None, "history": "[]"}
    env_on(row)
    assert read_rows([row | {"completion": "r"}], "demonstrations")[0].prompt == "red or blue?"


@pytest.mark.parametrize(
    ("good", "bad"), [(True, False), ("TRUE", "FALSE"), (1, 0), ("good", "bad")]
)
def test_a_row_that_is_labelled_bad_is_refused(good, bad):
    rows = [{"prompt": "q", "completion": "r", "label": label} for label in (good, bad)]
    with pytest.raises(InputError, match=r'Record 2 .* under "label"'):
        read_rows(rows, "demonstrations")
    assert len(read_rows(rows[:1], "demonstrations")) == 1


def test_a_system_prompt_beside_a_list_of_rows_is_that_of_each():
    data = {"system": "S", "version": "1", "data": [{"prompt": x, "completion": x} for x in "ab"]}
    Path("d.json").write_text(json.dumps(data), "utf-8")
    assert [row.system for row in read_rows("d.json", "demonstrations")] == ["S", "S"]


def test_an_image_beside_a_message_s_content_is_refused():
    asked = [ASKED[0] | {"images": ["cat.png"]}]
    with pytest.raises(InputError, match='a message with "images"'):
        env_on({"prompt": asked})
    with pytest.raises(InputError, match='a message with "images"'):
        read_rows([{"messages": asked + REPLY}], "demonstrations")


def test_the_class_of_a_document_is_no_verdict():
    assert len(read_rows([{"text": "A dull film.", "label": 0}], "demonstrations")) == 1


@pytest.mark.parametrize("prompt", [None, "", " ", []])
@pytest.mark.parametrize("replies", [("yes", "no"), (REPLY, [REPLY[0] | {"content": "s"}])])
def test_a_pair_without_its_prompt_is_refused(prompt, replies):
    pair = dict(zip(("chosen", "rejected"), replies, strict=True))
    with pytest.raises(InputError, match=r"Record 2 .* has no prompt"):
        read_rows([pair | {"prompt": "q"}, pair | {"prompt": prompt}], "pairs")


def test_pairs_whose_prompt_has_an_unknown_name_are_refused():
    with pytest.raises(InputError, match=r"Frage\)\. Name it with --prompt-column"):
        read_rows([{"Frage": "Ja?", "chosen": "yes", "rejected": "no"}], "pairs")


def test_a_column_does_not_pass_for_the_groups_of_replies():
    with pytest.raises(InputError, match="Rename the column"):
        env_on({"prompt": "q", "group_ids": 7}, lambda group_ids: [0.0])


def test_options_in_lettered_columns_are_not_left_out_of_the_question():
    with pytest.raises(InputError, match='under "A"'):
        read_rows([{"question": "Which?", "A": "One", "B": "Two", "answer": "A"}], "demonstrations")
