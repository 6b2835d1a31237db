"""Runs that a release wrote must open in every later one. Never change tests/fixtures/."""

import json
import shutil
from pathlib import Path

import pandas
import pytest
import torch
from transformers import AutoModelForCausalLM

import ppo_gym
from ppo_gym.agents import LanguageAgent, MLPAgent
from ppo_gym.algorithm.advantages import ESTIMATORS
from ppo_gym.algorithm.losses import clipped_loss
from ppo_gym.cli.main import main
from ppo_gym.runs.names import recorded_name

FIXTURES = Path(__file__).parents[1] / "fixtures/format-1"
EXPECTED = json.loads(
    (FIXTURES / "expected.json").read_text("utf-8")
)  # what the release itself gave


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


def test_classes_and_functions_keep_the_names_that_runs_record():
    for run, agent in [("control", MLPAgent), ("text", LanguageAgent)]:
        recorded = json.loads((FIXTURES / run / "config.json").read_text("utf-8"))
        assert recorded["agent"]["class"] == recorded_name(agent)
        assert recorded["policy_loss"] == recorded_name(clipped_loss)
    for name, estimator in ESTIMATORS.items():
        assert recorded_name(estimator) == f"ppo_gym.algorithm.advantages.{name}"


@pytest.mark.parametrize("version", [1, 2])
def test_a_stage_resumes_in_its_moved_project(cli, version):
    shutil.copytree(FIXTURES.with_name(f"format-{version}") / "project", "project")
    assert "for 4 steps" in cli("resume project/tuned --epochs 2")
    assert (
        json.loads(Path("project/tuned/run/config.json").read_text("utf-8"))["format_version"] == 2
    )


@pytest.mark.parametrize("version", [1, 2])
def test_a_chat_run_evaluates_exports_and_resumes_in_its_moved_project(cli, version):
    shutil.copytree(FIXTURES.with_name(f"format-{version}") / "project", "project")
    cli("eval project/run --trust-code")
    cli("export project/run model")
    assert "(2 iterations)" in cli("resume project/run --num-iterations 2 --trust-code")


def test_a_released_run_starts_a_new_one_and_is_resumed_with_changes():
    shutil.copytree(FIXTURES / "control", "run")
    env_id = json.loads(Path("run/config.json").read_text("utf-8"))["env"]["id"]
    child = ppo_gym.make(env_id, init_from="run").agent
    value = child.value(torch.tensor([EXPECTED["control"]["observation"]]))
    assert value.item() == pytest.approx(EXPECTED["control"]["value"], abs=1e-5)
    assert ppo_gym.resume("run", num_iterations=3, learning_rate=1e-5).iterations == 3


def test_a_released_stage_resumes_though_its_rows_give_other_tokens_today(cli):
    shutil.copytree(FIXTURES.with_name("format-2") / "project", "project")
    path = Path("project/tuned/run/config.json")
    config = json.loads(path.read_text("utf-8"))
    config["data"]["fingerprint"] += 1
    path.write_text(json.dumps(config), "utf-8")
    assert "for 4 steps" in cli("resume project/tuned --epochs 2")
    assert "for 6 steps" in cli("resume project/tuned --epochs 3")


RUNS_2 = FIXTURES.with_name("format-2") / "runs"
EXPECTED_2 = json.loads((RUNS_2 / "expected.json").read_text("utf-8"))  # by the release itself


@pytest.mark.parametrize("name", EXPECTED_2)
def test_a_run_of_format_2_acts_as_it_did_and_resumes_twice(name, capsys):
    shutil.copytree(RUNS_2, "runs")
    run, expected = f"runs/{name}", EXPECTED_2[name]
    if "logits" in expected:
        main(["export", run, "model"])
        logits = AutoModelForCausalLM.from_pretrained("model")(torch.tensor(expected["ids"])).logits
        assert logits[0, -1, :4].tolist() == pytest.approx(expected["logits"], abs=1e-4)
    else:
        evaluation = ppo_gym.evaluate(run, deterministic=True)
        assert evaluation.mean_return == pytest.approx(expected["mean_return"], rel=1e-3)
    for iterations in (3, 4):
        main(["resume", run, "--num-iterations", str(iterations), "--trust-code"])
        assert Path(run, f"checkpoints/0000000{iterations}").is_dir()
    assert "fresh episodes" not in capsys.readouterr().err
