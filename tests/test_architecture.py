"""One code path: imports go one way, and the algorithm knows nothing of text."""

import ast
import graphlib
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# Each imports only those after it.
ORDER = [
    *("__main__", "cli", "api", "ppo", "supervised", "training", "analysis", "runs"),
    *(
        "agents",
        "envs",
        "algorithm",
        "models",
        "config",
        "data",
        "distributed",
        "spaces",
        "tensors",
    ),
    *("hooks", "writing", "limits", "errors", "escapes", "secrets", "version"),
]
TEXT = ("ppo_gym.agents", "ppo_gym.envs", "ppo_gym.models", "transformers", "tokenizers", "peft")


def modules():
    """Each module's name, and its file."""
    files = [file for folder in ("agents", "envs") for file in (ROOT / folder).rglob("*.py")]
    files += (ROOT / "ppo_gym").rglob("*.py")
    parts = {file: file.relative_to(ROOT).with_suffix("").parts for file in files}
    return {
        ".".join(["ppo_gym", *(x for x in path if x not in ("ppo_gym", "__init__"))]): file
        for file, path in parts.items()
    }


def imports_of(file):
    """Those inside functions too, but not those that only name a type."""
    source = re.sub(
        r"^if TYPE_CHECKING:\n( .*\n)+", "", file.read_text("utf-8"), flags=re.MULTILINE
    )
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (prefix + alias.name for alias in node.names)


MODULES = modules()
IMPORTS = {name: set(imports_of(file)) for name, file in MODULES.items() if name != "ppo_gym"}


def test_each_folder_imports_only_those_below_it():
    def level(name):
        return ORDER.index(name.split(".")[1].replace("rollout", "algorithm"))  # one layer

    ours = [(x, y) for x in IMPORTS for y in IMPORTS[x] if y.startswith("ppo_gym.")]
    assert len(ours) > 100
    assert [(x, y) for x, y in ours if level(y) < level(x)] == []
    # The package's own names lead to the top, so only the command line may use them.
    assert {x.split(".")[1] for x in IMPORTS if "ppo_gym" in IMPORTS[x]} <= {"cli"}


def test_no_module_imports_itself_by_a_circle():
    def module_of(name):
        return name if name in MODULES else name.rpartition(".")[0]

    graph = {name: set(map(module_of, imports)) for name, imports in IMPORTS.items()}
    assert "ppo_gym.ppo" in list(graphlib.TopologicalSorter(graph).static_order())


def test_the_loop_knows_nothing_of_text():
    core = [x for x in IMPORTS if x.split(".")[1] in ("ppo", "algorithm", "rollout", "distributed")]
    assert not {name for module in core for name in IMPORTS[module] if name.startswith(TEXT)}


@pytest.mark.parametrize(
    ("command", "unwanted"),
    [
        ("train ppo_gym/Sentiment-v0 --help", "torch"),
        ("resume --help", "torch"),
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


def test_one_module_removes_and_replaces_files():
    destructive = re.compile(r"\.unlink\(|rmtree\(|os\.(remove|replace|rename)\(|shutil\.move\(")
    found = {name for name, file in MODULES.items() if destructive.search(file.read_text("utf-8"))}
    assert found == {"ppo_gym.writing"}


def test_no_file_is_read_or_written_in_the_locale_s_encoding():
    files = [
        *MODULES.values(),
        *(ROOT / "tests").rglob("*.py"),
        *(ROOT / "experiments").rglob("*.py"),
    ]
    before_encoding = {"read_text": 0, "write_text": 1}
    calls = [
        (
            file.name,
            node.lineno,
            len(node.args) + len(node.keywords) > before_encoding[node.func.attr],
        )
        for file in files
        for node in ast.walk(ast.parse(file.read_bytes()))
        if isinstance(node, ast.Call) and getattr(node.func, "attr", "") in before_encoding
    ]
    assert calls
    assert [call for call in calls if not call[2]] == []


def test_a_clone_without_symbolic_links_imports():
    for folder in ("ppo_gym", "agents", "envs"):
        shutil.copytree(ROOT / folder, folder, symlinks=True)
    for link in map(Path, ("ppo_gym/agents", "ppo_gym/envs")):
        link.unlink()
        link.write_text(f"../{link.name}", "utf-8")  # as git writes it there
    script = "import ppo_gym.agents, ppo_gym.envs; print(ppo_gym.envs.__file__)"
    found = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert Path(found.strip()).samefile("envs/__init__.py")
