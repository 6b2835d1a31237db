"""Runs that a release wrote must open in every later one. Never change tests/fixtures/."""

import json
import shutil
from pathlib import Path

import pandas
import pytest
import torch
from transformers import AutoModelForCausalLM

import ppo_gym
from ppo_gym.cli.main import main

FIXTURES = Path(__file__).parents[1] / "fixtures/format-1"
EXPECTED = json.loads((FIXTURES / "expected.json").read_text())  # what the release itself gave


def test_a_control_run_acts_evaluates_compares_and_resumes(capsys):
    shutil.copytree(FIXTURES / "control", "run")
    policy, expected = ppo_gym.load("run"), EXPECTED["control"]
    assert policy.predict(expected["observation"]) == pytest.approx(expected["action"], abs=1e-5)
    value = policy.agent.value(torch.tensor([expected["observation"]]))
    assert value.item() == pytest.approx(expected["value"], abs=1e-5)
    main(["eval", "run", "--checkpoint", "best"])
    main(["compare", "run"])
    main(["resume", "run", "--num-iterations", "3"])
    printed = capsys.readouterr()
    assert "Resuming from run/checkpoints/00000002" in printed.out
    assert "(3 iterations)" in printed.out
    assert "warning" not in printed.err


@pytest.mark.pretrained
def test_a_text_run_exports_and_resumes(capsys):
    shutil.copytree(FIXTURES / "text", "run")
    main(["export", "run", "model"])
    expected, ids = EXPECTED["text"], torch.tensor([EXPECTED["text"]["ids"]])
    loss = AutoModelForCausalLM.from_pretrained("model")(ids, labels=ids).loss
    assert loss.item() == pytest.approx(expected["loss"], abs=1e-3)
    value = ppo_gym.load("run").agent.act(
        {"input_ids": ids, "attention_mask": torch.ones_like(ids)}, torch.arange(1), {}, True
    )[2]
    assert value.item() == pytest.approx(expected["value"], abs=1e-3)
    main(["resume", "run", "--num-iterations", "3"])
    assert "(3 iterations)" in capsys.readouterr().out
    episodes = pandas.read_json("run/episodes.jsonl", lines=True)
    assert set(episodes.query("split == 'train'").iteration) == {1, 2, 3}
