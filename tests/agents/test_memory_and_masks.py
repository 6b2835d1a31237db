"""Memory, masks and composite actions: they learn, keep the ratio at 1, resume and deploy."""

import subprocess
import sys
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

import control_envs
import ppo_gym
from control_envs import Doors
from helpers import Countdown, make_ppo, mlp_for, vector, weights_of
from ppo_gym import InputError
from ppo_gym.envs import ActionMask
from ppo_gym.envs.suites.gymnasium_game import GymnasiumGame
from ppo_gym.spaces import leaves

DOORS, WORKSHOP = (f"{control_envs.__file__}:{name}" for name in ("Doors", "Workshop"))
MODES = ["NextStep", "SameStep", "Disabled"]
BOTH = {"recurrent": "lstm", "action_mask": True, "memory_size": 16, "hidden_sizes": (16,)}
SHORT = {"num_envs": 8, "num_steps": 16, "eval_episodes": 8, "quiet": True}


@pytest.mark.parametrize(("recurrent", "num_steps"), [("lstm", 16), ("gru", None)])
def test_a_task_that_needs_memory_and_masks_is_learned(recurrent, num_steps):
    settings = BOTH | {"recurrent": recurrent, "num_steps": num_steps, "learning_rate": 1e-2}
    ppo = ppo_gym.make(DOORS, num_envs=32, num_iterations=20, update_epochs=2, **settings)
    list(ppo.iterate())
    assert ppo.evaluate().mean_return > 0.9  # half, without memory


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("num_steps", [5, None])
@pytest.mark.parametrize(
    "agent", [{}, {"recurrent": "gru", "shared_trunk": True, "norm_obs": True}], ids=["lstm", "gru"]
)
def test_before_an_update_every_ratio_is_1(mode, num_steps, agent):
    envs = vector(*(ActionMask(Doors(truncate=i % 2)) for i in range(4)), mode=mode)
    ppo = make_ppo(envs, mlp_for(envs, **BOTH | agent), num_steps=num_steps)
    nn.init.normal_(ppo.agent.actor.mlp[-1].weight)
    for _ in range(3):  # the later ones start in mid-episode
        buffer = ppo.collector.next_rollout(0, 0.0)
        for steps in (np.arange(len(buffer.rows)), np.flatnonzero(buffer.sequence_ids % 2)):
            log_prob, _, value = ppo.agent.evaluate(buffer.batch(steps), buffer.actions[steps])
            torch.testing.assert_close(log_prob, buffer.log_probs[buffer.valid][steps])
            torch.testing.assert_close(value, buffer.values[buffer.valid][steps])


class Counting(nn.Module):
    """A user's agent. Its state and its value are the steps of the episode so far."""

    initial_state = torch.zeros(1)

    def __init__(self):
        super().__init__()
        self.critic = nn.Linear(1, 1)

    def act(self, obs, env_ids, cache, deterministic):
        assert torch.equal(obs["episode_start"], obs["observation"][:, 0] == 0)
        obs["next_state"] = obs["state"] + 1
        return torch.zeros(len(env_ids)).long(), torch.zeros(len(env_ids))

    def evaluate(self, batch, actions):
        return 0 * self.value(batch), 0 * self.value(batch), self.value(batch)

    def value(self, batch):
        return batch.state[batch.sequence, 0] + batch.position + 0 * self.critic.bias


@pytest.mark.parametrize("mode", MODES)
def test_state_crosses_rollouts_restarts_with_episodes_and_reaches_a_truncation(mode):
    envs = vector(Countdown(3, truncate=True), Countdown(5, truncate=True), mode=mode)
    reports = make_ppo(envs, Counting(), num_steps=4, num_iterations=4).iterate()
    rollouts = [report.rollout for report in reports]
    for env, length in enumerate([3, 5]):
        now, after = (
            torch.cat([getattr(x, name)[x.valid[:, env], env] for x in rollouts])
            for name in ("values", "next_values")
        )
        assert now.tolist() == [t % length for t in range(len(now))]
        assert torch.equal(after, now + 1)


@pytest.mark.parametrize(("env_id", "settings"), [(DOORS, BOTH), (WORKSHOP, {"recurrent": "gru"})])
def test_it_resumes_exactly(env_id, settings):
    make = partial(ppo_gym.make, env_id, anneal_lr=False, **SHORT, **settings)
    make(num_iterations=4, run_dir="whole").train()
    make(num_iterations=2, run_dir="run").train()
    with pytest.raises(InputError, match="names Python code"):
        ppo_gym.resume("run", num_iterations=4)
    ppo_gym.resume("run", num_iterations=4, trust_code=True)
    assert torch.equal(*(weights_of(ppo_gym.load(x).agent) for x in ("whole", "run")))


def test_a_mask_is_the_same_from_all_three_sources():
    def trained(source):
        ppo = ppo_gym.make(DOORS, env_kwargs={"source": source}, num_iterations=1, **BOTH, **SHORT)
        list(ppo.iterate())
        return weights_of(ppo.agent)

    torch.testing.assert_close([trained("observation"), trained("method")], 2 * [trained("info")])


class Grid(Countdown):
    def __init__(self, mask):
        super().__init__(3, action_space=spaces.MultiDiscrete([2, 3], start=[5, 0]))
        self.action_masks = lambda: mask


@pytest.mark.parametrize("mask", [[0, 1, 1, 0, 0], (np.array([0, 1]), np.array([1, 0, 0]))])
def test_each_entry_of_an_action_has_its_own_mask(mask):
    games = [Grid(mask), Grid(mask)]
    games[0].length = 1  # and then it waits, on filler
    envs = vector(*map(ActionMask, games))
    list(make_ppo(envs, mlp_for(envs, action_mask=True), num_steps=None).iterate())
    assert {tuple(action) for game in games for action in game.actions} == {(6, 0)}


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        ([1, 1, 0, 0, 0], "allows no action in entry 1"),
        ([1, 1], "Give it 5 entries"),
        ([0, 1, 2, 3, 4], "each true or false"),
        (None, "gave no mask"),
    ],
)
def test_a_bad_mask_is_refused(mask, message):
    envs = vector(ActionMask(Grid(mask)))
    with pytest.raises(InputError, match=message):
        list(make_ppo(envs, mlp_for(envs, action_mask=True)).iterate())


@pytest.mark.parametrize("source", ["info", "observation", "method"])
def test_a_mask_is_obeyed_unless_it_is_switched_off(source):
    make = partial(ppo_gym.make, DOORS, env_kwargs={"source": source}, num_iterations=1, **SHORT)
    list(make().iterate())
    with pytest.raises(AssertionError, match="an illegal move"):
        list(make(action_mask=False).iterate())


def test_a_script_s_agent_obeys_a_mask_in_the_observation():
    envs = vector(Doors("observation"), Doors("observation"))
    list(make_ppo(envs, mlp_for(envs), num_steps=20).iterate())


@pytest.mark.parametrize("source", ["info", "method"])
def test_a_script_whose_agent_would_miss_the_mask_is_refused(source):
    envs = vector(Doors(source))
    with pytest.raises(InputError, match=r"ActionMask.*action_mask=False"):
        list(make_ppo(envs, mlp_for(envs)).iterate())
    with pytest.raises(AssertionError, match="an illegal move"):
        list(make_ppo(envs, mlp_for(envs, action_mask=False), num_steps=20).iterate())


def register(monkeypatch, **entry_points):
    spec = gym.envs.registration.EnvSpec("Own-v0", **entry_points)
    monkeypatch.setitem(gym.registry, spec.id, spec)
    return partial(ppo_gym.make, spec.id, num_iterations=1, **SHORT)


def test_a_native_env_s_mask_is_obeyed_or_refused(monkeypatch):
    def native(num_envs, source="info"):
        return vector(*(Doors(source) for _ in range(num_envs)))

    list(register(monkeypatch, entry_point=Doors, vector_entry_point=native)().iterate())
    make = register(monkeypatch, vector_entry_point=native)
    list(make(env_kwargs={"source": "observation"}).iterate())
    with pytest.raises(InputError, match="in a native vector env"):
        list(make().iterate())


def test_an_error_in_the_env_s_mask_is_reported(monkeypatch):
    class Broken(Countdown):
        def reset(self, **kwargs):
            return super().reset(**kwargs)[0], {"action_mask": [1, 1 / 0]}

    with pytest.raises(InputError, match="ZeroDivisionError"):
        register(monkeypatch, entry_point=Broken)()


def test_a_parent_that_ignored_the_mask_does_not_pass_that_on_in_silence():
    make = partial(ppo_gym.make, "Taxi-v4", num_iterations=1, **SHORT | {"eval_episodes": 0})
    make(action_mask=False, run_dir="parent").train()
    with pytest.raises(InputError, match=r"--action-mask.*--no-action-mask"):
        make(init_from="parent")
    parent = weights_of(ppo_gym.load("parent").agent)
    for obeys in (False, True):
        agent = make(init_from="parent", action_mask=obeys).agent
        assert agent.settings.action_mask == obeys
        assert torch.equal(weights_of(agent), parent)


def test_a_language_model_names_only_legal_actions():
    game = GymnasiumGame("Taxi-v4")
    game.start(np.random.default_rng(0), seed=0)
    mask = gym.make("Taxi-v4").reset(seed=0)[1]["action_mask"]
    names = np.array(["south", "north", "east", "west", "pickup", "dropoff"])
    assert game.legal_replies() == names[mask == 1].tolist() != names.tolist()


def test_composite_actions_are_learned():
    ppo = ppo_gym.make(WORKSHOP, num_iterations=12, learning_rate=1e-2, **SHORT | {"num_envs": 32})
    policy = ppo_gym.load(ppo.train().run_dir)
    actions = policy.predict(np.arange(3))
    assert actions["tool"].tolist() == [1, 2, 3]
    assert actions["settings"][0] == pytest.approx(0.5, abs=0.2)
    assert policy.probabilities(1)["tool"].argmax() == 1


def test_a_batch_is_its_rows_one_by_one():
    ppo_gym.make(DOORS, num_iterations=1, run_dir="run", **BOTH, **SHORT).train()
    batched, *single = (ppo_gym.load("run") for _ in range(4))
    rng = np.random.default_rng(0)
    for _ in range(6):
        obs, done = rng.normal(size=(3, 2)), rng.random(3) < 0.3
        masks = rng.permuted(np.tile([1, 1, 0, 0], (3, 1)), axis=1)
        assert not batched.probabilities(obs, masks)[masks == 0].any()
        for method in ("value", "probabilities", "predict"):
            rows = zip(single, obs, masks, strict=True)
            expected = [getattr(x, method)(row, action_mask=mask) for x, row, mask in rows]
            got = getattr(batched, method)(obs, action_mask=masks)
            np.testing.assert_allclose(got, expected, atol=1e-5)
        batched.reset(done)
        for row in np.flatnonzero(done):
            single[row].reset()
    with pytest.raises(InputError, match="Pass action_mask"):
        batched.predict(obs)
    with pytest.raises(InputError, match="Call reset"):
        batched.predict(obs[0], action_mask=masks[0])
    with pytest.raises(InputError, match="no observation of"):
        batched.predict(np.zeros(7), action_mask=masks[0])


WITH_ONNX = """
import sys, numpy as np, onnxruntime
session, steps = onnxruntime.InferenceSession("policy.onnx"), np.load("steps.npz")
state = np.zeros((3, session.get_inputs()[-1].shape[1]), np.float32)
for obs, mask, expected in zip(steps["obs"], steps["masks"], steps["actions"], strict=True):
    action, state = session.run(None, {"observation": obs, "action_mask": mask, "state": state})
    assert action.tolist() == expected.tolist()
assert not {"ppo_gym", "torch"} & sys.modules.keys()
"""


def test_onnxruntime_alone_gives_the_actions_of_predict(cli):
    ppo_gym.make(DOORS, num_iterations=2, run_dir="run", **BOTH, **SHORT).train()
    assert "action_mask (bool [batch, 4])" in cli("export run policy.onnx")
    policy, rng = ppo_gym.load("run"), np.random.default_rng(0)
    obs = rng.normal(size=(20, 3, 2)).astype(np.float32)
    masks = rng.permuted(np.tile([True, True, True, False], (20, 3, 1)), axis=2)
    actions = [policy.predict(x, action_mask=mask) for x, mask in zip(obs, masks, strict=True)]
    assert len(np.unique(actions)) == 4
    np.savez("steps.npz", obs=obs, masks=masks, actions=actions)
    subprocess.run([sys.executable, "-c", WITH_ONNX], check=True)


@pytest.mark.parametrize("env_id", [WORKSHOP, "Pendulum-v1", "MinAtar/Breakout-v1"])
def test_a_torch_program_gives_the_actions_of_predict(env_id, cli, refusal):
    ppo_gym.make(env_id, num_iterations=1, run_dir="run", **SHORT).train()
    cli("export run policy.pt2")
    policy = ppo_gym.load("run")
    obs = gym.vector.utils.batch_space(policy.observation_space, 5).sample()
    actions = torch.export.load("policy.pt2").module()(torch.from_numpy(obs))
    for ours, expected in zip(actions, leaves(policy.predict(obs)), strict=True):
        np.testing.assert_allclose(ours, expected, atol=1e-5)
    before = Path("policy.pt2").read_bytes()
    assert "policy.pt2" in refusal("export run policy.pt2")
    assert Path("policy.pt2").read_bytes() == before
