"""The agent for control tasks: an actor and a critic, each a small network of its own."""

from typing import Any, Literal

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor, nn

from ppo_gym.agents.control.features import Features, Inputs, layout
from ppo_gym.agents.control.networks import Network
from ppo_gym.agents.control.quick_actor import QuickActor
from ppo_gym.agents.control.settings import MLPSettings
from ppo_gym.agents.distributions import distribution_for
from ppo_gym.compute.seeding import seeded
from ppo_gym.errors import InputError
from ppo_gym.settings import checked


class MLPAgent(nn.Module):
    """Takes the spaces of a single env, a `seed` for its first weights, and `MLPSettings`.

    `critic="none"` suits grpo and rloo, which need none.
    """

    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        *,
        seed: int = 1,
        critic: Literal["separate", "none"] = "separate",
        **settings: Any,
    ) -> None:
        super().__init__()
        self.settings = MLPSettings.of(settings)
        self._spaces, self._seed = (observation_space, action_space), seed
        self.features = Features(observation_space, self.settings.norm_obs)
        self.distribution = distribution_for(action_space, self.settings.log_std_init)
        # Threads cost an MLP more than they save.
        self.defaults = {} if self.features.image_shapes else {"num_threads": 1}
        with seeded(seed, torch.device("cpu"), num_threads=1):
            # The small last layer starts the policy near uniform, whatever the observation.
            self.actor = Network(self.features, self.distribution.size, self.settings, 0.01)
            has_critic = checked("critic", critic, Literal["separate", "none"]) != "none"
            self.critic = Network(self.features, 1, self.settings, 1.0) if has_critic else None

    def act(
        self, obs: Any, env_ids: np.ndarray, cache: dict[str, Any], deterministic: bool
    ) -> tuple[Tensor, Tensor]:
        if "quick" not in cache:
            cache["quick"] = QuickActor(self) if QuickActor.suits(self) else None
        if cache["quick"] is not None:
            return cache["quick"](obs, deterministic)
        return self.distribution.sample(self.actor(self.features(obs)), deterministic)

    def evaluate(self, batch: Any, actions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        inputs = self.features(batch)
        log_prob, entropy = self.distribution.score(self.actor(inputs), actions)
        return log_prob, entropy, self._value(inputs)

    def value(self, batch: Any) -> Tensor:
        return self._value(self.features(batch))

    def update_statistics(self, batch: Any) -> None:
        self.features.update_statistics(batch)

    def check_spaces(self, observation_space: Space, action_space: Space) -> None:
        if (layout(observation_space), action_space) != (layout(self._spaces[0]), self._spaces[1]):
            raise InputError(
                f"This agent was built for {self._spaces[0]} and {self._spaces[1]}, but the env "
                f"has {observation_space} and {action_space}. Build it from "
                "envs.single_observation_space and envs.single_action_space."
            )

    def describe(self) -> dict[str, Any]:
        critic = "none" if self.critic is None else "separate"
        return {"settings": {"seed": self._seed, "critic": critic, **vars(self.settings)}}

    def _value(self, inputs: Inputs) -> Tensor:
        if self.critic is None:
            return inputs.vector.new_zeros(len(inputs.vector))
        return self.critic(inputs).squeeze(-1)
