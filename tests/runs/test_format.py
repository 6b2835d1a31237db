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
from ppo_gym.runs.record import read_record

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
@pytest.mark.slow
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


@pytest.mark.parametrize("version", [1, 2])
def test_a_stage_resumes_in_its_moved_project(cli, version):
    shutil.copytree(FIXTURES.with_name(f"format-{version}") / "project", "project")
    assert "for 4 steps" in cli("resume project/tuned --epochs 2")
    assert (
        json.loads(Path("project/tuned/run/config.json").read_text("utf-8"))["format_version"] == 3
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


@pytest.mark.parametrize("name", EXPECTED_2)
def test_the_script_of_a_run_of_format_2_resumes_it(name, monkeypatch):
    shutil.copytree(RUNS_2, "runs")
    monkeypatch.chdir("runs")
    text = {"model": "base", "num_envs": 4, "precision": "fp32", "lora_rank": 1}
    task = text | {"prompts": "rows.jsonl", "reward": "pay.py:pay", "max_new_tokens": 3}
    env_id, settings = {
        "control": (
            "Pendulum-v1",
            {"num_envs": 2, "num_steps": 110, "hidden_sizes": 8, "kl_coef": 0.01, "adaptive_kl": 1}
            | {"env_kwargs": {"g": 3.7}, "wrap": "ppo_gym.envs:KeepEntries(0,1)"}
            | {"recurrent": "gru", "memory_size": 4, "log_std_init": 0, "scale_actions": False},
        ),
        "masked": ("Taxi-v4", {"num_envs": 2, "num_steps": 16, "hidden_sizes": 2}),
        "lora": ("ppo_gym/Text-v0", task | {"advantage": "grpo", "learning_rate": 0.01}),
        "tools": (
            "ppo_gym/Text-v0",
            task
            | {"tools": "tools.py:look", "recipe": "dapo", "top_p": 0.9, "learning_rate": 0.01},
        ),
        "game": ("Blackjack-v1", text | {"train_blocks": "all"}),
    }[name]
    ppo = ppo_gym.make(env_id, run_dir=name, num_iterations=3, eval_episodes=2, **settings)
    # The defaults of text have changed, which the script has to allow.
    assert ppo.train(resume=True, allow_changes="model" in settings).iterations == 3


def migrated(name, change=lambda config: None):
    config = json.loads((RUNS_2 / name / "config.json").read_bytes())
    change(config)
    Path("config.json").write_text(json.dumps(config), "utf-8")
    return read_record(Path()).spec


def test_a_released_adapter_keeps_peft_s_own_layers():
    assert migrated("lora").agent.lora_targets == "all-linear"


@pytest.mark.parametrize(
    ("suite", "task", "own"),
    [("ReasoningGym", "leg_counting", {}), ("GEM", "rg:leg_counting", {"size": 500, "seed": 42})],
)
def test_a_released_run_keeps_its_partial_credit_and_its_questions(suite, task, own):
    def play_the_suite(config):
        config["env"]["id"], config["env"]["settings"]["task"] = f"ppo_gym/{suite}-v0", task

    then = {"strict": False, "instruction": "", "held_out_share": 0} | own
    assert migrated("game", play_the_suite).env.env_kwargs == then


def test_a_released_run_keeps_its_adapted_kl_coef_unless_it_gets_a_new_one():
    coefs = []
    for name, changes in [("kept", {}), ("new", {"kl_coef": 0.5})]:
        shutil.copytree(RUNS_2 / "control", name)
        note = [lambda report: coefs.append(report.metrics["objective/kl_coef"])]
        ppo_gym.resume(name, num_iterations=3, callbacks=note, **changes)
    state = json.loads((RUNS_2 / "control/checkpoints/00000002/state.json").read_bytes())
    assert coefs == [state["ppo"]["kl_coef"], 0.5]
    assert coefs[0] != 0.01
