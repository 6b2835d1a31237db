"""The policy that plays: the agent itself or, where it may be behind, a copy or a server."""

import copy
from typing import cast

import torch

from ppo_gym.algorithm.agent import Agent, AgentHooks, module_of
from ppo_gym.errors import InputError, brief, name_and_flag
from ppo_gym.tensors import trained_tensors


class Actor:
    def __init__(self, agent: Agent, max_staleness: int) -> None:
        hooks = AgentHooks.of(agent)
        self._learner, self._remote, self._most = agent, hooks.remote_actor, max_staleness
        self.version: int | None = None  # the iterations that its weights were trained for
        self.agent = agent
        if hooks.remote_actor is not None:
            hooks.remote_actor.check()
            self.agent = cast(Agent, hooks.remote_actor)
        elif max_staleness:
            self.agent = _copy_of(agent)

    @property
    def is_apart(self) -> bool:
        """Whether its log-probs may differ from the trained agent's."""
        return self.agent is not self._learner

    def keep_up(self, iteration: int, trained_in: int) -> None:
        """Before a rollout that will be learned from in iteration `trained_in`."""
        if self.is_apart and (begin_rollout := AgentHooks.of(self._learner).begin_rollout):
            begin_rollout()
        if self.version is None or trained_in - self.version > self._most:
            self._take_weights(iteration)

    def up_to_date(self, iteration: int) -> Agent:
        """To evaluate with."""
        if self._remote is None:
            return self._learner
        if self.version != iteration:
            self._take_weights(iteration)
        return self.agent

    def release(self) -> None:
        self.version = None
        if self._remote is not None:
            self._remote.release()

    @torch.no_grad()
    def _take_weights(self, iteration: int) -> None:
        self.version = None
        if self._remote is not None:
            self._remote.send_weights()
        elif self.is_apart:
            own = trained_tensors(module_of(self.agent))
            for name, tensor in trained_tensors(module_of(self._learner)).items():
                own[name].copy_(tensor)
        self.version = iteration


def _copy_of(agent: Agent) -> Agent:
    """It shares the frozen weights."""
    setting = name_and_flag("max_staleness")
    if AgentHooks.of(agent).is_sharded:
        raise InputError(
            f"A sharded agent cannot sample while it is updated. Add {name_and_flag('sampler')}, "
            f"or leave out {setting}."
        )
    frozen = {id(weight): weight for weight in agent.parameters() if not weight.requires_grad}
    try:
        return copy.deepcopy(agent, frozen)
    except (TypeError, RuntimeError) as error:
        raise InputError(
            f"{setting} needs a copy of the agent, and this one cannot be copied ({brief(error)}). "
            "Give it a __deepcopy__."
        ) from error
