"""Every layout gives the tokens that it should."""

import pytest
from datasets import Dataset

from helpers import byte_tokenizer, chat_tokenizer
from ppo_gym import InputError
from ppo_gym.data.chat.encoder import Chat
from ppo_gym.data.rows import read_rows
from ppo_gym.supervised.encoding import PolicyEncoder, RewardModelEncoder


def turns(*texts, first="user"):
    roles = [first, "assistant" if first == "user" else "user"]
    return [{"role": roles[i % 2], "content": text} for i, text in enumerate(texts)]


def marked(data, tokenizer, kind="demonstrations", limit=99):
    """The first row's text, with what is learned in brackets."""
    shown = []
    chat = Chat(tokenizer) if tokenizer.chat_template else None
    [row, *_] = read_rows(data, kind, as_chat=chat is not None)
    for tokens in PolicyEncoder(tokenizer, chat, limit)(row).sequences:
        pieces = [tokenizer.decode([token]) for token in tokens.ids]
        text = "".join(f"[{x}]" if on else x for x, on in zip(pieces, tokens.learned, strict=True))
        shown.append(
            text.replace("][", "").replace("<turn>", "").replace("<over>", ";").replace("\n", "")
        )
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
    assert marked([row], byte_tokenizer(), "pairs") == ["Q:[y<end>]", "Q:[n<end>]"]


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
    assert marked([row], chat_tokenizer(), "pairs") == ["<bos>u:q;a:[y;]", "<bos>u:q;a:[n;]"]


def test_a_long_row_loses_its_prompt_first():
    row = {"prompt": "12345", "chosen": "yyy", "rejected": "n"}
    assert marked([row], byte_tokenizer(), "pairs", 6) == ["45[yyy<end>]", "45[n<end>]"]
    assert marked([row], byte_tokenizer(), "pairs", 3) == ["5[yy]", "5[n<end>]"]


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


HH = "\n\nHuman: q\n\nAssistant: r\n\nHuman: s\n\nAssistant:"


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"instruction": "q", "input": "x", "output": "r"}, "u:qx;a:[r;]"),
        ({"instruction": "q", "input": "", "output": "r"}, "u:q;a:[r;]"),
        ({"instruction": "q", "context": "x", "response": "r"}, "u:qx;a:[r;]"),
        ({"system_prompt": "S", "question": "q", "response": "r"}, "s:S;u:q;a:[r;]"),
        ({"system": "S", "messages": turns("q", "r")}, "s:S;u:q;a:[r;]"),
        ({"messages": str(turns("q", "r"))}, "u:q;a:[r;]"),
        (
            {
                "messages": [
                    {"role": "User", "content": [{"type": "text", "text": "q"}]},
                    *turns("r", first="assistant"),
                ]
            },
            "u:q;a:[r;]",
        ),
        (
            {"messages": [*turns("q"), turns("q", "r")[1] | {"weight": 0}, *turns("s", "t")]},
            "u:q;a:r;u:s;a:[t;]",
        ),
        ({"prompt": "q", "completion": "r<over>"}, "u:q;a:[r;]"),
        ({"text": f"{HH} t"}, "u:q;a:[r;]u:s;a:[t;]"),
    ],
)
def test_other_libraries_demonstrations(row, expected):
    assert marked([row], chat_tokenizer()) == [f"<bos>{expected}"]


@pytest.mark.parametrize(
    "row",
    [
        {"chosen": f"{HH} y", "rejected": f"{HH} n"},
        {"prompt": HH, "chosen": " y", "rejected": " n"},
        {"question": turns("q", "r", "s"), "chosen": "y", "rejected": "n"},
        {
            "input": {"messages": turns("q", "r", "s")},
            "preferred_output": turns("y", first="assistant"),
            "non_preferred_output": turns("n", first="assistant"),
        },
        {
            "conversations": turns("q", "r", "s"),
            "chosen": {"from": "gpt", "value": "y"},
            "rejected": {"from": "gpt", "value": "n"},
        },
    ],
)
def test_other_libraries_pairs(row):
    assert marked([row], chat_tokenizer(), "pairs") == [f"<bos>u:q;a:r;u:s;a:[{x};]" for x in "yn"]


def test_without_a_template_a_system_prompt_goes_first_and_a_transcript_stays_text():
    row = {"system": "S", "question": "Q:", "chosen": "y", "rejected": "n"}
    assert marked([row], byte_tokenizer(), "pairs")[0] == "SQ:[y<end>]"
    row = {"chosen": f"{HH} y", "rejected": f"{HH} n"}
    assert marked([row], byte_tokenizer(), "pairs")[0].endswith("sAssistant: [y<end>]")


@pytest.mark.parametrize(
    ("limit", "expected"),
    [
        (34, "u:q;a:[r;]u:1234;a:[56;]"),
        (33, "u:1234;a:[56;]"),
        (20, "u:34;a:[56;]"),
        (18, "u:34;a:[5]"),
    ],
)
def test_a_long_chat_keeps_its_bos_and_its_system_prompt(limit, expected):
    row = {"system": "S", "messages": turns("q", "r", "1234", "56")}
    assert marked([row], chat_tokenizer(), limit=limit) == [f"<bos>s:S;{expected}"]


def test_long_text_keeps_its_bos():
    tokenizer = byte_tokenizer(bos_token="<bos>", add_bos_token=True)
    assert marked([{"prompt": "12345", "completion": "y"}], tokenizer, limit=5) == [
        "<bos>45[y<end>]"
    ]


def test_the_template_renders_a_long_chat_a_bounded_number_of_times(monkeypatch):
    tokenizer, sizes = chat_tokenizer(), []
    render = tokenizer.apply_chat_template
    monkeypatch.setattr(
        tokenizer, "apply_chat_template", lambda x, **k: sizes.append(len(x)) or render(x, **k)
    )
    shown = marked([{"messages": turns(*"qr" * 200)}], tokenizer, limit=9999)
    assert shown == ["<bos>" + "u:q;a:[r;]" * 200]
    assert sum(sizes) < 15 * 400


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"instruction": "", "input": "x", "output": "r"}, "u:x;a:[r;]"),
        ({"question": "q", "answer": 2}, "u:q;a:[2;]"),
        ({"prompt": turns("q", "It"), "completion": " is"}, "u:q;a:It[ is;]"),
        ({"prompt": turns("q", "r"), "completion": turns("qs", "t")}, "u:q;a:r;u:qs;a:[t;]"),
        (
            {
                "prompt": [{"role": "system", "content": "S"}, *turns("q")],
                "completion": turns("q", "r"),
            },
            "s:S;u:q;a:[r;]",
        ),
        (
            {"prompt": '[{"value": 3}] Sum', "completion": '[{"from": "Oslo"}]'},
            'u:[{"value": 3}] Sum;a:[[{"from": "Oslo"}];]',
        ),
    ],
)
def test_rows_that_are_easily_misread(row, expected):
    assert marked([row], chat_tokenizer()) == [f"<bos>{expected}"]


def test_a_reply_without_its_prompt_is_refused():
    with pytest.raises(InputError, match="has no prompt"):
        marked([{"prompt": None, "completion": "r"}], chat_tokenizer())


def test_a_long_result_of_a_tool_is_cut_before_the_question():
    messages = [*turns("q", "r"), {"role": "tool", "content": "x" * 99 + "y"}, turns("q", "s")[1]]
    assert marked([{"messages": messages}], chat_tokenizer(), limit=25) == [
        "<bos>u:q;a:[r;]t:xy;a:[s;]"
    ]


def test_a_reward_model_reads_both_replies_after_the_same_prompt():
    tokenizer = chat_tokenizer()
    [row] = read_rows([{"prompt": "123456789", "chosen": "yyyy", "rejected": "n"}], "pairs")
    example = RewardModelEncoder(tokenizer, None, 18)(row)
    texts = [tokenizer.decode(tokens.ids) for tokens in example.sequences]
    assert texts == [f"<bos><turn>u:789<over>\n<turn>a:{x}<over>\n" for x in ("yyyy", "n")]
