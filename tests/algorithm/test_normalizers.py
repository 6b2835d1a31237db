import gymnasium as gym
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ppo_gym
from helpers import Countdown, make_ppo, mlp_for, vector
from ppo_gym.compute.normalizers import RewardScaler, RunningMoments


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
    assert policy.predict(obs[0]) == trained.numpy()
    assert policy.agent.features.normalizer.count == ppo.steps
    agent.features.normalizer.mean += 1
    assert policy.predict(obs[0]) != agent.act(torch.from_numpy(obs[:1]), [0], {}, True)[0].numpy()


def test_the_ratio_starts_at_one_in_every_iteration():
    envs = gym.make_vec("Pendulum-v1", 2)
    reports = make_ppo(envs, mlp_for(envs, norm_obs=True), num_iterations=3).iterate()
    assert max(report.metrics["losses/sampler_gap"] for report in reports) < 1e-5
