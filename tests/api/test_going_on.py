"""A run goes on with other settings: as itself under `resume`, or as the parent of a new run."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import ppo_gym
from helpers import PROMPTS, make_ppo, text_envs, tiny_agent, tiny_model, weights_of
from ppo_gym import InputError
from ppo_gym.tensors import trained_tensors

QUICK = {"num_envs": 2, "num_steps": 16, "num_iterations": 2, "eval_episodes": 0, "quiet": True}


def pendulum(run_dir, **settings):
    return ppo_gym.make("Pendulum-v1", run_dir=run_dir, **QUICK | settings)


def recorded(run_dir):
    return json.loads(Path(run_dir, "config.json").read_text("utf-8"))


def resumed(run_dir, **changes):
    """The metrics of each new iteration."""
    metrics = []
    ppo_gym.resume(run_dir, callbacks=[lambda report: metrics.append(report.metrics)], **changes)
    return metrics


def test_a_resume_uses_and_records_its_changes(capsys):
    pendulum("run", kl_coef=0.1, anneal_lr=False).train()
    [metrics] = resumed("run", num_iterations=3, learning_rate=1e-4, kl_coef=0.5)
    assert (metrics["charts/learning_rate"], metrics["objective/kl_coef"]) == (1e-4, 0.5)
    assert "learning_rate changes from 0.002 to 0.0001" in capsys.readouterr().out
    change = {"iteration": 2, "setting": "kl_coef", "from": 0.1, "to": 0.5}
    assert change in recorded("run")["changes"]

    [metrics] = resumed("run", num_iterations=4)
    assert (metrics["charts/learning_rate"], metrics["objective/kl_coef"]) == (1e-4, 0.5)
    assert change in recorded("run")["changes"]


def test_a_new_kl_coef_replaces_the_adapted_one_even_after_a_kill():
    settings = {"kl_coef": 0.1, "adaptive_kl": 1e-9, "env_kwargs": {"max_episode_steps": 5}}
    pendulum("run", **settings).train()
    first = resumed("run", num_iterations=4, kl_coef=0.5)
    for name in ("00000003", "00000004"):
        shutil.rmtree(f"run/checkpoints/{name}")
    coefs = [[x["objective/kl_coef"] for x in metrics] for metrics in (first, resumed("run"))]
    assert coefs[0] == coefs[1]
    assert coefs[0][0] == 0.5 != coefs[0][1]
    assert resumed("run", num_iterations=5)[0]["objective/kl_coef"] != 0.5


def test_a_changed_run_is_not_grouped_with_one_that_always_had_the_setting():
    settings = {"num_steps": 256, "num_envs": 1, "update_epochs": 1}
    pendulum("runs/a", **settings).train()
    ppo_gym.resume("runs/a", num_iterations=3, learning_rate=1e-4)
    pendulum("runs/b", num_iterations=3, learning_rate=1e-4, **settings).train()
    changes = [row["changes"] for row in ppo_gym.compare("runs").rows]
    assert changes == ["learning_rate was 0.002 until iteration 2", "-"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"gamma": 0.5}, r"keeps its gamma.*--init-from"),
        ({"hidden_sizes": [8]}, r"keeps its hidden_sizes"),
        ({"kl_coef": 0.1}, r"no reference.*--init-from"),
        ({"learning_rate": -1}, "above 0"),
        ({"learnin_rate": 1}, "Did you mean learning_rate"),
        ({"epochs": 3}, "--num-iterations"),
    ],
)
def test_a_change_that_cannot_be_made_changes_nothing(changes, message):
    pendulum("run").train()
    before = recorded("run")
    with pytest.raises(InputError, match=message):
        ppo_gym.resume("run", num_iterations=3, **changes)
    assert recorded("run") == before


def test_a_script_must_allow_its_changes():
    pendulum("run").train()
    with pytest.raises(InputError, match="allow_changes=True"):
        pendulum("run", num_iterations=3, ent_coef=0.1).train(resume=True)
    pendulum("run", num_iterations=3, ent_coef=0.1).train(resume=True, allow_changes=True)
    assert [x["setting"] for x in recorded("run")["changes"]] == ["num_iterations", "ent_coef"]


def test_a_new_run_starts_from_another_s_weights_and_normalisers():
    parent = pendulum("a", hidden_sizes=[8], activation="relu")
    parent.train()
    child = pendulum("b", init_from="a", seed=2, kl_coef=0.1, env_kwargs={"g": 3.7})
    assert child.agent.features.normalizer.count == parent.steps
    for part in (lambda x: x.agent, lambda x: x.reward_scaler.moments):
        torch.testing.assert_close(part(child).state_dict(), part(parent).state_dict())
    torch.testing.assert_close(
        child.reference.tensors["actor.mlp.0.weight"], parent.agent.actor.mlp[0].weight
    )
    assert child.train().iterations == 2
    assert recorded("b")["parent"] == {
        "run_dir": str(Path("a").absolute()),
        "iteration": 2,
        "steps": 64,
    }


def test_a_child_resumes_exactly_without_its_parent():
    pendulum("a").train()
    settings = {"init_from": "a/checkpoints/00000001", "kl_coef": 0.1, "anneal_lr": False}
    unbroken = pendulum("unbroken", num_iterations=3, **settings)
    unbroken.train(), pendulum("b", **settings).train()
    shutil.rmtree("a")
    ppo_gym.resume("b", num_iterations=3)
    assert torch.equal(weights_of(ppo_gym.load("b").agent), weights_of(unbroken.agent))
    assert recorded("b")["parent"]["iteration"] == 1


def test_a_policy_passes_between_runs_with_and_without_a_critic():
    settings = {"num_envs": 4, "num_iterations": 1, "eval_episodes": 0}
    actors = []
    for name, parent, advantage in [("a", None, "gae"), ("b", "a", "grpo"), ("c", "b", "gae")]:
        ppo = ppo_gym.make(
            "CartPole-v1", run_dir=name, init_from=parent, advantage=advantage, **settings
        )
        actors.append(weights_of(ppo.agent.actor))
        ppo.train()
        actors.append(weights_of(ppo.agent.actor))
    assert [torch.equal(*actors[i : i + 2]) for i in range(5)] == [False, True] * 2 + [False]


def test_a_text_run_inherits_its_parent_s_model_and_adapter(model_dir):
    task = {"prompts": PROMPTS, "reward": "helpers:share_of_a", "max_new_tokens": 3, "num_envs": 4}
    task |= {"num_iterations": 1, "eval_episodes": 0}
    parent = ppo_gym.make("ppo_gym/Text-v0", model=model_dir, lora_rank=2, run_dir="a", **task)
    parent.train()
    child = ppo_gym.make("ppo_gym/Text-v0", init_from="a", **task)
    torch.testing.assert_close(trained_tensors(child.agent), trained_tensors(parent.agent))

    shutil.copytree(model_dir, "other")
    tiny_model(initializer_range=0.1).save_pretrained("other")
    with pytest.raises(InputError, match="on top of another model"):
        ppo_gym.make("ppo_gym/Text-v0", init_from="a", model="other", **task)
    with pytest.raises(InputError, match="lora_alpha"):
        make_ppo(text_envs(), tiny_agent(lora_rank=2, lora_alpha=9), init_from="a")


@pytest.mark.parametrize(
    ("env_id", "settings", "message"),
    [
        ("Pendulum-v1", {"activation": "relu"}, "activation.*keep that setting"),
        ("Pendulum-v1", {"log_std_init": -3}, "Leave out log_std_init"),
        ("CartPole-v1", {}, "trained on Pendulum-v1, whose observation space.*same spaces"),
        ("ppo_gym/Sentiment-v0", {}, "another kind of agent"),
        ("Pendulum-v1", {"init_from": "nowhere"}, "not a run"),
    ],
)
def test_a_parent_that_does_not_fit_is_refused(env_id, settings, message):
    pendulum("a").train()
    with pytest.raises(InputError, match=message):
        ppo_gym.make(env_id, **{"init_from": "a"} | settings)


def test_a_finished_run_says_that_it_keeps_its_settings(capsys):
    pendulum("run").train()
    ppo_gym.resume("run", learning_rate=1e-4)
    assert "keeps the settings that it had" in capsys.readouterr().out
    assert recorded("run")["spec"]["ppo"]["learning_rate"] == 0.002


def test_a_comparison_shows_a_parent_beside_other_differences():
    settings = {"num_steps": 256, "num_envs": 1, "update_epochs": 1}
    pendulum("runs/a", **settings).train()
    pendulum("runs/b", init_from="runs/a", learning_rate=1e-4, **settings).train()
    assert {"init_from", "learning_rate"} < set(ppo_gym.compare("runs").rows[0])


def test_runs_from_two_checkpoints_of_one_parent_are_not_seeds_of_one_experiment():
    settings = {"num_steps": 256, "num_envs": 1, "update_epochs": 1}
    pendulum("a").train()
    for iteration in (1, 2):
        parent = f"a/checkpoints/{iteration:08d}"
        pendulum(f"runs/{iteration}", init_from=parent, **settings).train()
    assert [row["runs"] for row in ppo_gym.compare("runs").rows] == [1, 1]


def test_a_script_resumes_a_child_whose_parent_is_gone():
    pendulum("a").train(), pendulum("b", init_from="a").train()
    shutil.rmtree("a")
    assert pendulum("b", num_iterations=3).train(resume=True).iterations == 3
    assert recorded("b")["parent"]["iteration"] == 2


def test_without_its_controller_the_kl_coef_is_the_one_that_was_set():
    pendulum("run", kl_coef=0.1, adaptive_kl=5, env_kwargs={"max_episode_steps": 5}).train()
    assert resumed("run", num_iterations=3, adaptive_kl=None)[0]["objective/kl_coef"] == 0.1
