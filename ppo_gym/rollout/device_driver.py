"""Drives an env whose tensors are on the agent's device, with no wait for that device at each step.

Which envs have ended is known only there. So every env acts at every step of a block. The block's
rewards and ends then come to the host at once, and are recorded as if they had come one by one.
"""

from typing import Any, NamedTuple, cast

import numpy as np
import torch
from gymnasium import Space, spaces
from gymnasium.vector import AutoresetMode
from torch import Tensor

from ppo_gym.algorithm.agent import Agent, AgentHooks, observation_device
from ppo_gym.rollout.actions import split_rows
from ppo_gym.rollout.arrays import is_tensor, map_nested, to_numpy
from ppo_gym.rollout.drivers import StepDriver
from ppo_gym.rollout.recorder import Recorder
from ppo_gym.rollout.recurrent import States
from ppo_gym.rollout.stepper import Stepper
from ppo_gym.rollout.stores import to_tensors
from ppo_gym.spaces import Tree, leaves, map_leaves, parts_of
from ppo_gym.tensors import take

_BLOCK = 128  # steps of whole episodes between looks at whether all have ended


class _Step(NamedTuple):
    seen: Tree  # what `act` got, with what it added
    choice: tuple[Tensor, ...]
    obs: Tree  # what the envs gave next
    final_obs: Tree


def stays_on_device(stepper: Stepper, agent: Agent) -> bool:
    example, kind = stepper.example, observation_device(agent).type
    return is_tensor(example) and example.device.type == kind != "cpu" and not stepper.idles


class DeviceDriver(StepDriver):
    def __init__(
        self, stepper: Stepper, agent: Agent, states: States, most_steps: int, whole_episodes: bool
    ) -> None:
        super().__init__(stepper, agent, states, most_steps, whole_episodes)
        self._all, space = np.arange(len(stepper.live)), stepper.envs.single_action_space
        self._obs = to_tensors(stepper.obs, self._all, self._device)
        self._converters = map_leaves(lambda x: _Converter(x, self._device), parts_of(space))
        self._nothing = np.full(len(self._all), None)
        self._steps: list[_Step] = []
        self._outcomes: list[Any] = []
        self._has_memory = AgentHooks.of(agent).initial_state is not None
        self._state = states.rows.clone()
        self._is_first = torch.tensor(states.is_first, device=self._device)
        self._is_resetting = torch.tensor(~stepper.live, device=self._device)

    @property
    def wants_actions(self) -> bool:
        return True

    def act(self, recorder: Recorder, cache: dict[str, Any], deterministic: bool) -> None:
        seen = map_leaves(lambda x: x, self._obs)
        if self._has_memory:
            seen = {"observation": seen, "state": self._state, "episode_start": self._is_first}
        self._recorder = recorder
        self._acted = seen, self._agent.act(seen, self._all, cache, deterministic)

    def exchange(self) -> None:
        (seen, choice), envs = self._acted, self._stepper.envs
        parts = split_rows(choice[0], envs.single_action_space)
        obs, *outcome, infos = envs.step(map_leaves(_Converter.__call__, self._converters, parts))
        final_obs = infos.get("final_obs") if isinstance(infos, dict) else None
        self._obs = self._copied(obs)
        self._steps.append(_Step(seen, choice, self._obs, self._copied(final_obs)))
        self._outcomes.append(map_nested(self._small_copy, (*outcome, infos)))
        done = torch.logical_or(*(torch.as_tensor(x, device=self._device) for x in outcome[1:]))
        if self._stepper.mode == AutoresetMode.DISABLED:
            self._obs = self._copied(envs.reset(options={"reset_mask": done})[0])
        if self._has_memory:
            self._carry(seen, done)
        count = len(self._steps)
        if self._time + count == self._most_steps or (self._whole_episodes and count == _BLOCK):
            self._record()

    def _carry(self, seen: Tree, done: Tensor) -> None:
        """As `States` does, but by a mask that stays on the device."""
        self._is_first = done | self._is_resetting
        if self._stepper.mode == AutoresetMode.NEXT_STEP:
            self._is_resetting = done
        state = self._states.next_state(seen)
        restarts = self._is_first.view(-1, *[1] * (state.ndim - 1))
        self._state = state.where(~restarts, cast(Tensor, self._states.initial))

    def _record(self) -> None:
        stepper, recorder = self._stepper, self._recorder
        for step, outcome in zip(self._steps, to_numpy(self._outcomes), strict=True):
            if self.is_done:
                break
            if len(env_ids := stepper.live.nonzero()[0]):
                seen, choice = map_leaves(
                    lambda x, at=env_ids: take(x, at), (step.seen, step.choice)
                )
                self._states.advance(seen, env_ids)
                recorder.store.add(seen, env_ids)
                recorder.add_actions(env_ids, choice, self._time)
            if step.final_obs is not None:
                outcome[-1]["final_obs"] = step.final_obs
            self._count_step()
            recorder.add_outcomes(self._restarted(stepper.take_in(step.obs, *outcome)))
        stepper.obs = to_numpy(self._obs)
        self._steps, self._outcomes = [], []

    def _copied(self, obs: Tree) -> Tree:
        """An env may write to the same memory at its next step."""
        if not all(map(is_tensor, leaves(obs))):
            return obs
        return to_tensors(obs, self._all, self._device)

    def _small_copy(self, value: object) -> object:
        """What holds more than a number for each env is left out, and not copied."""
        if isinstance(value, Tensor):
            return value.clone() if value.numel() <= len(self._all) else self._nothing
        return value.copy() if isinstance(value, np.ndarray) else value


class _Converter:
    """As `for_env` does: clips one part of an action to its bounds, and gives it its dtype."""

    def __init__(self, space: Space, device: torch.device) -> None:
        self._dtype = torch.from_numpy(np.zeros(0, space.dtype)).dtype
        self._dtype = torch.float32 if self._dtype == torch.float64 else self._dtype
        bounds = (space.low, space.high) if isinstance(space, spaces.Box) else ()
        self._bounds = [torch.tensor(x, dtype=self._dtype, device=device) for x in bounds]

    def __call__(self, actions: Tensor) -> Tensor:
        return (actions.clamp(*self._bounds) if self._bounds else actions.clone()).to(self._dtype)
