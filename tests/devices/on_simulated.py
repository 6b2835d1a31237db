"""Runs in a process of its own, which `test_devices.py` starts."""

import gymnasium as gym
import pytest
import simulated
import torch

import ppo_gym
from control_envs import Tensors
from helpers import make_ppo, mlp_for, text_envs, tiny_agent, weights_of
from ppo_gym.rollout.observed import Observed
from ppo_gym.supervised import dpo, reward_model, sft


def test_the_device_refuses_what_real_ones_do():
    there = torch.ones(2, device="sim")
    for misuse in (there.numpy, there.double, lambda: there + torch.ones(2)):
        with pytest.raises((TypeError, RuntimeError)):
            misuse()


def test_control_trains_resumes_and_loads_on_the_cpu():
    for iterations in (1, 2):
        envs = gym.make_vec("CartPole-v1", 2)
        usual = {"num_steps": 8, "update_epochs": 1, "kl_coef": 0.01, "norm_reward": True}
        agent = mlp_for(envs, norm_obs=True)
        ppo = make_ppo(envs, agent, device="sim", num_iterations=iterations, run_dir="run", **usual)
        ppo.train(resume=True)
    assert isinstance(weights_of(agent), simulated.Simulated)
    assert torch.equal(weights_of(ppo_gym.load("run").agent), weights_of(agent).cpu())


@pytest.mark.parametrize(
    ("mode", "recurrent", "num_steps"),
    [
        ("NextStep", "gru", 7),
        ("SameStep", "gru", 7),
        ("Disabled", None, 7),
        ("NextStep", None, None),
    ],
)
def test_a_torch_env_gives_the_rollouts_that_it_gives_on_the_cpu(mode, recurrent, num_steps):
    def rollouts(device):
        envs = Tensors(3, device, mode)
        agent = mlp_for(envs, recurrent=recurrent, fast_paths=False)
        torch.nn.init.normal_(agent.actor.mlp[-1].weight, generator=torch.manual_seed(0))
        collector = make_ppo(
            envs, agent, device=device, num_steps=num_steps, episode_step_limit=6
        ).collector
        for _ in range(2):
            buffer = collector.collect(0, deterministic=True)
            observed = Observed(buffer, agent)
            yield from (buffer.rewards, buffer.ends, buffer.needs_bootstrap, buffer.log_probs)
            yield from (observed.observations, observed.actions, observed.next_observations)

    for there, here in zip(rollouts("sim"), rollouts("cpu"), strict=True):
        torch.testing.assert_close(there.cpu(), here)


@pytest.mark.parametrize("discrete", [False, True])
def test_a_torch_env_trains_with_no_copy_to_the_host_for_each_step(discrete):
    def waits(num_steps):
        envs = Tensors(4, "sim", discrete=discrete)
        bonus = {"bonus": lambda rollout: rollout.next_observations[..., 0]}
        agent = mlp_for(envs, norm_obs=True)
        ppo = make_ppo(
            envs, agent, device="auto", num_steps=num_steps, update_epochs=1, extend=bonus
        )
        simulated.waits.clear()
        [report] = ppo.iterate()
        assert isinstance(report.rollout.observations, simulated.Simulated)
        return len(simulated.waits)

    assert 0 < waits(6) == waits(18)


def test_a_torch_env_resumes_where_it_was(recwarn):
    for iterations in (1, 2):
        settings = {"num_steps": 7, "update_epochs": 1, "num_iterations": iterations}
        envs = Tensors(3, "sim", "NextStep")
        make_ppo(envs, device="auto", run_dir="run", **settings).train(resume=True)
    assert not [x for x in recwarn if x.category is ppo_gym.InputWarning]


@pytest.mark.parametrize(
    "settings",
    [{"top_k": 4}, {"kind": "llama", "lora_rank": 2}, {"train_blocks": 1, "frozen_dtype": "bf16"}],
    ids=str,
)
def test_text_trains_with_its_reward_model_beside_it(settings, save_classifier):
    envs, agent = text_envs(2, reward=save_classifier(), max_new_tokens=3), tiny_agent(**settings)
    [report] = make_ppo(envs, agent, device="sim").iterate()
    assert report.metrics["losses/sampler_gap"] < 1e-4
    assert all(weight.host.is_contiguous() for weight in agent.parameters())
    assert agent._passes._support(agent._trunk).engine
    assert envs.text_tasks[0].rewards.models[0]._model.device.type == "sim"


@pytest.mark.parametrize("stage", [sft, reward_model, dpo])
def test_a_stage_gives_what_it_gives_on_the_cpu(stage, model_dir):
    replies = {"completion": "a"} if stage is sft else {"chosen": "a", "rejected": "bc"}
    rows = [{"prompt": prompt, **replies} for prompt in ("d", "ef", "g")]
    options = {"eval_data": 1, "precision": "fp32", "quiet": True}
    here, there = (stage(model_dir, rows, x, device=x, **options) for x in ("cpu", "sim"))
    assert there.held_out == pytest.approx(here.held_out, abs=1e-4)
