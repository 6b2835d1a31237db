"""Devices other than the CPU. The CUDA tests skip where there is none."""

import os
import subprocess
import sys
import warnings
from pathlib import Path

import gymnasium as gym
import pytest
import torch

import ppo_gym
from helpers import Countdown, KnownValues, make_ppo, mlp_for, text_envs, tiny_agent, vector
from ppo_gym import InputError
from ppo_gym.distributed import ranks
from ppo_gym.distributed.devices import choose_device, cuda_kernels

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.mark.parametrize(
    ("cuda", "mps", "local_rank", "expected"),
    [
        (True, True, None, "cuda"),
        (False, True, None, "mps"),
        (False, False, None, "cpu"),
        (True, False, "1", "cuda:1"),
        (False, True, "1", "cpu"),
    ],
)
def test_auto_takes_cuda_then_mps_then_the_cpu(cuda, mps, local_rank, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: cuda)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: mps)
    monkeypatch.setattr("ppo_gym.distributed.devices.check_device", lambda name: None)
    if local_rank:
        monkeypatch.setenv("LOCAL_RANK", local_rank)
    assert choose_device("auto") == torch.device(expected)


def test_auto_keeps_a_small_mlp_on_the_cpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    ppo = make_ppo(vector(Countdown(3)), device="auto")
    assert all(weight.is_cpu for weight in ppo.agent.parameters())
    assert not mlp_for(ppo.envs, hidden_sizes=(1024, 1024)).prefers_cpu


def test_training_on_a_simulated_device():
    folder = Path(__file__).parent / "devices"
    command = [sys.executable, "-m", "pytest", "-q", "-p", "simulated", folder / "on_simulated.py"]
    path = os.pathsep.join([str(folder), os.environ.get("PYTHONPATH", "")])
    done = subprocess.run(
        command, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout


def test_running_out_of_memory_names_the_settings_that_lower_it():
    class Greedy(KnownValues):
        def evaluate(self, batch, actions):
            return torch.empty(2**60, dtype=torch.uint8)

    with pytest.raises(InputError, match=r"Out of memory.*--micro-batch-size"):
        make_ppo(vector(Countdown(3)), Greedy(), num_steps=4).train()


def test_a_language_agent_adds_its_own_advice(monkeypatch):
    def run_out(*_):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")

    agent = tiny_agent()
    monkeypatch.setattr(agent, "act", run_out)
    with pytest.raises(InputError, match=r"2.00 GiB.*--lora-rank.*--shard"):
        next(make_ppo(text_envs(), agent).iterate())


def test_a_reward_device_that_cannot_be_used_is_refused_at_once(save_classifier):
    with pytest.raises(InputError, match='"cuda:99" cannot be used'):
        text_envs(reward=save_classifier(), reward_device="cuda:99")


@needs_cuda
def test_cartpole_learns_on_cuda_and_loads_on_the_cpu():
    envs, eval_envs = (gym.make_vec("CartPole-v1", 16) for _ in range(2))
    settings = {"num_iterations": 10, "learning_rate": 3e-3, "norm_reward": True, "kl_coef": 1e-3}
    result = make_ppo(envs, eval_envs=eval_envs, device="cuda", **settings).train()
    assert result.after.mean_return > 2 * result.before.mean_return
    assert ppo_gym.load(result.run_dir).predict(envs.reset()[0][0]) in (0, 1)


@needs_cuda
@pytest.mark.parametrize(
    "settings", [{}, {"critic": "separate"}, {"lora_rank": 2}, {"precision": "bf16"}], ids=str
)
def test_text_learns_and_resumes_on_cuda(settings):
    for iterations in (5, 10):
        envs = text_envs(16, eval_prompts=2)
        usual = {"learning_rate": 1e-2, "anneal_lr": False, "device": "cuda", "run_dir": "run"}
        ppo = make_ppo(
            envs,
            tiny_agent(**settings),
            eval_envs=envs.held_out(),
            num_iterations=iterations,
            **usual,
        )
        result = ppo.train(resume=True)
    assert result.after.mean_return > result.before.mean_return + 0.1


@needs_cuda
@pytest.mark.parametrize("reward_device", ["cpu", "cuda"])
def test_the_reward_model_has_a_device_of_its_own(reward_device, save_classifier):
    envs = text_envs(reward=save_classifier(), reward_device=reward_device)
    [report] = make_ppo(envs, tiny_agent(), device="cuda").iterate()
    assert report.metrics["losses/sampler_gap"] < 1e-3
    [reward] = envs.text_tasks[0].rewards.functions.values()
    assert reward._model.device.type == reward_device


@needs_cuda
@pytest.mark.parametrize("task", ["control", "text"])
def test_one_more_step_waits_for_the_device_once_more(task):
    def waits(steps):
        if task == "text":
            envs, agent = (
                text_envs(prompts=["ab"], max_new_tokens=steps, end_tokens=[]),
                tiny_agent(),
            )
            ppo = make_ppo(envs, agent, device="cuda")
        else:
            ppo = make_ppo(vector(Countdown(100)), num_steps=steps, device="cuda")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            with warnings.catch_warnings(record=True, action="always") as caught:
                next(ppo.iterate())
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return sum(
            "synchroniz" in str(x.message) and "transformers" not in x.filename for x in caught
        )

    assert 0 < waits(16) - waits(8) <= 8


@needs_cuda
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_group_s_attention_takes_neither_cudnn_nor_the_math_kernel(precision):
    shape = {"hidden_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
    agent = tiny_agent("llama", shape, critic="none", precision=precision)
    ppo = make_ppo(text_envs(), agent, advantage="grpo", device="cuda", num_iterations=2)
    reports = ppo.iterate()
    next(reports)  # with the checks, which run the model's own attention
    with torch.profiler.profile() as profile:
        next(reports)
    kernels = {x.key for x in profile.key_averages() if x.key.startswith("aten::_scaled_dot")}
    assert kernels
    assert not [name for name in kernels if "cudnn" in name or "math" in name]


@needs_cuda
def test_a_script_that_allows_tf32_keeps_the_fast_paths(monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")
    agent = tiny_agent("llama", {"hidden_size": 512, "intermediate_size": 2048}).cuda()
    assert agent._passes._support(agent._trunk).engine


@needs_cuda
def test_text_learns_on_cuda_while_a_copy_samples():
    settings = {"num_iterations": 12, "learning_rate": 1e-2, "max_staleness": 2, "device": "cuda"}
    first, *_, last = make_ppo(text_envs(16), tiny_agent(), **settings).iterate()
    assert last.metrics["charts/episodic_return"] > first.metrics["charts/episodic_return"] + 0.1


def test_the_settings_of_kernels_are_left_as_they_were_found():
    def settings():
        return torch.backends.cuda.matmul.fp32_precision, torch.backends.cuda.cudnn_sdp_enabled()

    before = settings()
    with cuda_kernels(tf32=True):
        assert settings() == ("tf32", False)
        assert torch.backends.cuda.matmul.allow_tf32
        assert torch.get_float32_matmul_precision() == "high"
    assert settings() == before


def test_a_gpu_job_after_a_cpu_job_gets_nccl_and_its_device(monkeypatch):
    backends, devices = [], []
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "set_device", devices.append)
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: True)
    monkeypatch.setattr(torch.distributed, "init_process_group", backends.append)
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: bool(backends))
    for name in ("cpu", "cuda:1"):
        ranks.join(torch.device(name))
    assert (backends, devices) == (["cpu:gloo,cuda:nccl"], [torch.device("cuda:1")])


@pytest.mark.skipif(not Path("/proc/self/statm").exists(), reason="reads Linux's account")
def test_a_freed_chunk_of_logits_goes_back_to_the_system():
    script = """
import torch
from ppo_gym.distributed.devices import keep_freed_memory

def resident():
    return int(open("/proc/self/statm").read().split()[1])

keep_freed_memory()
before, logits = resident(), torch.ones(2**25)
held = resident() - before
del logits
print((resident() - before) / held)
"""
    assert float(subprocess.check_output([sys.executable, "-c", script])) < 0.5
