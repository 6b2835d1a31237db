import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import gymnasium as gym
import pytest
import torch

import ppo_gym
from ppo_gym import InputError

QUICK = {"num_envs": 2, "num_iterations": 2, "eval_episodes": 2}


@pytest.mark.slow
def test_seeds_side_by_side_share_the_cores_and_equal_those_in_turn(monkeypatch, capsys):
    def note(report):
        Path(f"process-{os.getpid()}").write_text(os.environ["OMP_NUM_THREADS"], "utf-8")

    spec = gym.envs.registration.EnvSpec("Mine-v0", "gymnasium.envs.classic_control:CartPoleEnv")
    monkeypatch.setitem(gym.registry, "Mine-v0", spec)
    in_turn = ppo_gym.make("Mine-v0", seed=[1, 2, 3], run_dir="a", **QUICK).train()
    capsys.readouterr()
    monkeypatch.setattr(torch, "get_num_threads", lambda: 5)
    runs = ppo_gym.make("Mine-v0", seed=range(1, 4), jobs=2, run_dir="b", **QUICK)
    together = runs.train(callbacks=[note])

    assert [file.read_text("utf-8") for file in Path().glob("process-*")] == ["2"] * 3
    assert capsys.readouterr().out.count("Trained for") == 3
    assert [result.run_dir for result in together] == [Path(f"b/seed{i}") for i in (1, 2, 3)]
    for results in zip(in_turn, together, strict=True):
        files = [result.run_dir / "checkpoints/00000002/agent.safetensors" for result in results]
        assert files[0].read_bytes() == files[1].read_bytes()


def test_a_job_s_error_is_the_caller_s():
    with pytest.raises(InputError, match=r"(?s)is for text tasks.*Not begun: seed 3"):
        ppo_gym.make("CartPole-v1", seed=[1, 2, 3], jobs=2, lora_rank=2).train()


@pytest.mark.slow
def test_ctrl_c_saves_every_job():
    train = "train CartPole-v1 --seed 1 2 --jobs 2 --num-iterations 9999 --checkpoint-every 1"
    command = [sys.executable, "-m", "ppo_gym", *train.split(), "--run-dir", "runs"]
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, start_new_session=True
    ) as run:
        while not all(any(Path(f"runs/seed{i}").glob("checkpoints/0*")) for i in (1, 2)):
            assert run.poll() is None
            time.sleep(0.05)
        os.killpg(run.pid, signal.SIGINT)
        errors = run.communicate(timeout=60)[1]
    assert run.returncode == 130
    assert errors.count("The run is saved up to iteration") == 2
    assert "Traceback" not in errors
