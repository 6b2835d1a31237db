"""The only builder: from a `RunSpec` to its parts, with the cheap checks before the slow loads.

A spec that comes from a stored `run` is built in the same way, and each part is then checked
against what that run recorded of it.
"""

import gc
from contextlib import ExitStack
from dataclasses import replace

import torch
from gymnasium.vector import VectorEnv

from ppo_gym.api import own, stored
from ppo_gym.api.agents import build_agent
from ppo_gym.api.opponents import with_frozen_opponents
from ppo_gym.api.teachers import teacher_for
from ppo_gym.config.agents import LanguageSettings
from ppo_gym.config.envs import TextEnvSettings
from ppo_gym.config.fields import Values
from ppo_gym.config.own import OwnSettings
from ppo_gym.config.spec import RunSpec
from ppo_gym.distributed.devices import choose_device, derive_seed, seeded
from ppo_gym.envs.factory import close_envs, in_task, make_envs, try_a_step
from ppo_gym.errors import InputError, flag
from ppo_gym.models.hub import pinned, portable_name
from ppo_gym.ppo import PPO
from ppo_gym.rollout.env import EnvHooks
from ppo_gym.runs.folder import RunFolder
from ppo_gym.runs.parent import open_parent
from ppo_gym.training.description import is_plain


def build(spec: RunSpec, run: RunFolder | None = None) -> PPO:
    gc.collect()  # an earlier run may still hold its model, or its envs' processes
    choose_device(spec.ppo.device)
    if spec.ppo.init_from is not None:
        open_parent(spec.ppo.init_from)
    with ExitStack() as on_failure:
        envs = build_envs(spec, run)
        on_failure.callback(close_envs, envs)
        eval_envs = held_out_envs(spec, envs) if spec.env.num_eval_envs else None
        if eval_envs is not None:
            on_failure.callback(close_envs, eval_envs)
        spaces = envs.single_observation_space, envs.single_action_space
        load_teacher = teacher_for(spec, envs)
        with seeded(derive_seed(spec.ppo.seed, 1), torch.device("cpu")):
            hooks = own.hooks(spec.own, *spaces)
        agent = build_agent(spec, *spaces, run, to_train=True)
        ppo = PPO(envs, agent, spec.ppo, eval_envs=eval_envs, reference=load_teacher(), **hooks)
        ppo.named = _only_names(spec.own)
        on_failure.pop_all()
    return ppo


def build_envs(spec: RunSpec, run: RunFolder | None = None) -> VectorEnv:
    """It loads no weights of the agent."""
    env = with_frozen_opponents(spec.env, spec.own.trust_code)
    if isinstance(env, TextEnvSettings):
        if (
            run
            and spec.agent
            and not env.tasks
            and list(ends := stored.end_tokens(run)) == run.record.built["env"]["end_tokens"]
        ):
            env = replace(env, end_tokens=ends)  # whatever the model's files say by now
        envs = make_envs(_with_tokenizer(env, spec.agent))
        if run is not None:
            stored.check_same_task(run, envs)
        return envs
    if (env.env_kwargs or env.wrap) and not env.tasks:
        try:
            try_a_step(env)
        except InputError as error:
            if run is not None:
                error.add_note(f"Its arguments are those in {run.path / 'config.json'}.")
            raise
    envs = make_envs(env)
    if run is not None:
        stored.check_same_task(run, envs)
    return envs


def held_out_envs(spec: RunSpec, envs: VectorEnv) -> VectorEnv:
    """Those that the envs offer, as text envs and games do, or else a second set."""
    if held_out := EnvHooks.of(envs).held_out:
        return held_out()
    return make_envs(replace(spec.env, num_envs=spec.env.num_eval_envs))


def _only_names(parts: OwnSettings) -> OwnSettings:
    names: Values = {name: x for name, x in parts.given().items() if isinstance(x, str)}
    if not is_plain(parts.agent_kwargs):  # then no name is enough to make the agent again
        return OwnSettings.of(names | {"agent": None})
    return OwnSettings(**names, agent_kwargs=parts.agent_kwargs)


def _with_tokenizer(env: TextEnvSettings, agent: object) -> TextEnvSettings:
    """A new run's is that of its model. A stored run's follows the commit of its model."""
    if env.tasks:
        if env.tokenizer is not None and agent is None:  # of another model, which is to play them
            return env.changed({"tokenizer": env.tokenizer})
        tasks = {}
        for name, task in env.by_task().items():
            with in_task(name):
                tasks[name] = env.tasks[name] | {
                    "tokenizer": _with_tokenizer(task, agent).tokenizer
                }
        return replace(env, tasks=tasks)
    if not isinstance(agent, LanguageSettings):
        return env
    if env.tokenizer is not None:
        is_of_model = env.tokenizer == agent.model
        return replace(env, tokenizer=pinned(env.tokenizer, agent.revision)) if is_of_model else env
    sources = {"model": agent.model}
    if not env.makes_prompts:
        sources |= {"prompts": env.prompts} | ({"reward": env.reward} if env.needs_reward else {})
    if missing := [flag(name) for name, source in sources.items() if source is None]:
        raise InputError(f"{env.env_id} needs {' and '.join(missing)}. See --help.")

    # A control run never imports transformers.
    from ppo_gym.models.causal_lm import check_causal, tokenizer_beside

    model = pinned(portable_name(agent.model), agent.revision)
    check_causal(model, agent.train_blocks)
    return replace(env, tokenizer=tokenizer_beside(model))
