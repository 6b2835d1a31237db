"""Runs the snippets of the docs as they stand, with a tiny model in place of the real one."""

import importlib
import json
import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from transformers import AutoModel

import ppo_gym
from helpers import byte_tokenizer, chat_tokenizer, tiny_config, tiny_model, weights_of
from ppo_gym import PPO
from ppo_gym.cli.main import main
from ppo_gym.training.description import describe_run

ROOT = Path(__file__).parents[1]
# A snippet is a file if its name stands on the line above it.
SNIPPET = re.compile(r"(?:^`(\S+)`\n)?^```(\w+)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def run_snippets(page):
    """Gives the names that its Python defined."""
    names = {"__name__": "snippet"}
    for name, language, code in SNIPPET.findall((ROOT / page).read_text("utf-8")):
        if name:
            Path(name).write_text(code, "utf-8")
        elif language == "python":
            exec(code, names)
        elif language not in ("console", "text", "json"):  # which need a server, or only show
            assert language == "sh"
            for line in code.replace("\\\n", " ").splitlines():
                program, *args = shlex.split(line)
                assert program == "ppo-gym"
                main(args)
    return names


def stand_in(name, make=tiny_model, **config):
    """A folder with a model's name is found before the hub is asked."""
    tokenizer = byte_tokenizer(pad_token="<end>")
    make(vocab_size=len(tokenizer), **config).save_pretrained(name)
    tokenizer.save_pretrained(name)


@pytest.fixture(autouse=True)
def _import_from_the_working_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])


def chat_stand_in():
    folder, tokenizer = "HuggingFaceTB/SmolLM2-135M-Instruct", chat_tokenizer()
    model = tiny_model("llama", vocab_size=len(tokenizer), max_position_embeddings=1024)
    model.save_pretrained(folder), tokenizer.save_pretrained(folder)


@pytest.mark.parametrize("page", ["settings.md", "tutorial.ipynb"])
def test_a_generated_page_is_current(page):
    """If it is not: python docs/generate.py"""
    make = runpy.run_path(str(ROOT / "docs/generate.py"))["PAGES"][page]
    assert make() == (ROOT / "docs" / page).read_text("utf-8")


def test_the_tutorial_s_notebook(capsys):
    stand_in("distilbert/distilgpt2")
    names = {}
    for cell in json.loads((ROOT / "docs/tutorial.ipynb").read_bytes())["cells"]:
        if cell["cell_type"] == "code":
            exec("".join(cell["source"]), names)
    assert "ratios from 1.00 to 1.00" in capsys.readouterr().out
    assert names["advantages"][-1] < 0
    columns = str(names["report"].inspect(names["best"])).split()
    assert {"token", "reward", "kl", "value", "advantage"} <= set(columns)


def test_data(capsys):
    chat_stand_in()
    run_snippets("docs/data.md")
    assert "cat<over>\n<turn>a:[[chat<over>]]" in capsys.readouterr().out


def test_train_on_your_own_task(capsys):
    chat_stand_in(), stand_in("distilbert/distilgpt2")
    stand_in(
        "distilbert/distilbert-base-uncased",
        lambda **config: AutoModel.from_config(tiny_config("bert", **config)),
    )
    run_snippets("docs/your-own-task.md")
    printed = capsys.readouterr().out
    assert (printed.count("Trained "), "95% interval" in printed) == (6, True)
    assert Path("capitals-model/model.safetensors").exists()
    assert Path("capitals-adapter/adapter_model.safetensors").exists()
    assert Path("my-model/README.md").exists()


@pytest.mark.filterwarnings("ignore:.*over max_prompt_tokens")
def test_agents_and_suites(capsys):
    chat_stand_in(), stand_in("distilbert/distilgpt2")
    run_snippets("docs/agents.md"), run_snippets("docs/environments.md")
    printed = capsys.readouterr().out
    assert [printed.count(x) for x in ("Trained for", "[[stick | hit]]", "Take square")] == [
        9,
        3,
        3,
    ]


def test_control():
    run_snippets("docs/control.md")
    assert Path("mars.gif").read_bytes().startswith(b"GIF")
    policy = ppo_gym.load("runs/reach")
    assert policy.predict(np.float32([0.5])) < 0 < policy.predict(np.float32([-0.5]))


def test_each_extension_learns():
    names = run_snippets("docs/extending.md")
    for result in (
        names[name] for name in ("own_network", "own_loss", "own_estimator", "own_baseline")
    ):
        assert result.after.mean_return > 2 * result.before.mean_return
    assert Path("pole.pt2").exists()
    assert "losses/penalty" in ppo_gym.compare(["runs/penalty"]).runs[0].curves

    privileged = {"env_id": "pole.py:make_env", "agent": "pole.py:Privileged", "recurrent": "gru"}
    for number, own in enumerate([names["auxiliary"], names["with_muon"], privileged]):
        settings = own | {"num_iterations": 2, "num_envs": 4, "eval_episodes": 0}
        unbroken = ppo_gym.make(**settings)
        list(unbroken.iterate())
        for callbacks in ([lambda report: True], []):
            resumed = ppo_gym.make(**settings, run_dir=f"again{number}")
            resumed.train(resume=True, callbacks=callbacks)
        assert torch.equal(weights_of(resumed.agent), weights_of(unbroken.agent))


def test_runs_scripts_and_callbacks(capsys):
    names = run_snippets("docs/runs.md")
    assert len(Path("rates.csv").read_text("utf-8").splitlines()) == 3
    assert "learning_rate changes from" in capsys.readouterr().out
    assert Path("runs/further/ppo-gym-curves.csv").exists()
    assert [row["runs"] for row in names["comparison"].rows] == [1, 2]
    assert names["result"].stopped_early
    with pytest.raises(ppo_gym.InputError, match=r"such as \S*seed1"):
        ppo_gym.evaluate("runs/quick")
    assert {env.unwrapped.g for env in names["ppo"].envs.envs} == {10}
    assert {trial.state.name for trial in names["study"].trials} == {"COMPLETE", "PRUNED"}


def test_the_site_has_a_search_and_the_docstring_of_every_public_name(tmp_path):
    command = [sys.executable, "-m", "mkdocs", "build", "--site-dir", tmp_path / "site"]
    subprocess.run(command, cwd=ROOT, check=True)
    reference = Path("site/api.html").read_text("utf-8")
    plain = (ROOT / "docs/api.md").read_text("utf-8")
    for name in ("", ".agents", ".envs", ".algorithm", ".supervised"):
        for member in importlib.import_module(f"ppo_gym{name}").__all__:
            assert re.search(rf'id="ppo_gym[\w.]*\.{member}"', reference)
            assert f"`{member}`" in plain
    assert "bootstrapping" in Path("site/search/search_index.json").read_text("utf-8")


def test_clipping_by_hand_prints_the_worked_example(capsys):
    runpy.run_path(str(ROOT / "experiments/clipping_by_hand.py"))
    printed = capsys.readouterr().out
    assert "  clipped: 0.394, 0.361, 0.245" in printed
    assert "unclipped: 0.112, 0.203, 0.685" in printed


def test_trpo_moves_the_policy_as_far_as_its_trust_region_allows():
    names = runpy.run_path(str(ROOT / "experiments/why_clip.py"))
    envs = gym.make_vec("CartPole-v1", 16)
    agent = names["Remembering"](envs.single_observation_space, envs.single_action_space)
    report = next(
        PPO(envs, agent, names["config"], policy_loss=names["METHODS"]["TRPO"][0]).iterate()
    )
    assert report.metrics["losses/approx_kl"] < 1e-9  # the loop left the policy alone
    steps = [torch.cat(parts) for parts in zip(*agent.seen, strict=True)]
    before = agent.evaluate(*steps)[0]
    names["trpo_step"](agent, report.rollout)
    assert 0.005 < names["kl"](agent.evaluate(*steps)[0] - before).mean() <= 0.01


@pytest.mark.parametrize(
    "page", ["README.md", "CONTRIBUTING.md", *(f"docs/{p.name}" for p in ROOT.glob("docs/*.md"))]
)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", (ROOT / page).read_text("utf-8"))
    for link, anchor in links:
        target = (ROOT / page).parent / link if link else ROOT / page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", x).replace(" ", "-") for x in headings]


def test_the_readme_s_script(model_dir, capsys):
    [script] = [
        x[2] for x in SNIPPET.findall((ROOT / "README.md").read_text("utf-8")) if x[1] == "python"
    ]
    exec(script.replace("distilbert/distilgpt2", model_dir), {})
    assert capsys.readouterr().out.count("Trained for") == 2


def test_settings(capsys):
    names = run_snippets("docs/settings.md")
    assert names["report"].steps >= 10_000
    assert "2,048 steps" in capsys.readouterr().out
    assert ppo_gym.load("runs/mars").agent.settings.hidden_sizes == (32, 32)


@pytest.mark.parametrize(
    ("script", "env_id"),
    [
        ("cartpole.py", "CartPole-v1"),
        pytest.param("sentiment.py", "ppo_gym/Sentiment-v0", marks=pytest.mark.pretrained),
        ("lookup.py", "ppo_gym/Lookup-v0"),
    ],
)
def test_an_experiment_script_sets_up_the_same_run_as_its_command(script, env_id, monkeypatch):
    chat_stand_in(), stand_in("distilbert/distilgpt2")
    runs = []
    monkeypatch.setattr(PPO, "train", lambda ppo: runs.append(describe_run(ppo).to_json()))
    runpy.run_path(str(ROOT / "experiments" / script))
    main(["train", env_id])
    here = json.dumps(os.path.join(Path.cwd(), ""))[1:-1]  # a command records a folder's whole path
    script, command = (json.loads(json.dumps(run).replace(here, "")) for run in runs)
    assert script == command
