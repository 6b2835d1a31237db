"""`make`, `resume`, `evaluate` and `compare` do what the commands do."""

import json
from pathlib import Path

import pandas
import pytest
import torch

import ppo_gym
from helpers import PROMPTS, share_of_a, weights_of
from ppo_gym import PPO, InputError
from ppo_gym.cli.main import main
from ppo_gym.training.description import describe_run

QUICK = {"num_envs": 4, "num_iterations": 2, "eval_episodes": 4, "quiet": True}


def set_up_by(command, monkeypatch):
    made = []
    with monkeypatch.context() as patch:
        patch.setattr(PPO, "train", lambda ppo: made.append(ppo))
        main(command.split())
    return made


def assert_same_run(ours, theirs):
    assert json.dumps(describe_run(ours).to_json(), sort_keys=True) == json.dumps(
        describe_run(theirs).to_json(), sort_keys=True
    )
    assert torch.equal(weights_of(ours.agent), weights_of(theirs.agent))


@pytest.mark.parametrize(
    ("command", "keywords"),
    [
        ("CartPole-v1", {}),
        ("Blackjack-v1 --advantage grpo --seed 7", {"advantage": "grpo", "seed": 7}),
        (
            "Pendulum-v1 --preset cleanrl --total-timesteps 5e3",
            {"preset": "cleanrl", "total_timesteps": 5e3},
        ),
        (
            "Pendulum-v1 --env-kwargs g=3.7 --hidden-sizes 8 --no-norm-obs --num-steps None",
            {"env_kwargs": {"g": 3.7}, "hidden_sizes": 8, "norm_obs": False, "num_steps": None},
        ),
        (
            "CartPole-v1 --no-fast-paths --log-to csv --stop-at-return 9 --autoreset-mode disabled",
            {
                "fast_paths": False,
                "log_to": "csv",
                "stop_at_return": 9,
                "autoreset_mode": "disabled",
            },
        ),
    ],
)
def test_make_sets_up_the_command_s_control_run(command, keywords, monkeypatch):
    [theirs] = set_up_by(f"train {command}", monkeypatch)
    assert_same_run(ppo_gym.make(command.split()[0], **keywords), theirs)


def test_make_sets_up_the_command_s_text_run(model_dir, monkeypatch):
    Path("p.txt").write_text("\n".join(PROMPTS), "utf-8")
    flags = "--prompts p.txt --reward helpers:share_of_a --eval-prompts 2 --stop-strings \\n"
    command = f"train ppo_gym/Text-v0 --model {model_dir} {flags} --lora-rank 2 --no-fast-paths"
    ours = ppo_gym.make(
        "ppo_gym/Text-v0",
        model=Path(model_dir),
        prompts=Path("p.txt"),
        reward="helpers:share_of_a",
        eval_prompts=2,
        stop_strings="\n",
        lora_rank=2,
        fast_paths=False,
    )
    assert_same_run(ours, *set_up_by(command, monkeypatch))
    assert not ours.agent.settings.fast_paths
    assert ours.envs.spec.kwargs["fast_paths"] is False


@pytest.mark.parametrize("prompts", [PROMPTS, pandas.DataFrame({"prompt": PROMPTS})])
def test_make_takes_prompts_and_a_reward_as_objects(model_dir, prompts):
    sources = {"prompts": prompts, "eval_prompts": prompts, "reward": share_of_a}
    ppo = ppo_gym.make("ppo_gym/Text-v0", model=model_dir, max_new_tokens=3, **sources, **QUICK)
    assert len(ppo.train().after.episodes) == 4


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"learning_rte": 1}, "Did you mean learning_rate"),
        ({"lora_rank": 2}, "is for text tasks"),
        ({"gamma": "high"}, "gamma .* must be a number"),
        ({"config": ppo_gym.PPOConfig()}, "names a TOML or YAML file"),
        ({"no_fast_paths": True}, "Did you mean fast_paths"),
    ],
)
def test_a_bad_keyword_is_named(keywords, message):
    with pytest.raises(InputError, match=message):
        ppo_gym.make("CartPole-v1", **keywords)


TOML = 'env_id = "Pendulum-v1"\nlearning_rate = 3e-4\nnum_steps = "None"\ntotal_timesteps = 1e4\n'
TOML += "hidden_sizes = [8, 8]\nanneal_lr = false\n[env_kwargs]\ng = 3.7\n"
YAML = "env_id: Pendulum-v1\nlearning_rate: 3e-4\nnum_steps: null\ntotal_timesteps: 1e4\n"
YAML += "hidden_sizes: [8, 8]\nanneal_lr: false\nenv_kwargs:\n  g: 3.7  # Mars\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(("name", "text"), [("c.toml", TOML), ("c.YML", YAML)])
def test_a_config_file_is_its_flags(name, text, encoding, monkeypatch):
    Path(name).write_text(text, encoding, newline="\r\n")
    flags = "--learning-rate 3e-4 --num-steps None --total-timesteps 1e4 --hidden-sizes 8 8"
    [theirs] = set_up_by(
        f"train Pendulum-v1 {flags} --no-anneal-lr --env-kwargs g=3.7", monkeypatch
    )
    assert_same_run(ppo_gym.make(config=name), theirs)
    assert_same_run(*set_up_by(f"train --config {name}", monkeypatch), theirs)


def test_flags_override_a_config_file_and_it_the_preset(monkeypatch):
    Path("c.toml").write_text(TOML, "utf-8")
    flags = "--anneal-lr --num-iterations 3 --env-kwargs max_episode_steps=9"
    [ppo] = set_up_by(f"train --config c.toml {flags}", monkeypatch)
    config = ppo.config
    assert (config.anneal_lr, config.learning_rate, config.gamma) == (True, 3e-4, 0.95)
    assert (config.num_iterations, config.total_timesteps) == (3, None)
    assert ppo.envs.spec.kwargs.items() >= {"g": 3.7, "max_episode_steps": 9}.items()


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("c.toml", "learning-rate = 1", r'c\.toml.*"learning-rate".*Did you mean learning_rate'),
        ("c.yaml", "lr: 1", "Did you mean learning_rate"),
        ("c.toml", "[ppo]\ngamma = 1", 'section "ppo".*top level'),
        ("c.toml", "gamma = ", r"c\.toml cannot be parsed"),
        ("c.yaml", "gamma: 1\ngamma: 0", "duplicate key"),
        ("c.yaml", "gamma: !!python/object/apply:os.getcwd []", "cannot be parsed"),
        ("c.yaml", "gamma=1", "a setting on each line"),
        ("c.yaml", "gamma: 0,9", r"c\.yaml.*gamma .* must be a number"),
        ("c.toml", "# empty", "holds no settings"),
        ("c.ini", "", r"Name a \.toml"),
        ("c.toml", None, "Check the path"),
    ],
)
def test_a_bad_config_file_gets_one_line(name, text, message):
    if text is not None:
        Path(name).write_text(text, "utf-8")
    with pytest.raises(InputError, match=message) as caught:
        ppo_gym.make("CartPole-v1", config=name)
    assert "\n" not in str(caught.value)


def test_a_run_is_resumed_evaluated_and_compared_from_a_script(capsys):
    first = ppo_gym.make("CartPole-v1", run_dir="runs/a", **QUICK).train()
    ppo_gym.make("CartPole-v1", run_dir="runs/b", gamma=0.5, **QUICK).train()
    result = ppo_gym.resume("runs/a", num_iterations=3)
    assert (first.iterations, result.iterations, result.stopped_early) == (2, 3, False)
    assert ppo_gym.evaluate("runs/a").mean_return == result.after.mean_return
    assert len(ppo_gym.evaluate("runs/a", episodes=7, checkpoint=2).episodes) == 7

    comparison = ppo_gym.compare(["runs/a", "runs/b"])
    assert [row["gamma"] for row in comparison.rows] == [0.99, 0.5]
    assert comparison.rows[0]["final_return"] == result.after.mean_return
    assert comparison.runs[0].curves["charts/episodic_return"].steps[-1] == result.steps
    capsys.readouterr()
    main(["compare", "runs/a", "runs/b"])
    assert capsys.readouterr().out == f"{comparison}\n"


def test_a_control_run_reports_its_sampled_and_its_deterministic_return(cli):
    printed = cli("train Pendulum-v1 --num-iterations 1 --eval-episodes 2 --run-dir run")
    exported = ppo_gym.evaluate("run", deterministic=True)
    both = ppo_gym.evaluate("run")
    assert both.deterministic.mean_return == exported.mean_return != both.mean_return
    for summary in (printed, cli("eval run")):
        assert f"{both.mean_return:.1f} +/-" in summary
        assert f"{exported.mean_return:.1f} +/-" in summary.partition("deterministic")[0]
    assert f'"mean_return": {exported.mean_return}' in cli("eval run --json")
