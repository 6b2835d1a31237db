import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

from helpers import Countdown, KnownValues, collect, make_ppo, mlp_for, vector
from ppo_gym import InputError
from ppo_gym.algorithm.advantages import gae

MODES = ["NextStep", "SameStep", "Disabled"]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("num_steps", [4, None])
@pytest.mark.parametrize(("truncate", "target"), [(True, 6), (False, 1)])
def test_only_a_time_limit_bootstraps(mode, num_steps, truncate, target):
    envs = vector(Countdown(1, truncate), Countdown(1, truncate), mode=mode)
    [report] = make_ppo(envs, KnownValues(), num_steps=num_steps, gamma=0.5).iterate()
    assert set(gae(report.rollout)[1][report.rollout.valid].tolist()) == {target}


@pytest.mark.parametrize("mode", MODES)
def test_the_end_of_a_rollout_bootstraps_from_the_next_observation(mode):
    envs = vector(Countdown(2), Countdown(9), mode=mode)
    [report] = make_ppo(envs, KnownValues(), num_steps=2).iterate()
    assert report.rollout.next_values.tolist() == [[10, 10], [0, 20]]


def test_filler_steps_reach_no_loss_count_or_statistic():
    agent, sizes = KnownValues(), []

    def loss(batch):
        sizes.append(len(batch.log_prob))
        return batch.log_prob

    ppo = make_ppo(
        vector(Countdown(2)), agent, num_steps=6, update_epochs=1, extend={"policy_loss": loss}
    )
    [report] = ppo.iterate()
    assert report.rollout.valid.flatten().tolist() == [True, True, False] * 2
    assert report.steps == sum(sizes) == 4
    assert agent.seen == [0, 10, 0, 10]
    assert report.metrics["charts/episodic_length"] == 2


def test_a_rollout_of_filler_alone_is_passed_over():
    reports = make_ppo(vector(Countdown(1)), num_steps=1, num_iterations=3).iterate()
    assert [report.steps for report in reports] == [1, 2, 3]


@pytest.mark.parametrize("mode", MODES)
def test_an_episode_is_totalled_across_rollouts(mode):
    ppo = make_ppo(vector(Countdown(5, reward=2.0), mode=mode), num_steps=2, num_iterations=6)
    episodes = [episode for report in ppo.iterate() for episode in report.episodes]
    assert [(e.score, e.length, e.info) for e in episodes] == [(10, 5, {"steps": 5})] * 2


@pytest.mark.parametrize("mode", MODES)
def test_a_whole_episode_rollout_has_one_episode_per_env(mode):
    envs = vector(Countdown(1), Countdown(7), Countdown(2), mode=mode)
    for report in make_ppo(envs, num_steps=None, num_iterations=2).iterate():
        assert report.rollout.valid.sum(0).tolist() == [1, 7, 2]
        assert [episode.score for episode in report.episodes] == [1, 2, 7]


def test_an_endless_episode_is_truncated_with_a_warning():
    ppo = make_ppo(vector(Countdown(-1)), KnownValues(), num_steps=None, episode_step_limit=3)
    with pytest.warns(UserWarning, match="episode_step_limit"):
        [report] = ppo.iterate()
    assert report.rollout.next_values.flatten().tolist() == [10, 20, 30]
    assert [episode.length for episode in report.episodes] == [3]


def test_a_group_shares_its_start():
    envs = gym.make_vec("CartPole-v1", 4, vectorization_mode="sync")
    starts = collect(envs, mlp_for(envs), num_steps=None, group_size=2).batch(np.arange(4))
    assert torch.equal(starts[0], starts[1])
    assert torch.equal(starts[2], starts[3])
    assert not torch.equal(starts[0], starts[2])


def test_groups_on_a_native_env_say_what_to_use():
    with pytest.raises(InputError, match='vectorization_mode="sync"'):
        next(make_ppo(gym.make_vec("CartPole-v1", 4), num_steps=None, group_size=2).iterate())


def test_the_env_gets_a_clipped_action_and_the_log_prob_is_of_the_sample():
    env = Countdown(99, action_space=spaces.Box(-0.1, 0.1, (2,)))
    envs = vector(env)
    agent = mlp_for(envs)
    experience = collect(envs, agent, num_steps=20)
    assert experience.actions.abs().max() > 0.1
    assert np.array_equal(env.actions, experience.actions.clamp(-0.1, 0.1))
    normal = torch.distributions.Normal(0.1 * agent.actor.mlp(experience.batch(np.arange(20))), 0.1)
    torch.testing.assert_close(
        experience.log_probs.flatten(), normal.log_prob(experience.actions).sum(1)
    )


def test_an_env_that_reuses_its_buffers_is_recorded_correctly():
    envs = gym.vector.SyncVectorEnv([lambda: Countdown(3, truncate=True)], copy=False)
    [report] = make_ppo(envs, KnownValues(), num_steps=5).iterate()
    assert report.rollout.values.flatten().tolist() == [0, 10, 20, 0, 0]
    assert report.rollout.next_values[2] == 30


def test_a_nan_reward_is_refused():
    with pytest.raises(InputError, match="Env 1 gave the reward nan"):
        next(make_ppo(vector(Countdown(), Countdown(reward=np.nan))).iterate())


def test_a_single_env_is_refused():
    with pytest.raises(InputError, match="make_vec"):
        make_ppo(Countdown(), KnownValues())
