import json
import re
import shutil
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import ppo_gym
from helpers import tiny_model, weights_of
from ppo_gym.cli.main import main

QUICK = "train CartPole-v1 --num-iterations 1 --eval-episodes 4 --run-dir run"


def recorded(section="spec"):
    return json.loads(Path("run/config.json").read_text("utf-8"))[section]


def figures(printed, name):
    return re.search(rf"^  {name} +(\S+ \+/- .*)", printed, re.MULTILINE)[1]


def test_the_cartpole_preset_solves_it(cli):
    printed = cli("train CartPole-v1 --run-dir run")
    assert float(figures(printed, "before").split()[0]) < 30
    assert float(figures(cli("eval run --seed 5"), "trained").split()[0]) >= 475


def test_a_flag_overrides_the_preset_and_the_last_one_counts(cli):
    cli(f"{QUICK} --gamma 0.5 --gamma=0.7 --no-anneal-lr --num_envs 2 --num-steps None")
    config = recorded()["ppo"]
    assert (config["gamma"], config["lr_schedule"], config["num_steps"]) == (0.7, "constant", None)
    assert config["learning_rate"] == ppo_gym.preset("CartPole-v1").config.learning_rate
    assert (config["total_timesteps"], recorded()["env"]["num_envs"]) == (None, 2)


def test_without_a_preset_the_settings_are_cleanrl_s(cli):
    cli("train CartPole-v1 --preset none --total-timesteps 1e2 --eval-episodes 0 --run-dir run")
    config = recorded()["ppo"]
    assert (config["total_timesteps"], config["num_steps"], config["ent_coef"]) == (100, 128, 0.01)


def test_eval_repeats_the_summary_of_training(cli):
    after = figures(cli(QUICK), "after")
    assert figures(cli("eval run"), "trained") == after
    assert figures(cli("eval run --seed 1"), "trained") != after


@pytest.mark.parametrize("flags", ["", "--train-blocks 1 --critic separate"])
def test_a_text_run_is_evaluated_and_exported_from_anywhere(
    cli, train_text, save_classifier, monkeypatch, flags
):
    after = figures(cli(f"{train_text} --reward {save_classifier()} {flags}"), "after")
    assert recorded()["ppo"]["gamma"] == 1
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    assert figures(cli("eval ../run"), "trained") == after
    cli("export ../run out")
    exported = weights_of(AutoModelForCausalLM.from_pretrained("out"))
    assert torch.equal(exported, weights_of(ppo_gym.load("../run").agent.model))
    assert not torch.equal(exported, weights_of(tiny_model()))
    assert AutoTokenizer.from_pretrained("out").encode("ab") == [1, 2]


def test_a_changed_base_model_is_noticed(cli, refusal, train_text, model_dir, save_classifier):
    shutil.copytree(model_dir, "base")
    cli(f"{train_text} --reward {save_classifier()} --model base --train-blocks 1")
    tiny_model(initializer_range=0.1).save_pretrained("base")
    assert "has changed" in refusal("export run out")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("fly", 'no command "fly"'),
        ("train CartPol-v1", "Did you mean: `CartPole`"),
        ("train nowhere:Maze-v0", 'Cannot import "nowhere"'),
        ("train CartPole-v1 --gamma 2", "--gamma"),
        ("train CartPole-v1 --num-envs 0", "--num-envs"),
        ("train CartPole-v1 --device abacus", "abacus"),
        ("train CartPole-v1 --preset fast", "Choose one of"),
        ("train CartPole-v1 --temperature 2", "--temperature is for text"),
        ("train ppo_gym/Sentiment-v0 --hidden-sizes 8", "--hidden-sizes is for control"),
        ("train ppo_gym/Sentiment-v0 --temperature 0", "--temperature"),
        ("train ppo_gym/Sentiment-v0 --model ./nothing", 'Cannot load the model "./nothing"'),
        ("train ppo_gym/Text-v0", "needs --model and --prompts and --reward"),
        ("eval nothing", "not a run"),
        ("export nothing out", "not a run"),
    ],
)
def test_bad_input_gets_one_line_and_writes_nothing(refusal, command, message):
    [line] = refusal(command).splitlines()
    assert message in line
    assert not list(Path().iterdir())


def test_a_classifier_is_no_policy(refusal, train_text, save_classifier):
    folder = save_classifier()
    assert "not a causal" in refusal(f"{train_text} --reward {folder} --model {folder}")


def test_nothing_is_overwritten(cli, refusal):
    cli(QUICK)
    assert "already holds a run" in refusal(QUICK)
    assert "already holds a run" in refusal("train ppo_gym/Sentiment-v0 --run-dir run")
    assert "is a file" in refusal(f"{QUICK}/config.json/deeper")
    Path("mine.pt2").write_text("mine", "utf-8")
    assert "mine.pt2" in refusal("export run mine.pt2")
    assert Path("mine.pt2").read_text("utf-8") == "mine"
    assert "no language model" in refusal("export run out")


def test_a_run_imports_nothing_without_trust(cli, refusal, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    Path("my_envs.py").write_text(
        "import gymnasium, pathlib\n"
        "pathlib.Path('imported').touch()\n"
        "gymnasium.registry.pop('Mine-v0', None)\n"
        "gymnasium.register('Mine-v0', 'helpers:Countdown')\n",
        "utf-8",
    )
    cli(QUICK.replace("CartPole-v1", "my_envs:Mine-v0"))
    Path("imported").unlink()
    del sys.modules["my_envs"]
    assert re.search("my_envs.*--trust-code", refusal("eval run"))
    ppo_gym.load("run")
    assert not Path("imported").exists()
    assert figures(cli("eval run --trust-code"), "trained").startswith("1.000")


@pytest.mark.pretrained
@pytest.mark.slow
def test_the_sentiment_env_needs_no_argument(cli):
    printed = cli(
        "train ppo_gym/Sentiment-v0 --num-iterations 1 --num-envs 4 --eval-episodes 4 "
        "--precision fp32 --run-dir run"
    )
    assert figures(printed, "before").endswith("KL 0.00   4 cut at a limit")
    assert re.search(r"before \(\S+\): .* after \(", printed)
    assert recorded("built")["env"]["training_prompts"] > 300


MY_CODE = """
import pathlib
pathlib.Path("imported").touch()

def score(prompts, answer):
    assert [len(prompt) for prompt in prompts] == [int(number) for number in answer]
    return [1.0] * len(prompts)

def length(completions):
    return [len(text) for text in completions]

def broken(completions):
    return [float("nan")] * len(completions)

class Game:
    def start(self, rng):
        return "a"

    def respond(self, reply):
        return "b", 0.5
"""


def test_own_prompts_and_rewards_with_lora(cli, refusal, train_text):
    Path("mine.py").write_text(MY_CODE, "utf-8")
    Path("p.csv").write_text(
        "Question;Answer\n" + "".join(f"{'a' * n};{n}\n" for n in range(1, 9)), "utf-8"
    )
    flags = (
        "--prompts p.csv --prompt-column question --reward mine.py:score --reward mine.py:length"
    )
    after = figures(cli(f"{train_text} {flags} --reward-weights 1 0.1 --lora-rank 2"), "after")
    assert recorded("built")["env"]["rewards"] == ["score", "length"]
    assert recorded("built")["env"]["held_out_prompts"] == 1

    Path("imported").unlink()
    Path("mine.py").write_text(MY_CODE + "\n", "utf-8")
    assert re.search(r"mine\.py.*--trust-code", refusal("eval run"))
    cli("export run merged"), cli("export run adapter --adapter")
    assert not Path("imported").exists()
    assert Path("merged/model.safetensors").exists()
    assert Path("adapter/adapter_config.json").exists()
    assert figures(cli("eval run --trust-code"), "trained") == after

    again = cli(f"{train_text} {flags} --reward-weights 1 0.1 --model adapter --run-dir again")
    assert figures(again, "before").split("KL")[0] == after.split("KL")[0]
    assert figures(cli("eval again --trust-code"), "trained") == figures(again, "after")


def test_own_dialogue(cli, refusal, train_text):
    Path("mine.py").write_text(MY_CODE, "utf-8")
    command = train_text.replace("--prompts prompts.txt", "--dialogue mine.py:Game --max-turns 3")
    assert figures(cli(command), "after").startswith("1.500")
    assert "mine.py" in refusal("eval run")
    assert "no adapter" in refusal("export run out --adapter")
    assert not Path("out").exists()


def test_a_nan_reward_gets_one_line_and_leaves_no_run(refusal, train_text):
    Path("mine.py").write_text(MY_CODE, "utf-8")
    [line] = refusal(f"{train_text} --reward mine.py:broken").splitlines()
    assert '"broken" gave nan' in line
    assert not Path("run").exists()


def test_a_reward_that_lacks_its_column_is_refused_before_the_weights_load(
    refusal, train_text, model_dir
):
    Path("mine.py").write_text(MY_CODE, "utf-8")
    shutil.copytree(model_dir, "empty", ignore=shutil.ignore_patterns("*.safetensors"))
    assert 'takes "answer"' in refusal(f"{train_text} --reward mine.py:score --model empty")


def test_eval_refuses_prompts_that_have_changed(cli, refusal, train_text, save_classifier):
    cli(f"{train_text} --reward {save_classifier()}")
    Path("prompts.txt").write_text("\n".join("abcdefg"), "utf-8")
    assert "prompts have changed" in refusal("eval run")


def test_sigterm_saves_the_weights(train_text, capsys):
    Path("stop.py").write_text(
        "import signal\n"
        "def score(prompts, trainer_state):\n"
        "    if trainer_state.global_step: signal.raise_signal(signal.SIGTERM)\n"
        "    return [0] * len(prompts)",
        "utf-8",
    )
    with pytest.raises(SystemExit, match="130"):
        main(f"{train_text} --reward stop.py:score".split())
    assert "saved up to iteration 1" in capsys.readouterr().err
    assert Path("run/checkpoints/00000001/agent.safetensors").exists()


@pytest.mark.parametrize("advantage", ["grpo", "rloo"])
def test_a_group_baseline_builds_no_critic(cli, refusal, train_text, save_classifier, advantage):
    text = f"{train_text} --reward {save_classifier()} --advantage {advantage} --group-size 2"
    assert "Leave out --critic" in refusal(f"{text} --critic separate")
    for command in (text, f"{QUICK} --advantage {advantage} --num-envs 8"):
        cli(command), cli("resume run --num-iterations 3")
        assert ppo_gym.load("run").agent.critic is None
        assert (recorded()["ppo"]["num_steps"], recorded()["ppo"]["norm_adv"]) == (None, False)
        shutil.rmtree("run")


@pytest.mark.parametrize(
    ("env_id", "shown", "hidden"),
    [
        ("CartPole-v1", ["--hidden-sizes", "(default: 0.002)"], "--lora-rank"),
        ("ppo_gym/Sentiment-v0", ["--max-new-tokens", "(default: 0.007)"], "--hidden-sizes"),
        ("", ["--hidden-sizes", "--lora-rank"], "(default: 0.002)"),
    ],
)
def test_the_help_is_that_of_the_env_s_kind(capsys, env_id, shown, hidden):
    with pytest.raises(SystemExit, match="0"):
        main(f"train {env_id} --help".split())
    page = " ".join(capsys.readouterr().out.replace("│", " ").split())
    assert all(words in page for words in [*shown, f"examples: ppo-gym train {env_id}"])
    assert hidden not in page
    assert "{None}" not in page


@pytest.mark.parametrize("command", ["resume", "eval", "export", "compare", "sft", "dpo"])
def test_every_command_has_a_plain_help_page(capsys, command):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    page = capsys.readouterr().out
    assert f"ppo-gym {command}" in page
    assert "{None}" not in page


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train --lr 1e-3 CartPole-v1", "Did you mean --learning-rate?"),
        ("train CartPole-v1 --gama=0.9", "Did you mean --gamma?"),
        ("train CartPole-v1 Pendulum-v1", "no use for 'Pendulum-v1'"),
        ("resume run --gamma 0.9", "keeps its gamma"),
        ("eval run --zzz", "eval has no flag --zzz. See --help."),
    ],
)
def test_a_flag_that_the_command_lacks_is_explained(refusal, command, message):
    assert message in refusal(command)


def test_log_to_adds_up(cli):
    cli("train CartPole-v1 --num-iterations 1 --eval-episodes 0 --run-dir a --log-to csv --log-to")
    assert Path("a/ppo-gym-curves.csv").exists()
