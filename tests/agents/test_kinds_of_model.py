"""State-space and multimodal models, added tokens, and revisions on the hub."""

import json
from pathlib import Path

import peft
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

import ppo_gym
from helpers import (
    chat_tokenizer,
    letter_tokenizer,
    make_ppo,
    text_envs,
    tiny_agent,
    tiny_config,
    tiny_model,
)
from ppo_gym import InputError
from ppo_gym.agents import LanguageAgent
from ppo_gym.supervised import sft

IDS = torch.tensor([[1, 2, 3, 1]])
MAMBA_2 = {"mamba_n_heads": 4, "mamba_d_state": 4, "mamba_chunk_size": 4}
STATE_SPACE = {
    "mamba": {},
    "mamba2": {"num_heads": 4, "n_groups": 1, "state_size": 4, "chunk_size": 4},
    "falcon_mamba": {},
    "falcon_h1": {"mamba_d_ssm": 32, **MAMBA_2},
    "bamba": {"attn_layer_indices": [1], **MAMBA_2},
    "jamba": {
        "attn_layer_period": 2,
        "attn_layer_offset": 1,
        "num_experts": 1,
        "use_mamba_kernels": False,
    },
    "lfm2": {"layer_types": ["conv", "full_attention"]},
}
SEEING = {
    "hidden_size": 32,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "intermediate_size": 64,
}
WRAPPERS = {"gemma3": "gemma3_text", "llava": "llama", "mistral3": "mistral", "idefics3": "llama"}


def trained(agent):
    """The names of the weights that two iterations change."""
    before = {name: weight.clone() for name, weight in agent.model.named_parameters()}
    _, report = make_ppo(text_envs(), agent, num_iterations=2, learning_rate=1e-2).iterate()
    assert report.metrics["losses/sampler_gap"] < 1e-4 < abs(report.metrics["objective/kl"])
    return [name for name, x in agent.model.named_parameters() if not torch.equal(x, before[name])]


@pytest.mark.filterwarnings("ignore:.*without a cache")
@pytest.mark.parametrize("kind", STATE_SPACE)
def test_lora_trains_a_state_space_model_and_merges_to_the_same(kind):
    agent = tiny_agent(kind, STATE_SPACE[kind], lora_rank=2)
    assert any("in_proj" in name for name in trained(agent))
    agent.export("out")
    merged = AutoModelForCausalLM.from_pretrained("out")
    torch.testing.assert_close(merged(IDS).logits, agent.model(IDS).logits, atol=1e-3, rtol=0)


@pytest.mark.parametrize("settings", [{}, {"lora_rank": 2}, {"train_blocks": 1}])
@pytest.mark.parametrize("kind", WRAPPERS)
def test_the_text_model_inside_a_wrapper_trains(kind, settings):
    text = tiny_config(WRAPPERS[kind]).to_dict()
    vision = SEEING | {"image_size": 16, "patch_size": 8}
    config = AutoConfig.for_model(kind, text_config=text, vision_config=vision, pad_token_id=0)
    AutoModelForImageTextToText.from_config(config).save_pretrained("m")
    agent = LanguageAgent("m", letter_tokenizer(), precision="fp32", **settings)
    changed = trained(agent)
    assert [name for name in changed if "vision" in name] == []
    agent.export("out")
    written = AutoModelForImageTextToText.from_pretrained("out")
    torch.testing.assert_close(written(IDS).logits, agent.model(IDS).logits, atol=1e-3, rtol=0)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("saved", [["embed_tokens", "lm_head"], None])
def test_an_adapter_with_added_tokens_loads(saved):
    tiny_model("llama").save_pretrained("base")
    tokenizer, model = (
        letter_tokenizer(),
        AutoModelForCausalLM.from_pretrained(Path("base").resolve()),
    )
    tokenizer.add_tokens(["<x>", "<y>"])
    model.resize_token_embeddings(len(tokenizer))
    config = peft.LoraConfig(
        r=2, task_type="CAUSAL_LM", target_modules=["q_proj"], modules_to_save=saved
    )
    adapted = peft.get_peft_model(model, config)
    adapted.save_pretrained("adapter"), tokenizer.save_pretrained("adapter")
    ids = torch.tensor([[1, 8, 9]])
    torch.testing.assert_close(LanguageAgent("adapter").model(ids).logits, adapted(ids).logits)


def test_a_tokenizer_larger_than_its_model_is_refused_in_words():
    tiny_model().save_pretrained("m"), chat_tokenizer().save_pretrained("m")
    for start in (lambda: LanguageAgent("m"), lambda: sft("m", ["hi"], "out", eval_data=0)):
        with pytest.raises(InputError, match="resize_token_embeddings"):
            start()


@pytest.mark.pretrained
@pytest.mark.slow
def test_a_run_records_its_commit_and_goes_back_to_it(cli, train_text):
    flags = "--model distilbert/distilgpt2 --revision main --lora-rank 1"
    cli(f"{train_text} {flags} --reward helpers:share_of_a")
    agent = json.loads(Path("run/config.json").read_text("utf-8"))["spec"]["agent"]
    assert (agent["model"], len(agent["revision"])) == ("distilbert/distilgpt2", 40)
    assert ppo_gym.load("run").agent.settings.revision == agent["revision"]
    assert ppo_gym.resume("run", num_iterations=3, trust_code=True).iterations == 3


@pytest.mark.pretrained
def test_a_revision_that_is_not_there_is_refused():
    with pytest.raises(InputError, match="distilgpt2@no-such-branch"):
        LanguageAgent("distilbert/distilgpt2", revision="no-such-branch")


def test_a_folder_has_no_revision(model_dir):
    with pytest.raises(InputError, match="Leave out --revision"):
        LanguageAgent(model_dir, revision="main")
