"""Absurd sizes are refused by the name of their setting or file, before any memory goes."""

import os
from pathlib import Path

import pytest

from ppo_gym import limits


@pytest.mark.parametrize(
    "flags",
    [
        "--hidden-sizes 1e7 1e7",
        "--num-envs 1e7",
        "--num-envs 1e5 --vectorization-mode sync",
        "--num-envs 2000 --vectorization-mode async",
        "--num-steps 1e9",
        "--eval-episodes 1e9",
        "--num-threads 1e6",
    ],
)
def test_a_control_run(refusal, flags):
    said = refusal(f"train CartPole-v1 {flags}")
    assert flags.split()[0] in said
    assert "--env-kwargs" not in said
    assert not os.listdir()


@pytest.mark.parametrize(
    "flags",
    [
        "--lora-rank 1e9",
        "--num-envs 1e7",
        "--max-new-tokens 1e9",
        "--max-prompt-tokens 1e9",
    ],
)
def test_a_text_run(refusal, train_text, flags):
    assert flags.split()[0] in refusal(f"{train_text} --reward helpers:share_of_a {flags}")


@pytest.mark.parametrize("name", ["big.txt", "big.csv", "big.jsonl", "big.parquet", "big.toml"])
def test_a_huge_file(refusal, train_text, name):
    with open(name, "wb") as file:
        file.truncate(2**31)
    flag = "--config" if name.endswith("toml") else "--prompts"
    said = refusal(f"{train_text} --reward helpers:share_of_a {flag} {name}")
    assert f"{name} has 2,147,483,648 bytes" in said


def test_the_docs_state_every_limit():
    page = (Path(__file__).parents[1] / "docs/settings.md").read_text("utf-8")
    stated = [x for x in vars(limits).values() if isinstance(x, limits.Limit)]
    assert len(stated) > 10
    assert [x for x in stated if f"| {x.most:,} {x.unit} |" not in page] == []
