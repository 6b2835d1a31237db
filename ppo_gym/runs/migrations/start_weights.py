"""The first weights of a run of the first two releases, which kept no copy of them."""

from functools import partial
from pathlib import Path

from ppo_gym.algorithm.agent import Agent, module_of
from ppo_gym.algorithm.reference import Reference
from ppo_gym.errors import InputError
from ppo_gym.runs import storage
from ppo_gym.runs.checkpoints import STATE, WEIGHTS, Checkpoint
from ppo_gym.runs.folder import RunFolder
from ppo_gym.runs.parent import load_weights, open_parent
from ppo_gym.runs.paths import REFERENCE
from ppo_gym.tensors import trained_tensors


def load_start(folder: RunFolder, agent: Agent) -> None:
    """`agent` is as it was built. That is its start, unless it has a parent or a reference."""
    if recorded := folder.record.parent:
        parent, which = open_parent(
            Path(recorded["run_dir"], "checkpoints", str(recorded["iteration"]))
        )
        state = parent.checkpoints.read(which, Checkpoint.state, STATE)
        is_younger = state["checksums"]["start"] is not None  # than the run said to start from it
        if is_younger or state["steps"] != recorded["steps"]:
            raise InputError(
                f"{parent.path} is no longer the run that {folder.path} started from. Put the "
                "original back, or choose another checkpoint than start."
            )
        parent.checkpoints.read(which, partial(load_weights, agent, None), WEIGHTS, STATE)
    elif folder.path.joinpath(REFERENCE).exists():  # whatever its base is by now
        tensors = trained_tensors(module_of(agent))
        storage.read_tensors(
            {name: tensors[name] for name in Reference(agent).tensors}, folder.path / REFERENCE
        )
