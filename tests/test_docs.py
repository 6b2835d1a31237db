"""Runs the snippets of the docs as they stand, with a tiny model in place of the real one."""

import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest

from helpers import chat_tokenizer, tiny_model
from ppo_gym import PPO
from ppo_gym.cli.main import main
from ppo_gym.runs.description import describe_run

ROOT = Path(__file__).parents[1]
# A snippet is a file if its name stands on the line above it.
SNIPPET = re.compile(r"(?:^`(\S+)`\n)?^```(\w+)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def run_snippets(page):
    for name, language, code in SNIPPET.findall((ROOT / page).read_text()):
        if name:
            Path(name).write_text(code)
        elif language == "python":
            exec(code, {"__name__": "snippet"})
        else:
            assert language == "sh"
            for line in code.replace("\\\n", " ").splitlines():
                program, *args = shlex.split(line)
                assert program == "ppo-gym"
                main(args)


@pytest.fixture(autouse=True)
def _import_from_the_working_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])


def test_train_on_your_own_task(capsys):
    folder, tokenizer = "HuggingFaceTB/SmolLM2-135M-Instruct", chat_tokenizer()  # a local stand-in
    model = tiny_model("llama", vocab_size=len(tokenizer), max_position_embeddings=1024)
    model.save_pretrained(folder), tokenizer.save_pretrained(folder)
    run_snippets("docs/your-own-task.md")
    assert capsys.readouterr().out.count("Trained for") == 3
    assert Path("capitals-model/model.safetensors").exists()
    assert Path("capitals-adapter/adapter_model.safetensors").exists()


@pytest.mark.parametrize("page", ["README.md", *(f"docs/{p.name}" for p in ROOT.glob("docs/*.md"))])
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!http)([^)#]+)", (ROOT / page).read_text())
    assert [link for link in links if not (ROOT / page).parent.joinpath(link).exists()] == []


def test_the_readme_s_script(model_dir, capsys):
    [script] = [x[2] for x in SNIPPET.findall((ROOT / "README.md").read_text()) if x[1] == "python"]
    exec(script.replace("distilbert/distilgpt2", model_dir), {})
    assert capsys.readouterr().out.count("Trained for") == 2


def test_settings_and_api(capsys):
    run_snippets("docs/settings-and-api.md")
    assert int(capsys.readouterr().out.split()[-2]) >= 10_000


@pytest.mark.parametrize(
    ("script", "env_id"),
    [
        ("cartpole.py", "CartPole-v1"),
        pytest.param("sentiment.py", "ppo_gym/Sentiment-v0", marks=pytest.mark.pretrained),
        pytest.param("lookup.py", "ppo_gym/Lookup-v0", marks=pytest.mark.pretrained),
    ],
)
def test_an_experiment_script_sets_up_the_same_run_as_its_command(script, env_id, monkeypatch):
    runs = []
    monkeypatch.setattr(PPO, "train", lambda ppo: runs.append(describe_run(ppo)))
    runpy.run_path(str(ROOT / "experiments" / script))
    main(["train", env_id])
    assert runs[0] == runs[1]
