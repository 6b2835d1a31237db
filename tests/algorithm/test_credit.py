"""Credit within a turn, DPPO, the critic's own epochs, and micro-batches of tokens."""

import gymnasium as gym
import numpy as np
import pytest
import torch

from helpers import make_ppo, text_envs, tiny_agent, weights_of
from ppo_gym import InputError
from ppo_gym.algorithm.advantages import Rollout, gae, reinforce
from ppo_gym.algorithm.losses import PolicyBatch, dppo_loss
from ppo_gym.algorithm.minibatches import micro_batches


def test_gamma_and_lambda_act_between_turns_alone():
    def column(*numbers):
        return torch.tensor(numbers)[:, None]

    rollout = Rollout(
        rewards=column(0.0, 0, 0, 0, 1),
        values=column(0.1, 0.2, 0.3, 0.4, 0.5),
        next_values=column(0.2, 0.3, 0.4, 0.5, 0),
        ends=column(False, False, False, False, True),
        valid=torch.ones(5, 1, dtype=torch.bool),
        mid_turn=column(True, True, False, True, False),
        group=torch.zeros(1),
        gamma=0.9,
        gae_lambda=0.5,
    )
    first_turn = 0.9 * (0.5 * 0.4 + 0.5 * 1)  # half the critic's word, and half the reward
    assert gae(rollout)[1].flatten().tolist() == pytest.approx([first_turn] * 3 + [1, 1])
    assert reinforce(rollout).flatten().tolist() == pytest.approx([0.9] * 3 + [1, 1])


def test_by_default_the_score_reaches_the_first_token_undiminished():
    envs = text_envs(2, max_new_tokens=50, end_tokens=[], reward=lambda prompts: [1.0, 3.0])
    ppo = make_ppo(envs, tiny_agent(), kl_coef=0)
    assert gae(next(ppo.iterate()).rollout)[1][0].tolist() == pytest.approx([1, 3], abs=1e-4)
    assert ppo.config.adam_epsilon == 1e-8


def test_the_lambda_of_turns_is_never_applied_to_each_token():
    unmarked = text_envs()
    unmarked.metadata = unmarked.metadata | {"has_turns": False}
    cases = (text_envs(), "turn"), (text_envs(), "step"), (unmarked, "turn")
    got = [make_ppo(envs, tiny_agent(), discount_by=by).config.gae_lambda for envs, by in cases]
    assert got == [0.4, 0.95, 0.95]


@pytest.mark.parametrize(
    ("old", "new", "advantage", "are_densities", "moves"),
    [
        (0.01, 0.05, 1, False, True),
        (0.01, 0.05, 1, True, False),
        (0.5, 0.75, 1, False, False),
        (0.5, 0.75, -1, False, True),
        (0.99, 0.78, -1, False, False),
        (0.5, 0.35, -1, False, True),
    ],
)
def test_dppo_masks_by_the_change_in_probability(old, new, advantage, are_densities, moves):
    log_prob = torch.tensor([new]).log().requires_grad_()
    batch = PolicyBatch(
        log_prob=log_prob,
        old_log_prob=torch.tensor([old]).log(),
        reference_log_prob=None,
        advantage=torch.tensor([float(advantage)]),
        episode=torch.zeros(1),
        clip_coef=0.2,
        are_densities=are_densities,
    )
    dppo_loss(batch).sum().backward()
    assert log_prob.grad.item() == pytest.approx(-new / old * advantage * moves)


def test_dppo_with_more_critic_epochs_learns_cartpole():
    envs = gym.make_vec("CartPole-v1", 32)
    settings = {"num_steps": 32, "num_iterations": 30, "learning_rate": 2e-3, "norm_reward": True}
    *_, last = make_ppo(envs, surrogate="dppo", critic_epochs=6, **settings).iterate()
    assert last.metrics["charts/episodic_return"] > 80


@pytest.mark.parametrize("critic_epochs", [1, 2, 5])
@pytest.mark.parametrize("is_text", [False, True])
def test_the_critic_takes_its_own_number_of_epochs(is_text, critic_epochs):
    envs, agent = (text_envs(), tiny_agent()) if is_text else (gym.make_vec("Pendulum-v1", 2), None)
    ppo = make_ppo(envs, agent, update_epochs=2, num_minibatches=2, critic_epochs=critic_epochs)
    next(ppo.iterate())
    counts = {
        ("critic" in name, int(x))
        for name, x in ppo.learner.optimizer.tensors().items()
        if name.endswith("count")
    }
    assert counts == {(False, 4), (True, 2 * critic_epochs)}


def test_critic_epochs_need_a_critic():
    with pytest.raises(InputError, match="--critic-epochs"):
        make_ppo(text_envs(), tiny_agent(critic="none"), advantage="grpo", critic_epochs=2)


def test_micro_batches_hold_their_tokens_with_the_padding():
    lengths = [900, 10, 300, 10, 3000, 400, 12]
    sequence_ids = np.arange(len(lengths)).repeat(2)
    tokens = np.array([(length - 1, 1) for length in lengths]).flatten()
    parts = micro_batches(sequence_ids, None, tokens, 1200)
    held = [sorted(lengths[i] for i in set(sequence_ids[part])) for part in parts]
    assert held == [[10, 10, 12, 300], [400], [900], [3000]]


def test_micro_batches_of_tokens_change_no_weight():
    weights, sizes = [], []
    for most in (20, 10_000):
        agent = tiny_agent()
        torch.nn.init.constant_(agent.critic.head.weight, 0.01)
        evaluate, own = agent.evaluate, []
        agent.evaluate = lambda batch, x, f=evaluate, own=own: (
            own.append(batch.input_ids.numel()) or f(batch, x)
        )
        next(make_ppo(text_envs(16), agent, micro_batch_tokens=most, adam_epsilon=1e-3).iterate())
        weights.append(weights_of(agent))
        sizes.append(max(own))
    assert sizes[0] <= 20 < sizes[1]
    torch.testing.assert_close(*weights)
