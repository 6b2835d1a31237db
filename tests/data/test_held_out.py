import pytest

from ppo_gym import InputError
from ppo_gym.data.prompts import Prompts
from ppo_gym.data.rows import read_rows, split


def test_a_repeated_prompt_is_never_on_both_sides_of_the_split():
    kept, held = Prompts(list("abcd") * 10, "prompt").split(1)
    assert (len(kept), len(held)) == (30, 10)
    assert held[0][0] not in {kept[i][0] for i in range(30)}


def test_held_out_rows_are_not_trained_on():
    rows = read_rows([f"text {i}" for i in range(20)], "demonstrations")
    training, held_out = split(rows, 0.25)
    assert (len(training), len(held_out)) == (15, 5)
    assert {row.where for row in training + held_out} == {row.where for row in rows}
    with pytest.raises(InputError, match="Cannot hold out 20 of 20"):
        split(rows, 20)


def test_the_same_prompts_are_held_out_in_every_release():
    kept, held = Prompts(list("abcdefghij"), "prompt").split(0.3)
    assert [held[i][0] for i in range(len(held))] == ["e", "g", "c"]
    assert (kept.fingerprint(), held.fingerprint()) == ("ae69190b5dd6fe3a", "69e9cb1037e343a5")


def test_the_same_rows_are_held_out_in_every_release():
    _, held = split(read_rows(list("abcdefghij"), "demonstrations"), 0.3)
    assert [row.completions[0] for row in held] == ["c", "e", "g"]


def test_a_tiny_share_holds_out_one_prompt_but_no_row():
    assert len(Prompts(list("abc"), "prompt").split(0.01)[1]) == 1
    assert split(read_rows(list("abc"), "demonstrations"), 0.01)[1] == []
