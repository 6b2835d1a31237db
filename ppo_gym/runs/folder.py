"""The run folder: JSON and safetensors, so that opening one runs no code. See docs/runs.md."""

import itertools
import json
import re
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from ppo_gym.algorithm.agent import Agent, trained_tensors
from ppo_gym.errors import InputError, brief
from ppo_gym.runs.paths import RUN_FILES, check_free, user_path

FORMAT_VERSION = 1
_SECTIONS = ("ppo", "env", "agent")


class RunFolder:
    def __init__(self, path: Path, config: dict[str, Any]) -> None:
        self.path = path
        self.config = config

    @classmethod
    def create(cls, run_dir: str | Path | None, description: dict[str, Any]) -> "RunFolder":
        """Claim `run_dir`, or a new folder under `runs/`, and write its `config.json`."""
        try:
            path = _new_path(description) if run_dir is None else user_path(run_dir)
            check_free(path)
            path.mkdir(parents=True, exist_ok=True)
            config = {"format_version": FORMAT_VERSION, **description}
            config["ppo"]["run_dir"] = str(path)
            text = json.dumps(config, indent=2)
            with (path / "config.json").open("x") as file:  # "x": one of two racing runs fails
                file.write(text + "\n")
        except OSError as error:
            raise InputError(
                f"Cannot write a run to {run_dir or 'runs'} ({brief(error)}). Choose another "
                "folder with --run-dir."
            ) from error
        return cls(path, config)

    @classmethod
    def open(cls, run_dir: str | Path) -> "RunFolder":
        path = user_path(run_dir)
        try:
            config = json.loads((path / "config.json").read_bytes())
        except (OSError, ValueError, RecursionError) as error:
            raise InputError(
                f"{path} is not a run: its config.json cannot be read ({brief(error)}). Name the "
                "folder that training printed."
            ) from error
        version = config.get("format_version") if isinstance(config, dict) else None
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise InputError(
                f"{path} has format version {version}, and this ppo-gym reads up to "
                f"{FORMAT_VERSION}. Upgrade ppo-gym."
            )
        if version != 1 or not all(isinstance(config.get(name), dict) for name in _SECTIONS):
            raise InputError(
                f"{path / 'config.json'} is damaged or was not written by ppo-gym. Name the "
                "folder that training printed."
            )
        return cls(path, config)

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Around code that builds things from `config`: a missing or odd entry is bad input."""
        try:
            yield
        except (KeyError, TypeError) as error:
            raise InputError(
                f"{self.path / 'config.json'} is damaged ({brief(error)}). Restore it, or train "
                "again."
            ) from error

    def discard(self) -> None:
        """Remove what this run wrote, and the folder if nothing else is in it."""
        for pattern in RUN_FILES:
            for path in self.path.glob(pattern):
                shutil.rmtree(path) if path.is_dir() else path.unlink()
        if not any(self.path.iterdir()) and not self.path.samefile(Path.cwd()):
            self.path.rmdir()

    def save_reference(self, tensors: dict[str, Tensor]) -> None:
        _save(tensors, self.path / "reference.safetensors")

    def load_reference(self, tensors: dict[str, Tensor]) -> None:
        _load(tensors, self.path / "reference.safetensors")

    def save_checkpoint(self, agent: Agent, state: dict[str, Any]) -> None:
        """Write under a temporary name and rename, so that a checkpoint is whole or absent."""
        final = self.path / "checkpoints" / f"{state['iteration']:08d}"
        partial = final.with_suffix(".partial")
        partial.mkdir(parents=True, exist_ok=True)
        _save(trained_tensors(agent), partial / "agent.safetensors")
        state = {"format_version": FORMAT_VERSION, **state}
        (partial / "state.json").write_text(json.dumps(state, indent=2) + "\n")
        partial.rename(final)

    def checkpoints(self) -> list[Path]:
        """Oldest first."""
        return sorted(path for path in self.path.glob("checkpoints/*") if path.name.isdigit())

    def latest_checkpoint(self) -> Path:
        if not self.checkpoints():
            raise InputError(
                f"{self.path} has no checkpoint: its training is still going, or was killed. Wait "
                "for it, or train again."
            )
        return self.checkpoints()[-1]

    def load_weights(self, agent: Agent) -> None:
        _load(trained_tensors(agent), self.latest_checkpoint() / "agent.safetensors")


def _new_path(description: dict[str, Any]) -> Path:
    name = re.sub(r"[^\w.-]+", "_", (description["env"]["id"] or "run").split("/")[-1])
    stem = f"{name}-seed{description['ppo']['seed']}-{time.strftime('%Y%m%d-%H%M%S')}"
    Path("runs").mkdir(exist_ok=True)
    for attempt in itertools.count(1):
        path = Path("runs", stem if attempt == 1 else f"{stem}-{attempt}")
        try:
            path.mkdir()
        except FileExistsError:
            continue
        break
    return path


def _save(tensors: dict[str, Tensor], path: Path) -> None:
    try:
        save_file({name: tensor.detach().contiguous() for name, tensor in tensors.items()}, path)
    except SafetensorError as error:
        raise InputError(f"Cannot write {path} ({brief(error)}). Is the disk full?") from error


@torch.no_grad()
def _load(tensors: dict[str, Tensor], path: Path) -> None:
    """Fill `tensors` from the file, or change none of them."""
    try:
        saved = load_file(path)
    except (OSError, SafetensorError) as error:
        raise InputError(
            f"{path} is missing or damaged ({brief(error)}). Restore it, or train again."
        ) from error
    for name in sorted(tensors.keys() | saved.keys()):
        if name not in saved or name not in tensors or saved[name].shape != tensors[name].shape:
            raise InputError(
                f'{path} does not fit this agent: they differ at "{name}". Build the agent as it '
                "was built for training."
            )
    for name, tensor in tensors.items():
        tensor.copy_(saved[name])
