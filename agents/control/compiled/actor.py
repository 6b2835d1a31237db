"""`MLPAgent.act` in one compiled call, and the values of what it has played."""

from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from ppo_gym.agents.control.compiled.heads import head_of
from ppo_gym.agents.control.compiled.jit import Floats, Int, Ints, Record, kernel
from ppo_gym.agents.control.compiled.network import MLP, check_width, forward
from ppo_gym.agents.control.compiled.tracing import LANE, LANES, at_most, clip, loop, sqrt, where
from ppo_gym.agents.control.distributions import Categorical, Gaussian
from ppo_gym.agents.control.features import Features
from ppo_gym.algorithm.normalizers import EPSILON, LARGEST
from ppo_gym.spaces import Tree

_FLOAT, _CPU = torch.float32, torch.device("cpu")


@dataclass(eq=False)
class _Moments(Record):
    """`RunningMoments`."""

    count: Ints
    clips_at_once: Int
    mean: Floats
    variance: Floats


class CompiledActor:
    """For one rollout, in one thread. It draws from torch's generator, so a seed gives the same
    actions as in torch."""

    def __init__(
        self, features: Features, actor: nn.Sequential, distribution: Categorical | Gaussian
    ) -> None:
        self._features = None if features.is_one_box else features  # one Box needs no torch
        if features.is_one_box and (x := features.normalizer) is not None:
            moments = _Moments(x.count, x.clips_at_once, x.mean, x.variance)
        else:
            zeros = torch.zeros(features.size, dtype=_FLOAT, device=_CPU)
            moments = _Moments(zeros.long(), False, zeros, zeros)
        head = head_of(distribution)
        kind: type = type(head)
        self._act = partial(_act_with(kind), MLP.of(actor), head, moments)
        self._is_discrete = isinstance(distribution, Categorical)
        self._shape = distribution.shape if isinstance(distribution, Gaussian) else ()
        self._width, self._rows = features.size, -1

    def __call__(self, obs: Tree, deterministic: bool) -> tuple[Tensor, Tensor]:
        x = obs if self._features is None else self._features(obs).vector
        if x.dtype is not _FLOAT or not x.is_contiguous():
            x = x.float().contiguous()
        if (rows := x.shape[0]) != self._rows:
            self._make_room(rows)
        check_width(x, self._width)
        if not deterministic:
            self._draw()
        actions, log_probs = map(torch.empty_like, self._results)
        self._act(x, rows, self._noise, deterministic, actions, log_probs)
        return actions, log_probs

    def _make_room(self, rows: int) -> None:
        self._rows, self._noise = rows, torch.zeros(rows, *self._shape, dtype=_FLOAT, device=_CPU)
        self._draw = self._noise.uniform_ if self._is_discrete else self._noise.normal_
        by_row = self._noise.new_zeros(rows)
        self._results = by_row.long() if self._is_discrete else self._noise, by_row


@cache
def _act_with(kind: Any) -> kernel:
    @kernel
    def act(
        actor: MLP,
        head: kind,
        moments: _Moments,
        inputs: Floats,  # [count, inputs]
        count: Int,
        noise: Floats,
        deterministic: Int,
        actions: kind.Actions,
        log_probs: Floats,
    ) -> None:
        is_raw = where(moments.clips_at_once > 0, 1, moments.count[0]).equals(0)
        for first in loop(count, LANES):
            rows = at_most(first + LANE, count - 1)  # spare lanes repeat the last row
            for i in loop(actor.inputs):
                x = inputs[rows * actor.inputs + i]
                scaled = (x - moments.mean[i]) / sqrt(moments.variance[i] + EPSILON)
                actor.units[i] = where(is_raw, x, clip(scaled, -LARGEST, LARGEST))
            forward(actor, actor.units)
            outputs = actor.units + actor.first_output
            log_probs[rows] = head.sample(outputs, noise, deterministic > 0, actions, rows)

    return act


def values_of(critic: nn.Sequential, inputs: Tensor) -> Tensor:
    """The same forward pass, for a critic. `inputs` are `[rows, features]`."""
    mlp, values = MLP.of(critic), inputs.new_empty(len(inputs))
    check_width(inputs, mlp.inputs)
    _values(mlp, inputs.contiguous(), len(inputs), values)
    return values


@kernel
def _values(critic: MLP, inputs: Floats, count: Int, values: Floats) -> None:
    for first in loop(count, LANES):
        rows = at_most(first + LANE, count - 1)
        for i in loop(critic.inputs):
            critic.units[i] = inputs[rows * critic.inputs + i]
        forward(critic, critic.units)
        values[rows] = critic.units[critic.first_output]
