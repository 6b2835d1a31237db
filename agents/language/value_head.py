"""The critic of a language agent: a head on the policy's trunk, or on a trunk of its own."""

from torch import Tensor, nn
from torch.nn.functional import linear
from transformers import (
    AutoModelForSequenceClassification,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from ppo_gym.config.agents import LanguageSettings
from ppo_gym.errors import InputError
from ppo_gym.models import causal_lm, frozen, lora, quantization
from ppo_gym.models.pretrained import load_config, load_model, load_tokenizer

# Adam moves a weight by about the learning rate. At a language model's, the bias would need
# thousands of steps to reach the mean return, and the other weights would be spent on that.
_BIAS_GAIN = 50


class Critic(nn.Module):
    """A value head. It reads its own `trunk` or, if that is None, the policy's."""

    def __init__(self, head: nn.Linear, trunk: PreTrainedModel | None, is_new: bool) -> None:
        super().__init__()
        self.head = head
        self.trunk = trunk
        self._is_new = is_new  # a reward model's head was trained on the raw features

    def forward(self, hidden: Tensor) -> Tensor:
        if not self._is_new:
            return self.head(hidden).squeeze(-1)
        # Trunks differ in scale, and a few of GPT-2's features are a thousand times the rest.
        # Scaling by the median and applying tanh lets one learning rate suit them all.
        typical = hidden.detach().abs().median(-1, keepdim=True).values
        features = (hidden / (2 * typical + 1e-6)).tanh()
        return linear(features, self.head.weight, _BIAS_GAIN * self.head.bias).squeeze(-1)


def new_critic(
    trunk: PreTrainedModel, width: int, settings: LanguageSettings, seed: int
) -> Critic | None:
    if settings.critic == "none":
        return None
    if settings.critic_model is not None:
        return _from_reward_model(settings, seed)
    # At zero, the head adds no noise to the first advantages and sends none into the trunk.
    head = nn.utils.skip_init(nn.Linear, width, 1, device=next(trunk.parameters()).device)
    nn.init.zeros_(head.weight)
    nn.init.zeros_(head.bias)
    if settings.critic == "separate":
        return Critic(head, causal_lm.copy_trainable(trunk), is_new=True)
    return Critic(head, None, is_new=True)


def check_critic_model(name: str, tokenizer: PreTrainedTokenizerBase) -> None:
    """Refuses an unfit model from its config and tokenizer, before any weights load."""
    config = load_config(name, "critic model")
    quantization.check_trainable(config, name, is_policy=False)
    critic_tokenizer = load_tokenizer(name, "critic model")
    if config.num_labels != 1 or critic_tokenizer.get_vocab() != tokenizer.get_vocab():
        raise _unfit(name)


def _from_reward_model(settings: LanguageSettings, seed: int) -> Critic:
    name = str(settings.critic_model)
    model = load_model(AutoModelForSequenceClassification, name, "critic model")
    head = dict(model.named_children()).get("score")  # its name in decoder-only classifiers
    if not isinstance(head, nn.Linear):
        raise _unfit(name)
    trunk = causal_lm.trunk_of(model)
    if settings.lora_rank:
        adapted = lora.with_new_adapter(
            trunk, settings.lora_rank, settings.lora_alpha, settings.lora_targets, seed
        )
        trunk = lora.unwrap(adapted)
    if settings.train_blocks != "all":
        causal_lm.freeze_below_top(trunk, settings.train_blocks)
    frozen.store(trunk, settings.frozen_dtype)
    return Critic(head, trunk, is_new=False)


def _unfit(name: str) -> InputError:
    return InputError(
        f'"{name}" cannot start the critic, which reads the policy\'s tokens from left to right. '
        "Name a reward model with one output that was trained from the policy's own family, or "
        "leave out critic_model (--critic-model)."
    )
