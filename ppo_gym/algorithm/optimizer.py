"""One Adam step with a clipped gradient, or none if the gradient is not finite."""

import math

import torch
from torch import Tensor, nn
from torch.optim.adam import adam

from ppo_gym.errors import InputError


class Optimizer:
    """Calls torch's fused Adam as a function. The class `torch.optim.Adam` takes seconds to import
    its compiler, and on a small network its bookkeeping takes longer than its arithmetic."""

    def __init__(self, module: nn.Module, max_grad_norm: float, epsilon: float = 1e-5) -> None:
        self.weights = {name: w for name, w in module.named_parameters() if w.requires_grad}
        if not self.weights:
            raise InputError(f"{type(module).__name__} has no weights to train. Unfreeze some.")
        self.steps = 0
        self._max_grad_norm, self._epsilon = max_grad_norm, epsilon
        self._moments = {
            name: (torch.zeros_like(w), torch.zeros_like(w), torch.zeros((), device=w.device))
            for name, w in self.weights.items()
        }

    @torch.no_grad()
    def step(self, learning_rate: float) -> float:
        """Use up the weights' gradients, and give their norm before clipping."""
        used = {name: w.grad for name, w in self.weights.items() if w.grad is not None}
        self.forget_gradients()
        gradients = list(used.values())
        norm = float(torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients))))
        if math.isfinite(norm):
            self.steps += 1
            means, squares, counts = map(list, zip(*map(self._moments.get, used), strict=True))
            excess = max(1.0, (norm + 1e-6) / self._max_grad_norm)
            adam(
                [self.weights[name] for name in used],
                gradients,
                means,
                squares,
                [],
                counts,
                fused=True,
                grad_scale=torch.tensor(excess, device=gradients[0].device),
                amsgrad=False,
                beta1=0.9,
                beta2=0.999,
                lr=learning_rate,
                weight_decay=0.0,
                eps=self._epsilon,
                maximize=False,
            )
        return norm

    def forget_gradients(self) -> None:
        for weight in self.weights.values():
            weight.grad = None

    def tensors(self) -> dict[str, Tensor]:
        """The state, by name. Filling these in place restores it."""
        return {
            f"{name}.{kind}": tensor
            for name, moments in self._moments.items()
            for kind, tensor in zip(("mean", "square", "count"), moments, strict=True)
        }
