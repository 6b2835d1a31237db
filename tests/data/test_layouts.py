from pathlib import Path

import pytest

from ppo_gym import InputError
from ppo_gym.data.layouts import DEMONSTRATIONS, PREFERENCES, read_rows


def test_a_spreadsheet_s_table_is_read():
    Path("d.csv").write_text("My data\n\nPrompt;Completion\r\nQ:;é\r\n", encoding="utf-16")
    [row] = read_rows("d.csv", DEMONSTRATIONS)
    assert (row.prompt, row.completions) == ("Q:", ["é"])
    with pytest.raises(InputError, match=r'"chosen" and "rejected" \(found: Prompt, Completion\)'):
        read_rows("d.csv", PREFERENCES)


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
        read_rows(rows, DEMONSTRATIONS)
