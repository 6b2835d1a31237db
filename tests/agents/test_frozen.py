"""Frozen weights in bf16, and models that the user has loaded in 4 or 8 bits."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import ppo_gym
from helpers import collect, letter_tokenizer, make_ppo, text_envs, tiny_agent, tiny_model
from ppo_gym import InputError
from ppo_gym.agents import LanguageAgent
from ppo_gym.models import frozen


def scores_and_gradients(agent, buffer):
    scores = agent.evaluate(buffer.batch(np.arange(len(buffer.actions))), buffer.actions)
    trained = [x for x in agent.parameters() if x.requires_grad]
    return scores, torch.autograd.grad(sum(x.sum() for x in scores), trained)


@pytest.mark.parametrize("kind", ["gpt2", "llama", "gemma2"])
@pytest.mark.parametrize("trained", [{"lora_rank": 2}, {"train_blocks": 1, "critic": "separate"}])
def test_bf16_storage_changes_no_number_of_a_bf16_model(kind, trained, monkeypatch):
    monkeypatch.setattr(frozen, "_UPCAST_CHUNK", 100)
    agents = []
    for dtype in ("fp32", "bf16"):
        model = tiny_model(kind, hidden_size=24)  # whose root, Gemma's scale, bf16 would round
        for weight in model.parameters():
            weight.data = weight.data.bfloat16().float()
        settings = {"frozen_dtype": dtype, "precision": "fp32", **trained}
        agents.append(LanguageAgent(model, letter_tokenizer(), **settings))
    wide, narrow = agents
    dtypes = {(x.requires_grad, x.dtype) for x in narrow.parameters() if x.ndim > 1}
    scaled_table = {(False, torch.float32)} if kind == "gemma2" else set()
    assert dtypes == {(True, torch.float32), (False, torch.bfloat16)} | scaled_table
    buffer = collect(text_envs(), narrow)
    scores, gradients = scores_and_gradients(narrow, buffer)
    torch.testing.assert_close(
        (scores, gradients), scores_and_gradients(wide, buffer), atol=1e-4, rtol=1e-4
    )
    torch.testing.assert_close(scores[0], buffer.log_probs[buffer.valid], atol=1e-5, rtol=0)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_such_a_run_resumes_and_exports_what_it_learned(
    cli, train_text, save_classifier, precision
):
    flags = f"--reward {save_classifier()} --lora-rank 2 --frozen-dtype bf16"
    cli(f"{train_text.replace('fp32', precision)} {flags}")
    cli("resume run --num-iterations 3")
    cli("export run out")
    agent, ids = ppo_gym.load("run").agent, torch.tensor([[1, 2, 3]])
    assert agent.model.get_input_embeddings().weight.dtype == torch.bfloat16
    exported = AutoModelForCausalLM.from_pretrained("out")
    torch.testing.assert_close(exported(ids).logits, agent.model(ids).logits, atol=1e-4, rtol=0)


def test_a_run_on_a_model_that_a_script_loaded_opens_again():
    model = tiny_model()
    torch.nn.init.normal_(model.transformer.ln_f.weight)
    model.save_pretrained("base"), letter_tokenizer().save_pretrained("base")
    model = AutoModelForCausalLM.from_pretrained("base")
    agent = LanguageAgent(model, lora_rank=2, frozen_dtype="bf16")
    make_ppo(text_envs(), agent, num_iterations=1, run_dir="run").train()
    assert ppo_gym.load("run").agent.frozen_fingerprint == agent.frozen_fingerprint


def test_a_weight_in_bf16_cannot_be_unfrozen():
    agent = tiny_agent("llama", train_blocks=1, frozen_dtype="bf16")
    agent.model.lm_head.requires_grad_(True)
    with pytest.raises(InputError, match="was unfrozen"):
        next(make_ppo(text_envs(), agent).iterate())


def test_a_model_that_cannot_run_so_is_refused_by_the_setting():
    model = tiny_model("llama")
    reads_its_weight = model.model.layers[0].mlp.down_proj  # as Mamba's mixers do
    reads_its_weight.register_forward_hook(lambda layer, args, _: args[0] @ layer.weight.T)
    with pytest.raises(InputError, match="Leave out frozen_dtype"):
        LanguageAgent(model, letter_tokenizer(), train_blocks=1, frozen_dtype="bf16")


def test_it_is_refused_where_nothing_is_frozen():
    with pytest.raises(InputError, match="here all are trained"):
        tiny_agent(frozen_dtype="bf16")


@pytest.mark.parametrize("bits", [4, 8])
def test_a_quantised_model_trains_its_adapter(bits):
    pytest.importorskip("bitsandbytes")
    tiny_model(
        "llama", hidden_size=64, intermediate_size=64, initializer_range=0.05
    ).save_pretrained("base")

    def load():
        config = BitsAndBytesConfig(**{f"load_in_{bits}bit": True}, llm_int8_threshold=1.0)
        return AutoModelForCausalLM.from_pretrained(
            "base", quantization_config=config, dtype=torch.bfloat16, device_map="cpu"
        )

    with pytest.raises(InputError, match="Set lora_rank"):
        LanguageAgent(load(), letter_tokenizer())
    agent = LanguageAgent(load(), letter_tokenizer(), lora_rank=4, precision="fp32")
    ids = torch.tensor([[1, 2, 3], [4, 5, 6]])
    together, alone = agent.model(ids).logits[:1], agent.model(ids[:1]).logits
    torch.testing.assert_close(together, alone, atol=1e-4, rtol=0)
    plain = LanguageAgent("base", letter_tokenizer(), lora_rank=4, precision="fp32")
    buffer = collect(text_envs(), plain)
    ours, theirs = (
        torch.cat([part.flatten() for part in scores_and_gradients(x, buffer)[1][:-2]])
        for x in (agent, plain)
    )
    assert torch.cosine_similarity(ours, theirs, 0) > 0.9
    _, report = make_ppo(text_envs(), agent, num_iterations=2, learning_rate=1e-2).iterate()
    assert report.metrics["losses/sampler_gap"] < 0.01 < report.metrics["losses/gradient_norm"]
    assert any(not x.is_floating_point() for x in agent.parameters())
    agent.export("adapter", adapter=True)
    assert LanguageAgent("adapter").settings.lora_rank == 4
    with pytest.raises(InputError, match="round the adapter away"):
        agent.export("merged")
