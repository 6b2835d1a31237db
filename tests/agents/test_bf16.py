import numpy as np
import pytest
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from helpers import A, B, C, collect, make_ppo, observe, text_envs, tiny_agent
from ppo_gym.agents.language import scoring
from ppo_gym.agents.language.cpu import bf16
from ppo_gym.agents.language.sampling.fused_linear import sampling_copies


@torch.no_grad()
def decode(agent):
    """Log-probs and values over a few steps, and whether a linear layer's forward was replaced."""
    linear = [x for x in agent.model.modules() if isinstance(x, nn.Linear | Conv1D)]
    replaced = []
    for layer in linear:
        layer.register_forward_pre_hook(lambda x, args: replaced.append("forward" in vars(x)))
    cache, tokens = {}, [A, B, C, C, A]
    results = [agent.act(observe(tokens[:n]), np.arange(1), cache, True)[1:] for n in (2, 3, 4, 5)]
    return results, any(replaced)


@pytest.mark.parametrize("settings", [{}, {"lora_rank": 2}, {"train_blocks": 1}])
@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_weights_rounded_once_act_like_autocast(kind, settings):
    fast = tiny_agent(kind, precision="bf16", **settings)
    list(make_ppo(text_envs(), fast, learning_rate=1e-2).iterate())  # makes an old copy stale
    rounded_once, is_rounded = decode(fast)
    assert is_rounded
    # The plain path rounds in other places too. Gradient checkpointing keeps no rounded copy
    # but decodes alike otherwise, so it must agree closely.
    for switch, atol in (({"fast_paths": False}, 0.05), ({"gradient_checkpointing": True}, 1e-5)):
        other = tiny_agent(kind, precision="bf16", **settings, **switch)
        other.load_state_dict(fast.state_dict())
        expected, is_rounded = decode(other)
        assert not is_rounded
        torch.testing.assert_close(rounded_once, expected, rtol=0, atol=atol)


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
    with sampling_copies(layer, torch.bfloat16)():
        assert torch.equal(layer(x), expected)


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("is_trained", [False, True])
def test_the_head_gives_exact_logits_and_gradients_within_rounding(bias, is_trained):
    torch.manual_seed(0)
    head = nn.Linear(8, 5000, bias).requires_grad_(is_trained)  # more than one chunk of tokens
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
@pytest.mark.parametrize("max_logits", [100, scoring.MAX_LOGITS])
def test_only_bf16_rounds_the_head_s_gradient(precision, is_rounded, max_logits, monkeypatch):
    monkeypatch.setattr(scoring, "MAX_LOGITS", max_logits)
    fast, plain = (tiny_agent("llama", precision=precision, fast_paths=on) for on in (True, False))
    experience = collect(text_envs(), fast)

    def gradient(agent):
        batch = experience.batch(np.arange(len(experience.rows)))
        log_prob = agent.log_prob(batch, experience.actions).sum()
        return torch.autograd.grad(log_prob, agent.model.lm_head.weight)[0]

    exact = gradient(plain)
    error = (gradient(fast) - exact).norm() / exact.norm()
    assert error < 0.01
    assert (error > 1e-5) == is_rounded


def test_layers_that_do_more_than_multiply_are_left_alone():
    class Doubling(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    layers, x = nn.Sequential(Doubling(3, 3), nn.Linear(3, 3)), torch.randn(4, 3)
    layers[1].forward = torch.neg
    with torch.autocast("cpu", torch.bfloat16):
        expected = layers(x)
        with sampling_copies(layers, torch.bfloat16)():
            assert torch.equal(layers(x), expected)
