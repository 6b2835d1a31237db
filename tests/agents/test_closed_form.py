"""The gradient in closed form is autograd's, and gives way to it wherever it does not fit."""

from threading import get_ident

import gymnasium as gym
import pytest
import torch

from helpers import make_ppo, mlp_for, weights_of
from ppo_gym.agents import MLPAgent
from ppo_gym.agents.control import closed_form
from ppo_gym.agents.control.numpy_mlp import NumpyMLP
from ppo_gym.algorithm.losses import clipped_loss


def trained(env_id, agent=None, change=lambda agent: agent, **settings):
    """The weights, the losses, and whether autograd ran."""
    envs = gym.make_vec(env_id, 4)
    ppo = make_ppo(envs, change(mlp_for(envs, **agent or {})), num_steps=24, **settings)
    passes = []
    ppo.agent.actor.mlp[0].weight.register_hook(passes.append)
    [report] = ppo.iterate()
    losses = {tag: x for tag, x in report.metrics.items() if tag.startswith("losses/")}
    return weights_of(ppo.agent), losses, bool(passes)


@pytest.mark.parametrize("env_id", ["CartPole-v1", "Pendulum-v1", "FrozenLake-v1"])
@pytest.mark.parametrize(
    ("agent", "settings"),
    [
        ({"norm_obs": True}, {"learning_rate": 1e-2, "clip_coef": 0.05, "clip_coef_high": 0.1}),
        ({"activation": "relu", "hidden_sizes": (8,)}, {"clip_vloss": False, "ent_coef": 0.3}),
        ({"hidden_sizes": ()}, {"critic_learning_rate": 1e-2, "weight_decay": 0.1}),
    ],
)
def test_it_trains_as_autograd_does(env_id, agent, settings):
    fast, plain = (trained(env_id, agent | {"fast_paths": on}, **settings) for on in (True, False))
    assert (fast[2], plain[2]) == (False, True)
    torch.testing.assert_close(fast[0], plain[0], atol=2e-4, rtol=0)
    assert fast[1] == pytest.approx(plain[1], rel=1e-3, abs=1e-5)


class Doubling(MLPAgent):
    def evaluate(self, batch, actions):
        log_prob, entropy, value = super().evaluate(batch, actions)
        return log_prob, 2 * entropy, value


def as_subclass(agent):
    agent.__class__ = Doubling
    return agent


def with_a_norm(agent):
    agent.critic.mlp.insert(1, torch.nn.LayerNorm(64))
    return agent


def partly_frozen(agent):
    agent.critic.mlp[0].requires_grad_(False)
    return agent


@pytest.mark.parametrize(
    "settings",
    [
        {"change": as_subclass},
        {"change": with_a_norm},
        {"change": partly_frozen},
        {"extend": {"policy_loss": lambda batch: clipped_loss(batch)}},
        {"kl_coef": 0.1, "kl_in": "loss"},
        {"dual_clip": 3.0},
    ],
)
def test_anything_else_goes_through_autograd(settings):
    assert trained("CartPole-v1", **settings)[2]


def test_it_takes_turns_with_torch_on_the_same_moments():
    """The critic's own passes go through autograd, so its weights also count more steps."""
    settings = {"num_steps": 24, "num_iterations": 3, "critic_warmup": 1, "critic_epochs": 5}
    results = []
    for fast_paths in (True, False):
        envs = gym.make_vec("CartPole-v1", 4)
        ppo = make_ppo(envs, mlp_for(envs, fast_paths=fast_paths), **settings)
        list(ppo.iterate())
        results.append([weights_of(ppo.agent), ppo.learner.optimizer.tensors()])
    torch.testing.assert_close(*results, atol=2e-4, rtol=0)


def test_the_critic_s_thread_changes_no_bit(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    alone = trained("Pendulum-v1")
    threads, forward = set(), NumpyMLP.forward
    monkeypatch.setattr(closed_form, "_WORTH_A_THREAD", 0)
    monkeypatch.setattr(NumpyMLP, "forward", lambda *x: threads.add(get_ident()) or forward(*x))
    assert torch.equal(trained("Pendulum-v1")[0], alone[0])
    assert len(threads) == 2
