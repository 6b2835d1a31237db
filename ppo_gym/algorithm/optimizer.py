"""One step with a clipped gradient, or none if the gradient is not finite. It is Adam's, unless a
script brings its own optimiser."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils import get_total_norm
from torch.optim.adam import adam

from ppo_gym.algorithm.own_optimizer import OptimizerFactory, OwnOptimizer
from ppo_gym.distributed import ranks
from ppo_gym.distributed.sharding import is_dtensor, local_shard
from ppo_gym.errors import InputError

BETAS = 0.9, 0.999
_ROWS_AT_ONCE = 4096  # of a sparse gradient


class _State(NamedTuple):
    weight: Tensor
    gradient: Tensor
    mean: Tensor
    square: Tensor
    step: Tensor


class Optimizer:
    """Calls torch's functional Adam. The class `torch.optim.Adam` takes seconds to import its
    compiler, and on a small network its bookkeeping takes longer than its arithmetic."""

    def __init__(
        self,
        module: nn.Module,
        max_grad_norm: float,
        epsilon: float = 1e-5,
        weight_decay: float = 0.0,
        more_weights: Mapping[str, nn.Parameter] | None = None,
    ) -> None:
        self.module = module
        self.weights = {name: w for name, w in module.named_parameters() if w.requires_grad}
        if not self.weights:
            raise InputError(f"{type(module).__name__} has no weights to train. Unfreeze some.")
        self.weights |= more_weights or {}
        self.own: OwnOptimizer | None = None
        self.steps = 0
        self.outlasts_signals = False  # it works in another thread, and will be waited for
        self.max_grad_norm, self.epsilon = max_grad_norm, epsilon
        # For each weight: what its learning rate is multiplied by, and its decay.
        self.options = {
            name: (1.0, weight_decay * (w.ndim > 1)) for name, w in self.weights.items()
        }
        self.moments: dict[str, tuple[Tensor, ...]] = {
            name: (torch.zeros_like(w), torch.zeros_like(w), torch.zeros((), device=w.device))
            for name, w in self.weights.items()
        }

    def scale_rate(self, weights: Collection[Tensor], factor: float) -> None:
        chosen = set(map(id, weights))
        for name, weight in self.weights.items():
            if id(weight) in chosen:
                self.options[name] = factor, self.options[name][1]

    def replace_adam(self, factory: OptimizerFactory, learning_rate: float) -> None:
        self.own = OwnOptimizer(factory, self.weights, self.options, learning_rate)
        self.moments = {}

    @torch.no_grad()
    def step(self, learning_rate: float, only: Collection[Tensor] | None = None) -> float:
        """Use up the gradients, summed over the ranks, of all weights or `only` some. Gives their
        norm before clipping."""
        chosen = set(map(id, self.weights.values() if only is None else only))
        own = [name for name, w in self.weights.items() if w.grad is not None and id(w) in chosen]
        # One rank's steps may not reach every weight that another's do.
        names = dict.fromkeys(ranks.all_gather_list(own))
        if self.own is not None:
            return self._own_step(self.own, [self.weights[x] for x in names], learning_rate)
        states = [
            _State(self.weights[name], _gradient(self.weights[name]), *self.moments[name])
            for name in names
        ]
        self.zero_grad()
        is_sharded = is_dtensor(states[0].weight)
        if is_sharded:
            states = [_State(*map(local_shard, state)) for state in states]
        norm = _sum_over_ranks([state.gradient for state in states], is_sharded)
        if math.isfinite(norm):
            self.steps += 1
            alike = defaultdict(list)
            for name, state in zip(names, states, strict=True):
                alike[self.options[name]].append(state)
            excess = (norm + 1e-6) / self.max_grad_norm
            for (factor, decay), some in alike.items():
                for group in _dense_groups(some):
                    self._adam(group, factor * learning_rate, decay, excess)
        return norm

    def zero_grad(self) -> None:
        for weight in self.weights.values():
            weight.grad = None

    def tensors(self) -> dict[str, Tensor]:
        """The state, by name. Filling these in place restores it."""
        return {
            f"{name}.{kind}": tensor
            for name, moments in self.moments.items()
            for kind, tensor in zip(("mean", "square", "count"), moments, strict=True)
        }

    def _own_step(self, own: OwnOptimizer, weights: list[nn.Parameter], rate: float) -> float:
        gradients = [_gradient(weight).to_dense() for weight in weights]
        self.zero_grad()
        norm = _sum_over_ranks(gradients, is_sharded=False)
        if math.isfinite(norm):
            self.steps += 1
            for weight, gradient in zip(weights, gradients, strict=True):
                weight.grad = gradient.div_(max(1, (norm + 1e-6) / self.max_grad_norm))
            own.step(rate)
            self.zero_grad()
        return norm

    def _adam(self, group: list[_State], learning_rate: float, decay: float, excess: float) -> None:
        weights, gradients, means, squares, steps = map(list, zip(*group, strict=True))
        if excess > 1 and gradients[0].is_mps:  # where some versions of torch ignore grad_scale
            gradients, excess = [gradient / excess for gradient in gradients], 1
        adam(
            weights,
            gradients,
            means,
            squares,
            [],
            steps,
            fused=True,
            grad_scale=gradients[0].new_full((), excess) if excess > 1 else None,  # which clips
            lr=learning_rate,
            beta1=BETAS[0],
            beta2=BETAS[1],
            eps=self.epsilon,
            weight_decay=decay,
            decoupled_weight_decay=decay > 0,
            amsgrad=False,
            maximize=False,
        )


def _gradient(weight: Tensor) -> Tensor:
    gradient = torch.zeros_like(weight) if weight.grad is None else weight.grad
    if not gradient.is_sparse:
        return gradient
    if gradient.is_cpu and ranks.world_size() == 1:
        return gradient.coalesce()
    return gradient.to_dense()


def _dense_groups(states: list[_State]) -> Iterator[list[_State]]:
    """All dense gradients at once. A sparse one comes in slices, and never as a table of zeros."""
    if dense := [state for state in states if not state.gradient.is_sparse]:
        yield dense
    for weight, gradient, mean, square, step in states:
        if not gradient.is_sparse:
            continue
        for start in range(0, len(weight), _ROWS_AT_ONCE):
            rows = slice(start, start + _ROWS_AT_ONCE)
            part = gradient.narrow_copy(0, start, len(weight[rows])).to_dense()
            # Adam counts a step at each call, and the slices together are one.
            yield [_State(weight[rows], part, mean[rows], square[rows], step.clone())]
        step += 1


def _sum_over_ranks(gradients: list[Tensor], is_sharded: bool) -> float:
    """In place. Gives the norm of the sum, which is the update's one wait for the device."""
    if is_sharded:
        for gradient in gradients:
            gradient *= ranks.world_size()  # FSDP2 has left the mean
    else:
        ranks.all_reduce_sum(gradients)
    norm = float(get_total_norm([x.values() if x.is_sparse else x for x in gradients]))
    return math.hypot(*ranks.all_gather(norm)) if is_sharded else norm
