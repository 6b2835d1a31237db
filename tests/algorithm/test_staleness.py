"""Sampling the next rollout while the update runs."""

import signal
import threading

import gymnasium as gym
import pytest
import torch

from helpers import make_ppo, mlp_for, share_of_a, text_envs, tiny_agent, weights_of
from ppo_gym import InputError
from ppo_gym.algorithm import clipped_loss


def cartpole(agent_settings=None, extend=None, **settings):
    envs = gym.make_vec("CartPole-v1", 16)
    usual = {"num_steps": 32, "learning_rate": 2e-3, "norm_reward": True}
    agent = mlp_for(envs, **agent_settings or {})
    return make_ppo(envs, agent, extend=extend, **usual | settings)


@pytest.mark.parametrize(("most", "lags"), [(1, [0, 1, 1, 1, 1, 1, 1]), (3, [0, 1, 2, 3, 1, 2, 3])])
def test_it_is_never_further_behind_and_drops_no_rollout(most, lags):
    ppo = make_ppo(
        text_envs(), tiny_agent(), max_staleness=most, num_iterations=7, learning_rate=1e-2
    )
    reports = list(ppo.iterate())
    assert [report.metrics["sampler/staleness"] for report in reports] == lags
    assert reports[0].metrics["sampler/gap"] < 1e-5 < reports[1].metrics["sampler/gap"]
    assert ppo.collector.starts == 7 * 8


def test_the_envs_run_in_the_main_thread_while_the_update_runs():
    has_met, threads = threading.Barrier(2, timeout=30), []

    def reward(completions):
        threads.append(threading.current_thread())
        if len(threads) == 2:
            has_met.wait()
        return share_of_a(completions)

    def loss(batch):
        if threading.current_thread() is not threading.main_thread():
            has_met.wait()
        return clipped_loss(batch)

    settings = {"max_staleness": 1, "num_iterations": 2, "num_minibatches": 1}
    list(
        make_ppo(
            text_envs(reward=reward), tiny_agent(), extend={"policy_loss": loss}, **settings
        ).iterate()
    )
    assert threads == [threading.main_thread()] * 2


def test_the_update_clips_against_its_own_old_policy_and_weighs_by_the_ratio():
    batches = []

    def loss(batch):
        batches.append(batch)
        return clipped_loss(batch)

    settings = {"max_staleness": 1, "update_epochs": 1, "num_minibatches": 1, "learning_rate": 0.1}
    ppo = cartpole(extend={"policy_loss": loss}, num_iterations=3, **settings)
    reports = ppo.iterate()
    next(reports)
    buffer = ppo._pacer._ahead.result()
    sampled, report = buffer.log_probs[buffer.valid], next(reports)
    batch = batches[1]
    torch.testing.assert_close(batch.log_prob, batch.old_log_prob)
    expected = (batch.old_log_prob - sampled).exp().clamp(max=2)
    torch.testing.assert_close(batch.importance, expected)
    assert expected.std() > 0.05
    weighted = -(expected * batch.advantage).mean()
    assert report.metrics["losses/policy_loss"] == pytest.approx(float(weighted), abs=1e-5)


def test_the_fast_path_weighs_alike_and_a_run_repeats():
    runs = [
        cartpole({"fast_paths": fast}, max_staleness=2, num_iterations=3)
        for fast in (True, True, False)
    ]
    for ppo in runs:
        list(ppo.iterate())
    assert torch.equal(weights_of(runs[0].agent), weights_of(runs[1].agent))
    torch.testing.assert_close(
        weights_of(runs[0].agent), weights_of(runs[2].agent), atol=1e-3, rtol=0
    )


@pytest.mark.parametrize("agent_settings", [{"norm_obs": True}, {"recurrent": "gru"}], ids=str)
@pytest.mark.filterwarnings("error::ppo_gym.errors.InputWarning")
def test_cartpole_learns_and_resumes(agent_settings):
    settings = {"max_staleness": 2, "num_iterations": 20, "run_dir": "run", "ent_coef": 0}
    cartpole(agent_settings, **settings).train(callbacks=[lambda report: report.iteration == 5])
    ppo, reports = cartpole(agent_settings, **settings), []
    ppo.train(resume=True, callbacks=[reports.append])
    assert max(x.metrics.get("charts/episodic_return", 0) for x in reports) > 60
    assert not (ppo.agent.features.normalizer and ppo.agent.features.normalizer.is_for_trained)


def test_an_error_in_the_next_rollout_costs_no_update_and_no_prompt():
    def train(fails_at, run_dir, seen):
        def reward(prompts):
            if len(seen) == fails_at:
                raise ValueError("down")
            seen.append(sorted(prompts))
            return [0.0] * len(prompts)

        settings = {"max_staleness": 1, "num_iterations": 4, "run_dir": run_dir}
        make_ppo(text_envs(2, reward=reward), tiny_agent(), **settings).train(resume=True)

    broken, whole = [], []
    with pytest.raises(InputError, match="down") as stopped:
        train(2, "a", broken)
    assert "saved up to iteration 2" in stopped.value.__notes__[-1]
    train(None, "a", broken)
    train(None, "b", whole)
    assert broken == whole


def test_a_signal_ends_a_rollout_that_hangs_and_the_update_is_saved():
    calls, was_woken = [], []

    def reward(completions):
        calls.append(1)
        if len(calls) == 3:
            signal.raise_signal(signal.SIGTERM)
            was_woken.append(threading.Event().wait(20))
        return share_of_a(completions)

    ppo = make_ppo(text_envs(reward=reward), tiny_agent(), max_staleness=1, num_iterations=99)
    with pytest.raises(KeyboardInterrupt) as stopped:
        ppo.train()
    assert "saved up to iteration 2" in stopped.value.__notes__[-1]
    assert not was_woken
