"""A trained agent, ready to use."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from gymnasium import Space, spaces
from numpy.typing import ArrayLike

from ppo_gym import agents
from ppo_gym.algorithm.agent import Agent, AgentHooks, LastingCache, observation_device
from ppo_gym.api.generate import ReplyGenerator
from ppo_gym.data.chat.messages import Prompt
from ppo_gym.envs.control.wrappers import with_mask
from ppo_gym.errors import InputError, brief, excerpt
from ppo_gym.rollout.actions import MASK, for_env
from ppo_gym.rollout.arrays import to_numpy
from ppo_gym.rollout.recurrent import States
from ppo_gym.rollout.stores import to_tensors
from ppo_gym.spaces import Tree, map_leaves, parts_of


class Policy:
    """Its methods take one raw observation, or a batch with a row for each env.

    One that was trained with masks needs `action_mask`, unless the observation holds it.
    """

    def __init__(
        self,
        agent: Agent,
        action_space: Space,
        observation_space: Space | None = None,
        generator: ReplyGenerator | None = None,
    ) -> None:
        self.agent, self._generator = agent, generator
        self.action_space, self.observation_space = action_space, observation_space or Space()
        self._hooks = AgentHooks.of(agent)
        self._is_masked = isinstance(agent, agents.MLPAgent) and agent.settings.action_mask
        self._cache = LastingCache()
        self._states: States | None = None

    @torch.no_grad()
    def predict(
        self, observation: Tree, deterministic: bool = True, action_mask: ArrayLike | None = None
    ) -> Tree:
        """The action, ready for `env.step`. A policy with memory remembers this step."""
        obs, env_ids, states, unbatch = self._prepared(observation, action_mask)
        actions, *_ = self.agent.act(obs, env_ids, self._cache, deterministic)
        states.advance(obs, env_ids)
        self._states = None if self._hooks.initial_state is None else states
        return unbatch(for_env(actions.cpu().numpy(), self.action_space))

    def reset(self, done: ArrayLike | None = None) -> None:
        """A new episode for a policy with memory: in all rows, or in those where `done` is true."""
        if done is None or self._states is None:
            self._states = None
        elif np.size(done) != len(self._states.is_first):
            raise InputError(
                f"Give reset one truth value for each of {len(self._states.rows)} rows."
            )
        else:
            self._states.restart(np.flatnonzero(done))

    @torch.no_grad()
    def probabilities(self, observation: Tree, action_mask: ArrayLike | None = None) -> Tree:
        """Of each choice, laid out as a mask is. For a `Box`, the `mean` and the `std`.

        Ask before `predict`, which moves the memory on. So too for `value`.
        """
        if not isinstance(self.agent, agents.MLPAgent):
            raise InputError("Only an MLPAgent gives probabilities. Use policy.agent.evaluate.")
        obs, _, _, unbatch = self._prepared(observation, action_mask)
        own = (
            (obs, None) if self.agent.initial_state is None else (obs["observation"], obs["state"])
        )
        self.agent.check_mask(own[0])
        probabilities = self.agent.distribution.probabilities(self.agent.step(*own)[0])
        return unbatch(map_leaves(lambda x: x.cpu().numpy(), probabilities))

    @torch.no_grad()
    def value(self, observation: Tree, action_mask: ArrayLike | None = None) -> Tree:
        """The critic's, in the units of the rewards that it learned from, after `norm_reward`."""
        if self.agent.critic is None:
            raise InputError("This policy was trained without a critic, so it has no values.")
        obs, env_ids, _, unbatch = self._prepared(observation, action_mask, for_critic=True)
        store = self._hooks.store()
        store.add(obs, env_ids)
        return unbatch(self.agent.value(store.batch(env_ids)).cpu().numpy())

    def generate(
        self,
        prompt: Prompt,
        *,
        deterministic: bool = False,
        max_new_tokens: int | None = None,
        tools: Sequence[Callable[..., object]] | None = None,
        choices: Sequence[str] | None = None,
    ) -> str:
        """A language model's reply to text or to messages, sampled as in training.

        It has the run's system prompt, stops, temperature and tools. `tools` stand in for those
        that a script gave the run. With `choices`, the reply is one of them.
        """
        if self._generator is None:
            raise InputError("This is no language model of a text env. Use predict(observation).")
        turns = self._generator.turns(prompt, deterministic, max_new_tokens, tools, choices)
        return turns[-1]["content"]

    def close(self) -> None:
        """Ends any MCP server that `generate` has started. Python's exit does so too."""
        if self._generator is not None:
            self._generator.close()

    def _prepared(
        self, observation: Tree, mask: ArrayLike | None, for_critic: bool = False
    ) -> tuple[Tree, np.ndarray, States, Callable[[Tree], Tree]]:
        """What the agent takes, and a function from its results to the form that was asked in."""
        observation = to_numpy(observation)
        if mask is not None and not self._is_masked:
            raise InputError("This policy was trained without masks. Leave out action_mask.")
        if mask is not None:
            observation = with_mask(observation, mask)
        elif self._is_masked and not (isinstance(observation, dict) and MASK in observation):
            raise InputError("This policy was trained with masks. Pass action_mask too.")
        unread = {} if for_critic else self._left_out(observation)
        rows = self._rows_of(observation, unread)
        env_ids, device = np.arange(rows or 1), observation_device(self.agent)
        batch = map_leaves(lambda x: np.asarray(x) if rows else np.asarray(x)[None], observation)
        if unread and isinstance(self.agent, agents.MLPAgent):  # its critic's memory steps too
            batch |= map_leaves(lambda x: np.stack([x.sample()] * len(env_ids)), unread)
        states = self._states or States(self._hooks.initial_state, len(env_ids), device)
        if len(states.is_first) != len(env_ids):
            raise InputError(
                f"The policy remembers {len(states.is_first)} episodes, and this batch has "
                f"{len(env_ids)}. Call reset() first."
            )
        obs = states.attached(to_tensors(batch, env_ids, device), env_ids)
        return obs, env_ids, states, lambda x: x if rows else map_leaves(lambda y: y[0], x)

    def _left_out(self, observation: Tree) -> dict[str, Tree]:
        """The missing parts that the actor may do without. Of another agent, that is any."""
        parts = parts_of(self.observation_space)
        if not (isinstance(parts, dict) and isinstance(observation, dict) and observation):
            return {}
        is_ours = isinstance(self.agent, agents.MLPAgent)
        keys = self.agent.settings.critic_keys if is_ours else parts  # type: ignore[attr-defined]
        return {key: parts[key] for key in keys if key not in observation}

    def _rows_of(self, observation: Tree, left_out: dict[str, Tree]) -> int | None:
        """None for a single observation."""
        space, counts = self.observation_space, set()

        def count(part: Space, value: ArrayLike) -> None:
            shape, wanted = np.shape(value), part.shape
            is_batch = wanted is not None and len(shape) > len(wanted) and shape[1:] == wanted
            counts.add(shape[0] if is_batch else None)
            is_known = isinstance(self.agent, agents.MLPAgent) and wanted is not None
            if is_known and not is_batch and np.size(value) != np.prod(wanted or ()):
                raise ValueError(f"the shape {shape}")
            if is_known and (array := np.asarray(value)).dtype.kind == "f":
                if np.isnan(array).any():
                    raise ValueError("it has a NaN")
                if np.dtype(part.dtype).kind in "iu" and (array % 1).any():
                    raise ValueError("it has fractions, and pixels are scaled here")

        try:
            if isinstance(space, spaces.Dict | spaces.Tuple) or space.shape is not None:
                parts = parts_of(space)
                parts = {k: x for k, x in parts.items() if k not in left_out} if left_out else parts
                map_leaves(count, parts, observation)
            if len(counts) > 1:
                raise ValueError("its parts and its mask must have as many rows")
            [rows] = counts or {None}
        except (KeyError, IndexError, TypeError, ValueError) as error:
            raise InputError(
                f"This is no observation of {excerpt(space)}, and no batch of them ({brief(error)})"
                ". Pass what the run's env gave, after its wrappers."
            ) from error
        return rows
