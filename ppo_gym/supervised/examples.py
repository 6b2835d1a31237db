"""From a stage's data to its examples. Whatever is wrong with a row shows before weights load."""

import warnings
import zlib
from dataclasses import dataclass
from itertools import compress

from transformers import PreTrainedTokenizerBase

from ppo_gym import limits
from ppo_gym.config.stages import PairSettings, PolicySettings, StageSettings
from ppo_gym.data import preview
from ppo_gym.data.layouts import Kind
from ppo_gym.data.options import ReadOptions
from ppo_gym.data.rows import Row, read_rows, split, without_copies
from ppo_gym.data.sources import source_name
from ppo_gym.errors import InputError, InputWarning, name_and_flag
from ppo_gym.models import causal_lm, lora
from ppo_gym.models.pretrained import (
    chat_for,
    context_beside,
    load_config,
    load_tokenizer,
    reward_model_context,
    text_config_value,
)
from ppo_gym.runs.migrations.stage_data import has_same_rows
from ppo_gym.runs.record import Record
from ppo_gym.supervised.encoding import Example, PolicyEncoder, RewardModelEncoder

_PARTS = ("prompt", "completion", "chosen", "rejected")


@dataclass(frozen=True)
class Examples:
    tokenizer: PreTrainedTokenizerBase
    training: list[Example]
    held_out: list[Example]
    rows: list[Row]  # of both
    settings: StageSettings

    def fingerprint(self, stored: Record | None = None) -> int:
        """Of the tokens. It is that of a `stored` run of an earlier release on the same rows."""
        crc = 0
        for tokens in (x for example in self.training + self.held_out for x in example.sequences):
            crc = zlib.crc32(tokens.ids.tobytes() + tokens.learned.tobytes(), crc)
        recorded = stored.built["stage"]["data_fingerprint"] if stored else crc
        if stored and recorded != crc and has_same_rows(stored, self.rows, self.tokenizer):
            return recorded
        return crc

    def preview(self) -> str:
        has_mask = isinstance(self.settings, PolicySettings)
        shown = []
        for row, example in zip(self.rows, self.training[: preview.ROWS], strict=False):
            titles = [""] if len(example.completions) == 1 else [", chosen", ", rejected"]
            for title, sequences in zip(titles, example.completions, strict=True):
                for tokens in sequences:
                    learned = tokens.learned if has_mask else None
                    shown.append(
                        preview.sequence(row.where + title, self.tokenizer, tokens.ids, learned)
                    )
        return preview.page(shown, has_mask)


def read_examples(model: str, settings: StageSettings) -> Examples:
    data, eval_data = settings.data, settings.eval_data
    options = ReadOptions(settings.encoding, settings.data_version)
    tokenizer, encode, limit, as_chat = _encoder(model, settings)
    kind: Kind = "pairs" if isinstance(settings, PairSettings) else "demonstrations"
    named = {part: x for part in _PARTS if (x := getattr(settings, f"{part}_column", None))}
    training, name = read_rows(data, kind, named, as_chat, options), source_name(data, "the data")
    if isinstance(eval_data, float | None):
        training, held_out = split(training, eval_data, name, options)
    else:
        held_out = read_rows(eval_data, kind, named, as_chat, options)
        if options.version > 1:
            training = without_copies(training, held_out, name)

    rows = training + held_out
    if chat := encode.chat:
        for row in {tuple(row.options): row for row in rows}.values():
            chat.check_options(row.options)
    examples = list(map(encode, rows))
    if settings.max_tokens is None:
        rows, examples, count = _without_cut_rows(rows, examples, len(training), limit)
        training = rows[:count]
    if cut := sum(example.was_cut for example in examples):
        _warn(f"{cut:,} of {len(rows):,} rows are over {limit} tokens, and were cut.")
    lost = [row for row, example in zip(rows, examples, strict=True) if example.lost_text]
    if lost and options.version > 1:
        raise InputError(
            f"In {len(lost):,} rows the chat template has no place for a part of a reply, which "
            f"would not be learned. The first: {lost[0].where}. That part may be a second call, "
            "the text beside a call, or reasoning where thinking is off. Take it out, or turn "
            "thinking on, as with --chat-template-kwargs enable_thinking=true."
        )
    if lora.adapter_base(model) is None:
        _check_ids(examples, rows, text_config_value(load_config(model, "model"), "vocab_size"))
    return Examples(tokenizer, examples[: len(training)], examples[len(training) :], rows, settings)


def _without_cut_rows(
    rows: list[Row], examples: list[Example], training: int, limit: int
) -> tuple[list[Row], list[Example], int]:
    """With how many are for training. A document's beginning is good text, but half of a question
    or of an answer teaches the wrong thing."""
    is_kept = [not x.was_cut or _is_document(row) for row, x in zip(rows, examples, strict=True)]
    if count := is_kept.count(False):
        problem = (
            f"{count:,} of {len(rows):,} rows are over the {limit:,} tokens that the model reads"
        )
        way_out = f"To cut them, set {name_and_flag('max_tokens')}."
        if 2 * count > len(rows) or not any(is_kept[:training]):
            raise InputError(f"{problem}. {way_out}")
        _warn(f"{problem}, and are left out. {way_out}")
    return list(compress(rows, is_kept)), list(compress(examples, is_kept)), sum(is_kept[:training])


def _is_document(row: Row) -> bool:
    return not row.prompt and len(row.completions) == 1 and isinstance(row.completions[0], str)


def _encoder(
    model: str, settings: StageSettings
) -> tuple[PreTrainedTokenizerBase, PolicyEncoder | RewardModelEncoder, int, bool]:
    """With the most tokens that it gives, and whether it uses a chat template."""
    if isinstance(settings, PolicySettings):
        causal_lm.check_causal(model, settings.train_blocks)
    else:
        config = load_config(model, "model")
    tokenizer = load_tokenizer(causal_lm.tokenizer_beside(model), "model")
    causal_lm.check_vocabulary(model, tokenizer)
    limit = min(context_beside(tokenizer), limits.EPISODE_TOKENS.most)
    if settings.max_tokens is not None:
        limit = min(limit, settings.max_tokens, tokenizer.model_max_length)
    as_chat = bool(tokenizer.chat_template and getattr(settings, "chat_template", True))
    options = settings.chat_template_kwargs
    if options and not as_chat:
        raise InputError(
            f"{name_and_flag('chat_template_kwargs')} needs a chat template, and none is in use. "
            "Leave it out."
        )
    if isinstance(settings, PolicySettings):
        chat = chat_for(tokenizer, options) if as_chat else None
        return tokenizer, PolicyEncoder(tokenizer, chat, limit), limit, as_chat
    limit = min(limit, reward_model_context(config))
    return tokenizer, RewardModelEncoder(tokenizer, options, limit), limit, as_chat


def _check_ids(examples: list[Example], rows: list[Row], known: int | None) -> None:
    for row, example in zip(rows, examples, strict=True):
        if known and (largest := max(x.ids.max() for x in example.sequences)) >= known:
            raise InputError(
                f"{row.where} has the token {largest}, and the model knows {known:,} tokens. Call "
                "model.resize_token_embeddings(len(tokenizer)) and save it."
            )


def _warn(message: str) -> None:
    warnings.warn(message, InputWarning, stacklevel=1)
