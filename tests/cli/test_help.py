"""`--help` shows the defaults that the same command would train with."""

import re
from itertools import cycle
from pathlib import Path

import gymnasium as gym
import pytest

from helpers import CHAT_TEMPLATE, PROMPTS, byte_tokenizer, tiny_model
from ppo_gym import PPO
from ppo_gym.agents.language.agent import LanguageAgent
from ppo_gym.cli.main import main
from ppo_gym.config.presets import PRESETS
from ppo_gym.config.recipes import RECIPES
from ppo_gym.config.spec import FLAGS

TEXT = "ppo_gym/Text-v0 --model m --prompts prompts.txt --reward helpers:share_of_a"
# The agent turns these off where its spaces have no use for them.
WHERE_THEY_APPLY = ("action_mask", "scale_actions")


def command_for(preset):
    if "PettingZoo" in preset:
        return "ppo_gym/PettingZoo-v0 --task classic/tictactoe-v3" + " --model m" * (
            "Text" in preset
        )
    if preset.startswith("ppo_gym/"):
        return f"{preset} --model m" + " --reward helpers:share_of_a" * ("Sentiment" in preset)
    if preset in gym.registry:
        return preset
    return "Blackjack-v1 --model m" if preset == "few-replies" else f"Pendulum-v1 --preset {preset}"


@pytest.fixture(autouse=True)
def _task():
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = CHAT_TEMPLATE
    tiny_model(vocab_size=len(tokenizer), max_position_embeddings=2048).save_pretrained("m")
    tokenizer.save_pretrained("m")
    Path("prompts.txt").write_text("\n".join(PROMPTS), "utf-8")


def shown_by(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main(f"train {command} --help".split())
    entries = re.split(r"^[│ ] --", capsys.readouterr().out, flags=re.MULTILINE)[1:]
    texts = ("".join(entry.replace("│", "").split()) for entry in entries)
    names = (re.match(r"[\w-]+", entry)[0].replace("-", "_") for entry in entries)
    found = {name: re.search(r"\(default:(.*)\)", x) for name, x in zip(names, texts, strict=True)}
    return {name: match[1] for name, match in found.items() if match}


def got_by(command, monkeypatch):
    """From the parts themselves, and not from the spec."""
    built = []
    monkeypatch.setattr(PPO, "train", lambda ppo: built.append(ppo))
    main(f"train {command}".split())
    [ppo] = built
    got = {"num_envs": ppo.envs.num_envs, **vars(ppo.agent.settings), **vars(ppo.config)}
    got |= vars(ppo.envs.settings) if hasattr(ppo.envs, "settings") else {}
    as_list = {name: x if isinstance(x, tuple | list) else [x] for name, x in got.items()}
    return {name: "".join("".join(map(str, x)).split()) for name, x in as_list.items()}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "command",
    [
        *map(command_for, PRESETS),
        *(
            f"{task} --recipe {recipe}"
            for recipe, task in zip(RECIPES, cycle([TEXT, "CartPole-v1"]))
            if recipe != "distill"
        ),
        f"{TEXT} --recipe distill --reference m",
        "InvertedPendulum-v5",
        "CartPole-v1 --recurrent lstm",
        "MiniGrid-Empty-5x5-v0",
        f"{TEXT} --lora-rank 2",
    ],
)
def test_the_help_shows_what_the_run_gets(command, capsys, monkeypatch):
    if command.startswith("LunarLander"):
        pytest.importorskip("Box2D")
    shown, got = shown_by(command, capsys), got_by(command, monkeypatch)
    compared = (shown.keys() & got.keys()) - {*WHERE_THEY_APPLY, "model"}
    assert len(compared) > 45
    assert {name: shown[name] for name in compared} == {name: got[name] for name in compared}
    # Nor does it keep quiet about a value that differs from the plain one.
    quiet = {x for x in got.keys() & FLAGS.keys() - shown.keys() if got[x] not in ("None", "")}
    assert quiet <= {"critic", "grids", "max_prompt_tokens", "max_turns", "history", "choices"}


def test_the_help_knows_that_an_adapter_trains_few_weights(capsys, monkeypatch):
    LanguageAgent("m", lora_rank=2).export("adapter", adapter=True)
    command = f"{TEXT} --model adapter"
    rates = (
        shown_by(command, capsys)["learning_rate"],
        got_by(command, monkeypatch)["learning_rate"],
    )
    assert rates == ("0.0003", "0.0003")


def test_the_help_of_a_command_that_would_be_refused_says_why(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["train", "CartPole-v1", "--group-size", "2", "--help"])
    assert "Groups are of whole episodes" in " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize("env_id", ["CartPole-v1", "ppo_gym/Sentiment-v0"])
def test_the_help_opens_with_about_a_dozen_flags_and_gives_each_other_a_topic(env_id, capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["train", env_id, "--help"])
    page = capsys.readouterr().out
    common = page[page.index("common options") : page.index("run and evaluation options")]
    assert 10 <= len(re.findall(r"^[│ ] --", common, re.MULTILINE)) <= 14
    assert "--learning-rate" in common
    assert "other options" not in page
