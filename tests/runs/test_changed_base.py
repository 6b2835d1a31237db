"""A run or a stage on top of a local model that is later written again."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import ppo_gym
from helpers import PROMPTS, share_of_a, tiny_model, weights_of
from ppo_gym import InputError
from ppo_gym.agents import LanguageAgent
from ppo_gym.runs.paths import UNSAVED
from ppo_gym.supervised import sft

QUICK = {"precision": "fp32", "quiet": True}
ROWS = [{"prompt": "a", "completion": "bc"}]


@pytest.fixture(autouse=True)
def _base_and_adapter(model_dir):
    shutil.copytree(model_dir, "base")
    LanguageAgent("base", lora_rank=1).export("adapter", adapter=True)


def trainer(model, **settings):
    task = {"prompts": PROMPTS, "reward": share_of_a, "max_new_tokens": 2, "num_envs": 4}
    budget = {"num_iterations": 1, "eval_episodes": 0, "eval_prompts": 0, "run_dir": "run"}
    return ppo_gym.make("ppo_gym/Text-v0", model=model, **task | budget | QUICK | settings)


def change_one_number(folder):
    [file] = Path(folder).glob("*.safetensors")
    weights = {name: x.clone() for name, x in load_file(file).items()}
    max(weights.values(), key=torch.numel).view(-1)[1] += 1
    save_file(weights, file, {"format": "pt"})


def policy_at(checkpoint):
    return weights_of(ppo_gym.load("run", checkpoint=checkpoint).agent.model)


@pytest.mark.parametrize("model", ["base", "adapter"])
def test_a_run_that_holds_all_that_changed_keeps_its_start_and_goes_on(model):
    trainer(model).train()
    start, last = policy_at("start"), policy_at("last")
    change_one_number(model)
    assert policy_at("last").equal(last)
    assert trainer(model, num_iterations=2).train(resume=True).iterations == 2
    assert policy_at("start").equal(start)


def test_the_start_of_a_run_that_kept_none_is_its_reference():
    trainer("base").train()
    start = policy_at("start")
    Path("run/start.safetensors").unlink()
    shutil.rmtree("run/checkpoints")
    change_one_number("base")
    assert policy_at("start").equal(start)


@pytest.mark.parametrize(("model", "settings"), [("base", {"lora_rank": 1}), ("adapter", {})])
def test_a_change_in_frozen_weights_is_refused(model, settings):
    trainer(model, **settings).train()
    change_one_number("base")
    for use in (
        lambda: policy_at("start"),
        lambda: policy_at("last"),
        lambda: trainer(model, num_iterations=2, **settings).train(resume=True),
    ):
        with pytest.raises(InputError, match="has changed"):
            use()
    with pytest.raises(InputError, match="another model"):
        trainer(model, init_from="run", run_dir="child", **settings)


def test_a_run_without_a_checkpoint_does_not_start_again_from_other_weights():
    trainer("base").train()
    shutil.rmtree("run/checkpoints")
    Path("run", UNSAVED).touch()  # as a kill before the first one leaves it
    change_one_number("base")
    with pytest.raises(InputError, match="has changed"):
        trainer("base").train(resume=True)


def test_a_stage_on_an_adapter_notices_a_change_in_the_model_below():
    sft("adapter", ROWS, "out", eval_data=0, epochs=1, **QUICK)
    change_one_number("base")
    with pytest.raises(InputError, match="has changed"):
        sft("adapter", ROWS, "out", eval_data=0, epochs=2, resume=True, **QUICK)


@pytest.mark.filterwarnings("ignore")
def test_a_stage_from_before_experts_were_adapted_keeps_its_layers():
    model = tiny_model("gpt_oss", num_local_experts=2, num_experts_per_tok=2)
    model.save_pretrained("base")
    settings = {"eval_data": 0, "lora_rank": 1, **QUICK}
    sft("base", ROWS, "out", epochs=1, **settings)
    config = json.loads(Path("out/run/config.json").read_text("utf-8"))
    stored, facts = config["spec"]["stage"], config["built"]["stage"]
    config = {  # as a release wrote it
        "format_version": 2,
        "stage": {"name": "sft", "model": stored["model"]},
        "settings": {"lora_rank": 1} | {x: stored[x] for x in QUICK if x in stored},
        "data": {"data": None, "eval_data": 0, "fingerprint": facts["data_fingerprint"]},
    }
    shutil.rmtree("out")
    Path("out/run").mkdir(parents=True)
    Path("out/run/config.json").write_text(json.dumps(config), "utf-8")
    for epochs in (2, 3):
        sft("base", ROWS, "out", epochs=epochs, resume=True, **settings)
    [*_, weights] = sorted(Path("out/run").glob("checkpoints/*/agent.safetensors"))
    assert [name for name in load_file(weights) if "experts" in name] == []
