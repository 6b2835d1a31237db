"""`compare` over several envs."""

import numpy as np
import pytest
from scipy import stats

import ppo_gym
from ppo_gym.analysis.aggregates import interquartile_mean, probability_of_improvement


def test_the_figures_are_those_that_rliable_takes_from_scipy():
    rng = np.random.default_rng(0)
    ours, theirs = rng.normal(0.6, 0.3, (5, 7)).round(1), rng.normal(0.5, 0.3, (5, 6)).round(1)

    def iqm(*by_env, axis):
        return stats.trim_mean(np.concatenate(by_env, axis), 0.25, axis)

    def chance(*samples, axis):
        pairs = zip(samples[:5], samples[5:], strict=True)
        return (
            np.mean(
                [stats.mannwhitneyu(x, y, axis=axis, method="asymptotic")[0] for x, y in pairs], 0
            )
            / 42
        )

    for found, measure, samples in (
        (interquartile_mean(ours), iqm, [*ours]),
        (probability_of_improvement(ours, theirs), chance, [*ours, *theirs]),
    ):
        assert found.value == pytest.approx(measure(*samples, axis=-1))
        drawn = stats.bootstrap(samples, measure, n_resamples=3000, method="percentile", rng=rng)
        assert found[1:] == pytest.approx(drawn.confidence_interval, abs=0.015)


def test_an_arm_is_found_on_each_env_whatever_the_env_s_preset(cli, refusal):
    for env in ("CartPole-v1", "MountainCarContinuous-v0"):
        for arm, own in {"usual": {}, "still": {"learning_rate": 1e-9}}.items():
            quick = {"num_iterations": 1, "num_steps": 16, "eval_episodes": 1, "quiet": True}
            quick |= {"episode_step_limit": 30}
            ppo_gym.make(env, seed=[1, 2], run_dir=f"runs/{env}/{arm}", **quick, **own).train()
    comparison = ppo_gym.compare("runs", ranges={"CartPole-v1": (0, 500)})
    still, usual = sorted(comparison.arms, key=lambda arm: arm.name, reverse=True)
    assert (still.name, usual.name) == ("learning_rate=1e-09", "each env's own settings")
    finals = [x.curves["eval/episodic_return"].values[-1] for x in comparison.runs[:2]]
    assert still.scores["CartPole-v1"] * 500 == pytest.approx(finals)
    both = np.append(
        still.scores["MountainCarContinuous-v0"], usual.scores["MountainCarContinuous-v0"]
    )
    assert (both.min(), both.max()) == (0, 1)
    assert still.beats[usual.name].value + usual.beats[still.name].value == 1
    assert f"{usual.iqm.value:.3f} [" in cli("compare runs --ranges CartPole-v1=0,500")
    assert not ppo_gym.compare("runs/CartPole-v1").arms
    assert "No run is of Pong" in refusal("compare runs --ranges Pong=0,1")
    assert "ENV_ID=LOW,HIGH" in refusal("compare runs --ranges CartPole-v1=0")
