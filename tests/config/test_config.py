import copy
import pickle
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


def test_a_setting_that_was_left_out_poses_as_no_value():
    config = PPOConfig()
    assert (config.num_steps.default, config.resolved().num_steps) == (128, 128)
    for use in (lambda: not config.norm_reward, lambda: config.num_steps * 2):
        with pytest.raises(TypeError):
            use()


def test_resolved_settings_are_plain_values():
    kinds = {type(value) for value in vars(PPOConfig().resolved()).values()}
    assert kinds == {int, float, bool, str, tuple, type(None)}


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_remembers_what_was_left_out(copied):
    config = copied(PPOConfig(gamma=0.99)).resolved({"gamma": 1.0, "norm_adv": False})
    assert (config.gamma, config.norm_adv) == (0.99, False)


def test_a_default_that_is_given_to_another_setting_counts_as_given():
    assert PPOConfig(gae_lambda=PPOConfig().gamma).resolved({"gae_lambda": 1}).gae_lambda == 0.99


@pytest.mark.parametrize(
    ("given", "agent", "preset", "expected"),
    [
        ({"advantage": "grpo"}, {}, {}, (4, None, "loss")),
        ({}, {"advantage": "grpo", "group_size": 16}, {}, (16, None, "loss")),
        ({"advantage": "rloo"}, {"group_size": 16}, {"num_steps": 32}, (16, None, "reward")),
        ({"advantage": "grpo"}, {"group_size": 16}, {"group_size": 8}, (8, None, "loss")),
        ({"group_size": 2, "kl_in": "reward"}, {}, {"advantage": "grpo"}, (2, None, "reward")),
        ({"advantage": "gae"}, {"advantage": "grpo"}, {}, (1, 128, "reward")),
    ],
)
def test_an_estimator_s_defaults_give_way_to_every_layer(given, agent, preset, expected):
    config = PPOConfig(**given).resolved(agent, preset)
    assert (config.group_size, config.num_steps, config.kl_in) == expected


def test_an_agent_s_misspelt_default_is_named():
    with pytest.raises(InputError, match="Did you mean learning_rate"):
        PPOConfig().resolved({"learning_rat": 1})


def test_defaults_that_were_tuned_for_a_critic_give_way_to_groups():
    config = PPOConfig(advantage="grpo").resolved({"group_size": 1, "num_steps": 64})
    assert (config.group_size, config.num_steps) == (4, None)


@pytest.mark.parametrize(
    ("below", "given", "schedule", "factor"),
    [
        ({"lr_schedule": "cosine"}, {"anneal_lr": False}, "constant", 1),
        ({"anneal_lr": False}, {"lr_schedule": "cosine"}, "cosine", 1),
        ({"lr_schedule": "constant"}, {"anneal_lr": True}, "linear", 1),
        ({}, {"anneal_lr": True, "lr_schedule": "cosine"}, "cosine", 1),
        ({"critic_rate_factor": 2}, {"critic_learning_rate": 3e-3}, "linear", 3),
        ({"critic_learning_rate": 3e-3}, {"critic_rate_factor": 2}, "linear", 2),
        ({}, {"critic_learning_rate": 3e-3, "critic_rate_factor": 3}, "linear", 3),
    ],
)
def test_of_two_names_for_one_setting_the_upper_layer_s_counts(below, given, schedule, factor):
    config = PPOConfig(learning_rate=1e-3, **given).resolved(below)
    assert (config.lr_schedule, config.critic_rate_factor) == (schedule, pytest.approx(factor))
    assert config.resolved() == config


@pytest.mark.parametrize(
    "given",
    [
        {"anneal_lr": False, "lr_schedule": "linear"},
        {"anneal_lr": True, "lr_schedule": "constant"},
        {"critic_learning_rate": 1e-3, "critic_rate_factor": 1},
    ],
)
def test_two_names_for_one_setting_may_not_contradict_each_other(given):
    with pytest.raises(InputError, match="contradict"):
        PPOConfig(**given).resolved()
