"""Every kind of observation and action is learned from, and survives saving and loading."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

import ppo_gym
from helpers import make_ppo, mlp_for, vector
from ppo_gym import InputError
from ppo_gym.agents import MLPAgent


def image(*shape):
    def picture(bit):
        pixels = np.zeros(shape, np.uint8)
        pixels.reshape(2, -1)[bit] = 255
        return pixels

    return spaces.Box(0, 255, shape, np.uint8), picture


# Each is a space, and how it shows a bit or what answers one.
OBSERVATIONS = {
    "box": (spaces.Box(0, 1, (2, 2), np.float64), lambda bit: np.full((2, 2), float(bit))),
    "scalar": (spaces.Box(0, 1, ()), lambda bit: np.array(bit, np.float32)),
    "discrete": (spaces.Discrete(3, start=-5), lambda bit: -5 + 2 * bit),
    "multi_discrete": (
        spaces.MultiDiscrete([[2, 3]], start=[[7, -1]]),
        lambda bit: np.array([[7, bit]]),
    ),
    "multi_binary": (spaces.MultiBinary([1, 2]), lambda bit: np.int8([[1, bit]])),
    "grey": image(6, 6),
    "colour": image(36, 40, 3),
    "channels_first": image(4, 8, 8),
    "stacked_colour": image(2, 8, 8, 3),
    "nested": (
        spaces.Dict(seen=image(6, 6)[0], told=spaces.Tuple([spaces.Box(0, 1), spaces.Discrete(2)])),
        lambda bit: {"seen": np.zeros((6, 6), np.uint8), "told": (np.float32([1]), bit)},
    ),
}
ACTIONS = {
    "discrete": (spaces.Discrete(3, start=-1), lambda bit: 2 * bit - 1),
    "box": (spaces.Box(-1, 1, (2, 1)), lambda bit: np.array([[1], [-1]]) * (2 * bit - 1)),
    "scalar": (spaces.Box(-1, 1, ()), lambda bit: 2 * bit - 1),
    "integer_box": (spaces.Box(3, 5, (2,), np.int32), lambda bit: [3 + bit, 5]),
    "multi_discrete": (
        spaces.MultiDiscrete([[2], [3]], start=[[-1], [4]]),
        lambda bit: [[-bit], [4 + 2 * bit]],
    ),
    "multi_binary": (spaces.MultiBinary([2, 2]), lambda bit: [[bit, 1], [0, 1 - bit]]),
}


class Echo(gym.Env):
    """Shows a bit, pays for the action that answers it, and runs out of time."""

    def __init__(self, observation, action):
        self.observation_space, self.show = OBSERVATIONS[observation]
        self.action_space, self.answer = ACTIONS[action]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.bit = int(self.np_random.integers(2))
        return self.show(self.bit), {}

    def step(self, action):
        assert self.action_space.contains(np.asarray(action))
        error = np.abs(np.asarray(action) - self.answer(self.bit)).mean()
        return self.show(self.bit), -float(error), False, True, {}


@pytest.mark.parametrize(
    ("observation", "action"),
    [*((name, "discrete") for name in OBSERVATIONS), *(("discrete", name) for name in ACTIONS)],
)
def test_it_learns_to_answer_what_it_sees(observation, action):
    envs = vector(*(Echo(observation, action) for _ in range(8)), mode="SameStep")
    settings = {"num_steps": 8, "num_minibatches": 1, "gamma": 0, "ent_coef": 0, "num_threads": 1}
    rate = 3e-4 if observation == "colour" else 3e-3
    agent = mlp_for(envs, norm_obs=True)
    make_ppo(envs, agent, num_iterations=20, learning_rate=rate, run_dir="run", **settings).train()
    env, policy = Echo(observation, action), ppo_gym.load("run")
    for bit in (0, 1):
        chosen = policy.predict(env.show(bit))
        assert env.action_space.contains(np.asarray(chosen))
        np.testing.assert_allclose(chosen, env.answer(bit), atol=0.5 - 1e-6)


def test_several_choices_score_as_independent_categoricals():
    agent = MLPAgent(spaces.Box(0, 1, (3,)), spaces.MultiDiscrete([2, 4], start=[1, -1]))
    torch.nn.init.normal_(agent.actor.mlp[-1].weight)
    obs = torch.randn(6, 3)
    actions, sampled = agent.act(obs, np.arange(6), {}, False)
    first, second = (
        torch.distributions.Categorical(logits=x) for x in agent.actor.mlp(obs).split([2, 4], 1)
    )
    expected = first.log_prob(actions[:, 0] - 1) + second.log_prob(actions[:, 1] + 1)
    log_prob, entropy, _ = agent.evaluate(obs, actions)
    torch.testing.assert_close((sampled, log_prob), (expected, expected))
    torch.testing.assert_close(entropy, first.entropy() + second.entropy())


@pytest.mark.parametrize(
    ("space", "is_image"),
    [
        (spaces.Box(0, 255, (84, 84, 3), np.uint8), True),
        (spaces.Box(0, 255, (128,), np.uint8), False),
        (spaces.Box(0, 2, (8, 8), np.uint8), False),
        (spaces.Box(0, 255, (3, 3), np.uint8), False),
    ],
)
def test_only_pictures_go_through_a_cnn(space, is_image):
    assert bool(MLPAgent(space, spaces.Discrete(2), grids=False).actor.cnns) == is_image


@pytest.mark.parametrize("space", [spaces.Box(0, 10**6, (1,), int), spaces.Dict(a=spaces.Text(2))])
def test_other_actions_are_refused(space):
    with pytest.raises(InputError, match="cannot act in"):
        MLPAgent(spaces.Discrete(2), space)
