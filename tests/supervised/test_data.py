"""Every layout that TRL's trainers read gives the tokens that it should."""

import pytest
from datasets import Dataset

from helpers import byte_tokenizer, chat_tokenizer
from ppo_gym import InputError
from ppo_gym.data.layouts import DEMONSTRATIONS, PREFERENCES, read_rows
from ppo_gym.supervised.encoding import for_policy


def turns(*texts, first="user"):
    roles = [first, "assistant" if first == "user" else "user"]
    return [{"role": roles[i % 2], "content": text} for i, text in enumerate(texts)]


def marked(data, tokenizer, layouts=DEMONSTRATIONS, limit=99):
    """The first row's text, with what is learned in brackets."""
    shown = []
    for tokens in for_policy(read_rows(data, layouts)[0], tokenizer, limit, True):
        pieces = [tokenizer.decode([token]) for token in tokens.ids]
        text = "".join(f"[{x}]" if on else x for x, on in zip(pieces, tokens.learned, strict=True))
        shown.append(text.replace("][", "").replace("<turn>", "").replace("<over>\n", ";"))
    return shown


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"prompt": "Q:", "completion": " yes"}, "Q:[ yes<end>]"),
        ({"Prompt": "xa", "COMPLETION": "bc"}, "x[abc<end>]"),  # "ab" is one token
        ({"prompt": "Q", "completion": "no<end>"}, "Q[no<end>]"),
        ({"text": "hello"}, "h[ello<end>]"),
        ("hello", "h[ello<end>]"),
    ],
)
def test_plain_demonstrations(row, expected):
    assert marked([row], byte_tokenizer()) == [expected]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"prompt": "q", "completion": "r"}, "<bos>u:q;a:[r;]"),
        ({"prompt": turns("q"), "completion": "r"}, "<bos>u:q;a:[r;]"),
        (
            {"prompt": turns("q", "r", "s"), "completion": turns("t", first="assistant")},
            "<bos>u:q;a:r;u:s;a:[t;]",
        ),
        ({"messages": turns("q", "r", "s", "t")}, "<bos>u:q;a:[r;]u:s;a:[t;]"),
        (
            {"conversations": [{"from": "human", "value": "q"}, {"from": "gpt", "value": "r"}]},
            "<bos>u:q;a:[r;]",
        ),
    ],
)
def test_chat_demonstrations(row, expected):
    assert marked(Dataset.from_list([row]), chat_tokenizer()) == [expected]


@pytest.mark.parametrize(
    "row",
    [{"prompt": "Q:", "chosen": "y", "rejected": "n"}, {"chosen": "Q:y", "rejected": "Q:n"}],
)
def test_plain_pairs(row):
    assert marked([row], byte_tokenizer(), PREFERENCES) == ["Q:[y<end>]", "Q:[n<end>]"]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "q", "chosen": "y", "rejected": "n"},
        {"chosen": turns("q", "y"), "rejected": turns("q", "n")},
        {"prompt": "q", "chosen": turns("q", "y"), "rejected": turns("q", "n")},
        {"prompt": turns("q"), "chosen": turns("q", "y")[1:], "rejected": turns("q", "n")[1:]},
    ],
)
def test_chat_pairs(row):
    assert marked([row], chat_tokenizer(), PREFERENCES) == ["<bos>u:q;a:[y;]", "<bos>u:q;a:[n;]"]


def test_a_long_row_loses_its_prompt_first():
    row = {"prompt": "12345", "chosen": "yyy", "rejected": "n"}
    assert marked([row], byte_tokenizer(), PREFERENCES, 6) == ["45[yyy<end>]", "45[n<end>]"]
    assert marked([row], byte_tokenizer(), PREFERENCES, 3) == ["5[yy]", "5[n<end>]"]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"messages": turns("q", "r")}], "no chat template"),
        ([{"text": ""}], "no token to learn"),
    ],
)
def test_a_row_that_cannot_be_encoded_is_named(rows, message):
    with pytest.raises(InputError, match=message):
        marked(rows, byte_tokenizer())
