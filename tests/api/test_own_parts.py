"""An env, an agent, a loss and an estimator of one's own keep the commands."""

import json
import runpy
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch

import ppo_gym
from helpers import Countdown, weights_of
from ppo_gym import InputError
from ppo_gym.agents import MLPAgent

PARTS = """
import gymnasium as gym, numpy as np, torch
from torch import nn
from ppo_gym.agents import MLPAgent
from ppo_gym.algorithm import clipped_loss, needs, rloo

class Hidden(gym.ObservationWrapper):
    def __init__(self, env):
        super().__init__(env)
        half = gym.spaces.Box(-9, 9, (2,))
        self.observation_space = gym.spaces.Dict(seen=half, secret=half)

    def observation(self, obs):
        return {"seen": obs[2:], "secret": obs[:2]}

def hidden_pole():
    return Hidden(gym.make("CartPole-v1"))

def poles(num_envs):
    return gym.wrappers.vector.ClipReward(gym.make_vec("CartPole-v1", num_envs), 0, 1)

class Own(nn.Module):
    defaults = {"vf_coef": 0.25}

    def __init__(self, observation_space, action_space, width=8):
        super().__init__()
        self.actor = nn.Sequential(nn.Linear(2, width), nn.Tanh(), nn.Linear(width, 2))
        self.critic = nn.Linear(2, 1)

    def policy(self, obs):
        return torch.distributions.Categorical(logits=self.actor(obs["seen"]))

    def act(self, obs, env_ids, cache, deterministic):
        policy = self.policy(obs)
        actions = policy.mode if deterministic else policy.sample()
        return actions, policy.log_prob(actions)

    def evaluate(self, batch, actions):
        policy = self.policy(batch)
        return policy.log_prob(actions), policy.entropy(), self.value(batch)

    def value(self, batch):
        return self.critic(batch["secret"]).squeeze(-1)

class Narrow(MLPAgent):
    def __init__(self, observation_space, action_space, **settings):
        super().__init__(observation_space, action_space, hidden_sizes=(8,), **settings)

def halved(batch):
    return clipped_loss(batch) / 2

@needs(groups=True)
def signs(rollout):
    return rloo(rollout).sign()

class Tired(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("left", torch.ones(()))

    def forward(self, rollout):
        return self.left.mul_(0.5) * rollout.actions
"""
QUICK = {"num_envs": 4, "num_steps": 16, "num_iterations": 2, "eval_episodes": 2, "quiet": True}
POLE = "parts.py:hidden_pole"


@pytest.fixture(autouse=True)
def parts(_work_in_an_empty_folder):
    Path("parts.py").write_text(PARTS, "utf-8")
    return runpy.run_path("parts.py")


@pytest.mark.parametrize(
    "own",
    [
        {"agent": "parts.py:Own", "agent_kwargs": {"width": 5}, "bonus": "parts.py:Tired"},
        {"agent": "parts.py:Narrow", "norm_obs": True, "critic_keys": "secret", "recurrent": "gru"},
        {"policy_loss": "parts.py:halved", "advantage": "parts.py:signs", "num_steps": None},
        {"env_id": "parts.py:poles", "optimizer": "torch.optim:RMSprop"},
    ],
    ids=lambda own: next(iter(own.values())),
)
def test_named_parts_resume_exactly_evaluate_and_compare_behind_trust(own, cli, refusal):
    settings = {"env_id": POLE, **QUICK, "lr_schedule": "constant"} | own
    unbroken = ppo_gym.make(**settings | {"num_iterations": 3}, run_dir="runs/a")
    result = unbroken.train()
    ppo_gym.make(**settings, run_dir="b").train()
    assert "--trust-code" in refusal("resume b --num-iterations 3")
    cli("resume b --num-iterations 3 --trust-code")
    resumed = ppo_gym.load("b", trust_code=True).agent
    assert torch.equal(weights_of(resumed), weights_of(unbroken.agent))
    assert ppo_gym.evaluate("b", trust_code=True).mean_return == result.after.mean_return
    ppo_gym.make(**settings | {"num_iterations": 3}, seed=2, run_dir="runs/c").train()
    assert [row["runs"] for row in ppo_gym.compare("runs").rows] == [2]


def test_a_run_s_agent_is_not_imported_without_trust(cli, refusal):
    cli(f"train {POLE} --agent parts.py:Own --num-iterations 1 --eval-episodes 1 --run-dir run")
    assert ppo_gym.make(POLE, agent="parts.py:Own", preset="none").config.vf_coef == 0.25
    config = json.loads(Path("run/config.json").read_bytes())
    config["spec"]["own"]["trust_code"] = True
    Path("run/config.json").write_text(json.dumps(config), "utf-8")
    Path("parts.py").write_text("raise SystemExit('it ran')", "utf-8")
    for command in ("eval run", "export run a.pt2", "resume run", "chat run"):
        assert "it ran" not in refusal(command)
    with pytest.raises(InputError, match="trust_code=True"):
        ppo_gym.load("run")


@pytest.mark.parametrize(
    ("own", "suffix"),
    [
        ({"agent": "parts.py:Own"}, "onnx"),
        ({"agent": "parts.py:Narrow", "critic_keys": "secret", "norm_obs": True}, "pt2"),
    ],
)
def test_the_policy_and_its_export_do_without_what_only_the_critic_reads(own, suffix):
    ppo_gym.make(POLE, **QUICK, **own, run_dir="run", learning_rate=0.01).train()
    said = ppo_gym.export("run", f"policy.{suffix}", trust_code=True)
    assert "takes observation.seen (float32 [batch, 2]), and" in said
    seen = np.random.default_rng(0).normal(size=(50, 2)).astype(np.float32) * 3
    if suffix == "onnx":
        [actions] = onnxruntime.InferenceSession("policy.onnx").run(
            None, {"observation.seen": seen}
        )
    else:
        [actions] = torch.export.load("policy.pt2").module()(torch.tensor(seen))
    assert actions.tolist() == ppo_gym.load("run", trust_code=True).predict({"seen": seen}).tolist()
    assert len(set(actions.tolist())) == 2


def test_only_the_critic_depends_on_its_keys():
    ppo = ppo_gym.make(POLE, **QUICK, critic_keys="secret", norm_obs=True)
    list(ppo.iterate())
    obs, actions = {"seen": torch.ones(2, 2), "secret": torch.eye(2)}, torch.ones(2).long()
    log_prob, _, value = ppo.agent.evaluate(obs, actions)
    assert log_prob[0] == log_prob[1]
    assert value[0] != value[1]
    with pytest.raises(InputError, match="Name some keys of a Dict"):
        ppo_gym.make(POLE, critic_keys="secrets")


def test_a_script_s_own_factory_and_class_train_and_export(parts):
    runs = ppo_gym.make(
        parts["hidden_pole"], agent=parts["Own"], seed=[1, 2], run_dir="runs", **QUICK
    )
    runs.train()
    assert [row["runs"] for row in ppo_gym.compare("runs").rows] == [2]
    with pytest.raises(InputError, match="Give its class again"):
        ppo_gym.export("runs/seed1", "a.pt2")
    assert "Exported" in ppo_gym.export("runs/seed1", "a.pt2", agent=parts["Own"])
    result = ppo_gym.make(lambda: Countdown(3), **QUICK).train()
    assert result.after.mean_return == 3
    with pytest.raises(InputError, match="built in a script"):
        ppo_gym.evaluate(result.run_dir)


def test_each_seed_starts_from_a_part_as_it_was_given(parts):
    ppo_gym.make("CartPole-v1", bonus=(tired := parts["Tired"]()), seed=[1, 2], **QUICK).train()
    ppo_gym.make("CartPole-v1", bonus=lambda x: tired(x), seed=[1, 2], **QUICK).train()
    assert tired.left == 1


def test_a_subclass_of_the_language_agent_keeps_the_commands(train_text, cli):
    code = "from ppo_gym.agents import LanguageAgent\nclass Mine(LanguageAgent): ...\n"
    Path("mine.py").write_text(
        code + "def score(completions): return list(map(len, completions))", "utf-8"
    )
    cli(f"{train_text} --reward mine.py:score --agent mine.py:Mine --lora-rank 2 --temperature 0.8")
    cli("resume run --num-iterations 3 --trust-code")
    assert "trained" in cli("eval run --trust-code")
    cli("export run out --trust-code")
    assert json.loads(Path("out/generation_config.json").read_bytes())["temperature"] == 0.8
    assert type(ppo_gym.load("run", trust_code=True).agent).__name__ == "Mine"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"agent": "parts.py:Own", "hidden_sizes": 4}, "Own takes no hidden_sizes"),
        ({"agent": "parts.py:Own", "agent_kwargs": {"depth": 1}}, "Cannot make the agent Own"),
        ({"agent": "parts.py:Owl"}, 'no function or class "Owl"'),
        ({"agent": "Own"}, "takes file.py:Name"),
        ({"agent_kwargs": {"width": 1}}, "for a class that agent names"),
        ({"env_id": Countdown()}, "lambda: MyEnv"),
        ({"env_id": lambda: gym.make_vec("CartPole-v1")}, "take num_envs"),
    ],
)
def test_a_part_that_will_not_do_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        ppo_gym.make(**{"env_id": POLE} | settings)


def test_a_run_records_the_versions_of_its_env_s_packages():
    ppo_gym.make("InvertedPendulum-v5", **QUICK, run_dir="run").train()
    assert "mujoco" in json.loads(Path("run/config.json").read_bytes())["versions"]


def test_a_class_keeps_its_own_arguments_and_follows_the_run_s_seed():
    class Passing(MLPAgent): ...

    own = partial(Passing, log_std_init=-2)
    ppo = ppo_gym.make("Pendulum-v1", agent=own, **QUICK | {"eval_episodes": 0}, run_dir="run")
    ppo.train()
    assert (ppo.agent.settings.log_std_init, ppo.agent.settings.norm_obs) == (-2, True)
    assert ppo_gym.load("run", agent=own).agent.settings == ppo.agent.settings
    bare = [ppo_gym.make(POLE, agent=lambda *x: MLPAgent(*x), seed=seed).agent for seed in (2, 3)]
    assert not torch.equal(*map(weights_of, bare))
