"""The two ways to hand actions from an agent to its envs: one at a time, or in chunks.

Both record the same rollout. The collector takes chunks where the envs and the agent have them.
"""

from typing import Any, Protocol, cast

import numpy as np
import torch

from ppo_gym.algorithm.agent import Agent, observation_device
from ppo_gym.rollout.chunks import ActInChunks, Chunk, ChunkedEnv, Request
from ppo_gym.rollout.env import ResetOptions
from ppo_gym.rollout.recorder import Recorder
from ppo_gym.rollout.recurrent import States
from ppo_gym.rollout.stepper import Final, Stepper, Transition
from ppo_gym.rollout.stores import as_batch, to_tensors
from ppo_gym.spaces import Tree

_NO_ACTIONS, _FIRST_ENV = np.empty(0), np.zeros(1, int)


class Driver(Protocol):
    """Of one rollout."""

    @property
    def is_done(self) -> bool: ...

    @property
    def wants_actions(self) -> bool: ...

    def act(self, recorder: Recorder, cache: dict[str, Any], deterministic: bool) -> None:
        """Has the agent act for the envs that are ready, and records that."""

    def exchange(self) -> Transition | None:
        """Hands those actions over, and gives the outcomes that have come."""

    def dummy_pass(self) -> None:
        """One of the agent's, to no effect."""

    def observe(self, env_ids: np.ndarray) -> Tree:
        """Of envs whose episodes are under way."""


class StepDriver:
    """Through Gymnasium's `step`. It is done once an env has had `most_steps`, or none is left."""

    def __init__(
        self, stepper: Stepper, agent: Agent, states: States, most_steps: int, whole_episodes: bool
    ) -> None:
        self._stepper, self._agent, self._states = stepper, agent, states
        self._most_steps, self._whole_episodes = most_steps, whole_episodes
        self._device, self._actions = observation_device(agent), _NO_ACTIONS
        self._time, self._taken = 0, np.zeros(len(stepper.live), int)
        self._first_obs = self.observe(_FIRST_ENV)

    @property
    def is_done(self) -> bool:
        if not self._whole_episodes:
            return self._time == self._most_steps
        live, waiting = self._stepper.live, self._stepper.waiting
        return not (live | waiting).any() or self._taken[live].max(initial=0) >= self._most_steps

    @property
    def wants_actions(self) -> bool:
        return bool(np.count_nonzero(self._stepper.live))

    def act(self, recorder: Recorder, cache: dict[str, Any], deterministic: bool) -> None:
        env_ids = self._stepper.live.nonzero()[0]
        obs = self.observe(env_ids)
        choice = self._agent.act(obs, env_ids, cache, deterministic)
        self._states.advance(obs, env_ids)
        recorder.store.add(obs, env_ids)
        recorder.add_actions(env_ids, choice, self._time)
        self._actions = choice[0].cpu().numpy()  # the step's one wait for the device

    def exchange(self) -> Transition | None:
        self._count_step()
        transition, self._actions = self._stepper.step(self._actions), _NO_ACTIONS
        return self._restarted(transition)

    def _count_step(self) -> None:
        self._time += 1
        if self._whole_episodes:
            self._taken += self._stepper.live

    def _restarted(self, transition: Transition) -> Transition:
        for env, final in transition.finals.items():
            env_ids = np.array([env])
            if not final.terminated:  # with the state as it is before the restart
                obs = self._states.attached(as_batch(final.obs, self._device), env_ids)
                transition.finals[env] = final._replace(obs=obs)
            self._states.restart(env_ids)
        return transition

    def dummy_pass(self) -> None:
        self._agent.act(self._first_obs, _FIRST_ENV, {}, True)

    def observe(self, env_ids: np.ndarray) -> Tree:
        return self._states.attached(to_tensors(self._stepper.obs, env_ids, self._device), env_ids)


class ChunkDriver:
    """One whole episode of each env. No observation is padded, and no env waits for a step."""

    def __init__(
        self,
        envs: ChunkedEnv,
        act: ActInChunks,
        device: torch.device,
        seeds: list[int],
        options: ResetOptions,
    ) -> None:
        envs.start(seeds, options)
        self._envs, self._act, self._device = envs, act, device
        self._requests = list(filter(None, map(envs.request, range(len(seeds)))))
        self._first_request: Request = self._requests[0]
        self._chunks: list[Chunk] = []
        self._count = self._playing = len(seeds)
        self._wanted = len(self._requests)

    @property
    def is_done(self) -> bool:
        return not self._playing

    @property
    def wants_actions(self) -> bool:
        return self._wanted > 0

    def act(self, recorder: Recorder, cache: dict[str, Any], deterministic: bool) -> None:
        self._chunks, self._requests = self._act(self._requests, cache, deterministic), []
        self._wanted -= len(self._chunks)
        for chunk in self._chunks:
            recorder.store.add_chunk(chunk)  # type: ignore[attr-defined]
            numbers = (
                torch.from_numpy(x) for x in (chunk.log_probs, chunk.values) if x is not None
            )
            choice = torch.from_numpy(chunk.actions).to(self._device), *numbers
            recorder.add_actions(np.full(len(chunk.actions), chunk.request.env), choice, time=0)

    def exchange(self) -> Transition | None:
        for chunk in self._chunks:
            self._envs.send(chunk.request.env, chunk.actions.tolist())
        self._chunks = []
        if not (outcomes := self._envs.recv(may_wait=not self._wanted)):
            return None
        told, mid_turn = np.zeros((2, self._count), bool)
        rewards, discounts, finals = np.zeros(self._count), np.ones(self._count), {}
        for env, reward, terminated, info in outcomes:
            told[env], rewards[env], discounts[env] = True, reward, info.get("step_discount", 1)
            if terminated:
                finals[env] = Final(None, info, terminated)
            else:
                self._requests.append(cast(Request, self._envs.request(env)))
        self._playing -= len(finals)
        self._wanted += len(outcomes) - len(finals)
        return Transition(told, rewards, discounts, mid_turn, finals)

    def dummy_pass(self) -> None:
        self._act([self._first_request], {}, True)

    def observe(self, env_ids: np.ndarray) -> Tree:
        raise AssertionError("An episode in chunks terminates, so nothing is bootstrapped.")
