"""`init_from`: a new run starts from the weights and normalisers of another."""

import os
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import torch
from gymnasium import Space, spaces
from gymnasium.vector import VectorEnv

from ppo_gym.algorithm.agent import Agent, AgentHooks, module_of
from ppo_gym.algorithm.normalizers import RewardScaler
from ppo_gym.config.agents import LanguageSettings, MLPSettings
from ppo_gym.config.envs import TextEnvSettings
from ppo_gym.config.fields import Values
from ppo_gym.errors import InputError, excerpt
from ppo_gym.rollout.actions import MASK
from ppo_gym.runs import storage
from ppo_gym.runs.checkpoints import STATE, WEIGHTS, Checkpoint
from ppo_gym.runs.folder import RunFolder
from ppo_gym.runs.migrations import has_same_base
from ppo_gym.runs.record import Parent, check_same_policy, read_parent
from ppo_gym.spaces import Tree, key_paths, map_leaves, parts_of, space_from_json, space_to_json
from ppo_gym.tensors import trained_tensors

_Reorder = Callable[[dict[str, torch.Tensor]], dict[str, torch.Tensor]]


def open_parent(source: str | Path) -> tuple[RunFolder, str]:
    """The run, and which of its checkpoints."""
    path, which, record = read_parent(source)
    folder = RunFolder(path, record)
    folder.checkpoints.choose(which, WEIGHTS, STATE)  # to refuse it before a large model loads
    return folder, which


def start_from(
    source: str | Path | None, envs: VectorEnv, agent: Agent, scaler: RewardScaler
) -> Parent | None:
    """Loads the parent's weights and statistics, and gives what `config.json` records of it."""
    if source is None:
        return None
    folder, which = open_parent(source)
    reorder = _matched_by_key(folder, envs, agent)
    check_same_policy(folder.path, folder.record, settings_of(agent))
    if not has_same_base(folder.record.built["agent"], AgentHooks.of(agent).describe()):
        raise InputError(
            f"{folder.path} was trained on top of another model. To start from it, name that "
            "model, with the same critic_model if it had one."
        )

    state = folder.checkpoints.read(which, partial(load_weights, agent, reorder), WEIGHTS, STATE)
    scaler.load_moments(state["ranks"][0]["reward_scaler"])
    run_dir = os.path.abspath(folder.path)
    return {"run_dir": run_dir, "iteration": state["iteration"], "steps": state["steps"]}


def settings_of(agent: Agent) -> Values:
    """Those of a built-in agent, or of a subclass of one."""
    settings = getattr(agent, "settings", None)
    return settings.given() if isinstance(settings, MLPSettings | LanguageSettings) else {}


def load_weights(agent: Agent, reorder: _Reorder | None, checkpoint: Checkpoint) -> Values:
    """Gives the checkpoint's state. Critics need not match: a run with groups has none."""
    tensors, file = trained_tensors(module_of(agent)), checkpoint.path / WEIGHTS
    ours, theirs = _of_critic(tensors), _of_critic(storage.tensor_shapes(file))
    storage.read_tensors(tensors, file, () if ours == theirs else ours | theirs, reorder)
    return checkpoint.state()


def check_same_spaces(folder: RunFolder, envs: VectorEnv, way_out: str) -> bool:
    """Refuses other spaces than the run's. Gives whether their keys are in the same order too."""
    ours = {"observation": envs.single_observation_space, "action": envs.single_action_space}
    theirs = {x: folder.record.space(x) for x in ("observation", "action")}
    if isinstance(folder.spec.env, TextEnvSettings):  # its tokens say it all, however many
        del ours["observation"]
    our_parts, their_parts = ([_parts(x[kind], kind) for kind in ours] for x in (ours, theirs))
    for (kind, space), now, then in zip(ours.items(), our_parts, their_parts, strict=True):
        if now != then:
            raise InputError(
                f"{folder.path} was trained on {folder.spec.env.env_id or 'another env'}, whose "
                f"{kind} space is {excerpt(theirs[kind])}, and this env's is {excerpt(space)}. "
                f"{way_out} with the same spaces."
            )
    return list(map(key_paths, our_parts)) == list(map(key_paths, their_parts))


def _matched_by_key(folder: RunFolder, envs: VectorEnv, agent: Agent) -> _Reorder | None:
    """Where the keys of the spaces are in another order: what puts the parent's weights into the
    agent's order."""
    if check_same_spaces(folder, envs, "Start from a run"):
        return None
    if (reorder := AgentHooks.of(agent).from_key_order) is None:
        raise InputError(
            f"The spaces of {folder.path} have their keys in another order than this env's, so "
            "its weights might read the wrong entries. Give the env's Dict spaces that order."
        )
    return partial(reorder, folder.record.space("observation"), folder.record.space("action"))


def _parts(space: Space, kind: str) -> Tree:
    """What the weights depend on. A task may grow the bounds of its observations, or gain masks."""

    def described(part: Space) -> object:
        if isinstance(part, spaces.Box) and kind == "observation":
            return f"{part.shape} of {'floats' if part.dtype.kind == 'f' else 'integers'}"
        return str(space_to_json(part))

    parts = parts_of(space_from_json(space_to_json(space)))
    if isinstance(parts, dict) and parts.pop(MASK, None) is not None and len(parts) == 1:
        parts = parts.get("observation", parts)
    return map_leaves(described, parts)


def _of_critic(tensors: Mapping[str, object]) -> set[str]:
    return {name for name in tensors if name.startswith("critic.")}
