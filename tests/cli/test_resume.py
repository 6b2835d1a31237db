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
    cli("resume run")
    assert last_weights("run") == expected
    assert len(list(Path("run").glob("events*"))) == 1


def test_a_text_run_is_extended_from_anywhere_with_trust(cli, refusal, train_text, monkeypatch):
    Path("mine.py").write_text("def size(completions):\n    return [len(x) for x in completions]")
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
