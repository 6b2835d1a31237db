"""Stable-Baselines3 as a second opinion on our PPO, and as another user of our env."""

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.logger import Logger
from torch import nn

from helpers import make_ppo, mlp_for, text_settings
from ppo_gym.algorithm.advantages import gae
from ppo_gym.envs import TextEnv

ENVS, STEPS = 3, 40
SHARED = {"gamma": 0.9, "gae_lambda": 0.8, "ent_coef": 0.02, "learning_rate": 1e-2}


class Playback(nn.Module):
    """Our agent, which takes recorded actions in place of sampling its own."""

    def __init__(self, agent, actions):
        super().__init__()
        self.agent, self.critic, self.actions = agent, agent.critic, iter(actions)
        self.evaluate, self.value = agent.evaluate, agent.value

    def act(self, obs, env_ids, cache, deterministic):
        actions = next(self.actions)
        return actions, self.agent.evaluate(obs, actions)[0]


class FixedStarts(gym.Wrapper):
    """The same episodes, whichever library seeds it."""

    def __init__(self, env_id, seed):
        super().__init__(gym.make(env_id, max_episode_steps=15))
        self.next_seed = seed

    def reset(self, **_):
        self.next_seed += ENVS
        return self.env.reset(seed=self.next_seed)


def paired_weights(agent, policy):
    theirs = [policy.mlp_extractor.policy_net, policy.action_net]
    theirs += [policy.mlp_extractor.value_net, policy.value_net]
    theirs = [*policy.parameters(recurse=False), *nn.ModuleList(theirs).parameters()]
    return list(zip(agent.parameters(), theirs, strict=True))


def record_gradients(weights):
    seen = []
    for weight in weights:
        seen.append([])
        weight.register_hook(lambda gradient, own=seen[-1]: own.append(gradient.clone()))
    return seen


@pytest.mark.parametrize("env_id", ["CartPole-v1", "Pendulum-v1"])
@pytest.mark.parametrize("epochs", [1, 3])  # in later epochs the ratio leaves 1, and is clipped
def test_advantages_losses_and_gradients_agree(env_id, epochs):
    scale = 1 if env_id == "CartPole-v1" else 0.1  # 1e-5 is finer than fp32 is at 100
    makers = [
        lambda i=i: gym.wrappers.TransformReward(FixedStarts(env_id, i), lambda r: scale * r)
        for i in range(ENVS)
    ]
    their_envs = sb3.common.vec_env.DummyVecEnv(makers)
    sizes = {"n_steps": STEPS, "batch_size": ENVS * STEPS, "n_epochs": epochs}
    theirs = sb3.PPO("MlpPolicy", their_envs, vf_coef=0.25, seed=0, device="cpu", **sizes, **SHARED)
    theirs.set_logger(Logger(None, []))
    envs = gym.vector.SyncVectorEnv(makers, autoreset_mode="SameStep")
    agent = mlp_for(envs, scale_actions=False)
    pairs = paired_weights(agent, theirs.policy)
    for ours, their in pairs:
        ours.data.copy_(their)
    our_gradients, their_gradients = map(record_gradients, zip(*pairs, strict=True))
    theirs.learn(ENVS * STEPS)

    def recorded(name):  # their buffer is env-major once it has been trained on
        flat = torch.from_numpy(getattr(theirs.rollout_buffer, name))
        return flat.unflatten(0, (ENVS, STEPS)).transpose(0, 1)

    actions = recorded("actions")
    actions = actions.long().squeeze(-1) if env_id == "CartPole-v1" else actions
    settings = {"num_steps": STEPS, "num_minibatches": 1, "update_epochs": epochs, **SHARED}
    ppo = make_ppo(envs, Playback(agent, actions), vf_coef=0.5, clip_vloss=False, **settings)
    [report] = ppo.iterate()

    def agree(ours, theirs):
        torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=0)

    rollout, logged = report.rollout, theirs.logger.name_to_value
    assert (rollout.ends & (rollout.next_values != 0)).any()
    assert env_id != "CartPole-v1" or (rollout.ends & (rollout.next_values == 0)).any()
    agree(gae(rollout), (recorded("advantages").squeeze(-1), recorded("returns").squeeze(-1)))
    agree(report.metrics["losses/policy_loss"], float(logged["train/policy_gradient_loss"]))
    agree(report.metrics["losses/value_loss"], float(logged["train/value_loss"]) / 2)
    agree(report.metrics["losses/entropy"], -float(logged["train/entropy_loss"]))
    agree(report.metrics["losses/clipfrac"], float(logged["train/clip_fraction"]))
    assert (report.metrics["losses/clipfrac"] > 0) == (epochs > 1)
    assert {len(seen) for seen in our_gradients} == {epochs}
    agree(our_gradients, their_gradients)
    agree(*zip(*pairs, strict=True))


@pytest.mark.slow
def test_their_ppo_learns_our_text_env():
    envs = make_vec_env(TextEnv, 4, seed=0, env_kwargs=text_settings(render_mode="ansi"))
    model = sb3.PPO(
        "MultiInputPolicy", envs, 3e-3, n_steps=64, batch_size=128, seed=0, device="cpu"
    )

    def share_of_a():
        return np.mean(evaluate_policy(model, envs, 40, deterministic=False)[0])

    assert share_of_a() < 0.2
    model.learn(4000)
    assert share_of_a() > 0.8
