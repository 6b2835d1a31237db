import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import tensor

from ppo_gym.algorithm.advantages import Rollout, gae, normalize
from ppo_gym.algorithm.reference import shape_rewards


def one_episode(rewards, values, gamma, gae_lambda, padding=0):
    def column(numbers, fill):
        return tensor([*numbers, *[fill] * padding])[:, None]

    return Rollout(
        rewards=column(rewards, torch.nan),
        values=column(values, torch.nan),
        next_values=column([*values[1:], 0.0], torch.nan),
        ends=column([False] * (len(rewards) - 1) + [True], False),
        valid=column([True] * len(rewards), False),
        group=tensor([0]),
        gamma=gamma,
        gae_lambda=gae_lambda,
    )


def test_undiscounted_every_return_is_the_final_score():
    _, returns = gae(one_episode([0.0, 0.0, 0.7], [5.0, -2.0, 1.0], gamma=1, gae_lambda=1))
    assert returns.flatten().tolist() == pytest.approx([0.7] * 3, abs=1e-6)


def test_lambda_zero_gives_the_one_step_error():
    advantages, _ = gae(one_episode([1.0, 0.0, 3.0], [5.0, -2.0, 1.0], gamma=0.5, gae_lambda=0))
    assert advantages.flatten().tolist() == [-5, 2.5, 2]


def test_padding_after_the_end_changes_nothing():
    _, returns = gae(one_episode([0.0, 0.0, 1.0], [3.0] * 3, gamma=0.5, gae_lambda=1, padding=5))
    assert returns.flatten().tolist() == [0.25, 0.5, 1, 0, 0, 0, 0, 0]


@given(st.integers(0, 1000), st.floats(0, 1), st.floats(0, 1))
def test_gae_equals_its_definition_as_a_sum(seed, gamma, gae_lambda):
    torch.manual_seed(seed)
    rewards, values, next_values = torch.randn(3, 7, 2)
    ends = torch.rand(7, 2) < 0.3
    tensors = {"rewards": rewards, "values": values, "next_values": next_values, "ends": ends}
    rollout = Rollout(
        **tensors, valid=ends | True, group=tensor([0, 1]), gamma=gamma, gae_lambda=gae_lambda
    )
    expected = torch.zeros(7, 2)
    for env in range(2):
        for t in range(7):
            for k in range(t, 7):
                delta = rewards[k, env] + gamma * next_values[k, env] - values[k, env]
                expected[t, env] += (gamma * gae_lambda) ** (k - t) * delta
                if ends[k, env]:
                    break
    torch.testing.assert_close(gae(rollout)[0], expected)


def test_the_penalty_is_at_every_action_and_the_score_at_the_last():
    shaped = shape_rewards(tensor([0, 0, 1.0]), tensor([-1, -2, -1.0]), tensor([-2, -1, -3.0]), 0.1)
    assert shaped.tolist() == pytest.approx([-0.1, 0.1, 0.8])


def test_normalising_uses_the_unbiased_spread():
    assert normalize(tensor([1.0, 2.0, 3.0])).tolist() == pytest.approx([-1, 0, 1])


@pytest.mark.parametrize("count", [1, 2, 24])
def test_equal_inputs_normalise_to_zero(count):
    assert normalize(torch.full((count,), 0.9)).tolist() == [0] * count
