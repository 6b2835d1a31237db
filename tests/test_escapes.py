"""Users' text stays text, wherever it is written."""

import csv
import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import ppo_gym
from helpers import make_ppo, text_envs, tiny_agent
from ppo_gym import InputError
from ppo_gym.escapes import for_json_line, for_terminal

ANSI = "\x1b]0;title\x07\x9b2J"


@given(st.text())
def test_nothing_commands_a_terminal_or_breaks_a_line_of_json(text):
    assert not {c for c in for_terminal(text) if c < " " or "\x7f" <= c <= "\x9f"} - {"\n"}
    [line] = for_json_line({"text": text}).splitlines()
    assert json.loads(line) == {"text": text}


def test_a_reward_s_error_is_escaped():
    def reward(completions):
        raise ValueError(ANSI)

    with pytest.raises(InputError) as caught:
        make_ppo(text_envs(reward=reward), tiny_agent()).train()
    assert r"\x1b]0;title\x07\x9b2J" in str(caught.value)


def test_a_config_s_text_is_escaped_in_tables_and_in_csv(cli):
    for seed, value in enumerate([ANSI, "=1+1"]):
        cli(f"train CartPole-v1 --num-iterations 1 --eval-episodes 1 --run-dir runs/{seed}")
        path = Path(f"runs/{seed}/config.json")
        config = json.loads(path.read_text("utf-8"))
        config["spec"]["env"]["env_kwargs"] = {f"@SUM({ANSI})": value}
        path.write_text(json.dumps(config), "utf-8")
    assert str(ppo_gym.compare("runs", csv="table.csv")).replace("\n", "").isprintable()
    header, _, row = csv.reader(Path("table.csv").read_text("utf-8").splitlines())
    assert (header[0][:5], row[0]) == ("'@SUM", "'=1+1")


def test_episodes_are_strict_json():
    def reward(completions, log_metric):
        log_metric("odd", float("nan"))
        return [0.0] * len(completions)

    make_ppo(text_envs(reward=reward), tiny_agent(), run_dir="run").train()
    lines = Path("run/episodes.jsonl").read_text("utf-8").splitlines()
    assert {json.loads(x, parse_constant=pytest.fail)["logged/odd"] for x in lines} == {None}
