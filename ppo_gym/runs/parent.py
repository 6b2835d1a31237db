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
from ppo_gym.config.fields import Values
from ppo_gym.errors import InputError, excerpt, name_and_flag
from ppo_gym.rollout.actions import MASK, parts_of
from ppo_gym.rollout.trees import Tree, key_paths, map_leaves
from ppo_gym.runs import storage
from ppo_gym.runs.checkpoints import STATE, WEIGHTS, Checkpoint
from ppo_gym.runs.folder import RunFolder
from ppo_gym.runs.recorded import has_same_base
from ppo_gym.runs.spaces import space_from_json, space_to_json
from ppo_gym.tensors import trained_tensors
from ppo_gym.writing import user_path

_Reorder = Callable[[dict[str, torch.Tensor]], dict[str, torch.Tensor]]
# With another value of one of these, the same weights would be another policy.
_SHAPE_THE_POLICY = (
    *("hidden_sizes", "activation", "norm_obs", "recurrent", "memory_size", "shared_trunk", "cnn"),
    *("norm_pixels", "grids", "scale_actions", "train_blocks", "lora_rank", "lora_alpha"),
)


def open_parent(source: str | Path) -> tuple[RunFolder, str]:
    """The run, and which of its checkpoints. A run's folder stands for its last."""
    path, which = user_path(source), "last"
    if path.parent.name == "checkpoints" and path.name.isdecimal():
        path, which = path.parent.parent, path.name
    folder = RunFolder.open(path)
    if "ppo" not in folder.config:
        raise InputError(f"{source} is no PPO run. To start from its model, name it with --model.")
    folder.checkpoints.choose(which, WEIGHTS, STATE)  # to refuse it before a large model loads
    return folder, which


def check_same_policy(folder: RunFolder, settings: Mapping[str, object]) -> None:
    """`settings` are the new agent's."""
    recorded = folder.config["agent"].get("settings", {})
    for name in _SHAPE_THE_POLICY:
        if name in recorded and name in settings:
            value = settings[name]
            if recorded[name] != (list(value) if isinstance(value, tuple) else value):
                raise InputError(
                    f"{folder.path} was trained with {name_and_flag(name)} = "
                    f"{excerpt(recorded[name])}, and with {excerpt(value)} its weights would be "
                    "another policy. To use them, keep that setting."
                )


def start_from(
    source: str | Path | None, envs: VectorEnv, agent: Agent, scaler: RewardScaler
) -> Values | None:
    """Loads the parent's weights and statistics, and gives what `config.json` records of it."""
    if source is None:
        return None
    folder, which = open_parent(source)
    reorder = _matched_by_key(folder, envs, agent)
    described = AgentHooks.of(agent).describe()
    check_same_policy(folder, described.get("settings", {}))
    if not has_same_base(folder.config["agent"], described):
        raise InputError(
            f"{folder.path} was trained on top of another model. To start from it, name that "
            "model, with the same critic_model if it had one."
        )

    state = folder.checkpoints.read(which, partial(_load, agent, reorder), WEIGHTS, STATE)
    statistics = state["ppo"]["ranks"][0]["reward_scaler"]
    scaler.moments.load_state_dict(
        {name: torch.tensor(statistics[f"moments.{name}"]) for name in scaler.moments.state_dict()}
    )
    run_dir = os.path.abspath(folder.path)
    return {"run_dir": run_dir, "iteration": state["iteration"], "steps": state["steps"]}


def load_start_from_parent(folder: RunFolder, agent: Agent) -> None:
    """For a run of the first two releases, which kept no copy of its first weights."""
    recorded = folder.config["parent"]
    parent, which = open_parent(
        Path(recorded["run_dir"], "checkpoints", str(recorded["iteration"]))
    )
    state = parent.checkpoints.read(which, Checkpoint.state, STATE)
    is_younger = "start_checksum" in state  # than the run that is said to start from it
    if is_younger or state["steps"] != recorded.get("steps"):
        raise InputError(
            f"{parent.path} is no longer the run that {folder.path} started from. Put the original "
            "back, or choose another checkpoint than start."
        )
    parent.checkpoints.read(which, partial(_load, agent, None), WEIGHTS, STATE)


def _load(agent: Agent, reorder: _Reorder | None, checkpoint: Checkpoint) -> Values:
    """Gives the checkpoint's state. Critics need not match: a run with groups has none."""
    tensors, file = trained_tensors(module_of(agent)), checkpoint.path / WEIGHTS
    ours, theirs = _of_critic(tensors), _of_critic(storage.tensor_shapes(file))
    storage.read_tensors(tensors, file, () if ours == theirs else ours | theirs, reorder)
    return checkpoint.state()


def _matched_by_key(folder: RunFolder, envs: VectorEnv, agent: Agent) -> _Reorder | None:
    """Refuses other spaces. For the same ones with their keys in another order, gives what puts
    the parent's weights into the agent's order."""
    recorded = folder.config["env"]
    ours = {"observation": envs.single_observation_space, "action": envs.single_action_space}
    theirs = {kind: space_from_json(recorded[f"{kind}_space"]) for kind in ours}
    if "tokenizer" in recorded["settings"]:  # its tokens say it all, however long an episode is
        del ours["observation"]
    our_parts, their_parts = ([_parts(x[kind], kind) for kind in ours] for x in (ours, theirs))
    for (kind, space), now, then in zip(ours.items(), our_parts, their_parts, strict=True):
        if now != then:
            raise InputError(
                f"{folder.path} was trained on {recorded['id']}, whose {kind} space is "
                f"{excerpt(theirs[kind])}, and this env's is {excerpt(space)}. Start from a run "
                "with the same spaces."
            )
    if list(map(key_paths, our_parts)) == list(map(key_paths, their_parts)):
        return None
    if (reorder := AgentHooks.of(agent).from_key_order) is None:
        raise InputError(
            f"The spaces of {folder.path} have their keys in another order than this env's, so "
            "its weights might read the wrong entries. Give the env's Dict spaces that order."
        )
    return partial(reorder, theirs["observation"], theirs["action"])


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
