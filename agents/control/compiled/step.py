"""A step on PPO's loss, by the chain rule and without autograd.

Each `d_x` is the derivative of the minibatch's mean loss by x.
"""

import math
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ppo_gym.agents.control.compiled.adam import CompiledAdam
from ppo_gym.agents.control.compiled.heads import head_of
from ppo_gym.agents.control.compiled.jit import Float, Floats, Int, Ints, Record, kernel
from ppo_gym.agents.control.compiled.network import MLP, add_gradients, backward, forward
from ppo_gym.agents.control.compiled.tracing import (
    DOUBLE,
    LANE,
    LANES,
    VECTOR,
    Variable,
    at_least,
    at_most,
    clip,
    exp,
    loop,
    sqrt,
    when,
    where,
)
from ppo_gym.agents.control.distributions import Categorical, Gaussian
from ppo_gym.algorithm.losses import PolicyBatch
from ppo_gym.algorithm.optimizer import Optimizer
from ppo_gym.config.ppo import PPOConfig

_TERMS = "log_ratio", "policy_loss", "entropy", "value_loss"
_TILES = 8  # whose gradients are added up together
_WORTH_A_THREAD = 2**21  # rows times weights


@dataclass(eq=False)
class _Rollout(Record):
    old_log_prob: Floats
    advantage: Floats
    importance: Floats
    returns: Floats
    old_value: Floats
    lowest_ratio: Float
    highest_ratio: Float
    value_clip: Float
    ent_coef: Float
    vf_coef: Float


class CompiledStep:
    """A `ClosedForm`. `inputs` is `[steps, features]`, or a function that gives some rows of it."""

    def __init__(
        self,
        networks: tuple[nn.Sequential, nn.Sequential],
        distribution: Categorical | Gaussian,
        optimizer: Optimizer,
        inputs: Tensor | Callable[[np.ndarray], Tensor],
        actions: Tensor,
        has_second_core: bool,
    ) -> None:
        self._adam = adam = CompiledAdam(optimizer)
        self._actor, self._critic = (MLP.of(mlp, _TILES, adam.gradients) for mlp in networks)
        self._head = head_of(distribution, adam.gradients)
        kind: type = type(self._head)
        self._policy_gradient = _policy_gradient_with(kind)
        self._inputs, self._actions = inputs, actions.contiguous()
        weights = sum(x.fan_in * x.fan_out for x in self._critic.layers)
        self._rows_for_a_thread = _WORTH_A_THREAD / weights if has_second_core else math.inf
        self._batch: PolicyBatch | None = None

    def __call__(
        self,
        steps: np.ndarray,
        batch: PolicyBatch,
        normalizes: bool,
        config: PPOConfig,
        learning_rate: float,
    ) -> tuple[float, dict[str, np.ndarray]]:
        if batch is not self._batch:
            self._batch, self._rollout = batch, _rollout_of(batch, config)
        terms, own = np.empty((len(_TERMS), len(steps)), np.float32), torch.from_numpy(steps)
        if isinstance(self._inputs, Tensor):
            inputs = self._inputs, own
        else:
            inputs = self._inputs(steps), torch.arange(len(steps), device=own.device)
        given = self._rollout, own, len(steps), *inputs, torch.from_numpy(terms)
        critic = None
        if len(steps) >= self._rows_for_a_thread:
            critic = _thread_of(os.getpid()).submit(_value_gradient, self._critic, *given)
        else:
            _value_gradient(self._critic, *given)
        self._policy_gradient(self._actor, *given, self._head, self._actions, normalizes)
        if critic is not None:
            critic.result()
        return self._adam.step(learning_rate), dict(zip(_TERMS, terms, strict=True))


@cache
def _policy_gradient_with(kind: Any) -> kernel:
    @kernel
    def policy_gradient(
        actor: MLP,
        rollout: _Rollout,
        steps: Ints,
        count: Int,
        inputs: Floats,
        input_rows: Ints,
        terms: Floats,
        head: kind,
        actions: kind.Actions,
        normalizes: Int,
    ) -> None:
        logged = _by_name(terms, count)
        mean, scale = _standardizing(rollout.advantage, steps, count, normalizes > 0)
        for rows, share, outputs, d_outputs in _tiles(actor, inputs, input_rows, count):
            own = steps[rows]
            log_prob, entropy, differentiate = head.score(outputs, actions, own)
            log_ratio = log_prob - rollout.old_log_prob[own]
            advantage = Variable(VECTOR, (rollout.advantage[own] - mean) * scale)
            # The loss is linear in the advantage, so the importance weight can go into it.
            ratio, advantage = exp(log_ratio), advantage * rollout.importance[own]
            unclipped = ratio * advantage
            clipped = clip(ratio, rollout.lowest_ratio, rollout.highest_ratio) * advantage
            d_log_prob = -unclipped * where(unclipped <= clipped, share, 0)
            differentiate(d_log_prob, -rollout.ent_coef * share, d_outputs)
            logged["log_ratio"][rows], logged["entropy"][rows] = log_ratio, entropy
            logged["policy_loss"][rows] = -at_most(unclipped, clipped)

    return policy_gradient


@kernel
def _value_gradient(
    critic: MLP,
    rollout: _Rollout,
    steps: Ints,
    count: Int,
    inputs: Floats,
    input_rows: Ints,
    terms: Floats,
) -> None:
    for rows, share, outputs, d_outputs in _tiles(critic, inputs, input_rows, count):
        own = steps[rows]
        error, change = outputs[0] - rollout.returns[own], outputs[0] - rollout.old_value[own]
        clipped = error - (change - clip(change, -rollout.value_clip, rollout.value_clip))
        is_clipped = clipped * clipped > error * error
        d_outputs[0] = rollout.vf_coef * share * where(is_clipped, 0, error)
        worse = where(is_clipped, clipped, error)
        _by_name(terms, count)["value_loss"][rows] = 0.5 * worse * worse


def _by_name(terms: Any, count: Any) -> dict[str, Any]:
    return {name: terms + k * count for k, name in enumerate(_TERMS)}


def _tiles(
    mlp: MLP, inputs: Any, input_rows: Any, count: Any
) -> Iterator[tuple[Any, Any, Any, Any]]:
    """A loop between the forward and the backward pass, whose body sets the derivatives by the
    outputs. It also gets each lane's row, and its share of the mean."""
    for first in loop(count, _TILES * LANES):
        tiles = at_most((count - first + LANES - 1) / LANES, _TILES)
        for tile in loop(tiles):
            lanes = first + tile * LANES + LANE
            rows = at_most(lanes, count - 1)  # spare lanes repeat the last row, with no share
            units, d_units = mlp.units + tile * mlp.width, mlp.d_units + tile * mlp.width
            starts = input_rows[rows] * mlp.inputs
            for i in loop(mlp.inputs):
                units[i] = (inputs + i)[starts]
            forward(mlp, units)
            share = where(lanes < count, 1.0 / count, 0)
            yield rows, share, units + mlp.first_output, d_units + mlp.first_output
            backward(mlp, units, d_units)
        add_gradients(mlp, tiles)


def _rollout_of(batch: PolicyBatch, config: PPOConfig) -> _Rollout:
    def plain(x: Tensor | None) -> Tensor:
        return (torch.ones_like(batch.advantage) if x is None else x).float().contiguous()

    return _Rollout(
        old_log_prob=plain(batch.old_log_prob),
        advantage=plain(batch.advantage),
        importance=plain(batch.importance),
        returns=plain(batch.returns),
        old_value=plain(batch.old_value),
        lowest_ratio=1 - batch.clip_coef,
        highest_ratio=1 + (batch.clip_coef_high or batch.clip_coef),
        value_clip=config.clip_coef if config.clip_vloss else math.inf,
        ent_coef=config.ent_coef,
        vf_coef=config.vf_coef,
    )


def _standardizing(x: Any, steps: Any, count: Any, is_wanted: Any) -> tuple[Any, Any]:
    """What `advantages.normalize` subtracts, and then multiplies by. In float64 the mean of equal
    numbers is exact, and no square overflows."""
    mean, scale, squares = Variable(DOUBLE), Variable(DOUBLE, 1), Variable(DOUBLE)
    with when(is_wanted):
        for i in loop(count):
            mean += x[steps[i]]
        mean.set(mean / count)
        for i in loop(count):
            squares += (x[steps[i]] - mean) * (x[steps[i]] - mean)
        scale.set(1 / (sqrt(squares / at_least(count - 1, 1)) + 1e-8))
    return mean, scale


@cache
def _thread_of(process_id: int) -> ThreadPoolExecutor:
    """By process, since a fork has none of its parent's threads."""
    return ThreadPoolExecutor(1, "critic")
