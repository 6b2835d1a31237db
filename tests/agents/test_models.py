"""Any causal model: each as a tiny random one, against its own forward pass."""

import numpy as np
import pytest
import torch

from helpers import A, B, C, collect, make_ppo, text_envs, tiny_agent, tiny_model
from ppo_gym import InputError

EXPERTS = {"num_experts_per_tok": 2}
MODELS = {
    "gpt2": {},
    "llama": {"attention_dropout": 0.5},
    "qwen2": {"vocab_size": 32},
    "qwen3": {},
    "gpt_neox": {"vocab_size": 32},
    "gemma2": {"sliding_window": 4, "final_logit_softcapping": 0.5, "attn_logit_softcapping": 1.0},
    "gemma3_text": {"sliding_window": 4},
    "mistral": {"sliding_window": 4},
    "mixtral": {"num_local_experts": 4, **EXPERTS},
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 8, **EXPERTS},
    "cohere": {"logit_scale": 0.3},
    "granite": {"logits_scaling": 3.0},
    "opt": {"word_embed_proj_dim": 8, "ffn_dim": 32, "dropout": 0.5, "init_std": 0.2},
    "bloom": {},
    "mamba": {},
}


@pytest.mark.filterwarnings("ignore:Mamba.*without a cache")
@pytest.mark.filterwarnings("error:(?!Mamba).*without a cache")
@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("fast_paths", [False, True])
def test_log_probs_equal_those_of_the_model_s_own_forward_pass(kind, fast_paths):
    agent = tiny_agent(kind, MODELS[kind], fast_paths=fast_paths)
    model = tiny_model(kind, **MODELS[kind]).eval()
    experience = collect(text_envs(6), agent)
    batch = experience.batch(np.arange(len(experience.rows)))
    own = [
        model(batch.input_ids[sequence, : position + 1][None])
        .logits[0, -1, :8]
        .log_softmax(0)[token]
        for sequence, position, token in zip(
            batch.sequence, batch.position, experience.actions, strict=True
        )
    ]
    torch.testing.assert_close(experience.log_probs[experience.valid], torch.stack(own))
    torch.testing.assert_close(agent.evaluate(batch, experience.actions)[0], torch.stack(own))


@pytest.mark.filterwarnings("ignore:Mamba.*without a cache")
@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("kind", MODELS)
def test_the_top_block_trains(kind, checkpointing):
    agent = tiny_agent(kind, MODELS[kind], train_blocks=1, gradient_checkpointing=checkpointing)
    _, report = make_ppo(text_envs(), agent, num_iterations=2, learning_rate=1e-2).iterate()
    assert report.metrics["losses/sampler_gap"] < 1e-4
    assert abs(report.metrics["objective/kl"]) > 1e-5


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
@pytest.mark.parametrize("fast_paths", [False, True])
def test_gradient_checkpointing_keeps_less_and_changes_no_gradient(kind, fast_paths):
    def gradient(on):
        agent = tiny_agent(kind, MODELS[kind], gradient_checkpointing=on, fast_paths=fast_paths)
        kept = []
        experience = collect(text_envs(), agent)
        batch = experience.batch(np.arange(len(experience.rows)))
        with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):
            loss = sum(agent.evaluate(batch, experience.actions)).sum()
        loss.backward()
        return sum(x.numel() for x in kept), [x.grad.to_dense() for x in agent.parameters()]

    (all_kept, plain), (few_kept, recomputed) = gradient(False), gradient(True)
    assert few_kept < all_kept / 2
    torch.testing.assert_close(recomputed, plain)


def test_a_model_that_sees_the_future_is_refused():
    assert tiny_model("bert")(torch.tensor([[A, B, C]])).logits.shape == (1, 3, 8)
    with pytest.raises(InputError, match="change with later tokens"):
        tiny_agent("bert")
