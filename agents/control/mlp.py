"""The agent for control tasks: an actor and a critic, each a small network."""

from collections.abc import Callable
from dataclasses import replace
from itertools import chain, pairwise
from typing import Any, cast

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor, nn

from ppo_gym import limits
from ppo_gym.agents.categorical import masked
from ppo_gym.agents.control.compiled.actor import CompiledActor, values_of
from ppo_gym.agents.control.compiled.jit import can_compile
from ppo_gym.agents.control.compiled.network import check_width
from ppo_gym.agents.control.compiled.step import CompiledStep
from ppo_gym.agents.control.distributions import (
    Categorical,
    Gaussian,
    MultiCategorical,
    check_can_mask,
    check_mask_values,
    distribution_for,
)
from ppo_gym.agents.control.features import Features, Inputs, layout
from ppo_gym.agents.control.key_order import reordered
from ppo_gym.agents.control.networks import Head, Network
from ppo_gym.agents.control.normalization import NormalizerUpdater
from ppo_gym.algorithm.agent import LastingCache
from ppo_gym.algorithm.optimizer import Optimizer
from ppo_gym.config.agents import MLPSettings, usual_seed
from ppo_gym.config.fields import keywords_of
from ppo_gym.distributed.devices import explaining_memory, keep_freed_memory, seeded
from ppo_gym.errors import InputError, excerpt, name_and_flag
from ppo_gym.rollout.actions import MASK, has_choices, holds_mask
from ppo_gym.rollout.buffer import RolloutBuffer
from ppo_gym.spaces import Tree, has_grid, key_paths, leaves, parts_of
from ppo_gym.tensors import is_hooked

# Weights in the actor.
_SMALL = 10**6
_MOST_TO_COMPILE = 2**18
_FEWEST_VALUES_TO_COMPILE = 256  # fewer do not repay the checks


class MLPAgent(nn.Module):
    """An actor and a critic, each an MLP. An image goes through a CNN first.

    Args:
        observation_space: Of a single env: Box, Discrete, MultiDiscrete or MultiBinary, or a Dict
            or Tuple of those.
        action_space: Of a single env, of the same kinds.
        **settings: Any of `MLPSettings`, such as `hidden_sizes`, `norm_obs` or `recurrent`.

    Raises:
        InputError: For a space that it cannot handle, a bad value or an unknown keyword.
    """

    is_sharded = False
    memory_advice = "Make hidden_sizes (--hidden-sizes) smaller."

    @keywords_of(MLPSettings)
    def __init__(self, observation_space: Space, action_space: Space, **settings: Any) -> None:
        super().__init__()
        if settings.get("grids") is None:
            settings["grids"] = has_grid(observation_space)
        asked = MLPSettings.of({"seed": usual_seed.get()} | settings)
        self._observation_space = observation_space
        self._action_space = action_space
        wants_mask = asked.action_mask and has_choices(action_space)
        is_masked = wants_mask and holds_mask(observation_space)
        self.misses_mask = wants_mask and not is_masked
        if is_masked:
            check_can_mask(observation_space, action_space)
        _check_critic_keys(asked, observation_space)

        def features(*left_out: str) -> Features:
            skip = (*left_out, *[MASK] * is_masked)
            return Features(observation_space, asked.norm_obs, asked.grids, skip, asked.norm_pixels)

        self.features = features(*asked.critic_keys)
        self.distribution = distribution_for(action_space, asked.log_std_init, asked.scale_actions)
        is_scaled = any(isinstance(x, Gaussian) and x.is_scaled for x in self.modules())
        # A run records what these came to for its spaces.
        self.settings = replace(asked, action_mask=is_masked, scale_actions=is_scaled)
        self.defaults = self.settings.ppo_defaults(observation_space)
        if self.features.image_shapes and asked.fast_paths:
            keep_freed_memory()
        widths = (self.features.size, *self.settings.hidden_sizes, self.distribution.size)
        weights = sum(fan_in * fan_out for fan_in, fan_out in pairwise(widths))
        limits.MLP_WEIGHTS.check(weights, "The actor would have", self.memory_advice)
        self.prefers_cpu = weights < _SMALL and not self.features.image_shapes
        with seeded(asked.seed, torch.device("cpu"), 1), explaining_memory(self.memory_advice):
            # The small last layer starts the policy near uniform, whatever the observation.
            self.actor = Network(self.features, self.distribution.size, self.settings, 0.01)
            self.critic: Network | Head | None = None
            if asked.critic == "separate" and asked.shared_trunk:
                self.critic = Head(self.actor.size, self.settings)
            elif asked.critic == "separate" and asked.critic_keys:
                self.critic = Network(everything := features(), 1, self.settings, 1.0)
                self.critic.features = everything
            elif asked.critic == "separate":
                self.critic = Network(self.features, 1, self.settings, 1.0)
        # A state is the actor's and then, if it has a trunk of its own, the critic's.
        self._state_size = self.actor.memory.state_size if self.actor.memory else 0
        trunks = 2 if isinstance(self.critic, Network) else 1
        self.initial_state = torch.zeros(trunks * self._state_size) if asked.recurrent else None
        self._statistics = NormalizerUpdater(self.features)
        own = getattr(self.critic, "features", None)
        self._critic_statistics = None if own is None else NormalizerUpdater(own)
        self._has_cores = torch.get_num_threads() > 1  # before PPO holds torch to one
        self._as_built = self._structure()
        first = next(self.parameters())  # a script may have set torch's defaults
        is_usual = first.is_cpu and first.dtype == torch.float32
        self._suits_the_compiler = is_usual and weights <= _MOST_TO_COMPILE

    def act(
        self, obs: Tree, env_ids: np.ndarray, cache: dict[str, Any], deterministic: bool
    ) -> tuple[Tensor, ...]:
        if "sampler" not in cache:
            self.begin_rollout()
            # Compiled code holds the weights' addresses.
            is_lasting = isinstance(cache, LastingCache)
            cache["sampler"] = self._sample_in_torch if is_lasting else self._new_sampler()
        return cache["sampler"](obs, deterministic)

    def begin_rollout(self) -> None:
        for statistics, networks in self._readers():
            statistics.begin_rollout(*networks)

    def evaluate(self, batch: Tree, actions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        obs, state = (batch.observation, batch.state) if self._state_size else (batch, None)
        inputs, (of_actor, of_critic) = self.features(obs), self._split(state)
        encoded = self.actor.replay(inputs, of_actor, batch)
        log_prob, entropy = self.distribution.score(self._outputs(encoded, obs), actions)
        if isinstance(self.critic, Network):
            encoded = self.critic.replay(self._for_critic(obs, inputs), of_critic, batch)
        return log_prob, entropy, self._value(encoded)

    def value(self, batch: Tree) -> Tensor:
        is_large = isinstance(batch, Tensor) and len(batch) >= _FEWEST_VALUES_TO_COMPILE
        if is_large and not torch.is_grad_enabled() and self.critic and self._to_compile():
            return values_of(self.critic.mlp, self.features(batch).vector)
        obs, state = (batch.observation, batch.state) if self._state_size else (batch, None)
        trunk = self.critic if isinstance(self.critic, Network) else self.actor
        return self._value(trunk.replay(self._for_critic(obs), self._split(state)[1], batch))

    def step(self, obs: Tree, state: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
        """What the distribution is made from, the value, and the next state."""
        inputs, (of_actor, of_critic) = self.features(obs), self._split(state)
        encoded, state = self.actor.step(inputs, of_actor)
        outputs = self._outputs(encoded, obs)
        if isinstance(self.critic, Network):
            encoded, of_critic = self.critic.step(self._for_critic(obs, inputs), of_critic)
            if state is not None and of_critic is not None:
                state = torch.cat([state, of_critic], 1)
        return outputs, self._value(encoded), state

    def check_mask(self, obs: Tree) -> None:
        if self.settings.action_mask:
            choices = self.distribution
            counts = choices.counts if isinstance(choices, MultiCategorical) else [choices.size]
            check_mask_values(obs[MASK], counts)

    def update_statistics(self, batch: Tree) -> None:
        obs = batch.observation if self._state_size else batch
        if self.settings.action_mask and not obs[MASK].is_cpu:
            self.check_mask(obs)
        for statistics, networks in self._readers():
            statistics.update(obs, *networks)

    def closed_form(self, optimizer: Optimizer, buffer: RolloutBuffer) -> CompiledStep | None:
        distribution = self._to_compile()
        if not (
            distribution is not None
            and isinstance(self.critic, Network)
            and set(optimizer.weights.values()) == set(self.parameters())  # none is frozen
        ):
            return None

        def inputs_at(steps: np.ndarray) -> Tensor:
            inputs = self.features(buffer.batch(steps)).vector.contiguous()
            check_width(inputs, self.features.size)
            return inputs

        # One-hot codes of a whole rollout could be far larger.
        inputs = inputs_at(np.arange(len(buffer.rows))) if self.features.is_one_box else inputs_at
        networks, actions = (self.actor.mlp, self.critic.mlp), buffer.actions
        return CompiledStep(networks, distribution, optimizer, inputs, actions, self._has_cores)

    def check_spaces(self, observation_space: Space, action_space: Space) -> None:
        same_layout = layout(observation_space) == layout(self._observation_space)
        if not same_layout or _parts(action_space) != _parts(self._action_space):
            raise InputError(
                f"This agent was built for {self._observation_space} and {self._action_space}, "
                f"but the env has {observation_space} and {action_space}. Build it from "
                "envs.single_observation_space and envs.single_action_space."
            )

    def from_key_order(
        self, observation_space: Space, action_space: Space, weights: dict[str, Tensor]
    ) -> dict[str, Tensor]:
        if self.settings.critic_keys:
            raise InputError("Under critic_keys, the keys must be in the order that the run had.")
        mask = [MASK] * self.settings.action_mask
        theirs = Features(observation_space, False, self.settings.grids, mask)
        last_layer = f"actor.mlp.{len(self.actor.mlp) - 1}."
        return reordered(
            weights, (theirs, self.features), (action_space, self._action_space), last_layer
        )

    def _new_sampler(self) -> Callable[[Tree, bool], tuple[Tensor, ...]]:
        """For one rollout."""
        if (distribution := self._to_compile()) is None:
            return self._sample_in_torch
        return CompiledActor(self.features, self.actor.mlp, distribution)

    def _to_compile(self) -> Categorical | Gaussian | None:
        """The distribution, if this is two small, plain MLPs on the CPU that no subclass or script
        has changed."""
        settings, distribution = self.settings, self.distribution
        is_plain = (
            settings.fast_paths
            and self._suits_the_compiler
            and not (settings.recurrent or settings.action_mask or self.features.image_shapes)
            and not (settings.critic_keys or settings.shared_trunk)
            and not self.is_sharded  # FSDP2 frees the weights between passes
            and type(self) is MLPAgent
            and "evaluate" not in vars(self)
            and self._structure() == self._as_built
            and not is_hooked(self)
            and can_compile()
        )
        return (
            distribution if is_plain and isinstance(distribution, Categorical | Gaussian) else None
        )

    def _structure(self) -> list[object]:
        """All that compiled code relies on, since it checks no bounds."""
        tensors = chain(self.parameters(), self.buffers())
        layouts = ((x.shape, x.is_contiguous(), x.dtype, x.is_cpu) for x in tensors)
        return [*((type(x), "forward" in vars(x)) for x in self.modules()), *layouts]

    def _sample_in_torch(self, obs: Tree, deterministic: bool) -> tuple[Tensor, ...]:
        own, state = (obs["observation"], obs["state"]) if self._state_size else (obs, None)
        # On another device it would be a wait, and the whole rollout is checked afterwards.
        if self.settings.action_mask and own[MASK].is_cpu and not torch.compiler.is_exporting():
            self.check_mask(own)
        if state is None and not self.settings.shared_trunk:  # values are cheaper all at once
            encoded, _ = self.actor.step(self.features(own), None)
            return self.distribution.sample(self._outputs(encoded, own), deterministic)
        outputs, value, state = self.step(own, state)
        if state is not None:
            obs["next_state"] = state
        return *self.distribution.sample(outputs, deterministic), value

    def _for_critic(self, obs: Tree, of_actor: Inputs | None = None) -> Inputs:
        if self._critic_statistics is not None:
            return cast(Network, self.critic).features(obs)
        return self.features(obs) if of_actor is None else of_actor

    def _readers(self) -> list[tuple[NormalizerUpdater, tuple[Any, Any]]]:
        """Each set of statistics, with the networks that it feeds."""
        if self._critic_statistics is None:
            return [(self._statistics, (self.actor, self.critic))]
        return [
            (self._statistics, (self.actor, None)),
            (self._critic_statistics, (self.critic, None)),
        ]

    def _split(self, state: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
        """The actor's and the critic's, which are the same in a shared trunk."""
        if state is None:
            return None, None
        return state[:, : self._state_size], state[:, -self._state_size :]

    def _outputs(self, encoded: Tensor, obs: Tree) -> Tensor:
        outputs = self.actor.mlp(encoded)
        if not self.settings.action_mask:
            return outputs
        return masked(outputs, obs[MASK].reshape(outputs.shape) != 0)

    def _value(self, encoded: Tensor) -> Tensor:
        if self.critic is None:
            return encoded.new_zeros(encoded.shape[0])
        return self.critic.mlp(encoded).squeeze(-1)


def _check_critic_keys(settings: MLPSettings, space: Space) -> None:
    if not settings.critic_keys:
        return
    name = name_and_flag("critic_keys")
    keys = [key for key in space if key != MASK] if isinstance(space, spaces.Dict) else []
    if not set(settings.critic_keys) < set(keys):
        raise InputError(
            f"{name} names {', '.join(settings.critic_keys)}, and the observation is "
            f"{excerpt(keys or space)}. Name some keys of a Dict, and leave the actor one."
        )
    if settings.shared_trunk:
        raise InputError(f"A shared trunk would show {name} to the actor. Leave one of them out.")


def _parts(space: Space) -> list[object]:
    """With their keys, because the parts of an action lie side by side in that order."""
    parts = parts_of(space)
    kinds = [x.shape if isinstance(x, spaces.MultiBinary) else x for x in leaves(parts)]
    return [*key_paths(parts), *kinds]
