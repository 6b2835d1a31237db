"""The compiled gradient is autograd's, and gives way to it wherever it does not fit."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import gymnasium as gym
import numpy as np
import pytest
import torch

from helpers import make_ppo, mlp_for, weights_of
from ppo_gym import InputError
from ppo_gym.agents import MLPAgent
from ppo_gym.algorithm.losses import clipped_loss
from ppo_gym.api.policy import Policy


def trained(env_id, agent=None, change=lambda agent: agent, **settings):
    """The weights, the losses, and whether autograd ran."""
    envs = gym.make_vec(env_id, 4)
    ppo = make_ppo(envs, change(mlp_for(envs, **agent or {})), **{"num_steps": 24} | settings)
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
    handed_over, submit = [], ThreadPoolExecutor.submit
    monkeypatch.setattr(
        ThreadPoolExecutor, "submit", lambda *x: handed_over.append(x) or submit(*x)
    )
    results = []
    for cores in (1, 2):
        monkeypatch.setattr(torch, "get_num_threads", lambda cores=cores: cores)
        results.append(trained("Pendulum-v1", num_steps=300, num_minibatches=1)[0])
        assert bool(handed_over) == (cores == 2)
    assert torch.equal(*results)


@pytest.mark.parametrize("hidden_sizes", [(1,), (5, 17, 3), (70,)])
@pytest.mark.parametrize("num_steps", [1, 5, 33, 300])
def test_any_widths_and_any_number_of_rows_give_autograd_s_gradient(hidden_sizes, num_steps):
    """After one step, Adam's mean is a tenth of the gradient."""
    results = []
    for fast_paths in (True, False):
        envs = gym.make_vec("Acrobot-v1", 4)
        agent = mlp_for(envs, hidden_sizes=hidden_sizes, fast_paths=fast_paths)
        ppo = make_ppo(envs, agent, num_steps=num_steps, num_minibatches=1, update_epochs=1)
        list(ppo.iterate())
        results.append(ppo.learner.optimizer.tensors())
    torch.testing.assert_close(*results, atol=2e-7, rtol=1e-3)


def transposed(agent):
    layer = agent.actor.mlp[2]
    layer.weight = torch.nn.Parameter(layer.weight.detach().T)
    return agent


def narrowed(agent):
    agent.critic.mlp[0], agent.critic.mlp[2] = torch.nn.Linear(4, 8), torch.nn.Linear(8, 64)
    return agent


def patched(agent):
    agent.actor.mlp[1].forward = torch.relu
    return agent


def without_a_bias(agent):
    agent.actor.mlp[0].bias = None
    return agent


@pytest.mark.parametrize("change", [transposed, narrowed, without_a_bias, patched])
def test_changed_layers_go_through_torch(change):
    assert trained("CartPole-v1", change=change)[2]


def test_an_observation_of_the_wrong_size_is_refused():
    agent = mlp_for(gym.make_vec("CartPole-v1", 2))
    with pytest.raises(InputError, match="has 3 numbers, and its space has 4"):
        agent.act(torch.zeros(2, 3), np.arange(2), {}, False)


@pytest.mark.parametrize("activation", ["tanh", "relu"])
def test_values_without_gradients_equal_those_with(activation):
    agent = mlp_for(gym.make_vec("Pendulum-v1", 2), activation=activation)
    obs = 3 * torch.randn(2001, 3, generator=torch.Generator().manual_seed(0))
    obs[7, 0] = torch.nan
    with torch.no_grad():
        compiled = agent.value(obs)
    torch.testing.assert_close(compiled, agent.value(obs), equal_nan=True)


def loaded_policy():
    envs = gym.make_vec("Pendulum-v1", 1)
    policy = Policy(mlp_for(envs), envs.single_action_space, envs.single_observation_space)
    obs = np.random.default_rng(0).normal(size=(500, 3))
    return policy, obs, policy.predict(obs)


def test_threads_can_share_a_policy():
    policy, obs, expected = loaded_policy()
    sizes = [1, 500, 3, 200] * 25
    with ThreadPoolExecutor(4) as threads:
        for actions in threads.map(lambda size: policy.predict(obs[:size]), sizes):
            np.testing.assert_allclose(actions, expected[: len(actions)], atol=1e-6)


def test_a_policy_that_has_acted_can_be_copied_and_follows_its_weights():
    policy, obs, expected = loaded_policy()
    copied = pickle.loads(pickle.dumps(policy))
    weights = list(policy.agent.share_memory().parameters())
    torch.nn.utils.vector_to_parameters(torch.zeros(sum(x.numel() for x in weights)), weights)
    assert not policy.predict(obs).any()
    np.testing.assert_array_equal(copied.predict(obs), expected)
