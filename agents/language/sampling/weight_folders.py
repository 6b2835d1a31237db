"""Writes a policy's weights where a server can read them, and leaves none behind."""

import copy
import os
import tempfile
import weakref
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig

from ppo_gym import writing
from ppo_gym.agents.language.sampling.vllm_client import Weights
from ppo_gym.distributed import ranks, streaming
from ppo_gym.distributed.sharding import full_tensors
from ppo_gym.errors import InputError, brief, name_and_flag
from ppo_gym.models import lora
from ppo_gym.models.pretrained import quiet_transformers


class WeightFolders:
    """Rank 0 writes them, and every rank calls `write`."""

    def __init__(self, parent: str | Path | None) -> None:
        self._parent = os.path.abspath(os.path.expanduser(parent or "."))
        self._remove_all: Callable[[], object] = lambda: None
        self._root: Path | None = None
        self._versions = 0
        if not (os.path.isdir(self._parent) and os.access(self._parent, os.W_OK)):
            raise self._error("it is no folder that can be written to")

    def write(self, model: Any, is_sharded: bool) -> Weights:
        folder = ranks.on_rank_zero(self._new_folder)
        is_adapter = bool(lora.rank_of(model))
        try:
            if is_adapter:
                trained = {name: x for name, x in model.named_parameters() if x.requires_grad}
                ranks.on_rank_zero(partial(_write_adapter, model, full_tensors(trained), folder))
            elif is_sharded:
                write = partial(_write_shards, model, folder)
                streaming.to_rank_zero(write, dict(model.named_parameters()))
            else:
                ranks.on_rank_zero(partial(_write_whole, model, folder))
        except OSError as error:
            raise self._error(brief(error)) from error
        name = f"{folder.parent.name.lstrip('.')}-{folder.name}"  # a new one also keys the cache
        return Weights(str(folder), name if is_adapter else None)

    def remove(self, weights: Weights) -> None:
        if ranks.rank() == 0:
            writing.remove(Path(weights.folder))

    def close(self) -> None:
        self._remove_all()
        self._root = None

    def _new_folder(self) -> Path:
        if self._root is None:
            self._root = Path(tempfile.mkdtemp(prefix=".ppo-gym-", dir=self._parent))
            self._remove_all = weakref.finalize(self, writing.remove, self._root)
        self._versions += 1
        (folder := self._root / str(self._versions)).mkdir()
        return folder

    def _error(self, cause: str) -> InputError:
        return InputError(
            f"Cannot put weights for the sampler in {self._parent} ({cause}). Name another place "
            f"with {name_and_flag('sampler_folder')}."
        )


def _write_adapter(model: Any, trained: dict[str, torch.Tensor], folder: Path) -> None:
    model.save_pretrained(folder, state_dict=trained, save_embedding_layers=False)


def _write_whole(model: Any, folder: Path) -> None:
    model = copy.copy(model)
    model.generation_config = GenerationConfig()  # some that load are refused when they are saved
    with quiet_transformers():
        model.save_pretrained(folder)


def _write_shards(model: Any, folder: Path, weights: streaming.Stream) -> None:
    model.config.save_pretrained(folder)
    weights.save(folder / "model.safetensors")
