import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import gymnasium as gym
import pytest

from helpers import Countdown, KnownValues, make_ppo, vector

TRAIN = "train CartPole-v1 --num-envs 4 --num-iterations 12 --eval-episodes 2 --checkpoint-every 1"


def last_weights(run_dir):
    return max(Path(run_dir).glob("checkpoints/0*/agent.safetensors")).read_bytes()


def test_a_killed_run_ends_as_an_unbroken_one(cli, refusal):
    cli(f"{TRAIN} --run-dir unbroken")
    command = [sys.executable, "-m", "ppo_gym", *TRAIN.split(), "--run-dir", "run"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        while not any(Path("run").glob("checkpoints/0*")):
            assert process.poll() is None
            time.sleep(0.002)
        process.send_signal(signal.SIGSTOP)
        message = refusal("resume run")
        process.kill()
    assert "Another process" in message
    assert "Resuming from run/checkpoints/0" in cli("resume run")
    assert last_weights("run") == last_weights("unbroken")
    assert "already spent" in cli("resume run")


def test_a_run_that_was_killed_before_its_first_checkpoint_starts_again(cli):
    cli(f"{TRAIN} --run-dir run")
    expected = last_weights("run")
    shutil.rmtree("run/checkpoints")
    Path("run/.unsaved").touch()
    cli("resume run")
    assert last_weights("run") == expected
    assert len(list(Path("run").glob("events*"))) == 1


def test_a_text_run_is_extended_from_anywhere_with_trust(cli, refusal, train_text, monkeypatch):
    Path("mine.py").write_text(
        "def size(completions):\n    return [len(x) for x in completions]", "utf-8"
    )
    train = f"{train_text} --reward mine.py:size --no-anneal-lr --lora-rank 2"
    cli(train), cli(f"{train} --num-iterations 4 --run-dir unbroken")
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    assert "mine.py" in refusal("resume ../run --num-iterations 4")
    cli("resume ../run --num-iterations 4 --trust-code")
    assert last_weights("../run") == last_weights("../unbroken")


def test_a_budget_in_steps_replaces_one_in_iterations(cli):
    cli(f"{TRAIN} --num-iterations 1 --run-dir run")
    assert "(3 iterations)" in cli("resume run --total-timesteps 300")


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (lambda envs: {"envs": vector(Countdown(3))}, "envs"),
        (lambda envs: {"envs": envs, "agent": KnownValues()}, "agent"),
        (
            lambda envs: {"envs": envs, "extend": {"policy_loss": lambda x: x.log_prob}},
            "policy_loss",
        ),
        (lambda envs: {"envs": envs, "eval_envs": vector(Countdown(3))}, "eval_envs"),
    ],
)
def test_what_a_script_built_is_resumed_in_the_script(refusal, monkeypatch, make, named):
    spec = gym.envs.registration.EnvSpec("Count-v0", "helpers:Countdown")
    monkeypatch.setitem(gym.registry, "Count-v0", spec)
    make_ppo(**make(gym.make_vec("Count-v0", 2)), num_steps=4, run_dir="run").train()
    message = refusal("resume run")
    assert f"The {named} of run" in message
    assert "resume=True" in message


def test_a_resume_that_trains_nothing_keeps_the_budget(cli):
    cli(f"{TRAIN} --num-iterations 2 --run-dir run")
    recorded = Path("run/config.json").read_bytes()
    assert "already spent" in cli("resume run --total-timesteps 10")
    assert Path("run/config.json").read_bytes() == recorded


def test_a_folder_of_seeds_is_resumed_whole(cli):
    cli(f"{TRAIN} --num-iterations 1 --seed 1 2 --run-dir runs")
    assert cli("resume runs --num-iterations 2").count("(2 iterations)") == 2


def test_a_changed_reward_model_is_refused(cli, refusal, train_text, save_classifier):
    shutil.copytree(save_classifier(), "judge")
    cli(f"{train_text} --reward judge")
    shutil.copytree(save_classifier(initializer_range=0.1), "judge", dirs_exist_ok=True)
    assert "reward model has changed" in refusal("eval run")
    assert "reward model has changed" in refusal("resume run --num-iterations 3")


def test_extending_a_stage_keeps_its_earlier_model_and_stops_what_was_built_on_it(
    cli, refusal, model_dir
):
    Path("rows.txt").write_text("abc\ncab\nbca", "utf-8")
    cli(f"sft --model {model_dir} --data rows.txt --out first")
    cli("sft --model first --data rows.txt --out second --train-blocks 1")
    weights = Path("first/model.safetensors").read_bytes()
    cli("resume first --epochs 3")
    assert Path("first/model.safetensors").read_bytes() != weights
    assert Path("first/run/model-at-step-1/model.safetensors").read_bytes() == weights
    assert "started from has changed" in refusal("resume second")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.slow
def test_a_signal_that_reaches_async_workers_too_still_saves(number):
    train = f"{TRAIN} --num-iterations 9999 --vectorization-mode async --run-dir run"
    command = [sys.executable, "-m", "ppo_gym", *train.split()]
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, start_new_session=True
    ) as run:
        while not any(Path("run").glob("checkpoints/0*")):
            assert run.poll() is None
            time.sleep(0.01)
        os.killpg(run.pid, number)
        try:
            errors = run.communicate(timeout=30)[1]
        except subprocess.TimeoutExpired:
            os.killpg(run.pid, signal.SIGKILL)
            raise
    assert run.returncode == 130
    assert "interrupted. The run is saved up to iteration" in errors
    assert "Traceback" not in errors
