"""The three stages: each checks its input, trains, and writes a plain transformers folder."""

import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Unpack

import torch
from transformers import PreTrainedTokenizerBase

from ppo_gym.config.agents import LoraTargets
from ppo_gym.config.stages import (
    SETTINGS,
    DPOSettings,
    PolicySettings,
    RewardModelSettings,
    SFTSettings,
    StageSettings,
)
from ppo_gym.data.locations import portable_source
from ppo_gym.data.sources import DataSource
from ppo_gym.distributed import ranks
from ppo_gym.distributed.devices import choose_device, explaining_memory
from ppo_gym.distributed.sharding import full_tensors
from ppo_gym.models import lora
from ppo_gym.models.hub import commit_of, pinned, repository
from ppo_gym.models.pretrained import (
    fingerprint,
    portable_name,
)
from ppo_gym.runs.folder import RunFolder
from ppo_gym.runs.inputs import is_released_stage_on_its_files
from ppo_gym.runs.paths import STAGE_RUN, check_empty
from ppo_gym.supervised.examples import read_examples
from ppo_gym.supervised.objectives import DPO, SFT, Objective, RewardModel
from ppo_gym.supervised.options import DPOOptions, RewardModelOptions, SFTOptions
from ppo_gym.supervised.publishing import check_own_folder, publish
from ppo_gym.supervised.trainer import Loop, Report
from ppo_gym.tensors import trained_tensors
from ppo_gym.training.callbacks import Callback, checked_callbacks
from ppo_gym.training.description import with_provenance
from ppo_gym.training.runner import open_session
from ppo_gym.writing import user_path

Location = str | os.PathLike

_MEMORY_ADVICE = (
    "Lower --micro-batch-size, --max-tokens or --lora-rank, or train less with --train-blocks."
)


@dataclass(frozen=True)
class Result:
    out: Path
    held_out: dict[str, float]
    """`loss` and, on pairs, `accuracy`, `chosen_score` and `rejected_score`."""
    stopped_early: bool = False
    """A callback ended it before its last epoch was over."""


def sft(model: Location, data: DataSource, out: Location, **options: Unpack[SFTOptions]) -> Result:
    """Fine-tune a causal model on prompts and completions, messages or text.

    `data` is a file, a list of rows or a dataset, and the model is written to the folder `out`.
    `resume`, `allow_changes` and `callbacks` work as in `PPO.train`.
    """
    return run_stage("sft", model, data, out, **options)


def reward_model(
    model: Location, data: DataSource, out: Location, **options: Unpack[RewardModelOptions]
) -> Result:
    """Train a model to score `chosen` above `rejected`. The arguments are as in `sft`."""
    return run_stage("reward-model", model, data, out, **options)


def dpo(model: Location, data: DataSource, out: Location, **options: Unpack[DPOOptions]) -> Result:
    """Train a causal model to prefer `chosen` to `rejected`. The arguments are as in `sft`."""
    return run_stage("dpo", model, data, out, **options)


def run_stage(
    stage: str,
    model: Location,
    data: DataSource,
    out: Location,
    *,
    eval_data: DataSource | float | None = 0.05,
    resume: bool = False,
    allow_changes: bool = False,
    callbacks: Sequence[Callback[Report]] = (),
    preview: bool = False,
    **options: object,
) -> Result:
    started, out = time.perf_counter(), user_path(out)
    settings, callbacks = SETTINGS[stage].of(options), checked_callbacks(callbacks)
    model = pinned(portable_name(model), settings.revision)
    if preview:
        print(read_examples(model, data, eval_data, settings).preview())
        return Result(out, {})
    ranks.join(device := choose_device(settings.device))
    recorded, is_released, targets = ranks.on_rank_zero(partial(_check_out, out, resume))
    examples = read_examples(model, data, eval_data, settings, recorded, is_released)
    training, held_out = examples.training, examples.held_out

    learning_rate = settings.learning_rate or _usual_rate(model, settings)
    with explaining_memory(_MEMORY_ADVICE):
        new_objective = partial(_objective, model, examples.tokenizer, settings, targets)
        objective = new_objective()
        objective.place(device, settings.shard)
        loop = Loop(objective, settings, learning_rate, training, held_out)
    description = {
        "stage": {
            "name": stage,
            "model": repository(model),
            "commit": commit_of(model),
            "model_fingerprint": fingerprint(model),
            **objective.describe_weights(),
            "lora_targets": targets,
        },
        "settings": vars(settings),
        "data": {
            "data": _recorded(data),
            "eval_data": _recorded(eval_data),
            "fingerprint": examples.fingerprint(recorded),
        },
    }
    folder = RunFolder.claim(out / STAGE_RUN, with_provenance(description), resume, allow_changes)
    with open_session(folder, objective.model, loop.optimizer, settings) as session:
        with explaining_memory(_MEMORY_ADVICE):
            metrics = loop.train(session, callbacks)
        export = objective.export
        if loop.is_sharded:
            weights = full_tensors(trained_tensors(objective.model))
            export = partial(_export_whole, new_objective, weights)
        ranks.on_rank_zero(partial(publish, export, out, loop.iteration))
    session.say(
        f"Trained on {len(training):,} rows for {loop.iteration} steps in "
        f"{time.perf_counter() - started:.0f} s. The model is in {out}"
    )
    if loop.progress < 1:
        session.say("A callback stopped it.")
    if metrics:
        shown = ", ".join(f"{name.replace('_', ' ')} {x:.3f}" for name, x in metrics.items())
        session.say(f"On {len(held_out):,} held-out rows: {shown}")
    return Result(out, metrics, stopped_early=loop.progress < 1)


def _check_out(out: Path, resume: bool) -> tuple[int | None, bool, LoraTargets]:
    """Of a run to resume: the fingerprint of its data, whether a release read those files, and
    the layers that it adapts. One that recorded none had peft's own choice."""
    if resume and (out / STAGE_RUN / "config.json").exists():
        check_own_folder(run := RunFolder.open(out), out)
        is_released = is_released_stage_on_its_files(run.config)
        targets = run.config.get("stage", {}).get("lora_targets", "all-linear")
        return run.config.get("data", {}).get("fingerprint"), is_released, targets
    if not (resume and out.is_dir() and os.listdir(out) == [STAGE_RUN]):
        check_empty(out)
    return None, False, "all"


def _objective(
    model: str, tokenizer: PreTrainedTokenizerBase, settings: StageSettings, targets: LoraTargets
) -> Objective:
    if isinstance(settings, RewardModelSettings):
        return RewardModel(model, tokenizer, settings)
    if isinstance(settings, DPOSettings):
        return DPO(model, settings, targets)
    assert isinstance(settings, SFTSettings)
    return SFT(model, settings, targets)


@torch.no_grad()
def _export_whole(
    new_objective: Callable[[], Objective], weights: dict[str, torch.Tensor], folder: Path
) -> None:
    whole = new_objective()
    for name, tensor in trained_tensors(whole.model).items():
        tensor.copy_(weights[name])
    whole.export(folder)


def _usual_rate(model: str, settings: StageSettings) -> float:
    adds_adapter = isinstance(settings, PolicySettings) and settings.lora_rank
    trains_all = settings.train_blocks == "all" and not (adds_adapter or lora.adapter_base(model))
    rate = 1e-5 if isinstance(settings, DPOSettings) else 5e-5
    return rate if trains_all else 6 * rate


def _recorded(source: object) -> str | float | None:
    """A file by its path and a share as it is. None stands for data that a script built."""
    if isinstance(source, str | os.PathLike):
        return portable_source(source)
    return source or 0 if isinstance(source, int | float | None) else None
