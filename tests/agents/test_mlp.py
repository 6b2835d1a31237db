from unittest.mock import patch

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

from helpers import Countdown, collect, make_ppo, mlp_for, vector, weights_of
from ppo_gym import InputError
from ppo_gym.agents import MLPAgent
from ppo_gym.agents.categorical import sample_categorical

BOX = spaces.Box(-1, 1, (3,))


def test_sampling_follows_the_distribution():
    torch.manual_seed(0)
    probabilities = torch.tensor([0.0, 0.7, 0.0, 0.1, 0.2, 0.0])
    samples = sample_categorical(probabilities.log().expand(20_000, 6), deterministic=False)
    shares = samples.bincount(minlength=6) / 20_000
    assert shares.tolist() == pytest.approx(probabilities.tolist(), abs=0.01)
    assert set(samples.tolist()) == {1, 3, 4}


@pytest.mark.parametrize("space", [spaces.Discrete(3), spaces.Box(-1, 1, (2, 2))])
def test_scores_equal_those_of_torch_distributions(space):
    agent, obs = MLPAgent(BOX, space), torch.randn(5, 3)
    for weight in agent.parameters():
        torch.nn.init.normal_(weight, std=0.3)
    actions, sampled = agent.act(obs, np.arange(5), {}, False)
    log_prob, entropy, _ = agent.evaluate(obs, actions)
    if isinstance(space, spaces.Box):
        normal = torch.distributions.Normal(agent.actor.mlp(obs), agent.distribution.log_std.exp())
        plain, actions = torch.distributions.Independent(normal, 1), actions.flatten(1)
    else:
        plain = torch.distributions.Categorical(logits=agent.actor.mlp(obs))
    torch.testing.assert_close((sampled, log_prob), (plain.log_prob(actions),) * 2)
    torch.testing.assert_close(entropy, plain.entropy())


def test_actions_start_where_the_space_does():
    env = Countdown(99, action_space=spaces.Discrete(3, start=-1))
    envs = vector(env)
    collect(envs, mlp_for(envs), num_steps=50)
    assert set(env.actions) == {-1, 0, 1}


def test_the_seed_alone_decides_the_first_weights():
    state = torch.get_rng_state()
    first, again, other = (weights_of(MLPAgent(BOX, BOX, seed=seed)) for seed in (1, 1, 2))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert torch.equal(torch.get_rng_state(), state)


def test_a_space_that_it_cannot_handle_is_named():
    with pytest.raises(InputError, match="cannot observe Text"):
        MLPAgent(spaces.Text(5), BOX)
    with pytest.raises(InputError, match="cannot act in Text"):
        MLPAgent(BOX, spaces.Text(5))


def test_an_agent_built_for_another_env_is_refused():
    with pytest.raises(InputError, match="was built for"):
        make_ppo(gym.make_vec("CartPole-v1", 2), MLPAgent(BOX, BOX))


@pytest.mark.parametrize("space", [spaces.Discrete(5, start=-2), spaces.Box(-1, 1, (2, 3))])
@pytest.mark.parametrize("settings", [{}, {"norm_obs": True, "activation": "relu"}])
@pytest.mark.parametrize("deterministic", [False, True])
def test_compiled_acting_equals_acting_in_torch(space, settings, deterministic):
    box, obs, env_ids = spaces.Box(-9, 9, (2, 2)), 9 * torch.randn(64, 2, 2), np.arange(64)
    fast, plain = (MLPAgent(box, space, fast_paths=on, **settings) for on in (True, False))
    early_cache = {}
    fast.act(obs, env_ids, early_cache, False)
    for weight in fast.parameters():
        torch.nn.init.normal_(weight, std=0.1)
    fast.update_statistics(torch.randn(9, 2, 2))
    plain.load_state_dict(fast.state_dict())

    def act(agent, cache):
        """Gives the result, and how often the torch actor ran."""
        torch.manual_seed(0)
        with patch.object(agent.actor, "step", wraps=agent.actor.step) as step:
            return agent.act(obs, env_ids, cache, deterministic), step.call_count

    expected, calls = act(plain, {})
    assert calls == 1
    for cache in ({}, early_cache):  # one from before the weights changed must follow them
        result, calls = act(fast, cache)
        assert calls == 0
        torch.testing.assert_close(result, expected)


def test_torch_s_seed_decides_the_actions_whatever_the_cache_has_seen():
    agent, cache = MLPAgent(spaces.Box(-1, 1, (2,)), spaces.Discrete(5)), {}

    def sampled():
        torch.manual_seed(0)
        return [agent.act(torch.zeros(n, 2), np.arange(n), cache, False)[0] for n in (4, 4, 3)]

    with torch.no_grad():
        torch.testing.assert_close(sampled(), sampled())
