"""One Adam step with a clipped gradient, or none if the gradient is not finite."""

import math
from collections.abc import Collection, Iterator

import torch
from torch import Tensor, nn

from ppo_gym.compute import ranks
from ppo_gym.compute.sharding import is_dtensor, local_shard
from ppo_gym.errors import InputError

_State = tuple[Tensor, ...]  # a weight, its gradient, and Adam's mean, square and count
_ROWS_AT_ONCE = 4096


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
    def step(self, learning_rate: float, only: Collection[Tensor] | None = None) -> float:
        """Use up the gradients, summed over the ranks, of all weights or `only` some. Gives their
        norm before clipping."""
        chosen = set(map(id, self.weights.values() if only is None else only))
        own = [name for name, w in self.weights.items() if w.grad is not None and id(w) in chosen]
        used = list(
            dict.fromkeys(ranks.all_gather_list(own))
        )  # a rank's steps may not reach every weight
        gradients = [_gradient(self.weights[name]) for name in used]
        self.forget_gradients()
        are_sharded = is_dtensor(self.weights[used[0]])
        norm = _sum_over_ranks(gradients, are_sharded)
        if math.isfinite(norm):
            self.steps += 1
            state: list[_State] = [
                (self.weights[name], gradient, *self._moments[name])
                for name, gradient in zip(used, gradients, strict=True)
            ]
            state = (
                [tuple(map(local_shard, tensors)) for tensors in state] if are_sharded else state
            )
            counts = [tensors[-1] for tensors in state]
            torch._foreach_add_(counts, [counts[0].new_ones(())] * len(counts))
            excess = (norm + 1e-6) / self._max_grad_norm
            for group in _dense_groups(state):
                self._adam(group, learning_rate, excess)
        return norm

    def _adam(self, group: list[_State], learning_rate: float, excess: float) -> None:
        weights, gradients, means, squares, counts = zip(*group, strict=True)
        torch._fused_adam_(
            weights,
            gradients,
            means,
            squares,
            [],
            counts,
            grad_scale=gradients[0].new_full((), excess) if excess > 1 else None,
            lr=learning_rate,
            beta1=0.9,
            beta2=0.999,
            eps=self._epsilon,
            weight_decay=0.0,
            amsgrad=False,
            maximize=False,
        )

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


def _gradient(weight: Tensor) -> Tensor:
    gradient = weight.grad
    gradient = local_shard(torch.zeros_like(weight) if gradient is None else gradient)
    if not gradient.is_sparse:
        return gradient
    return (
        gradient.coalesce() if gradient.is_cpu and ranks.world_size() == 1 else gradient.to_dense()
    )


def _dense_groups(state: list[_State]) -> Iterator[list[_State]]:
    """All dense gradients at once. A sparse one comes in slices, and never as a table of zeros."""
    if dense := [tensors for tensors in state if not tensors[1].is_sparse]:
        yield dense
    for weight, gradient, mean, square, count in state:
        if not gradient.is_sparse:
            continue
        for start in range(0, len(weight), _ROWS_AT_ONCE):
            rows = slice(start, start + _ROWS_AT_ONCE)
            part = gradient.narrow_copy(0, start, len(weight[rows])).to_dense()
            yield [(weight[rows], part, mean[rows], square[rows], count)]


def _sum_over_ranks(gradients: list[Tensor], are_sharded: bool) -> float:
    """In place. Gives the norm of the sum, which is the update's one wait for the device."""
    if are_sharded:
        torch._foreach_mul_(gradients, ranks.world_size())  # FSDP2 has left the mean
    else:
        ranks.all_reduce_sum(gradients)
    entries = [x.values() if x.is_sparse else x for x in gradients]
    norm = float(torch.linalg.vector_norm(torch.stack(torch._foreach_norm(entries))))
    return math.hypot(*ranks.all_gather(norm)) if are_sharded else norm
