"""A reward from a sequence classifier or a regression model, which reads with its own tokenizer."""

import os
import warnings
from collections.abc import Sequence
from functools import cached_property
from weakref import WeakValueDictionary

import torch
from transformers import (
    AutoModelForSequenceClassification,
    PreTrainedModel,
)

from ppo_gym.config.fields import checked
from ppo_gym.data.chat.messages import Conversation, Messages, Prompt
from ppo_gym.data.chat.reward_input import RewardModelInput
from ppo_gym.distributed.devices import choose_device
from ppo_gym.errors import InputError, InputWarning
from ppo_gym.models import rope
from ppo_gym.models.hub import portable_name
from ppo_gym.models.onednn import use_onednn
from ppo_gym.models.pretrained import (
    fingerprint,
    load_config,
    load_model,
    load_tokenizer,
    reward_model_context,
)

_BATCH_TOKENS = 2048

# One copy for all envs, by source, device and `fast_paths`, which changes a model in place.
_loaded: WeakValueDictionary[tuple[str, str, bool], PreTrainedModel] = WeakValueDictionary()


class ClassifierReward:
    """Scores prompt and reply together: the probability of `label`, or a regression's output.

    The label can be left out if one is called "positive", or if there are two without names.
    A model with a chat template reads the episode in that. The weights load at the first call.

    - `model`: a name on huggingface.co, or a folder.
    - `device`: a torch device. None takes the agent's if this is one of an env's rewards, and
      otherwise this process's CUDA device or the CPU.
    - `fast_paths`: use faster layers that compute the same. With False, the model stays as
      transformers loads it.
    """

    def __init__(
        self,
        model: str | os.PathLike,
        label: str | None = None,
        device: str | None = None,
        fast_paths: bool = True,
    ) -> None:
        self.__name__ = os.path.basename(os.path.normpath(model))
        self._source = portable_name(model)
        if device is not None:
            self._device = str(choose_device(device))
        self._has_own_device = device is not None
        self._fast_paths = checked("fast_paths", fast_paths, bool)
        config = load_config(model, "reward model")
        kinds = config.architectures or ["ForSequenceClassification"]
        if not any(kind.endswith("ForSequenceClassification") for kind in kinds):
            raise InputError(
                f'The reward model "{model}" is a {kinds[0]}, so its scores would be random. '
                "Name a sequence classifier."
            )
        self._config = config
        labels = {int(index): name for index, name in (config.id2label or {}).items()}
        self._label = _label_index(str(model), labels, label)
        self._tokenizer = load_tokenizer(model, "reward model")
        self._context = min(self._tokenizer.model_max_length, reward_model_context(config))
        self._input = RewardModelInput(self._tokenizer, self._context)
        self._warned = False
        self.fingerprint = fingerprint(model)

    def __call__(
        self,
        prompts: Sequence[Prompt],
        completions: Sequence[Prompt],
        conversations: Sequence[Messages | Conversation | None] | None = None,
    ) -> list[float]:
        """A score for each reply. Where there is a conversation, that is what the model reads."""
        chats = conversations or [None] * len(prompts)
        wholes = [Conversation(chat) if isinstance(chat, list) else chat for chat in chats]
        sequences = [self._encode(*row) for row in zip(prompts, completions, wholes, strict=True)]
        # Longest first, so that a batch holds similar lengths and little padding.
        order = sorted(range(len(sequences)), key=lambda i: -len(sequences[i]))
        scores = [0.0] * len(sequences)
        while order:
            size = max(1, _BATCH_TOKENS // len(sequences[order[0]]))
            batch, order = order[:size], order[size:]
            for i, score in zip(batch, self._score([sequences[i] for i in batch]), strict=True):
                scores[i] = score
        return scores

    def check(self, conversation: Conversation) -> None:
        """Raises if its template cannot show this, without loading the weights."""
        self._input("", "", conversation)

    def follow(self, device: str) -> None:
        if not self._has_own_device and device != vars(self).get("_device"):
            self._device = device
            vars(self).pop("_model", None)

    def __deepcopy__(self, memo: dict) -> "ClassifierReward":
        return self  # Gymnasium deep-copies an env's arguments whenever its spec is read

    @cached_property
    def _device(self) -> str:
        """With its number, because a worker thread does not know which GPU is this rank's."""
        return str(choose_device("auto" if torch.cuda.is_available() else "cpu"))

    @cached_property
    def _model(self) -> PreTrainedModel:
        key = (self._source, self._device, self._fast_paths)
        model = _loaded.get(key)
        if model is None:
            model = load_model(AutoModelForSequenceClassification, self._source, "reward model")
            if self._fast_paths:
                use_onednn(model.requires_grad_(False))
            _loaded[key] = model.to(self._device)
        return model

    def _encode(self, prompt: Prompt, completion: Prompt, whole: Conversation | None) -> list[int]:
        ids, was_cut = self._input(prompt, completion, whole)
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
    def _score(self, sequences: list[list[int]]) -> list[float]:
        pad = self._config.get_text_config().pad_token_id
        if pad is None:
            # A decoder scores its last token that is not padding, so pad with one that ends none.
            last_tokens = {ids[-1] for ids in sequences}
            pad = min(set(range(len(sequences) + 1)) - last_tokens)
            self._model.config.get_text_config().pad_token_id = pad
        width = max(map(len, sequences))
        padded = [ids + [pad] * (width - len(ids)) for ids in sequences]
        lengths = torch.tensor([len(ids) for ids in sequences])
        mask = torch.arange(width) < lengths[:, None]  # [batch, width]
        inputs = torch.tensor(padded).to(self._device), mask.long().to(self._device)
        logits = rope.classify(self._model, *inputs)  # [batch, labels]
        if self._config.problem_type == "multi_label_classification":
            logits = logits.sigmoid()
        elif logits.shape[1] > 1 and self._config.problem_type != "regression":
            logits = logits.softmax(-1)
        return logits[:, self._label].tolist()


def _label_index(model: str, labels: dict[int, str], wanted: str | None) -> int:
    index_of = {name.casefold(): int(index) for index, name in labels.items()}
    if wanted is None and set(index_of) == {"label_0", "label_1"}:
        return 1
    if wanted is None and len(labels) == 1:
        return 0
    name = (wanted or "positive").casefold()
    if name in index_of:
        return index_of[name]
    problem = f'has no label "{wanted}"' if wanted else "has several labels"
    raise InputError(
        f'The reward model "{model}" {problem} (found: {", ".join(labels.values())}). Name the '
        f"one to reward, as in {model}#{labels[max(labels)]}"
    )
