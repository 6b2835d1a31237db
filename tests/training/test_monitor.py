"""Each warning is provoked by a run that really goes wrong in that way."""

import gymnasium as gym
import pytest
import torch

from helpers import (
    Countdown,
    KnownValues,
    make_ppo,
    text_envs,
    tiny_agent,
    vector,
)
from ppo_gym.errors import TrainingWarning


def cartpole(agent=None, **settings):
    return make_ppo(gym.make_vec("CartPole-v1", 8), agent, **{"num_steps": 32} | settings)


def text(envs, agent=None, **settings):
    settings = {"num_iterations": 16, "learning_rate": 2e-2, "kl_coef": 0} | settings
    return make_ppo(envs, agent or tiny_agent(), anneal_lr=False, **settings)


def runaway_kl():
    envs = text_envs(max_new_tokens=24, end_tokens=[], reward=count_a)
    return text(envs, num_iterations=30)


def count_a(completions):
    return [reply.count("a") for reply in completions]


def entropy_collapse():
    return cartpole(num_iterations=5, learning_rate=1.0, ent_coef=0, clip_coef=0.99, gamma=0)


def diversity_collapse():
    prompts = [a + b for a in "abcdefg" for b in "abc"]
    return text(text_envs(16, prompts=prompts), num_iterations=24)


def critic():
    class Blind(KnownValues):
        def value(self, batch):
            return super().value(0 * batch)

    envs = vector(Countdown(3), Countdown(5))
    return make_ppo(envs, Blind(), num_steps=8, num_iterations=20, update_epochs=1)


def clipping():
    return cartpole(num_iterations=3, clip_coef=0.001, learning_rate=1e-2)


def timid_updates():
    return cartpole(num_iterations=8, learning_rate=1e-7)


def constant_reward():
    return text(text_envs(reward=lambda prompts: [0.5] * len(prompts)), num_iterations=5)


def length():
    return text(text_envs(16, reward=lambda completions: [len(x) for x in completions]))


def held_out_score():
    def reward(completions, sign):
        return [s * count for s, count in zip(sign, count_a(completions), strict=True)]

    rows = {"prompts": [{"prompt": "b", "sign": 1}], "eval_prompts": [{"prompt": "bb", "sign": -1}]}
    envs = text_envs(reward=reward, **rows)
    return text(envs, eval_envs=envs.held_out(), eval_episodes=16)


def sampler_gap():
    class Hasty(KnownValues):
        def act(self, obs, env_ids, cache, deterministic):
            return torch.ones(len(obs), dtype=torch.long), torch.zeros(len(obs))

    return make_ppo(vector(Countdown(3)), Hasty(), num_steps=8)


@pytest.mark.parametrize(
    ("make", "topic", "setting"),
    [
        (runaway_kl, "runaway KL", "--kl-coef"),
        (entropy_collapse, "entropy collapse", "--ent-coef"),
        (diversity_collapse, "diversity collapse", "--kl-coef"),
        (critic, "critic", "--vf-coef"),
        (clipping, "clipping", "--update-epochs"),
        (timid_updates, "timid updates", "--learning-rate"),
        (constant_reward, "constant reward", "--ent-coef"),
        (length, "length", "--no-end-penalty"),
        (held_out_score, "held-out score", "--checkpoint best"),
        (sampler_gap, "sampler gap", "--precision"),
    ],
)
def test_a_warning_comes_once_and_names_a_setting(make, topic, setting):
    with pytest.warns(TrainingWarning) as caught:
        result = make().train()
    messages = [str(w.message) for w in caught if w.category is TrainingWarning]
    assert len(messages) == len(result.warnings) == len(set(result.warnings))
    assert setting in dict(zip(result.warnings, messages, strict=True))[topic]


def test_a_healthy_text_run_provokes_none():
    def short_and_sweet(completions):
        return [(reply[:1] == "a") + (len(reply) < 6) for reply in completions]

    envs = text_envs(16, reward=short_and_sweet)
    assert text(envs, kl_coef=0.1, learning_rate=3e-3).train().warnings == []


@pytest.mark.filterwarnings("error::ppo_gym.errors.TrainingWarning")
def test_a_resumed_run_does_not_repeat_a_warning():
    settings = {"learning_rate": 1e-7, "run_dir": "run"}
    with pytest.warns(TrainingWarning, match="timid"):
        cartpole(num_iterations=8, **settings).train()
    assert cartpole(num_iterations=10, **settings).train(resume=True).warnings == ["timid updates"]
