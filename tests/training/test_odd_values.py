"""What envs and estimators give that is unusual: it is used, or refused in words."""

import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch

from helpers import Countdown, make_ppo, vector
from ppo_gym import InputError
from ppo_gym.algorithm.advantages import grpo
from ppo_gym.algorithm.losses import kl_loss
from ppo_gym.analysis.evaluation import Evaluation
from ppo_gym.cli.main import main
from ppo_gym.rollout.buffer import Episode


class Telling(Countdown):
    def __init__(self, info):
        super().__init__()
        self.info = info

    def step(self, action):
        return *super().step(action)[:4], self.info


@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
@pytest.mark.parametrize("kind", [bool, np.bool_, float, lambda x: np.array([x])])
def test_success_and_truth_values_are_logged(mode, kind):
    infos = [{"is_success": kind(x), "metrics": {"fell": kind(not x)}} for x in (1, 0, 0, 0)]
    [report] = make_ppo(vector(*map(Telling, infos), mode=mode), num_steps=None).iterate()
    assert (report.metrics["charts/success_rate"], report.metrics["fell"]) == (0.25, 0.75)


@pytest.mark.parametrize("reward", [np.ones(1), np.ones(2), "much"])
def test_a_reward_that_is_not_one_number_is_refused_in_words(reward):
    if np.shape(reward) == (1,) and np.lib.NumpyVersion(np.__version__) < "2.4.0":
        pytest.skip("older NumPy takes it for a number")
    with pytest.raises(InputError, match=r"float\(reward\)"):
        list(make_ppo(vector(Countdown(reward=reward))).iterate())


def test_a_bug_in_a_step_is_told_by_its_file_and_line(capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", [".", *sys.path])
    Path("buggy.py").write_text(
        "import gymnasium as gym\nfrom helpers import Countdown\n"
        "class Buggy(Countdown):\n    def step(self, action):\n        return {}['key']\n"
        "gym.register('Buggy-v0', Buggy)\n",
        "utf-8",
    )
    for flags in ([], ["--env-kwargs", "length=3"]):
        with pytest.raises(SystemExit):
            main(["train", "buggy:Buggy-v0", *flags])
        said = capsys.readouterr().err
        assert "KeyError: 'key' at line 5 of" in said
        assert "--env-kwargs" not in said


def test_a_wrapped_group_estimator_is_refused_until_it_has_groups():
    envs = gym.make_vec("CartPole-v1", 8, vectorization_mode="sync")
    settings = {"num_steps": None, "extend": {"advantage": lambda rollout: grpo(rollout)}}
    with pytest.raises(InputError, match="group_size"):
        list(make_ppo(envs, **settings).iterate())
    [report] = make_ppo(envs, group_size=4, **settings).iterate()
    assert grpo(report.rollout).abs().sum() > 0


@pytest.mark.parametrize("gap", [19.0, 99.0, 1e4])
def test_the_kl_loss_is_finite_and_still_pulls_back(gap):
    log_prob = torch.tensor([-gap], requires_grad=True)
    loss = kl_loss(log_prob, torch.zeros(1))
    loss.backward()
    assert 1e8 < loss < torch.inf
    assert -torch.inf < log_prob.grad < -1e8


@pytest.mark.parametrize("repeats", [1, 25])
def test_the_standard_error_is_over_prompts(repeats):
    episodes = [Episode(i % 2, 1, {"start_id": i}) for i in range(20)] * repeats
    assert Evaluation(episodes, None).standard_error == pytest.approx(0.5 / 19**0.5)
