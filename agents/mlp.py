"""The agent for control tasks: an actor and a critic, each a small network of its own."""

import math
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor, nn

from ppo_gym.agents.distributions import distribution_for
from ppo_gym.agents.settings import MLPSettings
from ppo_gym.errors import InputError

_ACTIVATIONS = {"tanh": nn.Tanh, "relu": nn.ReLU}


class MLPAgent(nn.Module):
    """Takes the spaces of a single env, a `seed` for its first weights, and `MLPSettings`."""

    def __init__(
        self, observation_space: Space, action_space: Space, *, seed: int = 1, **settings: Any
    ) -> None:
        super().__init__()
        if not isinstance(observation_space, spaces.Box):
            raise InputError(
                f"MLPAgent cannot observe {observation_space}: it takes a Box. Wrap the env in "
                "gymnasium.wrappers.FlattenObservation, or write an agent of your own."
            )
        self.settings = MLPSettings.of(settings)
        self.defaults = self.settings.ppo_defaults()
        self._spaces, self._seed = (observation_space, action_space), seed
        self.distribution = distribution_for(action_space)
        inputs = math.prod(observation_space.shape)
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(seed)
            # The small last layer starts the policy near uniform, whatever the observation.
            self.actor = self._network(inputs, self.distribution.size, last_gain=0.01)
            self.critic = self._network(inputs, 1, last_gain=1.0)

    def act(
        self, obs: Tensor, env_ids: np.ndarray, cache: dict[str, Any], deterministic: bool
    ) -> tuple[Tensor, Tensor]:
        return self.distribution.sample(self.actor(self._features(obs)), deterministic)

    def evaluate(self, batch: Tensor, actions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        log_prob, entropy = self.distribution.score(self.actor(self._features(batch)), actions)
        return log_prob, entropy, self.value(batch)

    def value(self, batch: Tensor) -> Tensor:
        return self.critic(self._features(batch)).squeeze(-1)

    def check_spaces(self, observation_space: Space, action_space: Space) -> None:
        if (observation_space.shape, action_space) != (self._spaces[0].shape, self._spaces[1]):
            raise InputError(
                f"This agent was built for {self._spaces[0]} and {self._spaces[1]}, but the env "
                f"has {observation_space} and {action_space}. Build it from "
                "envs.single_observation_space and envs.single_action_space."
            )

    def describe(self) -> dict[str, Any]:
        return {"settings": {"seed": self._seed, **vars(self.settings)}}

    def _features(self, obs: Tensor) -> Tensor:
        return obs.reshape(len(obs), -1).float()

    def _network(self, inputs: int, outputs: int, last_gain: float) -> nn.Sequential:
        sizes = (inputs, *self.settings.hidden_sizes)
        layers: list[nn.Module] = []
        for fan_in, fan_out in pairwise(sizes):
            activation = _ACTIVATIONS[self.settings.activation]()
            layers += [_orthogonal(fan_in, fan_out, math.sqrt(2)), activation]
        return nn.Sequential(*layers, _orthogonal(sizes[-1], outputs, last_gain))


def _orthogonal(inputs: int, outputs: int, gain: float) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer
