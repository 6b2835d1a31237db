"""What a run began with stays its own, and a run can be read while it trains."""

import json
import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

import ppo_gym
from helpers import Countdown, make_ppo, mlp_for, vector, weights_of
from ppo_gym import InputError
from ppo_gym.runs.checkpoints import WEIGHTS
from ppo_gym.runs.folder import RunFolder

QUICK = {"num_envs": 2, "num_steps": 8, "num_iterations": 2, "eval_episodes": 0, "quiet": True}
FIXTURE = Path(__file__).parents[1] / "fixtures/format-1/control"


def cartpole(run_dir, **settings):
    return ppo_gym.make("CartPole-v1", run_dir=run_dir, **QUICK | settings)


def start_of(run_dir):
    return weights_of(ppo_gym.load(run_dir, checkpoint="start").agent)


def test_a_start_outlives_its_parent():
    cartpole("parent").train()
    child = cartpole("child", init_from="parent")
    start = weights_of(child.agent)
    child.train()
    ppo_gym.resume("parent", num_iterations=9, checkpoint_every=1, keep_checkpoints=1)
    assert start_of("child").equal(start)
    shutil.rmtree("parent")
    cartpole("parent", seed=2).train()
    ppo_gym.resume("child", num_iterations=3)
    assert start_of("child").equal(start)


def test_a_start_has_the_weights_that_a_script_set():
    envs = gym.make_vec("CartPole-v1", 2)
    agent = mlp_for(envs)
    torch.nn.init.ones_(agent.actor.mlp[-1].bias)
    start = weights_of(agent)
    make_ppo(envs, agent, run_dir="run").train()
    assert start_of("run").equal(start)


@pytest.mark.parametrize(
    "damage", [Path.unlink, lambda x: x.write_bytes(x.read_bytes()[:-1] + b"1")]
)
def test_a_damaged_start_is_refused_even_after_a_resume(damage):
    cartpole("run").train()
    damage(Path("run/start.safetensors"))
    ppo_gym.resume("run", num_iterations=3)
    with pytest.raises(InputError, match=r"start\.safetensors"):
        start_of("run")


def test_a_released_run_starts_from_its_parent_only_while_that_is_the_same():
    for name in ("parent", "child"):
        shutil.copytree(FIXTURE, name)
    config = json.loads(Path("child/config.json").read_text("utf-8"))
    state = RunFolder.open("parent").checkpoints.choose("last").state()
    config["parent"] = {"run_dir": "parent", "iteration": 2, "steps": state["steps"]}
    Path("child/config.json").write_text(json.dumps(config), "utf-8")
    assert start_of("child").equal(weights_of(ppo_gym.load("parent").agent))
    shutil.rmtree("parent")
    ppo_gym.make(config["env"]["id"], run_dir="parent", **QUICK).train()
    with pytest.raises(InputError, match="no longer the run"):
        start_of("child")


def test_a_checkpoint_that_is_pruned_as_it_is_read_gives_way_to_the_newer():
    cartpole("run", checkpoint_every=1, keep_checkpoints=1).train()

    def read_slowly(checkpoint):
        if checkpoint.iteration == 2:
            ppo_gym.resume("run", num_iterations=4)
        return checkpoint.state()["iteration"]

    assert RunFolder.open("run").checkpoints.read("last", read_slowly, WEIGHTS) == 4


@pytest.mark.parametrize(
    ("then", "now"),
    [
        (spaces.Discrete(4), spaces.MultiDiscrete([2, 2])),
        (spaces.Discrete(4), spaces.Discrete(4, start=1)),
        (spaces.Box(-1, 1, (2, 3)), spaces.Box(-1, 1, (3, 2))),
        (spaces.Box(-1, 1), spaces.Box(0, 100)),
        (spaces.Dict(a=spaces.Discrete(2)), spaces.Dict(b=spaces.Discrete(2))),
    ],
)
def test_init_from_refuses_other_actions_of_the_same_size(then, now):
    make_ppo(vector(Countdown(action_space=then)), num_steps=4, run_dir="parent").train()
    with pytest.raises(InputError, match=r"space|scale_actions"):
        make_ppo(vector(Countdown(action_space=now)), init_from="parent")


class Keyed(gym.Env):
    """Its spaces are the same in any order of their keys."""

    def __init__(self, sees=1, does=1):
        seen = {
            "a": spaces.Box(-1, 1, (2,)),
            "b": spaces.Discrete(3),
            "c": spaces.Box(0, 255, (5, 5, 1), np.uint8),
            "d": spaces.Box(-9, 9, (1,)),
            "e": spaces.MultiBinary(2),
            "f": spaces.Box(0, 255, (6, 6, 3), np.uint8),
            "g": spaces.Discrete(2),
        }
        done = {"x": spaces.Discrete(3), "y": spaces.Box(0, 5, (2,)), "z": spaces.Discrete(3)}
        self.observation_space = spaces.Dict(list(seen.items())[::sees])
        self.action_space = spaces.Dict(list(done.items())[::does])

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), float(action["x"]), False, True, {}


gym.register("Keyed-v0", Keyed, disable_env_checker=True)


@pytest.mark.parametrize("network", [{}, {"recurrent": "gru", "shared_trunk": True}])
@pytest.mark.parametrize("order", [{"sees": -1}, {"does": -1}])
def test_init_from_matches_dict_spaces_by_key(order, network):
    settings = QUICK | network | {"norm_pixels": True, "learning_rate": 1e-2}
    ppo_gym.make("Keyed-v0", run_dir="parent", **settings).train()
    ppo_gym.make("Keyed-v0", init_from="parent", env_kwargs=order, run_dir="run", **QUICK).train()
    parent, child = ppo_gym.load("parent"), ppo_gym.load("run", checkpoint="start")
    observation, _ = Keyed().reset(seed=0)
    assert child.value(observation) == pytest.approx(parent.value(observation), abs=1e-4)
    for key in "xyz":
        ours, theirs = (x.probabilities(observation)[key] for x in (child, parent))
        torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)


@pytest.mark.parametrize("order", [{"sees": -1}, {"does": -1}])
def test_a_run_is_not_resumed_on_keys_in_another_order(order):
    make_ppo(vector(Keyed()), num_steps=4, run_dir="run").train()
    with pytest.raises(InputError, match=r"_space\.spaces"):
        make_ppo(vector(Keyed(**order)), num_steps=4, run_dir="run").train(resume=True)


def test_a_policy_is_not_evaluated_on_action_keys_in_another_order():
    ppo_gym.make("Keyed-v0", run_dir="run", **QUICK).train()
    with pytest.raises(InputError, match="built for"):
        ppo_gym.evaluate("run", env_kwargs={"does": -1})
