import copy
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from helpers import (
    A,
    B,
    C,
    collect,
    letter_tokenizer,
    make_ppo,
    observe,
    text_envs,
    tiny_agent,
    tiny_model,
    weights_of,
)
from ppo_gym.agents import LanguageAgent
from ppo_gym.agents.language import agent as language
from ppo_gym.agents.language import decoding, passes, precision
from ppo_gym.compute import optimizer
from ppo_gym.models import causal_lm, fast_layers, lora

IDS = torch.tensor([[A, B, C, A], [C, C, B, A]])


@pytest.fixture
def _on_any_cpu(monkeypatch):
    if not hasattr(torch.ops.mkldnn, "_linear_pointwise"):
        pytest.skip("this torch has no oneDNN")
    monkeypatch.setattr(fast_layers, "onednn_pays", lambda: True)
    monkeypatch.setattr(fast_layers, "_NARROWEST", 1)


@pytest.mark.usefixtures("_on_any_cpu")
@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_fast_layers_give_the_plain_logits_and_gradients(kind):
    plain, fast = tiny_model(kind).eval(), tiny_model(kind).eval()
    for model in (plain, fast):
        for weight in list(model.parameters())[4::2]:
            weight.requires_grad_(False)
    fast_layers.speed_up(fast)
    assert {type(x) for x in fast.modules()} != {type(x) for x in plain.modules()}
    results = []
    for model in (plain, fast):
        logits = model(IDS).logits
        logits.square().mean().backward()
        results.append(
            [logits, *(w.grad.to_dense() for w in model.parameters() if w.requires_grad)]
        )
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("onednn", [False, True])
@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_a_model_with_fast_layers_is_and_exports_the_plain_one(kind, onednn, request, monkeypatch):
    monkeypatch.setattr(fast_layers, "onednn_pays", lambda: False)
    if onednn:
        request.getfixturevalue("_on_any_cpu")
    agent, expected = tiny_agent(kind, train_blocks=1), tiny_model(kind).eval()(IDS).logits
    agent.export("model")
    for model in (agent.model, AutoModelForCausalLM.from_pretrained("model")):
        torch.testing.assert_close(model(IDS).logits, expected)


def test_the_values_given_while_acting_are_the_critic_s():
    agent = tiny_agent()
    experience = collect(text_envs(), agent)
    assert experience.known_values.any()
    recomputed = experience.per_step(lambda batch, _: agent.value(batch))
    torch.testing.assert_close(experience.known_values, recomputed)


def scores_and_gradients(agent, experience):
    steps = np.arange(len(experience.rows))
    scores = agent.evaluate(experience.batch(steps), experience.actions)
    weights = [weight for weight in agent.parameters() if weight.requires_grad]
    gradients = torch.autograd.grad(sum(x.mean() for x in scores), weights)
    return [*scores, *(gradient.to_dense() for gradient in gradients)]


@pytest.mark.parametrize(
    ("kind", "config"), [("gpt2", {}), ("llama", {}), ("gemma2", {"sliding_window": 3})]
)
def test_a_shared_start_changes_no_score_or_gradient(kind, config, monkeypatch):
    agent = tiny_agent(kind, config, critic="separate")
    experience = collect(text_envs(prompts=["abcdeab", "abcdef", "abcdeggg"]), agent)
    assert agent._passes.can_share
    assert experience.batch(np.arange(len(experience.rows))).shared == 5
    results = []
    for threshold in (1, 10**9):
        monkeypatch.setattr(passes, "_WORTH_SHARING", threshold)
        results.append(scores_and_gradients(agent, experience))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_fused_lora_layers_are_peft_s(kind, monkeypatch):
    fused = tiny_agent(kind, lora_rank=2, lora_alpha=3)
    monkeypatch.setattr(lora, "fuse_layers", lambda model: None)
    plain = tiny_agent(kind, lora_rank=2, lora_alpha=3)
    for weight in fused.parameters():
        if weight.requires_grad:
            torch.nn.init.normal_(weight, std=0.2)
    plain.load_state_dict(fused.state_dict())
    experience = collect(text_envs(), plain)
    torch.testing.assert_close(*(scores_and_gradients(x, experience) for x in (fused, plain)))


def test_the_cache_grows_past_its_spare_room_and_shares_equal_prompts(monkeypatch):
    monkeypatch.setattr(decoding, "_SPARE_TOKENS", 2)
    agent = tiny_agent("llama")
    experience = collect(text_envs(max_new_tokens=12), agent, group_size=4)
    torch.testing.assert_close(experience.log_probs, experience.per_step(agent.log_prob))


def test_an_inactive_adapter_stays_inactive():
    def adapting(name):
        return LoraConfig(r=2, target_modules=[name], init_lora_weights=False)

    model = get_peft_model(tiny_model("llama"), adapting("q_proj"))
    model.add_adapter("other", adapting("v_proj"))
    expected = model.eval()(IDS).logits
    torch.testing.assert_close(LanguageAgent(model, letter_tokenizer()).model(IDS).logits, expected)


def test_nothing_is_reused_where_positions_depend_on_the_length():
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    checked = tiny_agent("llama", {"rope_parameters": rope}, train_blocks=1)._passes
    assert (checked.can_share, checked.can_replay) == (False, False)


@pytest.mark.parametrize("most_logits", [20, 10**6])
def test_the_sparse_embedding_gradient_trains_like_the_dense_one(most_logits, monkeypatch):
    monkeypatch.setattr(language, "_MOST_LOGITS", most_logits)
    monkeypatch.setattr(optimizer, "_ROWS_AT_ONCE", 3)

    def trained():
        agent = tiny_agent(critic="separate")
        list(make_ppo(text_envs(), agent, micro_batch_size=2, learning_rate=1e-3).iterate())
        assert not agent.model.get_input_embeddings().sparse  # the model stays a plain one
        assert agent.model.lm_head.weight is agent.model.get_input_embeddings().weight
        return weights_of(agent)

    sparse = trained()
    monkeypatch.setattr(passes, "sparse_embedding_gradient", nullcontext)
    monkeypatch.setattr(language, "tied_head_gradient_last", nullcontext)
    torch.testing.assert_close(sparse, trained())


def test_adam_clips_and_steps_a_sparse_gradient_like_a_dense_one(monkeypatch):
    monkeypatch.setattr(optimizer, "_ROWS_AT_ONCE", 3)
    results = []
    for sparse in (True, False):
        torch.manual_seed(0)
        table = torch.nn.Embedding(8, 4, sparse=sparse)
        adam, norms = optimizer.Optimizer(table, max_grad_norm=0.5), []
        for ids in ([0, 7, 7, 3], [4, 4], [7]):
            table(torch.tensor(ids)).square().sum().backward()
            norms.append(adam.step(0.1))
        results.append([norms, table.weight, adam.tensors()])
    torch.testing.assert_close(*results, rtol=1e-5, atol=1e-6)


def calls_of_first_block(agent):
    calls = []
    first = causal_lm.blocks_of(agent._trunk)[0]
    first.mlp.register_forward_hook(lambda *_: calls.append(1))
    return calls


@pytest.mark.parametrize("settings", [{}, {"lora_rank": 2}, {"critic": "separate"}])
@pytest.mark.parametrize(("kind", "config"), [("gpt2", {}), ("gemma2", {"sliding_window": 3})])
def test_replaying_the_frozen_blocks_changes_no_score_or_gradient(
    kind, config, settings, monkeypatch
):
    monkeypatch.setattr(decoding, "_PREFILL_TOKENS", 8)
    agent = tiny_agent(kind, config, train_blocks=1, **settings)
    experience = collect(text_envs(), agent, group_size=2)
    calls = calls_of_first_block(agent)
    replayed = scores_and_gradients(agent, experience)
    assert not calls
    collect(text_envs(prompts=["gggg"]), agent)  # the record is now of other episodes
    calls.clear()
    torch.testing.assert_close(replayed, scores_and_gradients(agent, experience))
    assert calls


def test_the_record_of_frozen_blocks_survives_rows_that_jump_finish_and_start_again():
    agent, cache = tiny_agent("llama", train_blocks=1), {}
    store, calls = agent.new_store(), calls_of_first_block(agent)
    steps = [
        {0: [A], 1: [B, C], 2: [A]},
        {0: [A, B, C], 1: [B, C, A], 2: [C, C]},
        {0: [A, B, C, A], 2: [C, C, B]},
        {2: [C, C, B, A, A]},
    ]
    with torch.no_grad():
        for step in steps:
            obs, env_ids = observe(*step.values()), np.array(list(step))
            agent.act(obs, env_ids, cache, False)
            store.add(obs, env_ids)
    calls.clear()
    everything = agent.value(store.batch(np.arange(9)))  # env 2's first episode is forgotten
    assert len(calls) == 1
    for rows in ([0, 1, 3, 4, 5, 6, 7, 8], [0, 1]):
        torch.testing.assert_close(agent.value(store.batch(np.array(rows))), everything[rows])
    assert len(calls) == 1


def test_blocks_that_a_script_thaws_are_not_replayed():
    agent = tiny_agent(train_blocks=1)
    before = agent.model.transformer.wpe.requires_grad_(True).weight.clone()
    list(make_ppo(text_envs(), agent).iterate())
    assert not torch.equal(agent.model.transformer.wpe.weight, before)


def test_a_block_that_shares_a_trained_weight_is_not_replayed():
    model = tiny_model("llama", num_hidden_layers=3)
    model.model.layers[1].mlp = model.model.layers[2].mlp
    agent = LanguageAgent(model, letter_tokenizer(), train_blocks=1, precision="fp32")
    experience = collect(text_envs(), agent)
    replayed = scores_and_gradients(agent, experience)
    agent._passes._base = None
    torch.testing.assert_close(replayed, scores_and_gradients(agent, experience))


def test_a_record_is_void_once_a_frozen_weight_changes():
    agent, other = tiny_agent(train_blocks=1), tiny_agent(train_blocks=1)
    experience = collect(text_envs(), agent)
    torch.nn.init.normal_(other.model.transformer.wpe.weight)
    agent.load_state_dict(other.state_dict())
    torch.testing.assert_close(*(experience.per_step(x.log_prob) for x in (agent, other)))


def test_the_trial_of_bf16_runs_the_frozen_blocks_in_both_passes():
    agent = tiny_agent(train_blocks=1)
    calls = calls_of_first_block(agent)
    precision.sampler_gap(agent, torch.device("cpu"), steps=3)
    assert len(calls) == 3 + 1


def test_a_model_that_a_script_puts_in_is_the_one_that_acts():
    agent = tiny_agent()
    agent.model = copy.deepcopy(agent.model)
    _, report = make_ppo(text_envs(), agent, num_iterations=2, learning_rate=1e-2).iterate()
    assert report.metrics["losses/sampler_gap"] < 1e-4
