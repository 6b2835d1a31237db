"""Loads from the Hugging Face hub or a folder, with errors that say what to do. Runs no code."""

import copy
import json
import os
import zlib
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeVar, cast

import torch
from safetensors import SafetensorError, safe_open
from torch import nn
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.utils import cached_file, logging

from ppo_gym import writing
from ppo_gym.config.fields import checked
from ppo_gym.data.chat.encoder import Chat
from ppo_gym.data.chat.template import TemplateError
from ppo_gym.errors import InputError, brief
from ppo_gym.models import lora, quantization
from ppo_gym.models.frozen import DTYPES
from ppo_gym.models.hub import repository, revision_of

if TYPE_CHECKING:
    from peft import PeftModel

ModelT = TypeVar("ModelT", bound=nn.Module)

_NO_BAR = {"disable": True}
_LOADING_OPTIONS = ("cache_dir", "token", "proxies", "local_files_only", "is_local")
_LONGEST_CONTEXT = 2**20  # for a model whose config states none


def load_config(name: str | os.PathLike, role: str) -> PreTrainedConfig:
    """Loads only the config, so that a model can be checked before any large download."""
    with _loading(name, role):
        return AutoConfig.from_pretrained(repository(name), **_options(name))


def text_config_value(config: PreTrainedConfig, name: str) -> Any:
    """An entry that only some architectures have, or None."""
    return getattr(config.get_text_config(), name, None)


def load_tokenizer(name: str | os.PathLike, role: str) -> PreTrainedTokenizerBase:
    with _loading(name, role):
        tokenizer = AutoTokenizer.from_pretrained(repository(name), **_options(name))
    tokenizer.name_or_path = str(name)  # with its revision, for the files that are read beside it
    # Given a folder without tokenizer files, transformers builds an empty one in silence.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise InputError(
            f'The {role} "{name}" has no tokenizer files. Save them there with '
            "tokenizer.save_pretrained()."
        )
    return tokenizer


def load_model(
    auto_class: type[
        AutoModelForCausalLM | AutoModelForImageTextToText | AutoModelForSequenceClassification
    ],
    name: str | os.PathLike,
    role: str,
    new_head: dict[str, object] | None = None,
    dtype: str = "fp32",
) -> PreTrainedModel:
    """Loads a model in `dtype`. A checkpoint that lacks a weight is refused.

    `new_head` holds changes to the config. With it, the head may start from random weights.
    """
    config, options = load_config(name, role), _options(name)
    quantization.prepare_loading(config, name)
    if new_head:
        quantization.check_trainable(config, name, is_policy=False)
        config.update(new_head)
        options["ignore_mismatched_sizes"] = True
    with _loading(name, role):
        loaded = auto_class.from_pretrained(
            repository(name),
            config=config,
            dtype=DTYPES.get(dtype, torch.float16),
            output_loading_info=True,
            **options,
        )
    model, report = cast(tuple[PreTrainedModel, dict[str, list[str]]], loaded)
    quantization.check_scales_used(report["unexpected_keys"], name)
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


def stored_dtype(name: str | os.PathLike) -> str:
    """`"bf16"` or `"fp16"` if all floats in its files are that, and else `"fp32"`. A config's own
    word for it may be wrong."""
    find = partial(cached_file, repository(name), revision=revision_of(name))
    try:
        files = ["model.safetensors"]
        if index := find(
            "model.safetensors.index.json", _raise_exceptions_for_missing_entries=False
        ):
            files = sorted(set(json.loads(Path(index).read_bytes())["weight_map"].values()))
        kinds = set()
        for file in files:
            with safe_open(find(file), "pt") as tensors:
                kinds |= {tensors.get_slice(key).get_dtype() for key in tensors.keys()}  # noqa: SIM118
    except (OSError, ValueError, KeyError, SafetensorError):
        return "fp32"  # loading it will say what is wrong
    floats = tuple(kind for kind in kinds if "F" in kind)
    return {("BF16",): "bf16", ("F16",): "fp16"}.get(floats, "fp32")


def save_model(
    model: "PreTrainedModel | PeftModel",
    tokenizer: PreTrainedTokenizerBase,
    folder: Path,
    end_tokens: Collection[int] = (),
    sampling: Mapping[str, object] | None = None,
    max_new_tokens: int | None = None,
) -> None:
    """Writes the model, its tokenizer and a generation config. It overwrites nothing.

    `end_tokens` are added to the EOS ids. `sampling` replaces the model's own sampling settings.
    """
    generation = _generation_config(model, end_tokens, sampling) if model.can_generate() else None
    if generation and max_new_tokens:
        generation.max_new_tokens = max_new_tokens
    if isinstance(model, PreTrainedModel):
        # transformers refuses to save some generation configs that it loads, so write it apart.
        model = copy.copy(model)
        model.generation_config = GenerationConfig()
    with quiet_transformers(), writing.scratch_folder(folder) as scratch:
        model.save_pretrained(os.fspath(scratch))
        writing.remove(scratch / "README.md")  # peft's blank model card, with the base's local path
        tokenizer.save_pretrained(scratch)
        _drop_loading_options(scratch / "tokenizer_config.json")
        if generation is not None:
            generation.to_json_file(scratch / "generation_config.json", use_diff=True)
        names = {"config.json", "adapter_config.json", *os.listdir(scratch)}
        if taken := sorted(name for name in names if os.path.lexists(folder / name)):
            raise InputError(
                f"{folder / taken[0]} exists, and nothing is overwritten. Choose a new folder."
            )
        for file in sorted(scratch.rglob("*")):  # a folder comes before what is in it
            final = folder / file.relative_to(scratch)
            if file.is_dir():
                final.mkdir()
            else:
                writing.move(file, final)


def _drop_loading_options(path: Path) -> None:
    """Removes loading options, such as the hub token, which a tokenizer saves with its config."""
    config = {k: x for k, x in json.loads(path.read_bytes()).items() if k not in _LOADING_OPTIONS}
    path.write_text(json.dumps(config, indent=2, ensure_ascii=False) + "\n", "utf-8")


def _generation_config(
    model: "PreTrainedModel | PeftModel",
    end_tokens: Collection[int],
    sampling: Mapping[str, object] | None,
) -> GenerationConfig:
    generation = copy.deepcopy(model.generation_config)
    if sampling:
        ids = {name: x for name, x in vars(generation).items() if name.endswith("_token_id")}
        generation = GenerationConfig(**ids, **sampling)
    ends = list(dict.fromkeys([*_as_list(generation.eos_token_id), *sorted(end_tokens)]))
    generation.eos_token_id = ends[0] if len(ends) == 1 else ends or None
    generation.max_new_tokens = None  # it would win over the max_length that a caller gives
    generation._from_model_config = False  # or loading would take the config's end again
    return generation


def in_dtype(model: ModelT, dtype: str) -> ModelT:
    """A copy with all its weights in `dtype`, or the model itself if they are."""
    checked("dtype", dtype, Literal["fp32", "bf16", "fp16"])
    wanted = DTYPES.get(dtype, torch.float16)
    if all(weight.dtype == wanted for weight in model.parameters()):
        return model
    rounded = copy.deepcopy(model).to(wanted)
    if not all(weight.isfinite().all() for weight in rounded.parameters()):
        raise InputError("A weight is too large for fp16. Use --dtype bf16.")
    return rounded


def load_generation_config(name: str | os.PathLike) -> GenerationConfig | None:
    """The generation config of a model or an adapter. An adapter falls back to its base's."""
    try:
        with quiet_transformers():
            return GenerationConfig.from_pretrained(
                repository(name), revision=revision_of(name) or "main"
            )
    except (OSError, ValueError):
        base = lora.adapter_base(name)
        return load_generation_config(base) if base and not lora.adapter_base(base) else None


def generation_end_tokens(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """The end tokens in the generation config beside a tokenizer, if there is one."""
    generation = load_generation_config(tokenizer.name_or_path) if tokenizer.name_or_path else None
    return _as_list(generation.eos_token_id) if generation else []


def chat_for(
    tokenizer: PreTrainedTokenizerBase, options: Mapping[str, object] | None = None
) -> Chat:
    return Chat(tokenizer, options, generation_end_tokens(tokenizer))


def usual_end_tokens(tokenizer: PreTrainedTokenizerBase, chat_template: bool = True) -> set[int]:
    """The stop tokens of the tokenizer, the generation config and any usable chat template."""
    if chat_template and tokenizer.chat_template:
        with suppress(TemplateError):
            return chat_for(tokenizer).end_tokens
    return {*generation_end_tokens(tokenizer), *_as_list(tokenizer.eos_token_id)}


def reward_model_context(config: PreTrainedConfig) -> int:
    """The most tokens that a classifier takes. RoBERTa's positions begin above its padding id."""
    context = text_config_value(config, "max_position_embeddings") or _LONGEST_CONTEXT
    with suppress(ValueError), torch.device("meta"), quiet_transformers():
        model = AutoModelForSequenceClassification.from_config(copy.deepcopy(config))
        for name, table in model.named_modules():
            is_table = name.endswith("position_embeddings") and isinstance(table, nn.Embedding)
            if is_table and table.padding_idx is not None:
                return min(context, table.num_embeddings - table.padding_idx - 1)
    return context


def context_beside(tokenizer: PreTrainedTokenizerBase) -> int:
    """The context length of the tokenizer's model, from its config or else the tokenizer."""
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


def checksum(weights: Mapping[str, torch.Tensor], in_fp32: bool = False) -> int:
    """A CRC of every byte of the weights, in the order of their names."""
    crc = 0
    for name in sorted(weights):
        for part in weights[name].data.cpu().contiguous().view(-1).split(2**24):
            part = part.float() if in_fp32 else part
            crc = zlib.crc32(part.view(torch.uint8).numpy().data, crc)
    return crc


def _options(name: str | os.PathLike) -> dict[str, Any]:
    return {"revision": revision_of(name), "trust_remote_code": False}


def _as_list(ends: int | list[int] | None) -> list[int]:
    return [ends] if isinstance(ends, int) else list(ends or ())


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
        elif revision_of(name):
            advice = "Check the revision (--revision), and that you can reach huggingface.co."
        else:
            advice = "Name a folder, or a model on huggingface.co that you can reach."
        raise InputError(f'Cannot load the {role} "{name}" ({brief(error)}). {advice}') from error
