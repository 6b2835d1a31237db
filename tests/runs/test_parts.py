"""A script's seeds are pooled, and the arms of its ablations are not."""

import json
import threading
from argparse import Namespace
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import SyncVectorEnv
from gymnasium.wrappers import TimeLimit, TransformReward
from torch import nn

import ppo_gym
from helpers import make_ppo, text_envs, tiny_agent
from ppo_gym import PPO, PPOConfig
from ppo_gym.agents import MLPAgent
from ppo_gym.algorithm.advantages import gae
from ppo_gym.algorithm.losses import clipped_loss
from ppo_gym.runs.script_parts import describe_parts

OPTIONS = Namespace(weight=0.0, seed=0, run_name="")


class Noisy(MLPAgent):
    def __init__(self, envs, noise, seed=1):
        super().__init__(envs.single_observation_space, envs.single_action_space, seed=seed)
        self.noise, self.rng, self.lock = noise, np.random.default_rng(seed), threading.Lock()
        self.offset = nn.Parameter(torch.randn(1))

    def act(self, *arguments):
        self.noise *= 0.9
        return super().act(*arguments)


class Windy(gym.Env):
    observation_space, action_space = gym.spaces.Box(-9, 9, (1,)), gym.spaces.Discrete(2)

    def __init__(self, strength):
        self._set_up(strength)

    def _set_up(self, strength):
        self.wind = 2 * strength

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.position = self.np_random.random(1, np.float32)
        return self.position, {}

    def step(self, action):
        return self.position, self.wind * action, True, False, {}


def cart_pole():
    return gym.make_vec("CartPole-v1", 2)


def weighted(batch, weight):
    return weight * clipped_loss(batch)[0]


def by_option(rollout):
    return OPTIONS.weight * gae(rollout)[0]


def with_options(x, seed):
    vars(OPTIONS).update(weight=x, seed=seed, run_name=f"seed{seed}")
    return {"advantage": by_option}


def with_gravity(x, seed):
    envs = cart_pole()
    envs.unwrapped.gravity = x
    return {"envs": envs}


def with_used_env(x, seed):
    envs = SyncVectorEnv([partial(Windy, x)] * 2)
    envs.reset(seed=seed)
    return {"envs": envs}


def with_wrapper(x, seed):
    wrappers = [lambda env: TransformReward(env, lambda reward: x * reward)]
    return {"envs": gym.make_vec("CartPole-v1", 2, "sync", wrappers=wrappers)}


def with_start(x, seed):
    agent = Noisy(cart_pole(), 0, seed)
    nn.init.constant_(agent.offset, x)
    return {"agent": agent}


def with_layer(x, seed):
    agent = Noisy(cart_pole(), 0, seed)
    agent.extra = nn.Sequential(nn.Linear(2, 2), nn.ReLU() if x == 1 else nn.Tanh())
    return {"agent": agent}


def with_log(x, seed):
    log = [seed]
    return {"callbacks": [lambda report: log.append(x)]}


ARMS = {
    "attribute": lambda x, seed: {"agent": Noisy(cart_pole(), x, seed)},
    "text": lambda x, seed: {"agent": Noisy(cart_pole(), f"kind {x}", seed)},
    "array": lambda x, seed: {"agent": Noisy(cart_pole(), np.full(99, x), seed)},
    "partial": lambda x, seed: {"policy_loss": partial(weighted, weight=x)},
    "closure": lambda x, seed: {"policy_loss": lambda batch: weighted(batch, x)},
    "code": lambda x, seed: {"policy_loss": (lambda b: b + 1) if x == 1 else (lambda b: b - 1)},
    "limit": lambda x, seed: {"envs": SyncVectorEnv([lambda: TimeLimit(Windy(1), 5 * int(x))])},
    "reward": lambda x, seed: {
        "envs": text_envs(reward=lambda completions: [x] * len(completions))
    },
    "option": with_options,
    "gravity": with_gravity,
    "used env": with_used_env,
    "wrapper": with_wrapper,
    "start": with_start,
    "layer": with_layer,
    "callback": with_log,
}


@pytest.mark.parametrize("arm", ARMS)
def test_an_arm_changes_the_parts_and_a_seed_does_not(arm):
    one, same, other = (describe_parts(**ARMS[arm](*x)) for x in [(1.0, 1), (1.0, 2), (2.0, 1)])
    assert one == same != other


def script(run_dir, noise, seed, iterations=1):
    envs = cart_pole()
    config = PPOConfig(
        num_iterations=iterations, num_steps=32, seed=seed, run_dir=run_dir, lr_schedule="constant"
    )
    return PPO(envs, Noisy(envs, noise, seed), config)


def test_the_arms_of_an_ablation_have_a_row_each_that_names_the_difference():
    for seed, noise in enumerate([0.0, 0.5, 0.0, 0.5]):
        script(f"runs/{seed}", noise, seed).train()
    rows = ppo_gym.compare("runs").rows
    assert [(row["agent.noise"], row["runs"]) for row in rows] == [(0.0, 2), (0.5, 2)]


def test_a_resume_is_not_refused_and_is_a_repeat_only_with_the_same_parts():
    script("runs/1", 0.5, 1, iterations=2).train()
    for seed, noise in [(2, 0.5), (3, 0.1)]:
        script(f"runs/{seed}", 0.5, seed).train()
        script(f"runs/{seed}", noise, seed, iterations=2).train(resume=True)
    assert [row["runs"] for row in ppo_gym.compare("runs").rows] == [2, 1]


def test_a_script_s_stored_runs_that_recorded_no_parts_are_not_pooled_and_still_resume():
    for seed in (1, 2):
        script(f"runs/{seed}", 0.5, seed).train()
        path = Path(f"runs/{seed}/config.json")
        config = json.loads(path.read_bytes())
        del config["script_parts"]
        path.write_text(json.dumps(config), "utf-8")
        script(f"runs/{seed}", 0.5, seed, iterations=2).train(resume=True)
    assert [Path(row["folder"]).name for row in ppo_gym.compare("runs").rows] == ["1", "2"]


def test_runs_on_other_prompts_are_not_pooled():
    for seed, prompts in enumerate(["abcd", "abcd", "wxyz"]):
        envs = text_envs(prompts=list(prompts))
        make_ppo(envs, tiny_agent(), seed=seed, num_iterations=1, run_dir=f"runs/{seed}").train()
    assert [row["runs"] for row in ppo_gym.compare("runs").rows] == [2, 1]


def test_no_text_is_recorded_and_a_new_key_changes_nothing():
    def reward_with(api_key, rubric="a private rubric", headers=None):
        return lambda completions: (api_key, rubric, headers)

    one = describe_parts(reward=reward_with("sk-one", headers={"private": 1}))
    assert one == describe_parts(reward=reward_with("sk-two", headers={"private": 1}))
    assert "private" not in json.dumps(one)
