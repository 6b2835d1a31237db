"""`eval`, `chat`, `generate` and `export`, on a trained language model."""

import io
import itertools
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from huggingface_hub import ModelCard
from transformers import AutoModelForCausalLM, AutoTokenizer

import ppo_gym
from helpers import chat_tokenizer, tiny_model
from ppo_gym.analysis import verdict
from ppo_gym.analysis.evaluation import Evaluation
from ppo_gym.analysis.statistics import estimate, expected_best
from ppo_gym.rollout.buffer import Episode
from ppo_gym.training.console import summary

REWARD = "def score(completions): return [float('a' in x) for x in completions]"


@pytest.fixture
def run(cli, train_text):
    Path("check.py").write_text(REWARD, "utf-8")
    cli(f"{train_text} --reward check.py:score --eval-prompts 3 --temperature 0.7 --top-k 5")
    return "run"


def test_the_best_of_k_is_the_mean_over_all_ways_to_take_k():
    scores = [0.3, -1.0, 2.0, 0.3, 5.0]
    for k in range(1, 6):
        by_hand = np.mean([max(some) for some in itertools.combinations(scores, k)])
        assert expected_best(scores, k) == pytest.approx(by_hand)


def test_pass_at_k_and_its_error_are_over_prompts():
    scores = {"p": [1, 0, 0, 0], "q": [0, 0, 0, 0]}
    episodes = [Episode(x, 1, {"start_id": key}) for key, xs in scores.items() for x in xs]
    passed = Evaluation(episodes, None, samples=4).pass_at(2)
    assert (passed.mean, passed.standard_error) == pytest.approx((0.25, 0.25))


def test_an_interval_is_students():
    assert estimate([1, 2, 3]).high == pytest.approx(2 + 4.3027 / 3**0.5, abs=1e-3)


def test_samples_a_pair_and_the_replies(run, cli):
    flags = "--samples 4 --against start --json --replies kept.jsonl --trust-code"
    report = json.loads(cli(f"eval {run} {flags}"))
    kept = [json.loads(line) for line in Path("kept.jsonl").read_text("utf-8").splitlines()]
    ours, theirs = ([x for x in kept if x["side"] == side] for side in ("evaluated", "against"))
    assert report["episodes"] == len(ours) == 12
    assert [x["prompt"] for x in ours] == [x["prompt"] for x in theirs]
    passed = {x["prompt"] for x in ours if "a" in x["completion"]}
    assert report["pass_at"]["4"]["mean"] == pytest.approx(len(passed) / 3)
    gap = report["mean_return"] - report["against"]["mean_return"]
    assert report["difference"]["mean"] == pytest.approx(gap)


def test_the_start_of_a_run_is_its_model(run, model_dir):
    evaluation = ppo_gym.evaluate(run, checkpoint="start", against=model_dir, trust_code=True)
    replies = [[x.info["completion"] for x in y.episodes] for y in (evaluation, evaluation.against)]
    assert replies[0] == replies[1]


def test_each_new_prompt_is_played(run, cli, model_dir):
    Path("new.txt").write_text("gg\nff\nee\ndd\ncc", "utf-8")
    of_a_model = f"ppo_gym/Text-v0 --model {model_dir} --reward check.py:score --max-new-tokens 4"
    for number, source in enumerate([f"{run} --trust-code", of_a_model]):
        assert "pass@k" in cli(
            f"eval {source} --prompts new.txt --samples 2 --replies {number}.jsonl"
        )
        prompts = [
            json.loads(x)["prompt"] for x in Path(f"{number}.jsonl").read_text("utf-8").splitlines()
        ]
        assert sorted(prompts) == sorted(2 * ["gg", "ff", "ee", "dd", "cc"])


def test_a_control_run_on_a_changed_env(cli):
    cli("train CartPole-v1 --num-iterations 1 --eval-episodes 4 --run-dir run")
    flags = "--env-kwargs max_episode_steps=5 --samples 2 --against start --json"
    assert json.loads(cli(f"eval run {flags}"))["mean_return"] == 5


def test_what_eval_refuses(run, refusal):
    assert "its own max_new_tokens" in refusal(f"eval {run} --max-new-tokens 9")
    assert "--samples" in refusal(f"eval {run} --samples 2 --deterministic --trust-code")
    Path("kept.jsonl").write_text("mine", "utf-8")
    assert "kept.jsonl" in refusal(f"eval {run} --replies kept.jsonl --trust-code")
    assert Path("kept.jsonl").read_text("utf-8") == "mine"


def test_generate_chat_and_the_export_all_say_the_same(cli, monkeypatch):
    tokenizer = chat_tokenizer()
    model = tiny_model(vocab_size=len(tokenizer), max_position_embeddings=256)
    model.lm_head.weight.data[256:] = 0  # so that no special token is the likeliest
    model.save_pretrained("chat"), tokenizer.save_pretrained("chat")
    ppo_gym.make(
        "ppo_gym/Text-v0",
        model="chat",
        prompts=["hi", "ho", "secret"],
        reward=lambda completions: list(map(len, completions)),
        system_prompt="Be kind.",
        max_new_tokens=5,
        max_prompt_tokens=40,
        temperature=0.5,
        top_p=0.9,
        num_envs=4,
        num_iterations=1,
        eval_episodes=4,
        precision="fp32",
        run_dir="run",
    ).train()
    reply = ppo_gym.load("run").generate("Why?", deterministic=True)

    cli("export run out")
    model = AutoModelForCausalLM.from_pretrained("out")
    sampling = model.generation_config
    assert (sampling.temperature, sampling.top_p, sampling.top_k) == (0.5, 0.9, 0)
    messages = [{"role": "system", "content": "Be kind."}, {"role": "user", "content": "Why?"}]
    asked = AutoTokenizer.from_pretrained("out").apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    ids = model.generate(**asked, do_sample=False, max_new_tokens=5)[
        0, asked["input_ids"].shape[1] :
    ]
    assert reply == tokenizer.decode(ids, skip_special_tokens=True) != ""

    monkeypatch.setattr("sys.stdin", io.StringIO("Why?\n/clear\nWhy?\n"))
    said = cli("chat run --deterministic")
    assert said == 2 * (ppo_gym.escapes.for_terminal(reply) + "\n")

    card = ModelCard.load("out/README.md")
    assert card.data.library_name == "transformers"
    assert "held-out episodes" in card.text
    assert "Be kind." in card.text
    assert "secret" not in card.text
    assert str(Path.cwd()) not in card.content


def test_an_export_in_half_precision(run, cli):
    cli(f"export {run} half --dtype bf16")
    assert AutoModelForCausalLM.from_pretrained("half").dtype == torch.bfloat16


def test_a_control_run_does_not_talk(cli, refusal):
    cli("train CartPole-v1 --num-iterations 1 --eval-episodes 0 --run-dir run")
    assert "no language model" in refusal("chat run")
    with pytest.raises(ppo_gym.InputError, match="predict"):
        ppo_gym.load("run").generate("Hello")


def test_every_new_prompt_is_played_under_a_reward_that_compares_groups(cli, train_text):
    Path("check.py").write_text(
        "def score(completions, group_ids): return [0.0] * len(group_ids)", "utf-8"
    )
    Path("new.txt").write_text("gg\nff\nee", "utf-8")
    cli(f"{train_text} --reward check.py:score --recipe grpo")
    evaluation = ppo_gym.evaluate("run", prompts="new.txt", trust_code=True)
    assert {x.info["prompt"] for x in evaluation.episodes} == {"gg", "ff", "ee"}


def test_a_run_that_plays_as_a_model_keeps_its_checkpoints_and_its_sampling(run, refusal):
    task = "eval ppo_gym/Text-v0 --prompts prompts.txt --reward check.py:score --model run"
    assert "99" in refusal(f"{task} --checkpoint 99")
    assert "samples as it was trained" in refusal(f"{task} --temperature 2")


def test_a_single_prompt_has_no_error_over_prompts():
    episodes = [Episode(x, 1, {"start_id": "p"}) for x in (1, 0)]
    *_, one, two = verdict.lines(Evaluation(episodes, None, samples=2), success_at=1)
    assert (one.split(), two.split()) == (["1", "0.500", "0.500"], ["2", "1.000", "1.000"])


@pytest.mark.parametrize(
    ("scores", "shown"), [((2.46, 2.54), "2.500 +/- 0.040"), ((-153, 154), "0.5 +/- 153.5")]
)
def test_a_mean_has_the_decimals_that_its_error_needs(scores, shown):
    assert shown in summary({"after": Evaluation([Episode(x, 1, {}) for x in scores], None)})
