"""Two real processes, over gloo on this machine's loopback."""

import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from ppo_gym.cli.main import main

HERE = Path(__file__).parent
SCENARIOS = str(HERE / "scenarios.py")
ENV = os.environ | {
    "PYTHONPATH": os.pathsep.join([str(HERE.parent), os.environ.get("PYTHONPATH", "")]),
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def torchrun(*args, cwd=None):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    command += ["--master-addr", "127.0.0.1", "--master-port", free_port(), *args]
    done = subprocess.run(command, env=ENV, cwd=cwd, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout


def unsupervised(*args, folders=(".", ".")):
    """As on two hosts, where no torchrun stops one rank when the other dies."""
    world = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    pipes = {"stderr": subprocess.PIPE, "text": True}
    both = [
        subprocess.Popen([sys.executable, *args], env=ENV | world | {"RANK": x}, cwd=cwd, **pipes)
        for x, cwd in zip("01", folders, strict=True)
    ]
    try:
        return [(process.communicate(timeout=300)[1], process.returncode) for process in both]
    finally:
        for process in both:
            process.kill()


def checkpoints(run_dir):
    return sorted(Path(run_dir).glob("checkpoints/0*"))


def on_one_and_two_ranks(scenario, folder):
    subprocess.run([sys.executable, SCENARIOS, scenario], env=ENV, cwd=folder, check=True)
    torchrun(SCENARIOS, scenario, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def one_and_two(tmp_path_factory, model_dir):
    shutil.copytree(model_dir, (folder := tmp_path_factory.mktemp("stages")) / "model")
    return on_one_and_two_ranks("stages", folder)


@pytest.fixture(scope="module")
def gradients(tmp_path_factory):
    folder = on_one_and_two_ranks("gradients", tmp_path_factory.mktemp("gradients"))
    return [torch.load(folder / f"gradients{size}.pt") for size in (1, 2)]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    torchrun(SCENARIOS, "training", cwd=(folder := tmp_path_factory.mktemp("training")))
    return folder


@pytest.fixture(scope="module")
def learned(trained):
    return trained, json.loads((trained / "learning.json").read_text("utf-8"))


@pytest.mark.parametrize("shard", [False, True])
@pytest.mark.parametrize("name", ["plain", "by-episode", "lora", "warm-up", "by-steps", "three"])
def test_two_ranks_give_the_gradient_of_one_process(gradients, name, shard):
    one, two = (results[name, shard] for results in gradients)
    assert len(set(one["lengths"])) > 1
    assert two["steps"][0] != two["steps"][1]
    assert max(x.abs().max() for x in one["gradient"].values()) > 1e-3
    torch.testing.assert_close(two["gradient"], one["gradient"], atol=1e-5, rtol=0)
    torch.testing.assert_close(two["weights"], one["weights"], atol=1e-4, rtol=0)
    assert two["metrics"] == pytest.approx(one["metrics"], abs=1e-4)


@pytest.mark.parametrize("shard", [False, True])
@pytest.mark.parametrize("stage", ["sft", "reward_model", "dpo"])
@pytest.mark.slow
def test_a_stage_on_two_ranks_gives_the_model_of_one_process(one_and_two, stage, shard):
    folders = one_and_two / f"{stage}-1-False", one_and_two / f"{stage}-2-{shard}"
    one, two = (load_file(x / "model.safetensors") for x in folders)
    start, name = (
        load_file(one_and_two / "model/model.safetensors"),
        "transformer.h.0.mlp.c_fc.weight",
    )
    assert (one[name] - start[name]).abs().max() > 2e-4
    torch.testing.assert_close(two[name], one[name], atol=2e-5, rtol=0)
    one, two = (json.loads((x / "held_out.json").read_text("utf-8")) for x in folders)
    assert two == pytest.approx(one, abs=1e-3)


@pytest.mark.parametrize(
    ("task", "episodes", "shard"),
    [("cartpole", 7, False), ("cartpole", 7, True), ("text", 20, True)],
)
@pytest.mark.slow
def test_two_ranks_learn_and_resume_exactly(learned, task, episodes, shard):
    folder, name = learned[0], f"{task}-{shard}"
    result = learned[1][name]
    assert result["returns"][1] > 2 * result["returns"][0]
    assert result["episodes"] == episodes
    assert result["sums"][0] == result["sums"][1]
    assert result["share"] == pytest.approx(0.5 if shard else 1, abs=0.02)
    unbroken, resumed = (checkpoints(folder / x)[-1] for x in (name, f"{name}-resumed"))
    for file in ("agent.safetensors", "optimizer.safetensors"):
        assert (resumed / file).read_bytes() == (unbroken / file).read_bytes()
    assert len(list((folder / name).glob("events*"))) == 1


@pytest.mark.slow
def test_a_model_for_sharding_is_never_whole_in_fp32_and_trains_alike(trained):
    results = json.loads((trained / "narrow.json").read_text("utf-8"))
    whole, split = results["fp32-False"], results["fp32-True"]
    assert (whole["loaded"], split["loaded"]) == (["torch.float32"], ["torch.bfloat16"])
    assert whole["checksums"] == split["checksums"]
    assert split["is_packed"]
    assert (results["bf16-False"]["keeps_a_block"], results["bf16-True"]["keeps_a_block"]) == (
        True,
        False,
    )
    for file in ("agent.safetensors", "optimizer.safetensors"):
        saved = (
            load_file(checkpoints(trained / f"narrow-fp32-{x}")[-1] / file) for x in (False, True)
        )
        torch.testing.assert_close(*saved, atol=1e-5, rtol=0)


@pytest.mark.parametrize("name", ["copy", "all", "adapter"])
@pytest.mark.slow
def test_ranks_sample_ahead_and_make_no_pass_for_each_token(trained, name):
    gaps, passes = json.loads((trained / "ahead.json").read_text("utf-8"))[name]
    assert gaps[0] < 1e-5 < gaps[1] < 1
    assert 0 < passes < 40
    assert not list(trained.glob(".ppo-gym-*"))


@pytest.mark.parametrize("staleness", [0, 1])
@pytest.mark.slow
def test_with_a_server_an_error_on_one_shard_saves_and_stops_all(trained, staleness):
    assert [int(x.name) for x in checkpoints(trained / f"failed-{staleness}")] == [2]


@pytest.mark.slow
def test_a_loss_s_own_metrics_are_joined_by_name(learned):
    assert [learned[1]["metrics"][f"losses/{name}"] for name in ("a", "b", "own")] == [1, 100, 7]


@pytest.mark.slow
def test_a_callback_of_one_rank_that_raises_saves_and_stops_all(learned):
    assert learned[1]["callbacks"] == ["RankError", "ZeroDivisionError"]
    assert checkpoints(learned[0] / "callbacks")[-1].name.endswith("03")


@pytest.mark.slow
def test_when_a_rank_dies_the_other_exits_and_any_number_resumes(capsys):
    (_, survivor), (_, killed) = unsupervised(SCENARIOS, "kill")
    assert (survivor, killed) == (1, -9)
    assert checkpoints("run")[-1].name.endswith("02")
    main(["resume", "run"])
    assert "number of ranks has changed" in capsys.readouterr().err
    printed = torchrun("-m", "ppo_gym", "resume", "run", "--num-iterations", "7")
    assert printed.count("(7 iterations)") == 1


@pytest.mark.slow
def test_a_signal_to_one_rank_saves_and_stops_all():
    for errors, code in unsupervised(SCENARIOS, "terminate"):
        assert code != 0
        assert "saved up to iteration 4" in errors
    assert checkpoints("run")[-1].name.endswith("04")


@pytest.mark.slow
def test_a_host_that_cannot_see_the_run_does_not_leave_the_other_waiting(cli):
    cli("train CartPole-v1 --num-iterations 1 --eval-episodes 1 --run-dir run")
    Path("other").mkdir()
    command = ["-m", "ppo_gym", "resume", "run", "--num-iterations", "2"]
    (first, code), (second, _) = unsupervised(*command, folders=(".", "other"))
    assert code == 1
    assert "lost touch" in first
    assert "run is not a run" in second
