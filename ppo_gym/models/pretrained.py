"""Loads from the Hugging Face hub or a folder, with errors that say what to do. Runs no code."""

import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoTokenizer, GenerationConfig
from transformers.utils import logging

from ppo_gym.errors import InputError, brief

_NO_BAR = {"disable": True}


def load_config(name: str | os.PathLike, role: str) -> Any:
    """The small file that says what a model is: read it before any large download."""
    with _loading(name, role):
        return AutoConfig.from_pretrained(name, trust_remote_code=False)


def load_tokenizer(name: str | os.PathLike, role: str) -> Any:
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
    auto_class: Any, name: str | os.PathLike, role: str, new_head: dict[str, Any] | None = None
) -> Any:
    """In fp32, whatever the checkpoint holds, and with no weight left random but in a `new_head`,
    which is given as changes to the config."""
    options = {"ignore_mismatched_sizes": True, **new_head} if new_head else {}
    with _loading(name, role):
        model, report = auto_class.from_pretrained(
            name, dtype=torch.float32, trust_remote_code=False, output_loading_info=True, **options
        )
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


def generation_end_tokens(name: str) -> list[int]:
    """The end tokens in the generation config of a model, if it has one."""
    try:
        with quiet_transformers():
            ends = GenerationConfig.from_pretrained(name).eos_token_id
    except (OSError, ValueError):
        return []
    return [] if ends is None else [ends] if isinstance(ends, int) else list(ends)


def context_beside(tokenizer: Any) -> int:
    """The most tokens that the tokenizer's model reads, as far as its files tell."""
    context = None
    if tokenizer.name_or_path:
        with suppress(InputError):
            config = load_config(tokenizer.name_or_path, "model").get_text_config()
            context = getattr(config, "max_position_embeddings", None)
    return context or tokenizer.model_max_length


def fingerprint(name: str | os.PathLike) -> int | None:
    """Of samples from all over a folder's weight files, to tell if they change. None on the hub."""
    crc = None
    for path in sorted(x for kind in ("safetensors", "bin") for x in Path(name).glob(f"*.{kind}")):
        size = path.stat().st_size
        with path.open("rb") as file:
            for place in range(0, size, max(1024, size // 1024)):
                file.seek(place)
                crc = zlib.crc32(file.read(1024), crc or 0)
    return crc


def portable_name(name: str | os.PathLike) -> str:
    """A folder as an absolute path, so that it is found from anywhere; a hub name as it is."""
    return os.path.abspath(name) if name and os.path.exists(name) else str(name)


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
