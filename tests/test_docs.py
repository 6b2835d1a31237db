"""Runs the snippets of the docs as they stand, with a tiny model in place of the real one."""

import re
import shlex
import sys
from pathlib import Path

import pytest

from helpers import chat_tokenizer, tiny_model
from ppo_gym.cli.main import main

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
