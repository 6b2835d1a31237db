import pytest
import torch
from transformers import AutoModelForCausalLM

from helpers import A, B, C, collect, text_envs, tiny_agent, tiny_model
from ppo_gym import fast_layers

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
        results.append([logits, *(w.grad for w in model.parameters() if w.requires_grad)])
    torch.testing.assert_close(*results)


@pytest.mark.usefixtures("_on_any_cpu")
def test_a_model_with_fast_layers_exports_as_a_plain_one():
    tiny_agent(train_blocks=1).export("model")
    exported = AutoModelForCausalLM.from_pretrained("model")
    torch.testing.assert_close(exported(IDS).logits, tiny_model().eval()(IDS).logits)


def test_the_values_given_while_acting_are_the_critic_s():
    agent = tiny_agent()
    experience = collect(text_envs(), agent)
    assert experience.known_values.any()
    recomputed = experience.per_step(lambda batch, _: agent.value(batch))
    torch.testing.assert_close(experience.known_values, recomputed)
