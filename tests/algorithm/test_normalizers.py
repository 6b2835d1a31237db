import gymnasium as gym
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ppo_gym
from helpers import Countdown, make_ppo, mlp_for, vector
from ppo_gym.agents import MLPAgent
from ppo_gym.algorithm.normalizers import RewardScaler, RunningMoments


@given(st.lists(st.integers(1, 20), min_size=1, max_size=6))
def test_moments_equal_those_of_all_rows_however_they_arrive(sizes):
    rows = 100 + 3 * torch.randn(sum(sizes), 2, generator=torch.Generator().manual_seed(0))
    moments = RunningMoments(2)
    for part in rows.split(sizes):
        moments.update(part)
    torch.testing.assert_close(moments.mean, rows.mean(0))
    torch.testing.assert_close(moments.variance, rows.var(0, correction=0), atol=1e-3, rtol=1e-3)


def test_a_non_finite_row_reaches_no_statistic():
    moments = RunningMoments(1)
    moments.update(torch.tensor([[1.0], [np.inf], [3.0]]))
    assert (moments.mean.item(), moments.variance.item()) == (2, 1)


def test_rewards_are_divided_by_the_spread_of_their_discounted_sum():
    scaler = RewardScaler(1, gamma=0.5)
    yes, no = torch.tensor([[True]]), torch.tensor([[False]])
    for reward, end, valid in [(4.0, no, yes), (2.0, yes, yes), (np.nan, no, no)]:
        scaler(torch.tensor([[reward]]), end, valid)
    scaled = scaler(torch.tensor([[1.0]]), no, yes)
    assert scaled.item() == pytest.approx(1 / np.std([4, 0.5 * 4 + 2, 1]))


def test_the_logged_return_is_the_env_s_own():
    [report] = make_ppo(vector(Countdown(3, reward=50.0)), norm_reward=True).iterate()
    assert report.metrics["charts/episodic_return"] == 150
    assert report.rollout.rewards.max() < 2


def test_statistics_are_saved_with_the_run_and_frozen_in_evaluation():
    envs, eval_envs = gym.make_vec("Pendulum-v1", 2), gym.make_vec("Pendulum-v1", 2)
    agent = mlp_for(envs, norm_obs=True)
    ppo = make_ppo(envs, agent, eval_envs=eval_envs, eval_episodes=2, num_iterations=2)
    policy = ppo_gym.load(ppo.train().run_dir)
    assert agent.features.normalizer.count == ppo.steps

    obs, _ = eval_envs.reset(seed=0)
    trained, _ = agent.act(torch.from_numpy(obs[:1]), np.zeros(1, int), {}, True)
    assert policy.predict(obs[0]) == pytest.approx(trained.numpy()[0], abs=1e-6)
    assert policy.agent.features.normalizer.count == ppo.steps
    agent.features.normalizer.mean += 1
    shifted, _ = agent.act(torch.from_numpy(obs[:1]), [0], {}, True)
    assert policy.predict(obs[0]) != pytest.approx(shifted.numpy()[0], abs=1e-4)


def test_the_ratio_starts_at_one_in_every_iteration():
    envs = gym.make_vec("Pendulum-v1", 2)
    reports = make_ppo(envs, mlp_for(envs, norm_obs=True), num_iterations=3).iterate()
    assert max(report.metrics["losses/sampler_gap"] for report in reports) < 1e-5


def trained_beforehand(envs, **settings):
    agent = mlp_for(envs, hidden_sizes=(8,), **settings)
    generator = torch.Generator().manual_seed(0)
    for weight in agent.parameters():
        torch.nn.init.normal_(weight, std=0.1, generator=generator)
    return agent


def what_it_does(agent, obs):
    state = None if agent.initial_state is None else agent.initial_state.expand(len(obs), -1)
    return agent.step(obs, state)[:2]


@pytest.mark.parametrize(
    "settings", [{}, {"recurrent": "gru"}, {"recurrent": "lstm", "shared_trunk": True}]
)
def test_statistics_never_change_what_a_network_that_came_trained_does(settings):
    envs, obs = vector(Countdown(20), Countdown(30)), torch.tensor([[0.0], [5.0], [40.0]])
    without = trained_beforehand(envs, **settings)
    agent = trained_beforehand(envs, norm_obs=True, **settings)
    torch.testing.assert_close(what_it_does(agent, obs), what_it_does(without, obs))
    for _ in make_ppo(envs, agent, num_steps=8, num_iterations=3, learning_rate=1e-12).iterate():
        torch.testing.assert_close(what_it_does(agent, obs), what_it_does(without, obs))
    assert agent.features.normalizer.mean > 50


def test_a_network_that_was_trained_on_a_script_s_statistics_is_kept_too():
    envs, obs = vector(Countdown(20)), torch.tensor([[0.0], [5.0], [40.0]])
    agent = mlp_for(envs, norm_obs=True)
    agent.update_statistics(obs)
    torch.nn.init.normal_(agent.actor.mlp[-1].weight, std=0.1)
    before = what_it_does(agent, obs)[0]
    list(make_ppo(envs, agent, num_steps=8, num_iterations=2, learning_rate=1e-12).iterate())
    torch.testing.assert_close(what_it_does(agent, obs)[0], before)


def test_a_trained_critic_is_kept_beside_a_new_actor():
    envs, obs = gym.make_vec("CartPole-v1", 4), torch.tensor([[0.0, 0.2, 0.03, -0.2]])
    agent = mlp_for(envs, norm_obs=True)
    torch.nn.init.ones_(agent.critic.mlp[0].bias)
    before = agent.value(obs)
    list(make_ppo(envs, agent, num_steps=32, learning_rate=1e-12).iterate())
    torch.testing.assert_close(agent.value(obs), before)
    assert agent.features.normalizer.variance[2] < 0.1


def test_a_trained_cnn_keeps_its_pixels():
    space = gym.spaces.Box(0, 255, (20, 20), np.uint8)
    agent = MLPAgent(space, gym.spaces.Discrete(2), norm_pixels=True)
    torch.nn.init.normal_(agent.actor.mlp[-1].weight)
    frames = torch.randint(255, (16, 20, 20), dtype=torch.uint8)
    before = what_it_does(agent, frames)
    agent.update_statistics(frames)
    torch.testing.assert_close(what_it_does(agent, frames), before)


def test_a_run_from_a_trained_network_resumes_exactly():
    def train(iterations, run_dir):
        envs = vector(Countdown(20), Countdown(30))
        agent = trained_beforehand(envs, norm_obs=True)
        settings = {"num_steps": 8, "lr_schedule": "constant", "run_dir": run_dir}
        make_ppo(envs, agent, num_iterations=iterations, **settings).train(resume=True)
        return agent.state_dict()

    train(1, "run")
    torch.testing.assert_close(train(3, "run"), train(3, "whole"), rtol=0, atol=0)


@pytest.mark.parametrize(("spike", "count"), [(1e4, 1), (1e10, 8), (-1e30, 8), (3e38, 1)])
def test_a_spike_reaches_no_statistic(spike, count):
    rows = torch.randn(256, 1, generator=torch.Generator().manual_seed(0))
    rows[:count] = spike
    moments, scaler = RunningMoments(1), RewardScaler(1, gamma=0.5)
    moments.update(rows)
    assert moments.variance.item() == pytest.approx(rows[count:].var(correction=0).item())
    scaled = scaler(rows, torch.zeros(256, 1, dtype=bool), torch.ones(256, 1, dtype=bool))
    assert scaled.abs().max() == 10
    assert 0.7 < scaled[count:].std() < 1


def test_large_values_that_recur_are_no_spikes():
    rows = torch.tensor([[1e12, 0.1]]).repeat(200, 1)
    rows[::50, 1] = 1e5
    moments = RunningMoments(2)
    moments.update(rows)
    torch.testing.assert_close(moments.mean, rows.mean(0))
