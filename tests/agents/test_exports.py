"""An export behaves for its next user as any model does, and gives nothing private away."""

import errno
import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants
from transformers import AutoModelForCausalLM, GenerationConfig

import ppo_gym
from helpers import PROMPTS, A, files_in, share_of_a
from ppo_gym import InputError
from ppo_gym.agents import LanguageAgent
from ppo_gym.api.export import export
from ppo_gym.supervised import reward_model, sft

QUICK = {"precision": "fp32", "quiet": True}
ROWS = [{"prompt": "a", "completion": "bc"}]
COMMIT = "a" * 40


@pytest.fixture(autouse=True)
def _base(model_dir):
    shutil.copytree(model_dir, "base")


def train(**settings):
    task = {"prompts": PROMPTS, "reward": share_of_a, "max_new_tokens": 4, "num_envs": 4}
    budget = {"num_iterations": 1, "eval_episodes": 0, "eval_prompts": 0, "run_dir": "run"}
    ppo = ppo_gym.make("ppo_gym/Text-v0", **{"model": "base"} | task | budget | QUICK | settings)
    ppo.train()
    return ppo.agent


def read_json(path):
    return json.loads(Path(path).read_text("utf-8"))


def set_generation(folder, **values):
    Path(folder, "generation_config.json").write_text(json.dumps(values), "utf-8")


def holding(folder, *texts):
    files = files_in(folder).items()
    return [path.name for path, data in files if any(str(x).encode() in data for x in texts)]


def test_a_caller_decides_how_long_replies_are(cli):
    set_generation("base", max_new_tokens=2)
    train(stop_strings=["g"])
    cli("export run by-ppo")
    sft("base", ROWS, "by-sft", eval_data=0, **QUICK)
    for folder in ("by-ppo", "by-sft"):
        model = AutoModelForCausalLM.from_pretrained(folder)
        assert model.generate(torch.tensor([[A]]), max_length=30, eos_token_id=None).shape[1] == 30


def test_a_player_that_was_trained_under_masks_samples_as_its_base(cli):
    set_generation("base", do_sample=True, temperature=0.6)
    train(choices=["a", "b"], temperature=8).export("by-script")
    ppo_gym.load("run").agent.export("loaded")
    cli("export run by-command")
    for folder in ("by-script", "loaded", "by-command"):
        assert GenerationConfig.from_pretrained(folder).temperature == 0.6
    assert "legal replies" in Path("by-command/README.md").read_text("utf-8")


def test_a_generation_config_that_transformers_would_not_save_loses_no_model():
    set_generation("base", do_sample=False, temperature=0.6)
    sft("base", ROWS, "out", eval_data=0, **QUICK)
    assert GenerationConfig.from_pretrained("out").temperature == 0.6


def test_an_adapter_s_generation_config_goes_on_into_what_is_trained_from_it():
    LanguageAgent("base", lora_rank=1, temperature=0.3).export("adapter", True, end_tokens=[5])
    sft("adapter", ROWS, "out", eval_data=0, **QUICK)
    generation = GenerationConfig.from_pretrained("out")
    assert (generation.temperature, generation.eos_token_id) == (0.3, [0, 5])


def test_an_adapter_without_a_generation_config_stops_as_its_base():
    set_generation("base", eos_token_id=[0, 5])
    LanguageAgent("base", lora_rank=1).export("adapter", adapter=True)
    Path("adapter/generation_config.json").unlink()
    train(model="adapter")
    assert read_json("run/config.json")["built"]["env"]["end_tokens"] == [0, 5]


@pytest.mark.filterwarnings("ignore")
def test_an_adapter_names_the_commit_of_its_base(cli, monkeypatch):
    repository = Path("hub/models--some--base").absolute()
    shutil.copytree("base", repository / "snapshots" / COMMIT)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(COMMIT, "utf-8")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    train(model="some/base", lora_rank=1)
    cli("export run first --adapter")
    LanguageAgent("first").export("second", adapter=True)
    for folder in ("first", "second"):
        config = read_json(f"{folder}/adapter_config.json")
        assert (config["base_model_name_or_path"], config["revision"]) == ("some/base", COMMIT)
        assert holding(folder, Path.cwd()) == []


def test_the_card_shows_text_as_it_is_and_no_data(cli):
    train(prompts=["cabbage", "baggage"], stop_strings=["/a/b", "\n"])
    config = read_json("run/config.json")
    config["spec"]["env"] |= {"system_prompt": "/no_think", "env_kwargs": {"pin": 86753}}
    config["spec"]["env"]["task"] = "https://me:hunter22@example.invalid"
    Path("run/config.json").write_text(json.dumps(config), "utf-8")
    cli("export run out")
    card = Path("out/README.md").read_text("utf-8")
    assert 'system_prompt: "/no_think"' in card
    assert 'stop_strings: ["/a/b", "\\n"]' in card
    assert holding("out", "cabbage", "86753", "hunter22", "env_kwargs") == []


def test_only_an_adapter_s_base_is_named_by_its_path(cli):
    Path("rows.txt").write_text("ab\nba", "utf-8")
    Path("pay.py").write_text("def pay(completions): return [0.0] * len(completions)", "utf-8")
    config = read_json("base/tokenizer_config.json") | {"cache_dir": str(Path.cwd())}
    Path("base/tokenizer_config.json").write_text(json.dumps(config), "utf-8")
    reward_model("base", [{"chosen": "a", "rejected": "b"}], "judge", eval_data=0, **QUICK)
    sft("base", ROWS, "tuned", eval_data=0, lora_rank=1, **QUICK)
    task = {"prompts": "rows.txt", "reward": ["pay.py:pay", "judge"], "critic_model": "judge"}
    train(model="tuned", lora_rank=1, **task).export("by-script", adapter=True)
    cli("export run merged"), cli("export run adapter --adapter")
    shutil.rmtree("judge/run"), shutil.rmtree("tuned/run")
    for folder in ("judge", "tuned", "merged"):
        assert holding(folder, Path.cwd()) == []
    for folder in ("by-script", "adapter"):
        assert holding(folder, Path.cwd()) == ["adapter_config.json"]


@pytest.mark.parametrize("adapter", [False, True])
def test_an_export_does_not_replace_or_join_another_model(adapter):
    before = files_in("base")
    with pytest.raises(InputError, match="nothing is overwritten"):
        LanguageAgent("base", lora_rank=1).export("base", adapter)
    assert files_in("base") == before


@pytest.mark.parametrize("suffix", [".onnx", ".pt2"])
def test_a_control_export_holds_no_path_and_a_full_disk_leaves_none(cli, suffix, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # the limit would cut it short
    resource = pytest.importorskip("resource")
    cli("train CartPole-v1 --num-iterations 1 --num-steps 8 --eval-episodes 0 --run-dir run")
    Path("out").mkdir()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (8192, limits[1]))
    try:
        with pytest.raises(OSError, match="out") as caught:
            export("run", f"out/policy{suffix}")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (caught.value.errno, list(Path("out").iterdir())) == (errno.EFBIG, [])
    export("run", f"out/policy{suffix}")
    assert holding("out", Path.cwd(), Path(ppo_gym.__file__).parent, sys.prefix, ".py") == []
