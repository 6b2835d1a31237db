from dataclasses import replace

import pytest

from ppo_gym import InputError, PPOConfig


def test_a_setting_comes_from_the_user_then_the_agent_then_cleanrl():
    config = PPOConfig(gamma=0.99).resolved({"gamma": 1.0, "num_steps": None})
    assert (config.gamma, config.num_steps, config.learning_rate) == (0.99, None, 2.5e-4)


def test_replace_keeps_apart_what_was_given_and_what_was_left_out():
    config = replace(PPOConfig(seed=2), kl_coef=0.0).resolved({"gamma": 1.0, "kl_coef": 0.02})
    assert (config.seed, config.kl_coef, config.gamma) == (2, 0, 1)


def test_one_budget_replaces_the_other():
    def budget(given, defaults):
        config = PPOConfig(**given).resolved(defaults)
        return config.total_timesteps, config.num_iterations

    assert budget({"total_timesteps": 1e3}, {"num_iterations": 5}) == (1000, None)
    assert budget({"num_iterations": 3}, {"total_timesteps": 9}) == (None, 3)
    assert budget({}, {"num_iterations": 5}) == (None, 5)
    assert budget({}, {}) == (500_000, None)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"gamma": 1.5}, r"gamma \(--gamma\) must be a number \(at least 0 and at most 1\)"),
        ({"learning_rate": float("nan")}, "learning_rate"),
        ({"learning_rate": "3e-4"}, "learning_rate"),
        ({"clip_coef": 0}, "clip_coef"),
        ({"num_steps": 1.5}, "whole number.* or None"),
        ({"update_epochs": True}, "update_epochs"),
        ({"loss_reduction": "token"}, "'step' or 'episode'"),
        ({"seed": -1}, "seed"),
        ({"total_timesteps": None}, "needs a budget"),
        ({"adaptive_kl": 5}, "kl_coef"),
        ({"group_size": 2}, "whole episodes"),
        ({"critic_warmup": 3, "num_iterations": 3}, "critic_warmup"),
    ],
)
def test_a_bad_setting_is_named_with_what_is_allowed(settings, message):
    with pytest.raises(InputError, match=message):
        PPOConfig(**settings).resolved({})
