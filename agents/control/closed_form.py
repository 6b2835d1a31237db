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


class _NumpyMLP:
    """An MLP's forward and backward pass, on NumPy views of its weights and gradients."""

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
        ones = np.ones(len(gradient), np.float32)  # a dot product is faster than `sum`
        for layer in reversed(range(len(self._weights))):
            x = self._inputs[layer]
            d_weight, d_bias = self._gradients[layer]
            gradient.T.dot(x, out=d_weight)
            ones.dot(gradient, out=d_bias)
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
        self._features = features
        self._distribution = distribution
        self._gradients = gradients
        self._actor, self._critic = (_NumpyMLP(mlp, gradients, is_tanh) for mlp in networks)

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
        self, logits: np.ndarray, actions: np.ndarray, batch: PolicyBatch, entropy_weight: float
    ) -> dict[str, np.ndarray]:
        assert isinstance(self._distribution, Categorical)
        log_probs = logits.T.copy()  # [choices, steps], because NumPy reduces rows quickest
        log_probs -= log_probs.max(0)
        log_probs -= np.log(np.exp(log_probs).sum(0))
        probs = np.exp(log_probs)
        taken = actions - self._distribution.start, np.arange(len(logits))
        entropy = -(probs * log_probs).sum(0)
        terms, d_log_prob = _clipped_surrogate(log_probs[taken], batch)
        d_logits = probs * (entropy_weight * (log_probs + entropy) - d_log_prob)
        d_logits[taken] += d_log_prob
        self._actor.backward(d_logits.T)
        return terms | {"entropy": entropy}

    def _gaussian(
        self, means: np.ndarray, actions: np.ndarray, batch: PolicyBatch, entropy_weight: float
    ) -> dict[str, np.ndarray]:
        assert isinstance(self._distribution, Gaussian)
        gaussian = self._distribution
        log_std = gaussian.log_std.detach().numpy()
        inverse_std = np.exp(-log_std)
        log_normalizer = float(log_std.sum()) + len(log_std) * _HALF_LOG_2_PI + gaussian.log_volume
        actions = actions.reshape(means.shape)
        if gaussian.is_scaled:
            actions = (actions - gaussian.center.numpy()) / gaussian.scale.numpy()
        noise = (actions - means) * inverse_std
        squares = noise * noise
        terms, d_log_prob = _clipped_surrogate(-0.5 * squares.sum(1) - log_normalizer, batch)
        d_log_std = d_log_prob.dot(squares - 1) - entropy_weight * len(means)
        self._gradients[gaussian.log_std].numpy()[:] = d_log_std
        self._actor.backward(noise * inverse_std * d_log_prob[:, None])
        entropy = log_normalizer + len(log_std) / 2
        return terms | {"entropy": np.full(len(means), entropy, np.float32)}

    def _value(self, value: np.ndarray, batch: PolicyBatch, config: PPOConfig) -> np.ndarray:
        assert batch.returns is not None
        error = slope = value - batch.returns.numpy()
        if config.clip_vloss and batch.old_value is not None:
            change = value - batch.old_value.numpy()
            excess = change - change.clip(-config.clip_coef, config.clip_coef)
            is_clipped = np.abs(error - excess) > np.abs(error)
            slope = error * ~is_clipped
            error = np.where(is_clipped, error - excess, error)
        self._critic.backward(slope[:, None] * (config.vf_coef / len(value)))
        return 0.5 * error * error


def _clipped_surrogate(
    log_prob: np.ndarray, batch: PolicyBatch
) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """The clipped loss, and its derivative by `log_prob`: -r A, or 0 where it is clipped."""
    log_ratio = log_prob - batch.old_log_prob.numpy()
    advantage = batch.advantage.numpy()
    ratio = np.exp(log_ratio)
    highest = 1 + (batch.clip_coef_high or batch.clip_coef)
    unclipped = ratio * advantage
    clipped = np.minimum(np.maximum(ratio, 1 - batch.clip_coef), highest) * advantage
    terms = {"log_ratio": log_ratio, "policy_loss": -np.minimum(unclipped, clipped)}
    return terms, unclipped * (unclipped <= clipped) * (-1 / len(ratio))
