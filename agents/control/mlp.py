"""The agent for control tasks: an actor and a critic, each a small network of its own."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, Literal

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor, nn

from ppo_gym import limits
from ppo_gym.agents.control.distributions import Categorical, Gaussian, distribution_for
from ppo_gym.agents.control.features import Features, Inputs, layout
from ppo_gym.agents.control.networks import Network
from ppo_gym.agents.control.numpy_actor import NumpyActor
from ppo_gym.agents.control.settings import MLPSettings
from ppo_gym.compute.devices import explaining_memory
from ppo_gym.compute.seeding import seeded
from ppo_gym.compute.tensors import Tree
from ppo_gym.errors import InputError
from ppo_gym.settings import checked


class MLPAgent(nn.Module):
    """An actor and a critic, each an MLP. An image goes through a CNN first.

    Args:
        observation_space: Of a single env: Box, Discrete, MultiDiscrete or MultiBinary, or a Dict
            or Tuple of those.
        action_space: Of a single env: Box, Discrete, MultiDiscrete or MultiBinary.
        seed: Fixes the first weights.
        critic: `"none"` builds no critic, which suits grpo and rloo.
        hidden_sizes: Widths of the hidden layers, in the actor and in the critic.
        activation: What follows each hidden layer.
        norm_obs: Normalise Box observations by their running mean and variance.
        log_std_init: For Box actions, the log of their first standard deviation.
        fast_paths: Sample actions in NumPy where that is quicker. Off, every pass is in torch.

    Raises:
        InputError: For a space that it cannot handle, a bad value or an unknown keyword.
    """

    is_sharded = False
    memory_advice = "Make hidden_sizes (--hidden-sizes) smaller."

    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        *,
        seed: int = 1,
        critic: Literal["separate", "none"] = "separate",
        hidden_sizes: Sequence[int] = MLPSettings.hidden_sizes,
        activation: Literal["tanh", "relu"] = MLPSettings.activation,
        norm_obs: bool = MLPSettings.norm_obs,
        log_std_init: float = MLPSettings.log_std_init,
        fast_paths: bool = MLPSettings.fast_paths,
        **unknown: object,
    ) -> None:
        super().__init__()
        self.settings = MLPSettings.of(
            {
                "hidden_sizes": hidden_sizes,
                "activation": activation,
                "norm_obs": norm_obs,
                "log_std_init": log_std_init,
                "fast_paths": fast_paths,
                **unknown,
            }
        )
        checked("critic", critic, Literal["separate", "none"])
        self._observation_space = observation_space
        self._action_space = action_space
        self._seed = seed = checked("seed", seed, int)
        self.features = Features(observation_space, self.settings.norm_obs)
        self.distribution = distribution_for(action_space, self.settings.log_std_init)
        self.defaults: dict[str, int] = {}
        if not self.features.image_shapes:
            self.defaults["num_threads"] = 1  # threads cost an MLP more than they save
        widths = (self.features.size, *self.settings.hidden_sizes, self.distribution.size)
        weights = sum(fan_in * fan_out for fan_in, fan_out in pairwise(widths))
        limits.MLP_WEIGHTS.check(weights, "The actor would have", self.memory_advice)
        with seeded(seed, torch.device("cpu"), 1), explaining_memory(self.memory_advice):
            # The small last layer starts the policy near uniform, whatever the observation.
            self.actor = Network(self.features, self.distribution.size, self.settings, 0.01)
            self.critic: Network | None = None
            if critic == "separate":
                self.critic = Network(self.features, 1, self.settings, 1.0)

    def act(
        self, obs: Tree, env_ids: np.ndarray, cache: dict[str, Any], deterministic: bool
    ) -> tuple[Tensor, Tensor]:
        if "sampler" not in cache:
            cache["sampler"] = self._new_sampler()
        return cache["sampler"](obs, deterministic)

    def evaluate(self, batch: Tree, actions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        inputs = self.features(batch)
        log_prob, entropy = self.distribution.score(self.actor(inputs), actions)
        return log_prob, entropy, self._value(inputs)

    def value(self, batch: Tree) -> Tensor:
        return self._value(self.features(batch))

    def update_statistics(self, batch: Tree) -> None:
        self.features.update_statistics(batch)

    def check_spaces(self, observation_space: Space, action_space: Space) -> None:
        same_layout = layout(observation_space) == layout(self._observation_space)
        if not same_layout or action_space != self._action_space:
            raise InputError(
                f"This agent was built for {self._observation_space} and {self._action_space}, "
                f"but the env has {observation_space} and {action_space}. Build it from "
                "envs.single_observation_space and envs.single_action_space."
            )

    def describe(self) -> dict[str, Any]:
        critic = "none" if self.critic is None else "separate"
        return {"settings": {"seed": self._seed, "critic": critic, **vars(self.settings)}}

    def _new_sampler(self) -> Callable[[Tree, bool], tuple[Tensor, Tensor]]:
        """For one rollout: NumPy where it is allowed and can do the job, and otherwise torch."""
        if (
            self.settings.fast_paths
            and self.features.is_one_box
            and isinstance(self.distribution, Categorical | Gaussian)
            and next(self.parameters()).is_cpu
            and not self.is_sharded  # FSDP2 frees the weights between passes
        ):
            activation = self.settings.activation
            return NumpyActor(self.features, self.actor, activation, self.distribution)
        return self._sample_in_torch

    def _sample_in_torch(self, obs: Tree, deterministic: bool) -> tuple[Tensor, Tensor]:
        return self.distribution.sample(self.actor(self.features(obs)), deterministic)

    def _value(self, inputs: Inputs) -> Tensor:
        if self.critic is None:
            return inputs.vector.new_zeros(len(inputs.vector))
        return self.critic(inputs).squeeze(-1)
