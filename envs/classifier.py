"""A reward from a sequence classifier or a regression model, which reads with its own tokenizer."""

import os
import warnings
from functools import cached_property
from typing import Any
from weakref import WeakValueDictionary

import torch
from transformers import AutoModelForSequenceClassification

from ppo_gym.compute.devices import check_device
from ppo_gym.errors import InputError, InputWarning
from ppo_gym.models.fast_layers import speed_up
from ppo_gym.models.pretrained import (
    fingerprint,
    load_config,
    load_model,
    load_tokenizer,
    portable_name,
)

_BATCH_TOKENS = 2048
_loaded: WeakValueDictionary[tuple[str, str], Any] = WeakValueDictionary()  # one copy for all envs


class ClassifierReward:
    """Scores prompt and reply together: the probability of `label`, or a regression's output.

    The label can be left out if one is called "positive", or if there are two without names.
    A model with a chat template reads the episode in that. The weights load at the first call.
    """

    def __init__(
        self, model: str | os.PathLike, label: str | None = None, device: str | None = None
    ) -> None:
        self.__name__ = os.path.basename(os.path.normpath(model))
        self._source = portable_name(model)
        self._device = device or ("cuda" if torch.cuda.is_available() else "cpu")
        if device is not None:
            check_device(device)
        self._config = config = load_config(model, "reward model")
        kinds = config.architectures or ["ForSequenceClassification"]
        if not any(kind.endswith("ForSequenceClassification") for kind in kinds):
            raise InputError(
                f'The reward model "{model}" is a {kinds[0]}, so its scores would be random. '
                "Name a sequence classifier."
            )
        self._label = _label_index(str(model), config.id2label, label)
        self._tokenizer = load_tokenizer(model, "reward model")
        context = getattr(config.get_text_config(), "max_position_embeddings", None)
        self._context = min(self._tokenizer.model_max_length, context or 2**20)
        self._warned = False
        self.fingerprint = fingerprint(model)

    def __call__(
        self, prompts: list[Any], completions: list[Any], conversations: list[Any] | None = None
    ) -> list[float]:
        chats = conversations or [None] * len(prompts)
        texts = [self._encode(*parts) for parts in zip(prompts, completions, chats, strict=True)]
        order = sorted(range(len(texts)), key=lambda i: -len(texts[i]))
        scores = [0.0] * len(texts)
        while order:
            size = max(1, _BATCH_TOKENS // len(texts[order[0]]))
            batch, order = order[:size], order[size:]
            for i, score in zip(batch, self._score([texts[i] for i in batch]), strict=True):
                scores[i] = score
        return scores

    def __deepcopy__(self, memo: dict) -> "ClassifierReward":
        return self  # Gymnasium deep-copies an env's arguments whenever its spec is read

    @cached_property
    def _model(self) -> Any:
        key = (self._source, self._device)
        model = _loaded.get(key)
        if model is None:
            model = load_model(AutoModelForSequenceClassification, self._source, "reward model")
            speed_up(model.requires_grad_(False))
            _loaded[key] = model.to(self._device)
        return model

    def _encode(self, prompt: Any, completion: Any, chat: Any) -> list[int]:
        ids, was_cut = judged_tokens(self._tokenizer, prompt, completion, chat, self._context)
        if was_cut and not self._warned:
            self._warned = True
            warnings.warn(
                f"The reward model {self.__name__} reads {self._context} tokens. Longer texts "
                "lose their beginning: the prompt first, then the reply.",
                InputWarning,
                stacklevel=1,
            )
        return ids

    @torch.no_grad()
    def _score(self, texts: list[list[int]]) -> list[float]:
        pad = self._config.get_text_config().pad_token_id
        if pad is None:
            # A decoder scores its last token that is not padding, so pad with one that ends none.
            pad = min(set(range(len(texts) + 1)) - {ids[-1] for ids in texts})
            self._model.config.get_text_config().pad_token_id = pad
        width = max(map(len, texts))
        ids = torch.tensor([ids + [pad] * (width - len(ids)) for ids in texts])
        mask = torch.arange(width) < torch.tensor([[len(ids)] for ids in texts])
        inputs = {"input_ids": ids.to(self._device), "attention_mask": mask.long().to(self._device)}
        logits = self._model(**inputs).logits
        if self._config.problem_type == "multi_label_classification":
            logits = logits.sigmoid()
        elif logits.shape[1] > 1 and self._config.problem_type != "regression":
            logits = logits.softmax(-1)
        return logits[:, self._label].tolist()


def judged_tokens(
    tokenizer: Any, prompt: Any, completion: Any, chat: Any, limit: int
) -> tuple[list[int], bool]:
    """What a reward model reads, and whether it was cut to `limit` tokens for that."""
    templated = bool(tokenizer.chat_template)
    if chat is None and not isinstance(prompt, str):
        chat = prompt + completion
    if templated:
        pair = [{"role": "user", "content": prompt}, {"role": "assistant", "content": completion}]
        text = tokenizer.apply_chat_template(chat or pair, tokenize=False)
    elif chat is not None:
        text = "\n\n".join(turn["content"] for turn in chat if turn["role"] != "system")
    else:
        text = prompt + completion
    text = text.encode(errors="replace").decode()
    options = {"add_special_tokens": not templated, "verbose": False}
    ids = tokenizer.encode(text, **options)
    if was_cut := len(ids) > limit:
        tokenizer.truncation_side = "left"  # what is judged is the reply, at the end
        ids = tokenizer.encode(text, truncation=True, max_length=limit, **options)
    return ids or [tokenizer.eos_token_id or 0], was_cut


def _label_index(model: str, labels: dict[int, str], wanted: str | None) -> int:
    index_of = {name.casefold(): int(index) for index, name in labels.items()}
    if wanted is None and set(index_of) == {"label_0", "label_1"}:
        return 1
    if wanted is None and len(labels) == 1:
        return 0
    if (wanted or "positive").casefold() in index_of:
        return index_of[(wanted or "positive").casefold()]
    problem = f'has no label "{wanted}"' if wanted else "has several labels"
    raise InputError(
        f'The reward model "{model}" {problem} (found: {", ".join(labels.values())}). Name the '
        f"one to reward, as in {model}#{labels[max(labels)]}"
    )
