"""On tiny envs whose true values are known, the critic converges to them."""

import gymnasium as gym
import pytest
import torch
from gymnasium import spaces

from helpers import make_ppo, mlp_for, vector


class Ring(gym.Env):
    """Goes round three states whatever the action, and pays 1 on leaving the last."""

    observation_space, action_space = spaces.Discrete(3), spaces.Discrete(2)

    def __init__(self, terminates):
        self.terminates = terminates

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = 0
        return 0, {}

    def step(self, action):
        lap = self.state == 2
        self.state = (self.state + 1) % 3
        return self.state, float(lap), lap and self.terminates, False, {}


class Coin(Ring):
    """Its first step ends the episode half of the time, unpaid."""

    def step(self, action):
        if self.state == 0 and self.np_random.random() < 0.5:
            return 0, 0.0, True, False, {}
        return super().step(action)


def learned_values(make, mode, num_steps, num_envs=4):
    envs = vector(*(make() for _ in range(num_envs)), mode=mode)
    agent = mlp_for(envs, hidden_sizes=(16,))
    settings = {"gamma": 0.5, "learning_rate": 2e-2, "num_minibatches": 1, "num_iterations": 40}
    list(make_ppo(envs, agent, num_steps=num_steps, **settings).iterate())
    return agent.value(torch.arange(3)).tolist()


@pytest.mark.parametrize("num_steps", [5, None])
@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
class TestKnownValues:
    def test_an_episode_that_terminates(self, mode, num_steps):
        values = learned_values(lambda: Ring(terminates=True), mode, num_steps)
        assert values == pytest.approx([0.25, 0.5, 1], abs=0.01)

    def test_a_time_limit_leaves_the_values_of_the_endless_task(self, mode, num_steps):
        values = learned_values(lambda: gym.wrappers.TimeLimit(Ring(False), 4), mode, num_steps)
        assert values == pytest.approx([x / (1 - 0.5**3) for x in (0.25, 0.5, 1)], abs=0.01)


def test_a_random_return_is_averaged():
    values = learned_values(lambda: Coin(terminates=True), "SameStep", 16, num_envs=16)
    assert values == pytest.approx([0.125, 0.5, 1], abs=0.02)
