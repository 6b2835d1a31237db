"""The three stages: each checks its input, trains, and writes a plain transformers folder."""

import os
import time
import warnings
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Unpack

import torch
from transformers import PreTrainedTokenizerBase

from ppo_gym.compute.devices import choose_device, explaining_memory
from ppo_gym.compute.launch import check_single_process
from ppo_gym.data import layouts as rows_of
from ppo_gym.data.sources import DataSource
from ppo_gym.errors import InputWarning
from ppo_gym.models import causal_lm, lora
from ppo_gym.models.pretrained import (
    context_beside,
    fingerprint,
    load_config,
    load_tokenizer,
    portable_name,
)
from ppo_gym.runs.folder import RunFolder
from ppo_gym.runs.paths import STAGE_RUN, check_empty, user_path
from ppo_gym.supervised.encoding import Example, for_judge, for_policy
from ppo_gym.supervised.loop import Loop, Report
from ppo_gym.supervised.objectives import DPO, SFT, Objective, RewardModel
from ppo_gym.supervised.options import DPOOptions, RewardModelOptions, SFTOptions
from ppo_gym.supervised.publishing import check_own_folder, publish
from ppo_gym.supervised.settings import (
    SETTINGS,
    DPOSettings,
    RewardModelSettings,
    SFTSettings,
    StageSettings,
)
from ppo_gym.training.callbacks import Callback, checked_callbacks
from ppo_gym.training.description import with_provenance
from ppo_gym.training.session import open_session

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
    **options: object,
) -> Result:
    started, model, out = time.perf_counter(), portable_name(model), user_path(out)
    settings, callbacks = SETTINGS[stage].of(options), checked_callbacks(callbacks)
    check_single_process(stage)
    device = choose_device(settings.device)
    if resume and (out / STAGE_RUN / "config.json").exists():
        check_own_folder(RunFolder.open(out), out)
    elif not (resume and out.is_dir() and os.listdir(out) == [STAGE_RUN]):
        check_empty(out)
    tokenizer, (training, held_out) = _encoded(stage, model, data, eval_data, settings)

    learning_rate = settings.learning_rate or _usual_rate(model, settings)
    with explaining_memory(_MEMORY_ADVICE):
        objective = _objective(model, tokenizer, settings, device)
        loop = Loop(objective, settings, learning_rate, training, held_out)
    description = {
        "stage": {"name": stage, "model": model, "model_fingerprint": fingerprint(model)},
        "settings": vars(settings),
        "data": {
            "data": _recorded(data),
            "eval_data": _recorded(eval_data),
            "fingerprint": _fingerprint(training + held_out),
        },
    }
    folder = RunFolder.claim(out / STAGE_RUN, with_provenance(description), resume, allow_changes)
    with open_session(folder, objective.model, loop.optimizer, settings) as session:
        with explaining_memory(_MEMORY_ADVICE):
            metrics = loop.train(session, callbacks)
        publish(objective.export, out, loop.iteration)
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


def data_fingerprint(
    stage: str, model: str, data: str, eval_data: str | float, settings: StageSettings
) -> int:
    """What a run on this data records."""
    _, (training, held_out) = _encoded(stage, model, data, eval_data, settings)
    return _fingerprint(training + held_out)


def _objective(
    model: str, tokenizer: PreTrainedTokenizerBase, settings: StageSettings, device: torch.device
) -> Objective:
    if isinstance(settings, RewardModelSettings):
        return RewardModel(model, tokenizer, settings, device)
    if isinstance(settings, DPOSettings):
        return DPO(model, settings, device)
    assert isinstance(settings, SFTSettings)
    return SFT(model, settings, device)


def _encoded(
    stage: str,
    model: str,
    data: DataSource,
    eval_data: DataSource | float | None,
    settings: StageSettings,
) -> tuple[PreTrainedTokenizerBase, list[list[Example]]]:
    """The tokenizer and the examples. Whatever is wrong with a row shows before weights load."""
    layouts = rows_of.DEMONSTRATIONS if stage == "sft" else rows_of.PREFERENCES
    both = rows_of.split(rows_of.read_rows(data, layouts), eval_data, layouts)
    if isinstance(settings, SFTSettings):
        causal_lm.check_causal(model, settings.train_blocks)
    else:
        load_config(model, "model")
    tokenizer = load_tokenizer(causal_lm.tokenizer_beside(model), "model")
    limit = min(settings.max_tokens, context_beside(tokenizer), tokenizer.model_max_length)

    def encode(row: rows_of.Row) -> Example:
        if isinstance(settings, SFTSettings):
            return for_policy(row, tokenizer, limit, settings.chat_template)
        return for_judge(row, tokenizer, limit)

    examples = [list(map(encode, rows)) for rows in both]
    if cut := sum(any(x.was_cut for x in example) for part in examples for example in part):
        message = f"{cut:,} of {sum(map(len, both)):,} rows are over {limit} tokens, and were cut."
        warnings.warn(message, InputWarning, stacklevel=1)
    return tokenizer, examples


def _usual_rate(model: str, settings: StageSettings) -> float:
    adds_adapter = isinstance(settings, SFTSettings) and settings.lora_rank
    trains_all = settings.train_blocks == "all" and not (adds_adapter or lora.adapter_base(model))
    rate = 1e-5 if isinstance(settings, DPOSettings) else 5e-5
    return rate if trains_all else 6 * rate


def _recorded(source: object) -> str | float | None:
    """A file by its path and a share as it is. None stands for data that a script built."""
    if isinstance(source, str | os.PathLike):
        return os.path.abspath(user_path(source))
    return source or 0 if isinstance(source, int | float | None) else None


def _fingerprint(examples: list[Example]) -> int:
    crc = 0
    for tokens in (tokens for example in examples for tokens in example):
        crc = zlib.crc32(tokens.ids.tobytes() + tokens.learned.tobytes(), crc)
    return crc
