import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from helpers import A, B, C, letter_tokenizer, make_ppo, text_envs, tiny_agent, weights_of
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
