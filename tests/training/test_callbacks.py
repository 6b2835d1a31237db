from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch

import ppo_gym
from helpers import Countdown, make_ppo, text_envs, tiny_agent, vector, weights_of
from ppo_gym import InputError


def cartpole(**settings):
    usual = {"num_envs": 4, "num_iterations": 20, "eval_episodes": 4, "run_dir": "run"}
    return ppo_gym.make("CartPole-v1", **usual | settings)


@pytest.mark.parametrize("truth", [bool, np.bool_, torch.tensor])
def test_a_callback_stops_the_run_saved_and_evaluated(truth, capsys):
    seen = []
    ppo = cartpole()
    result = ppo.train(
        callbacks=[lambda x: truth(x.iteration == 3), lambda x: seen.append(x.iteration)]
    )
    assert (result.iterations, result.stopped_early, seen) == (3, True, [1, 2, 3])
    assert "A callback stopped it" in capsys.readouterr().out
    assert torch.equal(
        weights_of(ppo_gym.load("run", checkpoint="best").agent), weights_of(ppo.agent)
    )
    assert result.after.mean_return == ppo_gym.evaluate("run").mean_return


def test_a_run_that_a_callback_stopped_resumes_to_the_unbroken_one():
    unbroken = cartpole(run_dir="unbroken", num_iterations=6)
    unbroken.train()
    cartpole(num_iterations=6).train(callbacks=[lambda report: report.iteration == 1])
    ppo_gym.resume("run")
    assert torch.equal(weights_of(ppo_gym.load("run").agent), weights_of(unbroken.agent))


def test_what_a_lambda_happens_to_return_stops_nothing():
    with Path("log").open("w", encoding="utf-8") as file:
        result = cartpole(num_iterations=2).train(callbacks=[lambda report: file.write("x")])
    assert not result.stopped_early


def test_a_callback_that_raises_loses_nothing():
    with pytest.raises(ZeroDivisionError, match="saved up to iteration 3"):
        cartpole().train(callbacks=[lambda report: 1 / (3 - report.iteration)])


def test_a_callback_logs_more_and_sees_evaluations():
    def more(report):
        report.metrics["mine/evaluated"] = "eval/episodic_return" in report.metrics

    cartpole(num_iterations=3, eval_every=2).train(callbacks=[more])
    [run] = ppo_gym.compare("run").runs
    assert run.curves["mine/evaluated"].values.tolist() == [0, 1, 1]
    assert len(run.curves["eval/episodic_return"].values) == 3


def test_a_callback_drives_a_curriculum():
    ppo, lengths = make_ppo(vector(Countdown(1)), num_steps=None, num_iterations=3), []

    def harder(report):
        lengths.append(report.metrics["charts/episodic_length"])
        ppo.envs.set_attr("length", 2 * lengths[-1])

    ppo.train(callbacks=[harder])
    assert lengths == [1, 2, 4]


def test_a_text_run_that_stops_early_shows_its_last_advantages():
    make_ppo(text_envs(), tiny_agent(), num_iterations=9, run_dir="run").train(
        callbacks=[lambda _: True]
    )
    assert Path("run/advantages.html").exists()


def test_bad_callbacks_are_named():
    with pytest.raises(InputError, match="list of functions"):
        cartpole().train(callbacks=print)
    with pytest.raises(InputError, match=r'"mine" to \[1, 2\]'):
        cartpole().train(callbacks=[lambda report: report.metrics.update(mine=[1, 2])])


def test_training_stops_at_a_return_until_that_is_raised(capsys):
    settings = {"num_envs": 32, "num_iterations": 40, "stop_at_return": 40}
    returns = []
    watch = [lambda report: returns.append(report.metrics["charts/episodic_return"])]
    result = cartpole(**settings).train(callbacks=watch)
    assert result.stopped_early
    assert returns[0] < 40 <= returns[-1]
    assert ppo_gym.resume("run").iterations == result.iterations
    assert capsys.readouterr().out.count("reached a return of 40") == 2
    assert result.iterations < ppo_gym.resume("run", stop_at_return=60).iterations < 40


def test_one_lucky_episode_stops_nothing():
    envs = gym.vector.SyncVectorEnv([lambda: Countdown(5)])
    result = make_ppo(envs, num_steps=None, num_iterations=20, stop_at_return=5).train()
    assert result.iterations == 10
