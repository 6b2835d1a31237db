"""Another agent as the reference, in place of the policy that training started from."""

import copy
import hashlib
from typing import Any

import numpy as np
import torch
from gymnasium.vector import VectorEnv
from torch import Tensor, nn

from ppo_gym.algorithm import passes
from ppo_gym.algorithm.agent import (
    Agent,
    AgentHooks,
    check_agent,
    device_of,
    module_of,
    observation_device,
    place,
)
from ppo_gym.config.fields import Values
from ppo_gym.config.ppo import PPOConfig
from ppo_gym.errors import InputError, excerpt
from ppo_gym.rollout.buffer import RolloutBuffer
from ppo_gym.rollout.observed import Observed
from ppo_gym.rollout.recurrent import States
from ppo_gym.spaces import map_leaves
from ppo_gym.tensors import take, trained_tensors


class Teacher:
    """It scores the pupil's actions, and is never trained. A run keeps only its fingerprint."""

    def __init__(self, given: Any, pupil: Agent, envs: VectorEnv) -> None:
        """`given` is an agent, or a `Policy`."""
        teacher: Any = given if isinstance(given, nn.Module) else getattr(given, "agent", None)
        if teacher is None:
            raise InputError(
                f"reference= takes an agent or a policy, not {excerpt(given)}. For a run, pass "
                "ppo_gym.load(run_dir)."
            )
        check_agent(teacher, needs_critic=False)
        if set(teacher.parameters()) & set(filter(lambda x: x.requires_grad, pupil.parameters())):
            raise InputError("The reference shares weights that are trained. Pass a copy of it.")
        self._hooks, of_pupil = AgentHooks.of(teacher), AgentHooks.of(pupil)
        if self._hooks.vocabulary and of_pupil.vocabulary:
            check_same_vocabulary("The reference", self._hooks.vocabulary(), of_pupil.vocabulary())
        try:
            if self._hooks.check_spaces:
                self._hooks.check_spaces(envs.single_observation_space, envs.single_action_space)
        except InputError as error:
            raise InputError(f"The reference has other spaces than the env. {error}") from None
        self.agent, self._pupil = teacher, pupil
        place(teacher, device_of(pupil), shard=False)
        self._states = self._new_states(envs.num_envs)
        same_store = type(self._hooks.store()) is type(of_pupil.store())
        self._reads_the_pupil_s = same_store and self._hooks.initial_state is None

    def log_probs(self, buffer: RolloutBuffer, config: PPOConfig) -> Tensor:
        """log pi_teacher of every action taken, `[steps, envs]`."""
        own = buffer if self._reads_the_pupil_s else self._as_it_sees(buffer)
        with self._hooks.kernel_settings():
            return passes.log_probs(self.agent, own, config)

    def describe(self) -> Values:
        digest = hashlib.sha256()
        for tensor in trained_tensors(module_of(self.agent)).values():
            digest.update(tensor.detach().cpu().float().contiguous().numpy().data)
        frozen = self._hooks.describe().get("base_fingerprint")
        return {"teacher_fingerprint": f"{digest.hexdigest()[:16]} {frozen or ''}".strip()}

    def state_dict(self) -> Values:
        return {"states": self._states.state_dict()}

    def load_state_dict(self, state: Values) -> None:
        self._states.load_state_dict(state["states"])

    def drop_episodes(self) -> None:
        self._states.restart(np.arange(len(self._states.is_first)))

    def _new_states(self, count: int) -> States:
        return States(self._hooks.initial_state, count, observation_device(self.agent))

    @torch.no_grad()
    def _as_it_sees(self, buffer: RolloutBuffer) -> RolloutBuffer:
        """The same steps in a store of its own, and with the states of its own memory."""
        states = self._states if buffer.num_steps else self._new_states(buffer.num_envs)
        observations, device = Observed(buffer, self._pupil).observations, states.device
        store, cache = self._hooks.store(), dict[str, object]()
        for t, acted in enumerate(buffer.acted):
            if len(env_ids := acted.nonzero()[0]):
                rows = t * buffer.num_envs + env_ids
                obs = map_leaves(
                    lambda x, at=rows: take(x.flatten(0, 1), at).to(device), observations
                )
                obs = states.attached(obs, env_ids)
                if self._hooks.initial_state is not None:
                    self.agent.act(obs, env_ids, cache, True)
                states.advance(obs, env_ids)
                store.add(obs, env_ids)
            states.restart(buffer.ends[t].numpy().nonzero()[0])
        own = copy.copy(buffer)
        own.store, own.rows = store, buffer.valid.numpy()[buffer.acted].nonzero()[0]
        if (labels := store.sequence_ids()) is not None:
            own.sequence_ids = labels[own.rows]
        return own


def check_same_vocabulary(teacher: str, theirs: dict[str, int], ours: dict[str, int]) -> None:
    if theirs != ours:
        raise InputError(
            f"{teacher} has another vocabulary than the model that is trained, so the same ids "
            "would be other words to it. Name a teacher with the same tokenizer."
        )
