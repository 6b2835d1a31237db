"""Quantised checkpoints, models that a device_map has spread, and rope that depends on length."""

from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

from helpers import collect, letter_tokenizer, observe, text_envs, tiny_agent, tiny_model
from ppo_gym import InputError
from ppo_gym.agents import LanguageAgent
from ppo_gym.envs import ClassifierReward
from ppo_gym.models import narrow
from ppo_gym.supervised import reward_model, sft

IDS = torch.tensor([[1, 2, 3, 1]])
FP8 = {"quant_method": "fp8", "weight_block_size": [8, 8]}
QUICK = {"precision": "fp32", "quiet": True}
SHORT = 8


def save_in_fp8(quantization_config):
    """Gives the model that the weights stand for."""
    model = tiny_model("llama")
    model.config.quantization_config = quantization_config
    model.save_pretrained("m"), letter_tokenizer().save_pretrained("m")
    weights = load_file("m/model.safetensors")
    for name in [x for x in weights if x.endswith("_proj.weight")]:
        weights[name] = (weights[name] * 64).to(torch.float8_e4m3fn)
        weights[f"{name}_scale_inv"] = torch.full([x // 8 for x in weights[name].shape], 1 / 64)
        model.get_parameter(name).data = weights[name].float() / 64
    save_file(weights, "m/model.safetensors", {"format": "pt"})
    return model


@pytest.fixture
def _gpu_with_fp8(monkeypatch):
    monkeypatch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *_, **__: None)


@pytest.mark.usefixtures("_gpu_with_fp8")
@pytest.mark.parametrize(
    "settings", [{}, {"lora_rank": 2}, {"lora_rank": 2, "frozen_dtype": "bf16"}]
)
def test_fp8_weights_are_widened_with_their_scales_and_exported_plain(settings):
    expected = save_in_fp8(FP8)(IDS).logits
    agent = LanguageAgent("m", precision="fp32", **settings)
    agent.export("out")
    assert "quantization_config" not in Path("out/config.json").read_text("utf-8")
    tolerance = 0.02 if "frozen_dtype" in settings else 1e-5
    for model in (agent.model, AutoModelForCausalLM.from_pretrained("out")):
        torch.testing.assert_close(model(IDS).logits, expected, atol=tolerance, rtol=0)


@pytest.mark.usefixtures("_gpu_with_fp8")
def test_a_model_that_was_loaded_in_fp8_is_refused():
    save_in_fp8(FP8)
    with pytest.raises(InputError, match=r"FP8.*Pass its name"):
        LanguageAgent(AutoModelForCausalLM.from_pretrained("m"), lora_rank=2)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"quant_method": "gptq", "bits": 4}, "gptq"),
        ({"quant_method": "new"}, "new"),
        (None, "scales"),
    ],
)
def test_other_quantised_checkpoints_are_refused_for_that(config, cause):
    save_in_fp8(config)
    with pytest.raises(InputError, match=f"quantised.*{cause}"):
        LanguageAgent("m", lora_rank=2)
    with pytest.raises(InputError, match=f"quantised.*{cause}"):
        reward_model("m", [{"chosen": "a", "rejected": "b"}], "out", eval_data=0, **QUICK)


def test_an_offloaded_model_is_refused_for_its_device_map():
    tiny_model("llama").save_pretrained("m")
    parts = ("model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head")
    places = dict.fromkeys(parts, "cpu") | {"model.layers.1": "disk"}
    model = AutoModelForCausalLM.from_pretrained("m", device_map=places, offload_folder="disk")
    with pytest.raises(InputError, match="without device_map"):
        LanguageAgent(model, letter_tokenizer(), lora_rank=2)
    LanguageAgent(AutoModelForCausalLM.from_pretrained("m", device_map="cpu"), letter_tokenizer())


def long_rope():
    factors = {"short_factor": [1.0] * 4, "long_factor": [8.0] * 4}
    rope = {"rope_type": "longrope", "rope_theta": 100.0, **factors}
    return {"rope_parameters": rope, "original_max_position_embeddings": SHORT}


def dynamic_rope():
    rope = {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 8.0}
    return {"rope_parameters": rope, "max_position_embeddings": 18}


@torch.no_grad()
def log_probs_alone(model, tokens):
    return model(torch.as_tensor(tokens)[None]).logits[0, -1].log_softmax(0)


@pytest.mark.parametrize("fast_paths", [False, True])
@pytest.mark.parametrize(("kind", "config"), [("phi3", long_rope), ("llama", dynamic_rope)])
def test_each_step_gets_what_the_model_gives_for_its_tokens_alone(kind, config, fast_paths):
    agent = tiny_agent(kind, config(), fast_paths=fast_paths)
    model, buffer = tiny_model(kind, **config()).eval(), collect(text_envs(6), agent)
    batch = buffer.batch(np.arange(len(buffer.rows)))
    assert batch.position.min() < SHORT <= batch.position.max()
    steps = zip(batch.sequence, batch.position, buffer.actions, strict=True)
    own = [log_probs_alone(model, batch.input_ids[row, : at + 1])[x] for row, at, x in steps]
    torch.testing.assert_close(buffer.log_probs[buffer.valid], torch.stack(own))
    torch.testing.assert_close(agent.evaluate(batch, buffer.actions)[0], torch.stack(own))


def test_long_prompts_are_read_with_the_long_factors_from_their_start():
    config = long_rope() | {"original_max_position_embeddings": 100}
    prompts = np.random.default_rng(0).integers(1, 8, (48, 101)).tolist()  # too many for one chunk
    agent = tiny_agent("phi3", config)
    with torch.no_grad():
        _, log_probs, _ = agent.act(observe(*prompts, length=101), np.arange(48), {}, True)
    torch.testing.assert_close(log_probs[0], log_probs_alone(agent.model, prompts[0]).max())


@pytest.mark.parametrize("stage", [sft, reward_model])
def test_a_stage_s_loss_does_not_depend_on_which_rows_share_a_pass(stage):
    tiny_model("phi3", **long_rope()).save_pretrained("m"), letter_tokenizer().save_pretrained("m")
    texts = ["bc", "cabbagefedcab"]
    rows = [{"prompt": "a", "chosen": x, "rejected": x[1:]} for x in texts]
    if stage is sft:
        rows = [{"prompt": "a", "completion": x} for x in texts]
    others = [row | {"prompt": "g"} for row in rows]
    alone, together = (
        stage("m", others, str(size), eval_data=rows, micro_batch_size=size, **QUICK).held_out
        for size in (1, 2)
    )
    assert together == pytest.approx(alone, abs=1e-5)


def test_a_reward_model_scores_each_text_as_it_would_alone(save_classifier):
    folder = save_classifier("phi3", num_labels=1, pad_token_id=0, **long_rope())
    model, texts = (
        AutoModelForSequenceClassification.from_pretrained(folder),
        ["abcdefgab", "b", "abcdefga"],
    )
    own = [model(torch.tensor([letter_tokenizer().encode(x)])).logits.item() for x in texts]
    assert ClassifierReward(folder)([""] * 3, texts) == pytest.approx(own, abs=1e-5)


@pytest.mark.parametrize(
    ("kind", "stored", "loaded"),
    [
        ("llama", "bfloat16", "bfloat16"),
        ("llama", "float32", "float32"),
        ("gemma2", "bfloat16", None),
    ],
)
def test_a_model_for_sharding_is_narrow_only_where_that_loses_nothing(kind, stored, loaded):
    model = tiny_model(kind).to(getattr(torch, stored))
    model.save_pretrained("m", max_shard_size="5KB")
    model.config.dtype = torch.bfloat16  # whatever the files hold
    model.config.save_pretrained("m")
    got = narrow.load("m")
    assert (got and str(got.dtype).removeprefix("torch.")) == loaded
