"""Scoring a slice of the vocabulary at a time gives what a softmax of whole logits does."""

import numpy as np
import pytest
import torch
from torch import nn

from helpers import collect, text_envs, tiny_agent
from ppo_gym.agents.language import fast_passes, scoring
from ppo_gym.agents.language.cpu import linear_scores as module
from ppo_gym.agents.language.cpu.linear_scores import linear_scores

SIZE = 700  # three slices, of which the last is short


@pytest.fixture(autouse=True)
def _small_slices(monkeypatch):
    monkeypatch.setattr(module, "LOGITS_PER_SLICE", 1)
    monkeypatch.setattr(fast_passes, "_FEW_LOGITS", 0)


def both_ways(bias, is_trained, entropy_weight, dtype=torch.float32, spread=1.0):
    torch.manual_seed(0)
    head = nn.Linear(8, SIZE + 20, bias).requires_grad_(is_trained)  # wider than the tokenizer
    hidden = (spread * torch.randn(6, 8)).requires_grad_()
    actions, weights = torch.tensor([0, 255, 256, 511, 512, SIZE - 1]), torch.randn(6)
    policy = torch.distributions.Categorical(logits=head(hidden)[:, :SIZE])
    results = []
    for log_prob, entropy in (
        linear_scores(hidden, head.weight, head.bias, actions, SIZE, dtype),
        (policy.log_prob(actions), policy.entropy()),
    ):
        loss = log_prob + entropy_weight * entropy if entropy_weight else log_prob
        inputs = [hidden, *(head.parameters() if is_trained else [])]
        results.append([log_prob, entropy, *torch.autograd.grad(loss @ weights, inputs)])
    return results


@pytest.mark.parametrize("max_logits", [1, scoring.MAX_LOGITS], ids=["recomputed", "kept"])
@pytest.mark.parametrize("entropy_weight", [0, 0.5])
@pytest.mark.parametrize("is_trained", [False, True])
@pytest.mark.parametrize("bias", [False, True])
def test_scores_and_gradients_are_the_softmax_s(
    bias, is_trained, entropy_weight, max_logits, monkeypatch
):
    monkeypatch.setattr(scoring, "MAX_LOGITS", max_logits)
    torch.testing.assert_close(*both_ways(bias, is_trained, entropy_weight))


def test_logits_that_are_hundreds_apart_do_not_overflow():
    torch.testing.assert_close(*both_ways(True, True, 0.5, spread=200), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("is_trained", [False, True])
def test_bf16_rounds_the_gradients_and_not_the_scores(is_trained):
    ours, exact = both_ways(False, is_trained, 0, torch.bfloat16)
    torch.testing.assert_close(ours[:2], exact[:2])
    errors = [(a - b).norm() / b.norm() for a, b in zip(ours[2:], exact[2:], strict=True)]
    assert 1e-5 < max(errors) < 0.01


@pytest.mark.parametrize(
    ("kind", "config", "is_sliced"),
    [
        ("gpt2", {}, True),
        ("phi", {}, True),  # with a bias
        ("gemma2", {"final_logit_softcapping": 30.0}, False),
        ("granite", {"logits_scaling": 2.0}, False),
    ],
)
def test_an_agent_slices_only_logits_that_are_its_head_s(kind, config, is_sliced):
    fast, plain = (tiny_agent(kind, config, temperature=0.7, fast_paths=x) for x in (True, False))
    experience, results = collect(text_envs(), plain), []
    for agent in (fast, plain):
        batch = experience.batch(np.arange(len(experience.rows)))
        log_prob, entropy, _ = agent.evaluate(batch, experience.actions)
        assert ("LinearScores" in log_prob.grad_fn.name()) == (is_sliced and agent is fast)
        gradients = torch.autograd.grad((log_prob + entropy).mean(), [*agent.model.parameters()])
        results.append([log_prob, entropy, *(x.to_dense() for x in gradients)])
    torch.testing.assert_close(*results)


def test_in_bf16_a_confident_token_keeps_its_small_gradient():
    torch.manual_seed(0)
    weight, actions = torch.randn(SIZE, 32), torch.tensor([300])
    hidden = (0.5 * weight[actions]).requires_grad_()
    ours = linear_scores(hidden, weight, None, actions, SIZE, torch.bfloat16)[0]
    exact = (hidden.double() @ weight.double().T).log_softmax(1)[0, 300]
    assert exact.exp() > 0.99
    ours, exact = (torch.autograd.grad(x.sum(), hidden)[0] for x in (ours, exact))
    assert (ours - exact).norm() < 0.02 * exact.norm()
