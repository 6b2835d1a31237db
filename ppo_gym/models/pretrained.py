"""Loads from the Hugging Face hub or a folder, with errors that say what to do. Runs no code."""

import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.utils import logging

from ppo_gym import writing
from ppo_gym.errors import InputError, brief

if TYPE_CHECKING:
    from peft import PeftModel

_NO_BAR = {"disable": True}


def load_config(name: str | os.PathLike, role: str) -> PreTrainedConfig:
    """The small file that says what a model is: read it before any large download."""
    with _loading(name, role):
        return AutoConfig.from_pretrained(name, trust_remote_code=False)


def text_config_value(config: PreTrainedConfig, name: str) -> Any:
    """An entry that only some architectures have, or None."""
    return getattr(config.get_text_config(), name, None)


def load_tokenizer(name: str | os.PathLike, role: str) -> PreTrainedTokenizerBase:
    with _loading(name, role):
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    # Given a folder without tokenizer files, transformers builds an empty one in silence.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise InputError(
            f'The {role} "{name}" has no tokenizer files. Save them there with '
            "tokenizer.save_pretrained()."
        )
    return tokenizer


def load_model(
    auto_class: type[AutoModelForCausalLM | AutoModelForSequenceClassification],
    name: str | os.PathLike,
    role: str,
    new_head: dict[str, object] | None = None,
) -> PreTrainedModel:
    """In fp32, whatever the checkpoint holds. A checkpoint that lacks a weight is refused.

    `new_head` holds changes to the config. With it, the head may start from random weights.
    """
    options: dict[str, Any] = {}
    if new_head:
        options = {"ignore_mismatched_sizes": True, **new_head}
    with _loading(name, role):
        loaded = auto_class.from_pretrained(
            name, dtype=torch.float32, trust_remote_code=False, output_loading_info=True, **options
        )
    model, report = cast(tuple[PreTrainedModel, dict[str, list[str]]], loaded)
    missing = sorted(report["missing_keys"])
    if new_head:
        trunk = f"{model.base_model_prefix}."
        missing = [key for key in missing if key.startswith(trunk) and ".pooler." not in key]
    if missing:
        raise InputError(
            f'"{name}" cannot be the {role}: it has no weights for '
            f"{missing[0]}, which would be random. Name a model that was "
            "trained for this job."
        )
    return model.eval()


def save_model(
    model: "PreTrainedModel | PeftModel", tokenizer: PreTrainedTokenizerBase, folder: Path
) -> None:
    with quiet_transformers(), writing.scratch_folder(folder) as partial:
        model.save_pretrained(os.fspath(partial))
        tokenizer.save_pretrained(partial)
        for file in sorted(partial.rglob("*")):  # a folder comes before what is in it
            final = folder / file.relative_to(partial)
            if file.is_dir():
                final.mkdir(exist_ok=True)
            else:
                writing.move(file, final)


def generation_end_tokens(name: str) -> list[int]:
    """The end tokens in the generation config of a model, if it has one."""
    try:
        with quiet_transformers():
            ends = GenerationConfig.from_pretrained(name).eos_token_id
    except (OSError, ValueError):
        return []
    if ends is None:
        return []
    if isinstance(ends, int):
        return [ends]
    return list(ends)


def context_beside(tokenizer: PreTrainedTokenizerBase) -> int:
    """The most tokens that the tokenizer's model reads, as far as its files tell."""
    context = None
    if tokenizer.name_or_path:
        with suppress(InputError):
            config = load_config(tokenizer.name_or_path, "model")
            context = text_config_value(config, "max_position_embeddings")
    return context or tokenizer.model_max_length


def fingerprint(name: str | os.PathLike) -> int | None:
    """A checksum of samples of a folder's weight files, to tell if they change. None on the hub."""
    crc = None
    for path in sorted([*Path(name).glob("*.safetensors"), *Path(name).glob("*.bin")]):
        size = path.stat().st_size
        with path.open("rb") as file:
            for offset in range(0, size, max(1024, size // 1024)):
                file.seek(offset)
                crc = zlib.crc32(file.read(1024), crc or 0)
    return crc


def portable_name(name: str | os.PathLike) -> str:
    """A folder as an absolute path, so that it is found from anywhere; a hub name as it is."""
    if name and os.path.exists(name):
        return os.path.abspath(name)
    return str(name)


@contextmanager
def quiet_transformers() -> Iterator[None]:
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    # Only the bars for loading and saving: the hub's download bars are worth seeing.
    hook = logging.set_tqdm_hook(lambda make, args, kwargs: make(*args, **kwargs | _NO_BAR))
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        logging.set_tqdm_hook(hook)


@contextmanager
def _loading(name: str | os.PathLike, role: str) -> Iterator[None]:
    try:
        with quiet_transformers():
            yield
    except Exception as error:  # the hub, safetensors and each model raise their own kinds
        if Path(name, "checkpoints").is_dir():
            advice = "If that is a run, make a model of it first: ppo-gym export RUN_DIR OUT_DIR"
        elif Path(name).is_dir():
            advice = "The folder must hold what save_pretrained() writes."
        else:
            advice = "Name a folder, or a model on huggingface.co that you can reach."
        raise InputError(f'Cannot load the {role} "{name}" ({brief(error)}). {advice}') from error
