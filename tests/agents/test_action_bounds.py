"""A Gaussian policy works in the env's own range."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

import ppo_gym
from helpers import Countdown, make_ppo, mlp_for, vector, weights_of
from ppo_gym import InputError
from ppo_gym.agents import MLPAgent
from ppo_gym.api.policy import Policy

SEEN, HUGE = spaces.Box(-1, 1, (1,)), float(np.finfo(np.float32).max)


class Dial(Countdown):
    """Pays for an action three quarters of the way up its range."""

    def __init__(self, low=-1.0, high=1.0):
        super().__init__(action_space=spaces.Box(low, high, (1,)))
        self.low, self.high = low, high

    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, -abs((float(action[0]) - self.low) / (self.high - self.low) - 0.75), *rest


def learned(low, high, fast_paths=True, **settings):
    envs = vector(*(Dial(low, high) for _ in range(8)), mode="SameStep")
    agent = mlp_for(envs, hidden_sizes=(), fast_paths=fast_paths)
    return make_ppo(envs, agent, num_steps=8, num_iterations=8, learning_rate=1e-2, **settings)


@pytest.mark.parametrize("fast_paths", [True, False])
@pytest.mark.parametrize("bounds", [(0, 100), (10, 30), (-0.01, 0.01)])
def test_a_task_is_learned_alike_in_any_range(bounds, fast_paths):
    unit, other = learned(-1, 1), learned(*bounds, fast_paths)
    list(unit.iterate()), list(other.iterate())
    assert unit.agent.actor.mlp[-1].bias > 0.2
    torch.testing.assert_close(weights_of(other.agent), weights_of(unit.agent), atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("low", "high", "dtype", "mean", "std"),
    [
        ([0, -4], [100, -2], np.float32, [50, -3], [50, 1]),
        ([15], [30], np.float64, [22.5], [7.5]),
        ([15, 0, -5], [np.inf] * 3, np.float32, [30, 1, 0], [15, 1, 1]),
        ([-np.inf] * 3, [-15, 5, np.inf], np.float32, [-30, 0, 0], [15, 1, 1]),
        ([-HUGE, 15, -1e10], [HUGE, HUGE, 1e10], np.float32, [0, 30, 0], [1, 15, 1]),
        ([np.finfo(float).min], [np.finfo(float).max], np.float64, [0], [1]),
        ([2e9], [4e9], np.float32, [3e9], [1e9]),
        ([7, 0], [7, 4], np.float32, [7, 2], [1, 2]),
    ],
)
@pytest.mark.filterwarnings("ignore:.*maximum and minimum", "error::RuntimeWarning")
def test_the_first_policy_spans_the_range(low, high, dtype, mean, std):
    box = spaces.Box(np.array(low, dtype), np.array(high, dtype), dtype=dtype)
    space = spaces.Dict(tool=spaces.Discrete(2), dials=spaces.Tuple([box]))
    policy, obs = Policy(MLPAgent(SEEN, space), space, SEEN), np.zeros(1, np.float32)
    [first] = policy.probabilities(obs)["dials"]
    np.testing.assert_allclose([first["mean"], first["std"]], [mean, std], rtol=1e-6)
    np.testing.assert_allclose(policy.predict(obs)["dials"][0], mean, rtol=1e-6)


@pytest.mark.parametrize("fast_paths", [True, False])
def test_a_log_prob_is_the_density_of_the_action_that_the_env_gets(fast_paths):
    agent = MLPAgent(SEEN, spaces.Box(10_000, 10_001, (2,)), fast_paths=fast_paths)
    obs, normal = torch.zeros(9, 1), torch.distributions.Normal(10_000.5, 0.5)
    actions, sampled = agent.act(obs, np.arange(9), {}, False)
    log_prob, entropy, _ = agent.evaluate(obs, actions)
    torch.testing.assert_close((sampled, log_prob), (normal.log_prob(actions).sum(1),) * 2)
    torch.testing.assert_close(entropy, 2 * normal.entropy().expand(9))


def test_a_range_that_float32_cannot_resolve_is_refused():
    with pytest.raises(InputError, match="RescaleAction"):
        MLPAgent(SEEN, spaces.Box(1e9, 1e9 + 1, (1,), np.float64))


def test_a_saved_policy_and_its_export_act_in_the_range(cli):
    learned(10, 30, run_dir="run").train()
    cli("export run policy.pt2")
    [exported] = torch.export.load("policy.pt2").module()(torch.zeros(2, 1))
    action = ppo_gym.load("run").predict(np.zeros(1))
    assert 22 < action < 28
    assert exported[0].item() == pytest.approx(action.item())
    with pytest.raises(InputError):
        ppo_gym.load("run", mlp_for(vector(Dial(10, 30)), hidden_sizes=(), scale_actions=False))


def test_a_run_records_what_the_defaults_came_to():
    recorded = MLPAgent(SEEN, spaces.Box(-1, 1, (6,))).settings.given()
    assert not any(recorded[name] for name in ("scale_actions", "action_mask", "grids"))


@pytest.mark.parametrize(("bounds", "is_scaled"), [((-2, 2), False), ((15, 30), True)])
def test_the_cleanrl_preset_scales_only_where_cleanrl_is_stuck(bounds, is_scaled, monkeypatch):
    spec = gym.envs.registration.EnvSpec("Dial-v0", lambda: Dial(*bounds))
    monkeypatch.setitem(gym.registry, spec.id, spec)
    ppo = ppo_gym.make(spec.id, preset="cleanrl", eval_episodes=0)
    assert ppo.agent.settings.scale_actions == is_scaled
