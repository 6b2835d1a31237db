"""The small options of the update, by hand and on CartPole."""

import math

import gymnasium as gym
import numpy as np
import pytest
import torch

import ppo_gym
from helpers import Countdown, collect, make_ppo, text_envs, tiny_agent, vector, weights_of
from ppo_gym.algorithm.advantages import Rollout, gae, length_lambda, reinforce
from ppo_gym.algorithm.learning_rate import rate_factor
from ppo_gym.algorithm.losses import clipped_loss


def one_episode(**settings):
    column = lambda *x: torch.tensor(x)[:, None]  # noqa: E731
    return Rollout(
        rewards=column(1.0, 0.0, 2.0),
        values=column(1.0, 2.0, 1.0),
        next_values=column(2.0, 1.0, 0.0),
        ends=column(False, False, True),
        valid=column(True, True, True),
        group=torch.zeros(1).long(),
        **settings,
    )


def test_the_critics_own_lambda_by_hand():
    advantages, returns = gae(one_episode(gamma=1.0, gae_lambda=0.5, critic_lambda=1.0))
    assert advantages.flatten().tolist() == [1.75, -0.5, 1.0]  # of the deltas 2, -1 and 1
    assert returns.flatten().tolist() == [3.0, 2.0, 2.0]


def test_discounted_returns_by_hand():
    assert reinforce(one_episode(gamma=0.5, gae_lambda=0.1)).flatten().tolist() == [1.5, 1.0, 2.0]


def test_lambda_follows_the_length_down_to_its_floor():
    valid = torch.arange(200)[:, None] < torch.tensor([200, 10])
    lambdas = length_lambda(torch.arange(2).expand(200, 2), valid, 0.05, 0.8)
    assert lambdas[0].tolist() == pytest.approx([0.9, 0.8])


def test_schedules_by_hand():
    assert rate_factor("linear", 0.25, 9, 0) == 0.75
    assert rate_factor("cosine", 1 / 3, 9, 0) == pytest.approx((1 + math.cos(math.pi / 3)) / 2)
    assert [rate_factor("constant", 0.5, i, 4) for i in range(5)] == [0.25, 0.5, 0.75, 1, 1]


GROUPS = {"advantage": "grpo", "episode_step_limit": 15}


@pytest.mark.filterwarnings("ignore:An episode was truncated")
@pytest.mark.parametrize(
    ("base", "option"),
    [
        ({}, {"lr_schedule": "cosine"}),
        ({}, {"warmup_iterations": 2}),
        ({}, {"weight_decay": 0.1}),
        ({}, {"adam_epsilon": 1e-8}),
        ({}, {"critic_learning_rate": 1e-4}),
        ({}, {"critic_lambda": 1.0}),
        ({"gae_lambda": 0.0}, {"adaptive_lambda": 0.5}),
        ({}, {"recompute_advantages": True}),
        ({"learning_rate": 0.05}, {"dual_clip": 1.01}),
        ({"num_steps": None}, {"loss_reduction": "constant"}),
        (GROUPS, {"mask_truncated": True}),
        (GROUPS | {"group_size": 2}, {"refill_groups": 2}),
    ],
    ids=lambda settings: ",".join(settings),
)
def test_it_changes_training_on_cartpole(base, option):
    def trained(**settings):
        envs = gym.make_vec("CartPole-v1", 8, vectorization_mode="sync")
        short = {} if "advantage" in base else {"num_steps": 16}
        ppo = make_ppo(envs, num_iterations=3, **short | base | settings)
        list(ppo.iterate())
        return weights_of(ppo.agent)

    changed = trained(**option)
    assert changed.isfinite().all()
    assert not torch.equal(trained(), changed)


def test_the_critics_rate_moves_the_critic_alone():
    ppo = make_ppo(
        vector(Countdown(3), Countdown(5)),
        num_steps=10,
        update_epochs=1,
        num_minibatches=1,
        learning_rate=1e-3,
        critic_learning_rate=1e-2,
    )
    before = weights_of(ppo.agent), weights_of(ppo.agent.critic)
    list(ppo.iterate())
    moves = (weights_of(ppo.agent) - before[0]).abs()
    of_critic = (weights_of(ppo.agent.critic) - before[1]).abs()
    assert of_critic.max() == pytest.approx(1e-2, rel=0.01)  # Adam's first step is the rate
    assert (moves > 1.01e-3).sum() == (of_critic > 1.01e-3).sum()


def test_a_reply_that_ran_out_gets_no_gradient():
    gradients = []

    def loss(batch):
        batch.log_prob.register_hook(lambda x: gradients.append((x, batch.is_masked)))
        return clipped_loss(batch)

    ppo = make_ppo(text_envs(16), tiny_agent(), mask_truncated=True, extend={"policy_loss": loss})
    [report] = ppo.iterate()
    gradient, is_masked = map(torch.cat, zip(*gradients, strict=True))
    ran_out = sum(x.length for x in report.episodes if not x.info["ended"])
    assert is_masked.sum() == ran_out * ppo.config.update_epochs > 0
    assert not gradient[is_masked].any()
    assert gradient[~is_masked].any()


def test_refilling_trains_on_groups_that_differ():
    def rare(completions):
        return [float(text.startswith("a")) for text in completions]

    settings = {"advantage": "grpo", "group_size": 2, "refill_groups": 20}
    ppo = make_ppo(text_envs(8, reward=rare), tiny_agent(), **settings)
    buffer = ppo.collector.next_rollout(0, 0.0)
    scores = buffer.rewards.sum(0)[buffer.valid.any(0)].view(-1, 2)
    assert scores.sum(1).tolist() == [1.0] * 4
    assert buffer.dropped
    log_prob, *_ = ppo.agent.evaluate(buffer.batch(np.arange(len(buffer.rows))), buffer.actions)
    torch.testing.assert_close(log_prob, buffer.log_probs[buffer.valid], atol=1e-5, rtol=0)


@pytest.mark.parametrize("sampling", [{"top_k": 3}, {"top_p": 0.6}, {"top_k": 4, "top_p": 0.9}])
def test_the_update_keeps_the_tokens_that_were_sampled_among(sampling):
    agent = tiny_agent(**sampling)
    buffer = collect(text_envs(), agent)
    batch = buffer.batch(np.arange(len(buffer.rows)))
    log_prob, entropy, _ = agent.evaluate(batch, buffer.actions)
    torch.testing.assert_close(log_prob, buffer.log_probs[buffer.valid], atol=1e-5, rtol=0)
    assert entropy.max() <= math.log(sampling.get("top_k", 5))
    moved = tiny_agent(config={"initializer_range": 1.0}, **sampling)  # it prefers other tokens
    assert moved.evaluate(batch, buffer.actions)[0].isfinite().all()


def test_an_option_of_a_critic_is_refused_without_one():
    with pytest.raises(ppo_gym.InputError, match="Leave out critic_lambda"):
        ppo_gym.make("CartPole-v1", recipe="grpo", critic_lambda=0.9)
