"""What each stage trains, and its loss. The loop knows them only as an `Objective`."""

import math
from collections.abc import Mapping
from itertools import groupby
from pathlib import Path
from typing import Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import logsigmoid
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForSequenceClassification, PreTrainedTokenizerBase

from ppo_gym.agents import LanguageAgent
from ppo_gym.agents.language.tokens import TokenBatch
from ppo_gym.algorithm.agent import place
from ppo_gym.algorithm.minibatches import fill
from ppo_gym.algorithm.reference import Reference
from ppo_gym.config.agents import LanguageSettings
from ppo_gym.config.fields import Values
from ppo_gym.config.stages import DPOSettings, PolicySettings, RewardModelSettings, StageSettings
from ppo_gym.data.chat.tokens import Tokens
from ppo_gym.distributed import sharding
from ppo_gym.distributed.devices import seeded
from ppo_gym.models import causal_lm, lora, rope
from ppo_gym.models.onednn import use_onednn
from ppo_gym.models.pretrained import in_dtype, load_model, save_model, usual_end_tokens
from ppo_gym.supervised.encoding import Example

_CENTRING_PAIRS = 256


class Objective(Protocol):
    @property
    def model(self) -> nn.Module:
        """What is trained and checkpointed."""

    def place(self, device: torch.device, shard: bool) -> None:
        """Before training: with the same weights on every rank, or split over them."""

    def count(self, examples: list[Example]) -> int:
        """How many terms the loss has: tokens, or pairs."""

    def terms(self, examples: list[Example]) -> dict[str, Tensor]:
        """`loss` and any metrics, each with one number per term."""

    def finish(self, examples: list[Example]) -> None:
        """Once training is over, given the training rows."""

    def describe_weights(self) -> Mapping[str, object]:
        """Checksums of any that it began with from outside its model's own folder."""

    def export(self, folder: Path) -> None: ...


class SFT:
    """-log pi(token), at each token of a completion."""

    def __init__(self, model: str, settings: PolicySettings) -> None:
        # The revision is in the model's name.
        own: Values = LanguageSettings.among(vars(settings)) | {"model": model, "revision": None}
        self.model = LanguageAgent(critic="none", shard=settings.shard, **own)
        self._device, self._chat_template = torch.device("cpu"), settings.chat_template

    def place(self, device: torch.device, shard: bool) -> None:
        self._device = device
        place(self.model, device, shard)

    def count(self, examples: list[Example]) -> int:
        return sum(int(tokens.learned.sum()) for tokens in _sequences(examples))

    def terms(self, examples: list[Example]) -> dict[str, Tensor]:
        return {"loss": -self.model.log_prob(*self._steps(_sequences(examples)))}

    def finish(self, examples: list[Example]) -> None:
        pass

    def describe_weights(self) -> Mapping[str, object]:
        return self.model.describe_weights()

    def export(self, folder: Path) -> None:
        ends = usual_end_tokens(self.model.tokenizer, self._chat_template)
        model = self.model.model
        if self.model.settings.lora_rank:
            model = lora.merged(model)
        save_model(in_dtype(model, "fp32"), self.model.tokenizer, folder, ends)

    def _steps(self, sequences: list[Tokens]) -> tuple[TokenBatch, Tensor]:
        """Each learned token as an action, taken at the position before it."""
        ids = _padded([tokens.ids for tokens in sequences], 0).to(self._device)
        learned = _padded([tokens.learned for tokens in sequences], 0)[:, 1:].to(self._device)
        sequence, position = learned.nonzero(as_tuple=True)
        inputs = tuple(np.array(tokens.ids[:-1], np.int64) for tokens in sequences)
        return TokenBatch(ids[:, :-1], sequence, position, inputs), ids[:, 1:][learned]


class DPO(SFT):
    """Prefers `chosen` to `rejected`, by their log-ratios to the starting model."""

    def __init__(self, model: str, settings: DPOSettings) -> None:
        super().__init__(model, settings)
        self._beta = settings.beta

    def place(self, device: torch.device, shard: bool) -> None:
        super().place(device, shard)
        self._reference = Reference(self.model)

    def count(self, examples: list[Example]) -> int:
        return len(examples)

    def terms(self, examples: list[Example]) -> dict[str, Tensor]:
        batch, actions = self._steps(_sequences(examples))
        with self._reference.swapped_in():
            reference = self.model.log_prob(batch, actions)
        per_token = self.model.log_prob(batch, actions) - reference
        counts = torch.tensor([len(x) for example in examples for x in example.completions])
        completion = torch.arange(len(counts)).repeat_interleave(counts).to(self._device)
        sums = per_token.new_zeros(len(counts)).index_add(0, completion[batch.sequence], per_token)
        chosen, rejected = sums.view(-1, 2).T
        metrics = _pair_metrics(self._beta * chosen, self._beta * rejected)
        return {"loss": dpo_loss(chosen, rejected, self._beta), **metrics}


class RewardModel:
    """A classifier with one output, trained to score `chosen` above `rejected`."""

    def __init__(
        self, model: str, tokenizer: PreTrainedTokenizerBase, settings: RewardModelSettings
    ) -> None:
        with seeded(settings.seed, torch.device("cpu")):
            self.model = load_model(
                AutoModelForSequenceClassification, model, "model", new_head={"num_labels": 1}
            )
        self._tokenizer, self._settings, self._device = tokenizer, settings, torch.device("cpu")
        self._head = [x for x in self.model.modules() if isinstance(x, nn.Linear)][-1]
        self.model.config.problem_type = "regression"
        if tokenizer.pad_token is None:
            tokenizer.pad_token = tokenizer.eos_token or tokenizer.convert_ids_to_tokens(0)
        self.model.config.get_text_config().pad_token_id = tokenizer.pad_token_id
        if settings.train_blocks != "all":
            causal_lm.freeze_below_top(causal_lm.trunk_of(self.model), settings.train_blocks)
        if settings.fast_paths:
            use_onednn(self.model)

    def place(self, device: torch.device, shard: bool) -> None:
        def blocks() -> list[nn.Module]:
            return list(causal_lm.blocks_of(causal_lm.trunk_of(self.model)))

        self._device = device
        sharding.place(self.model, device, blocks if shard else None, ["forward"])

    def count(self, examples: list[Example]) -> int:
        return len(examples)

    def terms(self, examples: list[Example]) -> dict[str, Tensor]:
        chosen, rejected = self._outputs(examples).view(-1, 2).T
        centring = self._settings.center_coef * (chosen + rejected).square()
        loss = bradley_terry_loss(chosen, rejected) + centring
        return {"loss": loss, **_pair_metrics(chosen, rejected)}

    @torch.no_grad()
    def finish(self, examples: list[Example]) -> None:
        """Shift the scores so that their mean on the training rows is 0."""
        sample = examples[:: math.ceil(len(examples) / _CENTRING_PAIRS)]
        head = self._head

        def mean_output() -> Tensor:
            parts = micro_batches(sample, self._settings)
            return torch.cat([self._outputs(part) for part in parts]).mean(0)

        if head.bias is not None:
            mean = mean_output()
            sharding.local_shard(head.bias).sub_(mean)
            return
        # A decoder's head has no bias. The mean score is its weights times the mean features, so
        # move the weights the shortest way to where that is 0.
        with head.register_forward_hook(lambda _, inputs, __: inputs[0]):
            features = mean_output()
        weight = sharding.local_shard(head.weight)
        weight.sub_((weight @ features)[:, None] * features / features.square().sum())

    def describe_weights(self) -> Mapping[str, object]:
        return {}

    def export(self, folder: Path) -> None:
        save_model(self.model, self._tokenizer, folder)

    def _outputs(self, examples: list[Example]) -> Tensor:
        sequences = _sequences(examples)
        ids = _padded([tokens.ids for tokens in sequences], self._tokenizer.pad_token_id)
        mask = _padded([tokens.learned for tokens in sequences], 0).long()
        in_bf16 = self._settings.precision == "bf16"
        with torch.autocast(self._device.type, torch.bfloat16, enabled=in_bf16):
            return rope.classify(self.model, ids.to(self._device), mask.to(self._device)).float()


def micro_batches(examples: list[Example], settings: StageSettings) -> list[list[Example]]:
    lengths = [sum(len(x.ids) for x in example.sequences) for example in examples]
    numbers = fill(lengths, settings.micro_batch_size, settings.micro_batch_tokens)
    parts = groupby(zip(numbers, examples, strict=True), key=lambda pair: pair[0])
    return [[example for _, example in part] for _, part in parts]


def _sequences(examples: list[Example]) -> list[Tokens]:
    return [tokens for example in examples for tokens in example.sequences]


def _pair_metrics(chosen: Tensor, rejected: Tensor) -> dict[str, Tensor]:
    accuracy = ((chosen - rejected).sign() + 1) / 2  # a tie counts half
    return {"accuracy": accuracy, "chosen_score": chosen, "rejected_score": rejected}


def _padded(rows: list[np.ndarray], value: int) -> Tensor:
    return pad_sequence([torch.from_numpy(row) for row in rows], True, value)


def bradley_terry_loss(chosen: Tensor, rejected: Tensor) -> Tensor:
    """-log sigmoid(r_chosen - r_rejected)."""
    return -logsigmoid(chosen - rejected)


def dpo_loss(chosen_log_ratio: Tensor, rejected_log_ratio: Tensor, beta: float = 0.1) -> Tensor:
    """The Bradley-Terry loss of the reward beta log (pi(y|x) / pi_ref(y|x)), as in Rafailov et al.
    (2023). Each log-ratio is summed over its completion."""
    return bradley_terry_loss(beta * chosen_log_ratio, beta * rejected_log_ratio)
