import numpy as np
import pytest
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from helpers import A, B, C, collect, make_ppo, observe, text_envs, tiny_agent
from ppo_gym.agents.language.fused_linear import sampling_copies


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


@pytest.mark.parametrize(
    ("kind", "config"), [("llama", {"num_key_value_heads": 1}), ("mistral", {"sliding_window": 3})]
)
def test_attention_by_products_scores_and_trains_within_rounding_of_fp32(kind, config):
    fast = tiny_agent(kind, config, precision="bf16")
    exact = tiny_agent(kind, config, fast_paths=False)
    experience = collect(text_envs(prompts=["abcdefg", "abcdeff", "c"], max_prompt_tokens=8), fast)
    batch = experience.batch(np.arange(len(experience.rows)))
    ours, expected = (x.log_prob(batch, experience.actions) for x in (fast, exact))
    for log_prob in (ours, experience.log_probs[experience.valid]):
        torch.testing.assert_close(log_prob, expected, rtol=0, atol=0.05)
    ours, expected = (
        torch.autograd.grad(log_prob.sum(), x.model.model.layers[0].self_attn.k_proj.weight)[0]
        for log_prob, x in ((ours, fast), (expected, exact))
    )
    assert (ours - expected).norm() < 0.05 * expected.norm()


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
