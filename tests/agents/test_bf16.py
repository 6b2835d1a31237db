from contextlib import nullcontext

import numpy as np
import pytest
import torch
from torch import nn

from helpers import A, B, C, collect, make_ppo, observe, text_envs, tiny_agent
from ppo_gym.agents.language import agent as language
from ppo_gym.agents.language import decoding
from ppo_gym.models import bf16


@pytest.mark.parametrize("settings", [{}, {"lora_rank": 2}, {"train_blocks": 1}])
@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_weights_rounded_once_act_like_autocast(kind, settings, monkeypatch):
    def second_rollout():
        agent = tiny_agent(kind, precision="bf16", **settings)
        _, report = make_ppo(text_envs(), agent, num_iterations=2, learning_rate=1e-2).iterate()
        return report.rollout.values, report.rollout.rewards

    uses, in_use = [], bf16.RoundedWeights.in_use
    monkeypatch.setattr(bf16.RoundedWeights, "in_use", lambda self: uses.append(1) or in_use(self))
    rounded_once = second_rollout()
    assert uses
    monkeypatch.setattr(decoding.Decoder, "_rounded_weights", lambda self: nullcontext())
    torch.testing.assert_close(rounded_once, second_rollout())


@torch.no_grad()
def test_a_cache_that_a_script_keeps_acts_with_the_new_weights_in_a_new_episode():
    agent, kept = tiny_agent(precision="bf16"), {}

    def play(cache):
        env = np.arange(1)
        return [agent.act(observe(x), env, cache, True) for x in ([A, B], [A, B, C])]

    play(kept)
    nn.init.normal_(agent.model.transformer.h[0].mlp.c_proj.weight)
    torch.testing.assert_close(play(kept), play({}))


def test_a_layer_that_leaves_autocast_keeps_its_fp32_weights():
    layer, x = nn.Linear(3, 2), torch.randn(4, 3)
    expected = layer(x)
    with bf16.RoundedWeights(layer).in_use():
        assert torch.equal(layer(x), expected)


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("is_trained", [False, True])
def test_the_head_gives_exact_logits_and_gradients_within_rounding(bias, is_trained, monkeypatch):
    monkeypatch.setattr(bf16, "_TOKENS_AT_ONCE", 7)
    torch.manual_seed(0)
    head = nn.Linear(8, 20, bias).requires_grad_(is_trained)
    x = torch.randn(1, 5, 8, requires_grad=True)
    inputs = [x, *(head.parameters() if is_trained else [])]
    plain = head(x).mul_(2)  # some models scale their logits in place
    with bf16.with_bf16_backward(head):
        logits = head(x).mul_(2)
    assert torch.equal(logits, plain)
    gradients = [torch.autograd.grad(y.logsumexp(-1).sum(), inputs) for y in (logits, plain)]
    errors = [(ours - exact).norm() / exact.norm() for ours, exact in zip(*gradients, strict=True)]
    assert 0 < max(errors) < 0.01


@pytest.mark.parametrize(("precision", "is_rounded"), [("bf16", True), ("fp32", False)])
@pytest.mark.parametrize("most_logits", [100, 2**25])
def test_only_bf16_rounds_the_head_s_gradient(precision, is_rounded, most_logits, monkeypatch):
    monkeypatch.setattr(language, "_MOST_LOGITS", most_logits)
    agent = tiny_agent("llama", precision=precision)
    experience = collect(text_envs(), agent)

    def gradient():
        batch = experience.batch(np.arange(len(experience.rows)))
        log_prob = agent.log_prob(batch, experience.actions).sum()
        return torch.autograd.grad(log_prob, agent.model.lm_head.weight)[0]

    ours = gradient()
    monkeypatch.setattr(language, "with_bf16_backward", lambda head: nullcontext())
    error = (ours - gradient()).norm() / ours.norm()
    assert error < 0.01
    assert (error > 0) == is_rounded


def test_layers_that_do_more_than_multiply_are_left_alone():
    class Doubling(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    layers, x = nn.Sequential(Doubling(3, 3), nn.Linear(3, 3)), torch.randn(4, 3)
    layers[1].forward = torch.neg
    with torch.autocast("cpu", torch.bfloat16):
        expected = layers(x)
        with bf16.RoundedWeights(layers).in_use():
            assert torch.equal(layers(x), expected)


def test_gradient_checkpointing_keeps_no_rounded_copy(monkeypatch):
    copies = []
    monkeypatch.setattr(decoding, "RoundedWeights", copies.append)
    collect(text_envs(), tiny_agent(precision="bf16", gradient_checkpointing=True))
    assert not copies
