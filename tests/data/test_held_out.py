import pytest

from ppo_gym import InputError, InputWarning
from ppo_gym.config.envs import TextSettings
from ppo_gym.data.prompts import Prompts
from ppo_gym.data.rows import read_rows, split, without_copies
from ppo_gym.envs.text.arguments import load_prompts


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


def chat(*texts):
    return [{"role": ("user", "assistant")[i % 2], "content": x} for i, x in enumerate(texts)]


def texts(prompts):
    return [prompts[i][0] for i in range(len(prompts))]


def test_copies_do_not_swell_the_held_out_share():
    kept, held = Prompts([f"q{i}" for i in range(50)] * 20, "prompt").split(0.1)
    assert (len(kept), len(held), len(set(texts(held)))) == (900, 100, 5)


def test_a_copy_in_another_form_is_a_copy():
    forms = ["Café's  open?", " CAFE\u0301\u2019s open?\n", chat("Café's open?")]
    kept, held = Prompts([*forms, "other", "Other", "OTHER"], "prompt").split(1)
    assert sorted(map(str, forms)) in [sorted(map(str, texts(x))) for x in (kept, held)]


@pytest.mark.parametrize(
    ("kind", "row"),
    [
        ("demonstrations", lambda q, r: {"prompt": q, "completion": r}),
        ("demonstrations", lambda q, r: {"messages": chat(q, r, r, r)}),
        ("demonstrations", lambda q, r: {"text": q}),
        ("pairs", lambda q, r: {"prompt": q, "chosen": r, "rejected": "no"}),
        ("pairs", lambda q, r: {"chosen": chat(q, r), "rejected": chat(q, "no")}),
        ("pairs", lambda q, r: {"chosen": f"{q} {r} yes", "rejected": f"{q} {r} no"}),
    ],
)
def test_a_prompt_with_another_completion_stays_on_its_side(kind, row):
    rows = read_rows([row(f"Q{i}?", reply) for reply in "abc" for i in range(20)], kind)
    number = {row.where: i % 20 for i, row in enumerate(rows)}
    training, held = ({number[x.where] for x in side} for side in split(rows, 0.1))
    assert (len(training), len(held)) == (18, 2)
    with pytest.warns(InputWarning, match="not trained on: 3"):
        kept = without_copies(rows, read_rows([row("Q7?", "d")], kind), "the data")
    assert {number[x.where] for x in kept} == set(range(20)) - {7}


def test_rows_that_all_have_one_prompt_are_told_apart_by_their_completions():
    rows = read_rows(
        [{"prompt": "A poem.", "completion": x} for x in "abcde" * 2], "demonstrations"
    )
    training, held = ({x.completions[0] for x in side} for side in split(rows, 2))
    assert (len(training), len(held)) == (4, 1)


def test_half_of_the_rows_are_not_held_out_for_a_twentieth():
    rows = [{"prompt": "ab"[i % 2], "completion": str(i)} for i in range(100)]
    with pytest.raises(InputError, match="at least 50 of 100"):
        split(read_rows(rows, "demonstrations"), 0.05)


def test_copies_of_separate_held_out_prompts_are_not_trained_on():
    with pytest.warns(InputWarning, match="not trained on: 2"):
        kept, held = load_prompts(TextSettings(prompts=list("abcA"), eval_prompts=list("az")))
    assert (sorted(texts(kept)), sorted(texts(held))) == (["b", "c"], ["a", "z"])
    with pytest.raises(InputError, match="nothing is left to train on"):
        load_prompts(TextSettings(prompts=["a"], eval_prompts=list("az")))
