"""`init_from`: a new run starts from the weights and normalisers of another."""

import os
from collections.abc import Mapping
from pathlib import Path

import torch
from gymnasium.vector import VectorEnv

from ppo_gym.algorithm.agent import Agent, AgentHooks, module_of
from ppo_gym.compute.normalizers import RewardScaler
from ppo_gym.compute.tensors import trained_tensors
from ppo_gym.errors import InputError, excerpt
from ppo_gym.runs import storage
from ppo_gym.runs.checkpoints import STATE, WEIGHTS, Checkpoint
from ppo_gym.runs.folder import RunFolder
from ppo_gym.runs.paths import user_path
from ppo_gym.runs.spaces import space_from_json, space_to_json
from ppo_gym.settings import Values, name_and_flag

# With another value of one of these, the same weights would be another policy.
_SHAPE_THE_POLICY = (
    *("hidden_sizes", "activation", "norm_obs", "recurrent", "memory_size", "shared_trunk", "cnn"),
    *("train_blocks", "lora_rank", "lora_alpha"),
)


def open_parent(source: str | Path) -> tuple[RunFolder, Checkpoint]:
    """A run's folder stands for its last checkpoint."""
    path, which = user_path(source), "last"
    if path.parent.name == "checkpoints" and path.name.isdecimal():
        path, which = path.parent.parent, path.name
    folder = RunFolder.open(path)
    if "ppo" not in folder.config:
        raise InputError(f"{source} is no PPO run. To start from its model, name it with --model.")
    return folder, folder.checkpoints.choose(which, WEIGHTS, STATE)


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
                    "another policy. To start from it, keep that setting."
                )


def start_from(
    source: str | Path | None, envs: VectorEnv, agent: Agent, scaler: RewardScaler
) -> Values | None:
    """Loads the parent's weights and statistics, and gives what `config.json` records of it."""
    if source is None:
        return None
    folder, checkpoint = open_parent(source)
    described = AgentHooks.of(agent).describe()
    check_same_policy(folder, described.get("settings", {}))
    if described.get("frozen_weights") != folder.config["agent"].get("frozen_weights"):
        raise InputError(
            f"{folder.path} was trained on top of another model. To start from it, name that "
            "model, with the same critic_model if it had one."
        )

    # The critics need not match: a run with a group baseline has none.
    tensors, file = trained_tensors(module_of(agent)), checkpoint.path / WEIGHTS
    ours, theirs = _of_critic(tensors), _of_critic(storage.tensor_shapes(file))
    try:
        storage.read_tensors(tensors, file, skip=() if ours == theirs else ours | theirs)
    except InputError:
        _check_same_spaces(folder, envs)
        raise

    state = checkpoint.state()
    statistics = state["ppo"]["ranks"][0]["reward_scaler"]
    scaler.moments.load_state_dict(
        {name: torch.tensor(statistics[f"moments.{name}"]) for name in scaler.moments.state_dict()}
    )
    run_dir = os.path.abspath(folder.path)
    return {"run_dir": run_dir, "iteration": state["iteration"], "steps": state["steps"]}


def _check_same_spaces(folder: RunFolder, envs: VectorEnv) -> None:
    recorded = folder.config["env"]
    ours = {"observation": envs.single_observation_space, "action": envs.single_action_space}
    for kind, space in ours.items():
        if recorded[f"{kind}_space"] != space_to_json(space):
            theirs = space_from_json(recorded[f"{kind}_space"])
            raise InputError(
                f"{folder.path} was trained on {recorded['id']}, whose {kind} space is "
                f"{excerpt(theirs)}, and this env's is {excerpt(space)}. Start from a run with "
                "the same spaces."
            )


def _of_critic(tensors: Mapping[str, object]) -> set[str]:
    return {name for name in tensors if name.startswith("critic.")}
