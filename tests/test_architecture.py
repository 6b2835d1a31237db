"""One code path: imports go one way, and the algorithm knows nothing of text."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
TEXT = ("ppo_gym.agents", "ppo_gym.envs", "transformers", "tokenizers", "peft")
TOP = ("ppo_gym.cli", "ppo_gym.loading")


def imports_of(folder):
    for file in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                yield from (prefix + alias.name for alias in node.names)


@pytest.mark.parametrize(
    ("folder", "forbidden"),
    [
        ("ppo_gym/algorithm", (*TEXT, *TOP, "ppo_gym.pretrained", "ppo_gym.supervised")),
        ("ppo_gym/runs", (*TEXT, *TOP, "ppo_gym.pretrained")),
        ("envs", ("ppo_gym.algorithm", "ppo_gym.agents", "ppo_gym.runs", *TOP)),
        ("ppo_gym/supervised", TOP),
        ("agents", ("ppo_gym.envs", "ppo_gym.runs", *TOP)),
    ],
)
def test_imports_go_one_way(folder, forbidden):
    imports = set(imports_of(folder))
    assert imports
    assert not {name for name in imports if name.startswith(forbidden)}


def test_the_algorithm_has_no_word_for_text():
    source = "".join(file.read_text() for file in (ROOT / "ppo_gym/algorithm").glob("*.py"))
    assert "advantage" in source
    assert not re.findall(r"token|prompt|completion|input_ids|language", source, re.IGNORECASE)


@pytest.mark.parametrize(
    ("command", "unwanted"),
    [
        ("train --help", "torch"),
        ("train CartPole-v1 --num-iterations 1 --eval-episodes 1", "transformers"),
    ],
)
def test_a_command_imports_only_what_it_needs(command, unwanted):
    run = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "ppo_gym", *command.split()],
        capture_output=True,
        text=True,
        check=True,
    )
    imported = {line.split("|")[-1].strip() for line in run.stderr.splitlines()}
    assert "gymnasium" in imported
    assert unwanted not in imported
