"""A run that is stopped, however and whenever, ends with the weights of an unbroken one."""

import errno
import json
import os
import signal
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import ppo_gym
from helpers import Countdown, make_ppo, mlp_for, text_envs, tiny_agent, vector, weights_of
from ppo_gym import InputError
from ppo_gym.algorithm.losses import clipped_loss
from ppo_gym.errors import InputWarning
from ppo_gym.runs import storage
from ppo_gym.tensors import trained_tensors

SETTINGS = {"num_iterations": 4, "kl_coef": 0.1, "adaptive_kl": 0.01, "learning_rate": 1e-2}


def control(env_id="CartPole-v1", loss=clipped_loss, kwargs=None, **settings):
    envs, eval_envs = (gym.make_vec(env_id, 3, **kwargs or {}) for _ in range(2))
    settings = SETTINGS | {"num_steps": 30, "norm_reward": True, "eval_episodes": 3} | settings
    agent = mlp_for(envs, norm_obs=True, hidden_sizes=(8,))
    return make_ppo(envs, agent, eval_envs=eval_envs, extend={"policy_loss": loss}, **settings)


def text(loss=clipped_loss, agent=None, **settings):
    envs = text_envs(4, eval_prompts=2)
    settings = SETTINGS | {"eval_episodes": 2, "extend": {"policy_loss": loss}} | settings
    return make_ppo(envs, tiny_agent(**agent or {}), eval_envs=envs.held_out(), **settings)


def run_until(make, iteration, happening, **settings):
    """`happening` is called in the middle of that iteration's update, if it is not None."""
    calls = []

    def loss(batch):
        calls.append(ppo.iteration + 1)
        if calls[-1] == iteration and calls.count(iteration) == 2:
            happening()
        return clipped_loss(batch)

    ppo = make(loss=loss, **{"run_dir": "run", "checkpoint_every": 1} | settings)
    return ppo, ppo.train(resume=True)


def finish(make, **settings):
    return run_until(make, None, None, **settings)


def crash():
    raise ZeroDivisionError


def assert_same_weights(ours, theirs):
    torch.testing.assert_close(*(trained_tensors(x.agent) for x in (ours, theirs)), atol=0, rtol=0)


def curves(run_dir):
    events = EventAccumulator(run_dir, purge_orphaned_data=False).Reload()
    tags = [tag for tag in events.Tags()["scalars"] if not tag.startswith(("time/", "charts/SPS"))]
    return {tag: [(point.step, point.value) for point in events.Scalars(tag)] for tag in tags}


def iterations(run_dir="run"):
    return [path.name.lstrip("0") for path in sorted(Path(run_dir, "checkpoints").iterdir())]


def sync(mode):
    return {"vectorization_mode": "sync", "vector_kwargs": {"autoreset_mode": mode}}


@pytest.mark.parametrize(
    ("make", "settings"),
    [
        (control, {}),
        (control, {"kwargs": sync("SameStep"), "critic_warmup": 1}),
        (control, {"kwargs": sync("Disabled"), "env_id": "Pendulum-v1", "num_steps": 80}),
        (control, {"env_id": "FrozenLake-v1"}),
        (control, {"num_steps": None}),
        (text, {}),
        (text, {"agent": {"lora_rank": 2, "critic": "separate"}}),
        (text, {"num_steps": 4}),
    ],
)
def test_a_resumed_run_equals_an_unbroken_one(make, settings):
    unbroken, expected = finish(make, run_dir="unbroken", **settings)
    with pytest.raises(ZeroDivisionError, match="saved up to iteration 2"):
        run_until(make, 3, crash, **settings)
    resumed, result = finish(make, **settings)
    assert_same_weights(resumed, unbroken)
    assert resumed.kl_coef == unbroken.kl_coef != SETTINGS["kl_coef"]
    assert curves("run") == curves("unbroken")
    assert result.before.mean_return == expected.before.mean_return
    if make is text:
        assert Path("run/episodes.jsonl").read_text("utf-8") == Path(
            "unbroken/episodes.jsonl"
        ).read_text("utf-8")


def test_what_was_logged_after_the_checkpoint_is_logged_once():
    settings = {"checkpoint_every": 2, "eval_every": 9}
    unbroken, _ = finish(control, run_dir="unbroken", **settings)
    with pytest.raises(ZeroDivisionError):
        run_until(control, 4, crash, **settings)
    assert iterations() == ["2"]
    assert_same_weights(finish(control, **settings)[0], unbroken)
    assert curves("run") == curves("unbroken")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_waits_for_the_update_and_saves(number):
    unbroken, _ = finish(control, run_dir="unbroken")
    with pytest.raises(KeyboardInterrupt):
        run_until(control, 2, lambda: signal.raise_signal(number), checkpoint_every=9, eval_every=9)
    assert iterations() == ["2"]
    assert_same_weights(finish(control)[0], unbroken)
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL


def test_a_second_ctrl_c_stops_at_once_and_saves_no_half_update():
    with pytest.raises(KeyboardInterrupt):
        run_until(control, 3, lambda: [signal.raise_signal(signal.SIGINT) for _ in range(2)])
    assert iterations() == ["1", "2"]


@pytest.mark.parametrize(
    "file", ["agent.safetensors", "optimizer.safetensors", "state.json", "checksums.json"]
)
def test_a_damaged_checkpoint_is_passed_over_and_named(file):
    unbroken, _ = finish(control)
    path = Path("run/checkpoints/00000004", file)
    data = bytearray(path.read_bytes())
    data[-5] ^= 1
    path.write_bytes(data)
    with pytest.warns(InputWarning, match=r"Damaged: \S+4\. Using \S+3 instead"):
        assert_same_weights(finish(control)[0], unbroken)
    assert "4.damaged" in iterations()


def test_a_full_disk_loses_no_checkpoint(monkeypatch):
    unbroken, _ = finish(control, run_dir="unbroken")

    def write_half(data, path):
        path.write_text("{", "utf-8")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch, pytest.raises(OSError, match="Make room for run"):
        run_until(control, 3, lambda: patch.setattr(storage, "write_json", write_half))
    assert iterations() == ["1", "2"]
    assert_same_weights(finish(control)[0], unbroken)


def test_two_runs_cannot_share_a_folder():
    def intrude():
        with pytest.raises(InputError, match="Another process"):
            finish(control)
        refused.append(True)

    refused = []
    assert run_until(control, 2, intrude)[0].iteration == 4
    assert refused


def test_an_env_that_is_not_deterministic_says_so_and_goes_on():
    def noisy(loss, **settings):
        rng = np.random.default_rng()
        env = gym.wrappers.TransformObservation(Countdown(7), lambda x: x + rng.random(), None)
        return make_ppo(vector(env), num_steps=5, extend={"policy_loss": loss}, **settings)

    finish(noisy, num_iterations=2)
    with pytest.warns(InputWarning, match="fresh episodes"):
        ppo, _ = finish(noisy, num_iterations=4)
    assert ppo.iteration == 4
    assert {value for _, value in curves("run")["charts/episodic_length"]} == {7}


def test_a_finished_run_is_extended():
    unbroken, _ = finish(control, run_dir="unbroken", anneal_lr=False)
    finish(control, num_iterations=2, anneal_lr=False)
    assert_same_weights(finish(control, anneal_lr=False)[0], unbroken)
    assert (
        json.loads(Path("run/config.json").read_text("utf-8"))["spec"]["ppo"]["num_iterations"] == 4
    )


def test_other_settings_are_refused_and_change_nothing():
    finish(control)
    before = Path("run/config.json").read_text("utf-8")
    with pytest.raises(InputError, match=r"gamma = 0\.99, and now it is 0\.5"):
        finish(control, gamma=0.5)
    assert Path("run/config.json").read_text("utf-8") == before
    assert finish(control)[0].iteration == 4


def test_the_last_few_and_the_best_are_kept():
    class Peak(Countdown):
        def step(self, action):
            self.reward = -abs(ppo.iteration - 2)
            return super().step(action)

    settings = {"num_iterations": 7, "eval_every": 1, "keep_checkpoints": 2, "eval_episodes": 1}
    ppo = make_ppo(vector(Countdown(3)), eval_envs=vector(Peak()), run_dir="run", **settings)
    ppo.train()
    assert iterations() == ["2", "6", "7"]
    best, second, last = (
        weights_of(ppo_gym.load("run", checkpoint=which).agent) for which in ("best", 2, "last")
    )
    assert torch.equal(best, second)
    assert not torch.equal(best, last)
    with pytest.raises(InputError, match="Use last, 2, 6, 7, best"):
        ppo_gym.load("run", checkpoint=3)


def test_a_checkpoint_holds_nothing_frozen():
    ppo, _ = finish(text, agent={"train_blocks": 1})
    trained = sum(weight.numel() for weight in ppo.agent.parameters() if weight.requires_grad)
    size = Path("run/checkpoints/00000004/agent.safetensors").stat().st_size
    assert 4 * trained < size < 4 * weights_of(ppo.agent).numel() / 2


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_minibatch_with_a_non_finite_loss_is_skipped(bad):
    calls = []

    def loss(batch):
        calls.append(None)
        return clipped_loss(batch) * (bad if len(calls) == 2 else 1)

    ppo = control(loss=loss, num_iterations=1)
    with pytest.warns(InputWarning, match="skipped"):
        [report] = ppo.iterate()
    assert report.metrics["losses/skipped_minibatches"] == 1
    assert weights_of(ppo.agent).isfinite().all()
    assert np.isfinite(list(report.metrics.values())).all()
