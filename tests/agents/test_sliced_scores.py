"""Scoring logits in slices gives what scoring them at once does."""

from functools import partial

import pytest
import torch

from helpers import make_ppo, text_envs, tiny_agent, weights_of
from ppo_gym.agents.language import scoring
from ppo_gym.agents.language.cpu import sliced_scores
from ppo_gym.agents.language.cpu.sliced_scores import in_slices

ROWS, WIDTH = 4 * torch.get_num_threads() + 1, 12  # the last slice is short


@pytest.fixture(autouse=True)
def small_slices(monkeypatch):
    monkeypatch.setattr(sliced_scores, "LOGITS_PER_SLICE", 2 * WIDTH)


def at_once(score, *inputs):
    return score(*inputs)


def inputs(is_masked):
    torch.manual_seed(0)
    logits, actions = torch.randn(ROWS, WIDTH, requires_grad=True), torch.randint(1, 10, (ROWS,))
    allowed = torch.stack([actions, actions - 1, torch.full_like(actions, -1)], 1)
    allowed[::3] = -1  # these rows are free
    score = partial(scoring.scores_of, vocabulary_size=10, temperature=0.7, with_entropy=True)
    return score, logits, actions, allowed if is_masked else None


@pytest.mark.parametrize("is_masked", [False, True])
@pytest.mark.parametrize("used", [[0], [1], [0, 1]], ids=["log_prob", "entropy", "both"])
def test_scores_and_their_gradients_are_the_same(is_masked, used):
    results = []
    for apply in (in_slices, at_once):
        score, logits, actions, allowed = inputs(is_masked)
        scores = apply(score, logits, actions, allowed)
        sum(scores[i] @ torch.randn(ROWS) for i in used).backward()
        results.append([scores, logits.grad])
    torch.testing.assert_close(*results)


def test_scores_that_get_no_gradient_pass_none_on():
    class Stop(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x.clone())
        backward = staticmethod(lambda *_: None)

    score, logits, actions, allowed = inputs(is_masked=False)
    log_prob, _ = in_slices(score, logits, actions, allowed)
    (Stop.apply(log_prob).sum() + logits.sum()).backward()
    assert logits.grad.eq(1).all()


def test_the_gradient_has_a_gradient():
    results = []
    for apply in (in_slices, at_once):
        score, logits, actions, allowed = inputs(is_masked=True)
        log_prob, _ = apply(score, logits, actions, allowed)
        [gradient] = torch.autograd.grad(log_prob.exp().sum(), logits, create_graph=True)
        results.append(torch.autograd.grad(gradient.square().sum(), logits))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("max_logits", [64, scoring.MAX_LOGITS])
def test_an_agent_trains_as_it_does_without_fast_paths(max_logits, monkeypatch):
    monkeypatch.setattr(scoring, "MAX_LOGITS", max_logits)
    sliced, slices = [], sliced_scores._slices
    monkeypatch.setattr(sliced_scores, "_slices", lambda *x: sliced.append(1) or slices(*x))
    fast, plain = (tiny_agent("llama", fast_paths=on) for on in (True, False))
    plain.load_state_dict(fast.state_dict())
    for agent in (plain, fast):
        ppo = make_ppo(text_envs(), agent, ent_coef=0.1, learning_rate=1e-3)
        list(ppo.iterate())
        assert bool(sliced) == (agent is fast)
    torch.testing.assert_close(weights_of(fast), weights_of(plain))
