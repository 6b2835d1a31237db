"""The gradient of PPO's loss for two plain MLPs, by the chain rule in NumPy.

Autograd's bookkeeping takes several times as long as the arithmetic of networks this small.
"""

import math

import numpy as np
import torch
from torch import Tensor, nn

from ppo_gym.agents.control.distributions import Categorical, Gaussian
from ppo_gym.agents.control.features import Features
from ppo_gym.algorithm.losses import PolicyBatch
from ppo_gym.config.ppo import PPOConfig
from ppo_gym.spaces import Tree

_HALF_LOG_2_PI = 0.5 * math.log(2 * math.pi)


class _Layers:
    """Views of an MLP's weights, and of where their gradients go."""

    def __init__(self, mlp: nn.Sequential, gradients: dict[Tensor, Tensor], is_tanh: bool) -> None:
        linear = [layer for layer in mlp if isinstance(layer, nn.Linear)]
        self._weights = [(x.weight.detach().numpy(), x.bias.detach().numpy()) for x in linear]
        self._gradients = [(gradients[x.weight].numpy(), gradients[x.bias].numpy()) for x in linear]
        self._is_tanh = is_tanh

    def forward(self, x: np.ndarray) -> np.ndarray:
        self._inputs: list[np.ndarray] = []
        for weight, bias in self._weights:
            if self._inputs:
                x = np.tanh(x, out=x) if self._is_tanh else np.maximum(x, 0, out=x)
            self._inputs.append(x)
            x = x.dot(weight.T)
            x += bias
        return x

    def backward(self, gradient: np.ndarray) -> None:
        ones = np.ones(len(gradient), np.float32)  # a product sums rows quicker than `sum` does
        for layer in reversed(range(len(self._weights))):
            x, (of_weight, of_bias) = self._inputs[layer], self._gradients[layer]
            gradient.T.dot(x, out=of_weight)
            ones.dot(gradient, out=of_bias)
            if layer:
                gradient = gradient.dot(self._weights[layer][0])
                if self._is_tanh:
                    gradient *= np.subtract(1, np.square(x, out=x), out=x)
                else:
                    gradient *= x > 0


class MLPGradient:
    """A `ClosedForm`. Each `d_x` is the derivative of the mean loss by x."""

    def __init__(
        self,
        features: Features,
        networks: tuple[nn.Sequential, nn.Sequential],
        distribution: Categorical | Gaussian,
        gradients: dict[Tensor, Tensor],
        is_tanh: bool,
    ) -> None:
        self._features, self._distribution, self._gradients = features, distribution, gradients
        self._actor, self._critic = (_Layers(mlp, gradients, is_tanh) for mlp in networks)

    @np.errstate(all="ignore")  # a gradient that is not finite is skipped, as autograd's is
    def __call__(
        self, obs: Tree, actions: Tensor, batch: PolicyBatch, config: PPOConfig
    ) -> dict[str, Tensor]:
        x = self._features(obs).vector.numpy()
        score = self._gaussian if isinstance(self._distribution, Gaussian) else self._categorical
        terms = score(self._actor.forward(x), actions.numpy(), batch, config.ent_coef / len(x))
        terms["value_loss"] = self._value(self._critic.forward(x)[:, 0], batch, config)
        return {name: torch.from_numpy(term) for name, term in terms.items()}

    def _categorical(
        self, logits: np.ndarray, actions: np.ndarray, batch: PolicyBatch, bonus: float
    ) -> dict[str, np.ndarray]:
        assert isinstance(self._distribution, Categorical)
        log_probs = logits.T.copy()  # [choices, steps], because NumPy reduces rows quickest
        log_probs -= log_probs.max(0)
        log_probs -= np.log(np.exp(log_probs).sum(0))
        probs, taken = (
            np.exp(log_probs),
            (actions - self._distribution.start, np.arange(len(logits))),
        )
        entropy = -(probs * log_probs).sum(0)
        terms, d_log_prob = _clipped(log_probs[taken], batch)
        d_logits = probs * (bonus * (log_probs + entropy) - d_log_prob)
        d_logits[taken] += d_log_prob
        self._actor.backward(d_logits.T)
        return terms | {"entropy": entropy}

    def _gaussian(
        self, means: np.ndarray, actions: np.ndarray, batch: PolicyBatch, bonus: float
    ) -> dict[str, np.ndarray]:
        assert isinstance(self._distribution, Gaussian)
        gaussian, weight = self._distribution, self._distribution.log_std
        log_std = weight.detach().numpy()
        precision, offset = np.exp(-log_std), float(log_std.sum()) + len(log_std) * _HALF_LOG_2_PI
        actions, offset = actions.reshape(means.shape), offset + gaussian.log_volume
        if gaussian.is_scaled:
            actions = (actions - gaussian.center.numpy()) / gaussian.scale.numpy()
        noise = (actions - means) * precision
        squares = noise * noise
        terms, d_log_prob = _clipped(-0.5 * squares.sum(1) - offset, batch)
        self._gradients[weight].numpy()[:] = d_log_prob.dot(squares - 1) - bonus * len(means)
        self._actor.backward(noise * precision * d_log_prob[:, None])
        return terms | {"entropy": np.full(len(means), offset + len(log_std) / 2, np.float32)}

    def _value(self, value: np.ndarray, batch: PolicyBatch, config: PPOConfig) -> np.ndarray:
        assert batch.returns is not None
        error = slope = value - batch.returns.numpy()
        if config.clip_vloss and batch.old_value is not None:
            change = value - batch.old_value.numpy()
            cut = change - change.clip(-config.clip_coef, config.clip_coef)
            is_clipped = np.abs(error - cut) > np.abs(error)
            error, slope = np.where(is_clipped, error - cut, error), error * ~is_clipped
        self._critic.backward(slope[:, None] * (config.vf_coef / len(value)))
        return 0.5 * error * error


def _clipped(log_prob: np.ndarray, batch: PolicyBatch) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """The clipped loss, and its derivative by `log_prob`: -r A, or 0 where the clip holds."""
    log_ratio, advantage = log_prob - batch.old_log_prob.numpy(), batch.advantage.numpy()
    ratio, highest = np.exp(log_ratio), 1 + (batch.clip_coef_high or batch.clip_coef)
    free = ratio * advantage
    held = np.minimum(np.maximum(ratio, 1 - batch.clip_coef), highest) * advantage
    terms = {"log_ratio": log_ratio, "policy_loss": -np.minimum(free, held)}
    return terms, free * (free <= held) * (-1 / len(ratio))
