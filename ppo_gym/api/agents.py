"""Builds the agent of a spec: one of ours, or the user's own."""

from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from gymnasium import Space

from ppo_gym import agents
from ppo_gym.algorithm.agent import Agent, AgentHooks, check_agent
from ppo_gym.api import own, stored
from ppo_gym.config.agents import LanguageSettings, MLPSettings, usual_seed
from ppo_gym.config.fields import Values
from ppo_gym.config.spec import RunSpec
from ppo_gym.distributed.devices import seeded
from ppo_gym.envs.user_code import name_of
from ppo_gym.errors import InputError
from ppo_gym.runs.folder import RunFolder


def build_agent(
    spec: RunSpec,
    observation_space: Space,
    action_space: Space,
    run: RunFolder | None = None,
    to_train: bool = False,
) -> Agent:
    """As it is before training. Unless it is `to_train`, it is whole and needs no server."""
    settings, shard = spec.agent, to_train and spec.ppo.shard
    if isinstance(settings, LanguageSettings) and not to_train:
        settings = replace(settings, sampler=())
    agent: Any
    if spec.own.agent is not None:
        agent = _own_agent(replace(spec, agent=settings), observation_space, action_space, shard)
    elif isinstance(settings, MLPSettings):
        return agents.MLPAgent(observation_space, action_space, **settings.given())
    else:
        assert settings is not None
        agent = agents.LanguageAgent(shard=shard, **settings.given())
    if check_spaces := AgentHooks.of(agent).check_spaces:
        check_spaces(observation_space, action_space)
    if run is not None and hasattr(agent, "describe_weights"):
        stored.check_same_base(run, agent.describe_weights())
    return agent


def _own_agent(spec: RunSpec, observation_space: Space, action_space: Space, shard: bool) -> Agent:
    make = own.found("agent", spec.own.agent)
    if own.is_built(make):
        return own.apart({"agent": make})["agent"] if isinstance(spec.own.agent, str) else make
    args: tuple[object, ...] = observation_space, action_space
    kwargs: Values = {}
    if (kind := own.built_in_settings(make)) is not None:
        if not isinstance(spec.agent, kind):
            raise InputError(
                f"{name_of(make)} is an agent for the other kind of task. Name another."
            )
        # These may change from one build to the next. The spec has fixed the rest.
        values, declared = spec.agent.given(), kind.declared()
        names = [x for x in values if declared[x].resume == "incidental" or x == "revision"]
        kwargs = {x: values[x] for x in names if values[x] != declared[x].default}
        if isinstance(spec.agent, LanguageSettings):
            args, kwargs = (spec.agent.model,), kwargs | ({"shard": True} if shard else {})
        kwargs = {name: x for name, x in kwargs.items() if own.accepts(make, name)}
    with seeded(spec.ppo.seed, torch.device("cpu")), ExitStack() as stack:
        stack.callback(usual_seed.reset, usual_seed.set(spec.ppo.seed))
        agent = own.call("agent", make, *args, **kwargs | (spec.own.agent_kwargs or {}))
    check_agent(agent, needs_critic=False, warns=False)
    return agent
