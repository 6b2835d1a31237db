import json
from pathlib import Path

import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM

import ppo_gym
from helpers import (
    A,
    B,
    C,
    letter_tokenizer,
    make_ppo,
    text_envs,
    tiny_agent,
    tiny_model,
    weights_of,
)
from ppo_gym import InputError
from ppo_gym.agents import LanguageAgent


def logits_of(model):
    return model(torch.tensor([[A, B, C, A]])).logits.detach()


@pytest.fixture
def trained(model_dir):
    agent = LanguageAgent(model_dir, lora_rank=2, precision="fp32")
    list(make_ppo(text_envs(), agent, learning_rate=0.05).iterate())
    return agent


@pytest.mark.parametrize(
    ("kind", "config", "settings"),
    [
        ("gpt2", {}, {}),
        ("llama", {}, {"critic": "separate", "gradient_checkpointing": True}),
        ("gemma2", {}, {"train_blocks": 1}),
        ("mixtral", {"num_local_experts": 4}, {}),
    ],
)
def test_only_adapters_train_and_the_reference_copies_only_those(kind, config, settings):
    agent = tiny_agent(kind, config, lora_rank=2, **settings)
    before = {name: weight.clone() for name, weight in agent.model.named_parameters()}
    ppo = make_ppo(text_envs(), agent, num_iterations=2, learning_rate=1e-2)
    first, second = ppo.iterate()
    changed = {n for n, w in agent.model.named_parameters() if not torch.equal(w, before[n])}
    assert all("lora_" in name for name in changed)
    assert set(ppo.reference.tensors) == {f"model.{name}" for name in changed}
    assert any(".0." in name for name in changed) == ("train_blocks" not in settings)
    assert abs(first.metrics["objective/kl"]) < 1e-4 < abs(second.metrics["objective/kl"])
    assert second.metrics["losses/sampler_gap"] < 1e-4


def test_export_merged_or_as_an_adapter(trained, model_dir):
    expected, weights = logits_of(trained.model), weights_of(trained)
    trained.export("merged"), trained.export("adapter", adapter=True)
    base = AutoModelForCausalLM.from_pretrained(model_dir)
    assert not torch.allclose(logits_of(base), expected, atol=0.01)
    merged = AutoModelForCausalLM.from_pretrained("merged")
    assert weights_of(merged).shape == weights_of(base).shape
    torch.testing.assert_close(logits_of(merged), expected)
    torch.testing.assert_close(logits_of(PeftModel.from_pretrained(base, "adapter")), expected)
    assert torch.equal(weights_of(trained), weights)


@pytest.mark.parametrize("given_as", ["folder", "model"])
def test_the_reference_includes_the_adapter_that_training_starts_from(trained, model_dir, given_as):
    trained.model.save_pretrained("adapter")
    source = "adapter"
    if given_as == "model":
        source = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(model_dir), source)
    agent = LanguageAgent(source, precision="fp32")
    torch.testing.assert_close(logits_of(agent.model), logits_of(trained.model))
    [report] = make_ppo(text_envs(), agent).iterate()
    assert abs(report.metrics["objective/kl"]) < 1e-4
    assert not torch.equal(weights_of(agent.model), weights_of(trained.model))


def test_another_rank_than_the_adapter_s_is_refused(trained):
    with pytest.raises(InputError, match="adapter of rank 2"):
        LanguageAgent(trained.model, letter_tokenizer(), lora_rank=4)


def test_the_seed_decides_the_first_adapter():
    first, again, other = (weights_of(tiny_agent(lora_rank=2, seed=s).model) for s in (1, 1, 2))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)


def randomize_adapter(model):
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data.normal_(std=0.1)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["llama", "gemma2"])
@pytest.mark.parametrize(
    ("options", "stays_tied"),
    [
        ({"target_modules": ["q_proj"]}, True),
        ({"target_modules": ["lm_head"]}, False),
        ({"target_modules": ["embed_tokens"]}, False),
        ({"target_modules": ["embed_tokens", "lm_head"]}, False),
        ({"target_modules": ["embed_tokens"], "ensure_weight_tying": True}, None),
        ({"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]}, False),
        ({"target_modules": ["q_proj"], "trainable_token_indices": [A]}, True),
    ],
)
def test_an_adapter_on_a_tied_layer_merges_to_the_same_policy(kind, options, stays_tied):
    tiny_model(kind, tie_word_embeddings=True).save_pretrained("base")
    config = LoraConfig(r=2, task_type="CAUSAL_LM", **options)
    adapted = get_peft_model(AutoModelForCausalLM.from_pretrained("base"), config).eval()
    randomize_adapter(adapted)
    adapted.save_pretrained("adapter")
    agent = LanguageAgent("adapter", letter_tokenizer(), precision="fp32")
    agent.export("out")
    exported = AutoModelForCausalLM.from_pretrained("out")
    for model in (exported, agent.model):
        torch.testing.assert_close(logits_of(model), logits_of(adapted))
    assert stays_tied in (None, exported.config.tie_word_embeddings)

    randomize_adapter(agent.model)
    agent.export("again", adapter=True)
    again = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained("base"), "again")
    torch.testing.assert_close(logits_of(again), logits_of(agent.model))


EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 2}
MIXTURES = {
    "gpt_oss": EXPERTS,
    "granitemoe": EXPERTS,
    "jetmoe": EXPERTS | {"num_attention_heads": 4},
    "llama4_text": EXPERTS | {"intermediate_size_mlp": 32},
    "phimoe": EXPERTS,
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", MIXTURES)
def test_lora_trains_every_expert_and_both_exports_equal_the_policy(kind):
    base = tiny_model(kind, **MIXTURES[kind])
    base.save_pretrained("base")
    agent = LanguageAgent("base", letter_tokenizer(), lora_rank=2, precision="fp32")
    _, report = make_ppo(text_envs(), agent, num_iterations=2, learning_rate=1e-2).iterate()
    assert report.metrics["losses/sampler_gap"] < 1e-4
    agent.export("merged"), agent.export("adapter", adapter=True)
    merged = AutoModelForCausalLM.from_pretrained("merged")
    experts = {name: x for name, x in base.named_parameters() if x.ndim == 3}
    assert experts
    assert [name for name, x in experts.items() if x.equal(merged.get_parameter(name))] == []
    for model in (merged, AutoPeftModelForCausalLM.from_pretrained("adapter")):
        torch.testing.assert_close(logits_of(model), logits_of(agent.model), atol=1e-4, rtol=0)


def edit_json(path, edit):
    values = json.loads(Path(path).read_text("utf-8"))
    edit(values)
    Path(path).write_text(json.dumps(values), "utf-8")


@pytest.mark.filterwarnings("ignore")
def test_a_run_that_left_the_experts_out_keeps_its_layers(cli, train_text):
    tiny_model("gpt_oss", **EXPERTS).save_pretrained("m"), letter_tokenizer().save_pretrained("m")
    flags = "--model m --lora-rank 2 --lora-targets all-linear --reward helpers:share_of_a"
    cli(f"{train_text} {flags}")
    cli(f"{train_text} --reward helpers:share_of_a --init-from run --run-dir child --model m")
    cli("resume run --num-iterations 3 --trust-code")
    for run in ("run", "child"):
        names = [name for name, x in ppo_gym.load(run).agent.named_parameters() if x.requires_grad]
        assert [name for name in names if "experts" in name] == []
