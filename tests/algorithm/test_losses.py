import pytest
import torch
from torch import tensor

from ppo_gym.algorithm.losses import clipped_objective, step_weights, value_loss


@pytest.mark.parametrize(
    ("advantage", "ratios", "expected"),
    [
        (1, [0.5, 1.5], [0.5, 1.2]),
        (-1, [0.5, 1.5], [-0.8, -1.5]),
        (2, [0.5, 0.9, 1.0, 1.1, 1.5], [1.0, 1.8, 2.0, 2.2, 2.4]),
        (-2, [0.5, 0.9, 1.0, 1.1, 1.5], [-1.6, -1.8, -2.0, -2.2, -3.0]),
    ],
)
def test_objective_has_the_worked_values(advantage, ratios, expected):
    log_prob = tensor(ratios).log()
    objective = clipped_objective(log_prob, log_prob * 0, torch.full_like(log_prob, advantage))
    assert objective.tolist() == pytest.approx(expected)


def test_a_clipped_step_has_no_gradient():
    log_prob = tensor([1.3, 0.9, 1.1]).log().requires_grad_()
    objective = clipped_objective(log_prob, torch.zeros(3), tensor([1.0, -1.0, 0.0])).mean()
    objective.backward()
    assert objective.item() == pytest.approx(0.1)
    assert log_prob.grad.tolist() == pytest.approx([0, -0.3, 0])


@pytest.mark.parametrize(
    ("clipped", "expected"), [(True, [0.394, 0.361, 0.245]), (False, [0.112, 0.203, 0.685])]
)
def test_clipping_holds_three_actions_near_the_old_policy(clipped, expected):
    old, advantage = tensor([0.5, 0.3, 0.2]), tensor([-1.0, 0.5, 2.0])
    logits = old.log().requires_grad_()
    for _ in range(60):
        log_prob = logits.log_softmax(0)
        unclipped = log_prob.exp() / old * advantage
        objective = clipped_objective(log_prob, old.log(), advantage) if clipped else unclipped
        logits = logits + 0.05 * torch.autograd.grad((old * objective).sum(), logits)[0]
    assert logits.softmax(0).tolist() == pytest.approx(expected, abs=1e-3)


def test_no_gradient_reaches_old_log_probs_or_advantages():
    new, old, advantage = (torch.ones(2, requires_grad=True) for _ in range(3))
    clipped_objective(new, old, advantage).sum().backward()
    assert new.grad.tolist() == [1, 1]
    assert old.grad is None
    assert advantage.grad is None


def test_nan_at_an_invalid_position_changes_nothing():
    log_prob = tensor([0.0, torch.nan], requires_grad=True)
    others = tensor([0.0, torch.nan]), tensor([2.0, torch.nan])
    objective = clipped_objective(log_prob, *others, valid=tensor([True, False]))
    objective.sum().backward()
    assert objective.tolist() == log_prob.grad.tolist() == [2, 0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"epsilon": 0}, "epsilon"),
        ({"epsilon": 1}, "epsilon"),
        ({"advantage": torch.ones(2, 1)}, r"Shapes.*advantage is \[2, 1\]"),
        ({"valid": tensor([True])}, "Shapes.*mask"),
        ({"valid": tensor([False, False])}, "empty"),
        ({"valid": tensor([1, 0])}, "boolean"),
        ({"log_prob": tensor([0, 1000.0])}, "ratio is not finite"),
        ({"advantage": tensor([0, torch.inf])}, "advantage is not finite"),
    ],
)
def test_bad_arguments_are_named(change, message):
    good = {"log_prob": torch.zeros(2), "old_log_prob": torch.zeros(2), "advantage": torch.ones(2)}
    with pytest.raises(ValueError, match=message):
        clipped_objective(**good | change)


def test_value_loss_is_half_the_larger_squared_error():
    value, returns = tensor([1.0, -1.0]), tensor([2.0, 2.0])
    assert value_loss(value, returns).tolist() == [0.5, 4.5]
    assert value_loss(value, returns, torch.zeros(2)).tolist() == pytest.approx([1.62, 4.5])


@pytest.mark.parametrize(("reduction", "expected"), [("step", 0.25), ("episode", 0.5)])
def test_steps_or_episodes_count_equally(reduction, expected):
    weights = step_weights(tensor([7, 3, 3, 3]), reduction)
    assert weights @ tensor([1.0, 0, 0, 0]) == pytest.approx(expected)
    assert weights.sum() == pytest.approx(1)
