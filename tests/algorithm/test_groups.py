"""GRPO and RLOO are estimators inside the one loop."""

import gymnasium as gym
import numpy as np
import pytest
import torch

from helpers import make_ppo, mlp_for, text_envs, tiny_agent, weights_of
from ppo_gym import InputError
from ppo_gym.algorithm.advantages import Rollout, gae, grpo, rloo
from ppo_gym.algorithm.losses import PolicyBatch, clipped_loss, kl_loss
from ppo_gym.config.needs import needs


def rollout(returns, lengths, group_size):
    valid = torch.arange(3)[:, None] < torch.tensor(lengths)
    rewards = (torch.tensor(returns) / torch.tensor(lengths)).where(valid, torch.nan)
    unused = dict.fromkeys(["values", "next_values", "ends", "gamma", "gae_lambda"])
    group = torch.arange(len(returns)) // group_size
    return Rollout(rewards=rewards, valid=valid, group=group, **unused)


def test_advantages_by_hand():
    data = rollout([1.0, 2.0, 6.0, 0.9, 0.9, 0.9], [1, 2, 3, 1, 1, 1], 3)
    assert rloo(data)[0].tolist() == [-3, -1.5, 4.5, 0, 0, 0]
    expected = [x / (7**0.5 + 1e-4) for x in (-2, -1, 3, 0, 0, 0)]
    assert grpo(data)[0].tolist() == pytest.approx(expected)
    assert rloo(data)[:, 1].tolist() == [-1.5, -1.5, 0]


def test_an_unscored_episode_is_in_no_baseline():
    data = rollout([1.0, 9.0, 3.0, 5.0, 9.0, 9.0], [1, 0, 1, 1, 0, 0], 3)
    assert rloo(data)[0].tolist() == [-2, 0, 2, 0, 0, 0]
    assert grpo(data)[0].tolist() == pytest.approx([-0.707, 0, 0.707, 0, 0, 0], abs=1e-3)


@pytest.mark.parametrize("advantage", ["grpo", "rloo"])
def test_cartpole_is_learned_without_a_critic(advantage):
    envs = gym.make_vec("CartPole-v1", 16, vectorization_mode="sync")
    agent = mlp_for(envs, critic="none")
    ppo = make_ppo(envs, agent, advantage=advantage, num_iterations=8, learning_rate=3e-3)
    first, *_, last = (report.metrics for report in ppo.iterate())
    assert last["charts/episodic_return"] > 3 * first["charts/episodic_return"]
    assert "losses/value_loss" not in last


@pytest.mark.parametrize("kl_in", ["reward", "loss"])
def test_the_kl_penalty_holds_the_policy_back_from_either_place(kl_in):
    def last(kl_coef):
        settings = {"num_iterations": 12, "learning_rate": 5e-3, "kl_in": kl_in, "kl_coef": kl_coef}
        agent = tiny_agent(critic="none")
        return list(make_ppo(text_envs(16), agent, advantage="rloo", **settings).iterate())[-1]

    free, held = last(0), last(0.5)
    assert held.metrics["objective/kl"] < free.metrics["objective/kl"] / 3
    scores = sum(episode.score for episode in held.episodes)
    assert (held.rollout.rewards.sum() == pytest.approx(scores)) == (kl_in == "loss")


def test_the_kl_loss_averages_to_the_kl():
    policy, reference = torch.tensor([0.7, 0.3]), torch.tensor([0.4, 0.6])
    estimate = (policy * kl_loss(policy.log(), reference.log())).sum()
    torch.testing.assert_close(estimate, (policy * (policy / reference).log()).sum())


def test_the_upper_clip_bound_is_separate():
    batch = PolicyBatch(
        log_prob=torch.tensor([1.5, 0.5]).log(),
        old_log_prob=torch.zeros(2),
        reference_log_prob=None,
        advantage=torch.tensor([1.0, -1.0]),
        episode=torch.arange(2),
        clip_coef=0.2,
        clip_coef_high=0.28,
    )
    assert clipped_loss(batch).tolist() == pytest.approx([-1.28, 0.8])


def test_a_critic_that_is_there_is_not_trained():
    ppo = make_ppo(text_envs(), tiny_agent(critic="separate"), extend={"advantage": grpo})
    before = weights_of(ppo.agent.critic)
    [report] = ppo.iterate()
    assert torch.equal(weights_of(ppo.agent.critic), before)
    assert np.array_equal(report.rollout.group, [0] * 4 + [1] * 4)


def test_contradictions_are_refused():
    with pytest.raises(InputError, match="need a critic"):
        make_ppo(text_envs(), tiny_agent(critic="none"))
    with pytest.raises(InputError, match="group_size"):
        make_ppo(text_envs(), tiny_agent(), advantage="grpo", group_size=1)


def cartpole_with(extend, **settings):
    envs = gym.make_vec("CartPole-v1", 8, vectorization_mode="sync")
    return make_ppo(envs, mlp_for(envs, critic="none"), extend=extend, **settings)


def test_a_wrapped_group_estimator_is_refused_until_it_has_groups():
    extend = {"advantage": lambda rollout: grpo(rollout)}
    with pytest.raises(InputError, match=r"needs\(groups=True\), or set group_size"):
        next(cartpole_with(extend, num_steps=None).iterate())
    [report] = cartpole_with(extend, num_steps=None, group_size=2).iterate()
    assert grpo(report.rollout).any()


def test_an_estimator_gets_what_it_declares():
    @needs(groups=True, defaults={"ent_coef": 0.5})
    def doubled(rollout):
        return 2 * rloo(rollout)

    ppo = cartpole_with({"advantage": doubled})
    assert (ppo.config.group_size, ppo.config.num_steps, ppo.config.ent_coef) == (4, None, 0.5)
    with pytest.raises(InputError, match="doubled compares episodes"):
        cartpole_with({"advantage": doubled}, group_size=1)
    with pytest.raises(InputError, match="need a critic"):
        cartpole_with({"advantage": needs(critic=True)(lambda rollout: gae(rollout))})


def test_a_loss_gets_the_whole_episodes_that_it_declares():
    @needs(whole_episodes=True)
    def by_episode(batch):
        return clipped_loss(batch)

    extend = {"policy_loss": by_episode}
    assert make_ppo(gym.make_vec("CartPole-v1", 2), extend=extend).config.num_steps is None
    with pytest.raises(InputError, match="by_episode needs whole episodes"):
        make_ppo(gym.make_vec("CartPole-v1", 2), extend=extend, num_steps=8)


def test_returns_without_a_critic_are_refused():
    with pytest.raises(InputError, match="saw no critic"):
        next(cartpole_with({"advantage": lambda rollout: gae(rollout)}).iterate())


def test_groups_are_refilled_by_their_scores_before_penalties_for_length():
    scored = []

    def all_wrong(completions):
        scored.extend(completions)
        return [0.0] * len(completions)

    envs = text_envs(8, reward=all_wrong, length_penalty=0.1)
    ppo = make_ppo(envs, tiny_agent(critic="none"), advantage="grpo", group_size=8, refill_groups=1)
    report = next(ppo.iterate())
    assert len({episode.score for episode in report.episodes}) > 1
    assert len(scored) == 16
