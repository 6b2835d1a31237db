"""The three stages: each checks its input, trains, and writes a plain transformers folder."""

import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedTokenizerBase

from ppo_gym.algorithm.agent import AgentHooks
from ppo_gym.config.fields import keywords_of
from ppo_gym.config.stages import (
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
from ppo_gym.models.hub import commit_of, pinned, portable_name, repository
from ppo_gym.models.pretrained import fingerprint
from ppo_gym.runs.folder import RunFolder
from ppo_gym.runs.paths import STAGE_RUN, check_empty
from ppo_gym.runs.record import Record
from ppo_gym.supervised.examples import read_examples
from ppo_gym.supervised.objectives import DPO, SFT, Objective, RewardModel
from ppo_gym.supervised.publishing import check_own_folder, publish
from ppo_gym.supervised.trainer import Report, SupervisedTrainer
from ppo_gym.tensors import trained_tensors
from ppo_gym.training.callbacks import Callback, RunnerCallback, checked_callbacks
from ppo_gym.training.description import new_record
from ppo_gym.training.runner import Runner
from ppo_gym.writing import user_path

Location = str | os.PathLike

_CHECKPOINTS = 4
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


@keywords_of(SFTSettings)
def sft(model: Location, data: DataSource, out: Location, **options: Any) -> Result:
    """Fine-tune a causal model on prompts and completions, messages or text.

    `data` is a file, a list of rows or a dataset, and the model is written to the folder `out`.
    `options` are any of `SFTSettings`, `preview`, and `resume`, `allow_changes` and `callbacks`,
    which work as in `PPO.train`.
    """
    return run_stage(SFTSettings, out, model=model, data=data, **options)


@keywords_of(RewardModelSettings)
def reward_model(model: Location, data: DataSource, out: Location, **options: Any) -> Result:
    """Train a model to score `chosen` above `rejected`. The arguments are as in `sft`."""
    return run_stage(RewardModelSettings, out, model=model, data=data, **options)


@keywords_of(DPOSettings)
def dpo(model: Location, data: DataSource, out: Location, **options: Any) -> Result:
    """Train a causal model to prefer `chosen` to `rejected`. The arguments are as in `sft`."""
    return run_stage(DPOSettings, out, model=model, data=data, **options)


def run_stage(
    kind: type[StageSettings],
    out: Location,
    *,
    resume: bool = False,
    allow_changes: bool = False,
    callbacks: Sequence[Callback[Report]] = (),
    preview: bool = False,
    **options: object,
) -> Result:
    started, out = time.perf_counter(), user_path(out)
    settings, callbacks = kind.of(options), checked_callbacks(callbacks)
    model = pinned(portable_name(settings.model), settings.revision)
    if preview:
        print(read_examples(model, settings).preview())
        return Result(out, {})
    ranks.join(device := choose_device(settings.device))
    stored = ranks.on_rank_zero(partial(_check_out, out, resume))
    if stored:  # a script cannot know these, and the run keeps them
        kept = {
            k: x for k, x in stored.spec.given().items() if not stored.spec.declared()[k].is_flag
        }
        settings = replace(settings, **kind.among(kept))
    examples = read_examples(model, settings)

    with explaining_memory(_MEMORY_ADVICE):
        new_objective = partial(_objective, model, examples.tokenizer)
        objective = new_objective(settings)
        objective.place(device, settings.shard)
        rate = settings.learning_rate or _usual_rate(model, settings)
        trainer = SupervisedTrainer(objective, settings, rate, examples.training, examples.held_out)
    facts = {
        "model_fingerprint": fingerprint(model),
        **objective.describe_weights(),
        "data_fingerprint": examples.fingerprint(stored),
    }
    record = new_record(_as_stored(settings, model), {"stage": facts})
    folder = RunFolder.claim(out / STAGE_RUN, record, resume, allow_changes)
    with Runner(folder, trainer, trainer.optimizer, settings) as runner:
        with explaining_memory(_MEMORY_ADVICE), AgentHooks.of(objective.model).kernel_settings():
            evaluator = _Evaluator(trainer, runner, settings.eval_every)
            runner.start([evaluator])
            if trainer.progress < 1:
                runner.run(callbacks, _status, _CHECKPOINTS)
            objective.finish(examples.training)
            metrics = evaluator.evaluate()
        export = objective.export
        if trainer.is_sharded:
            weights = full_tensors(trained_tensors(objective.model))
            export = partial(
                _export_whole, partial(new_objective, replace(settings, shard=False)), weights
            )
        ranks.on_rank_zero(partial(publish, export, out, trainer.iteration))
    runner.say(
        f"Trained on {len(examples.training):,} rows for {trainer.iteration} steps in "
        f"{time.perf_counter() - started:.0f} s. The model is in {out}"
    )
    if trainer.progress < 1:
        runner.say("A callback stopped it.")
    if metrics:
        shown = ", ".join(f"{name.replace('_', ' ')} {x:.3f}" for name, x in metrics.items())
        runner.say(f"On {len(examples.held_out):,} held-out rows: {shown}")
    return Result(out, metrics, stopped_early=trainer.progress < 1)


class _Evaluator(RunnerCallback):
    def __init__(self, trainer: SupervisedTrainer, runner: Runner, every: int | None) -> None:
        self._trainer, self._runner, self._every = trainer, runner, every

    def on_marked(self, report: Report) -> None:
        """The last evaluation is of the finished model, and is not made here."""
        is_due = self._every and report.iteration % self._every == 0 and report.progress < 1
        if is_due and (metrics := self.evaluate()):
            report.metrics.update(_tagged(metrics))
            self._runner.mark(eval_score=-metrics["loss"])

    def evaluate(self) -> dict[str, float]:
        if metrics := self._trainer.evaluate():
            self._runner.log(_tagged(metrics), self._trainer.rows)
        return metrics


def _status(report: Report) -> str:
    return f"{report.steps:,} rows, loss {report.metrics['train/loss']:.3f}"


def _tagged(held_out: dict[str, float]) -> dict[str, float]:
    return {f"eval/{name}": value for name, value in held_out.items()}


def _check_out(out: Path, resume: bool) -> Record | None:
    """Gives the record of a stage that is to be resumed."""
    if resume and (out / STAGE_RUN / "config.json").exists():
        check_own_folder(run := RunFolder.open(out), out)
        return run.record if isinstance(run.record.spec, StageSettings) else None
    if not (resume and out.is_dir() and os.listdir(out) == [STAGE_RUN]):
        check_empty(out)
    return None


def _objective(
    model: str, tokenizer: PreTrainedTokenizerBase, settings: StageSettings
) -> Objective:
    if isinstance(settings, RewardModelSettings):
        return RewardModel(model, tokenizer, settings)
    if isinstance(settings, DPOSettings):
        return DPO(model, settings)
    assert isinstance(settings, SFTSettings)
    return SFT(model, settings)


def _as_stored(settings: StageSettings, model: str) -> StageSettings:
    return replace(
        settings,
        model=repository(model),
        revision=commit_of(model) or settings.revision,
        data=_recorded(settings.data),
        eval_data=_recorded(settings.eval_data),
    )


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
