"""An MLP's forward and backward pass, on torch's own weights.

Rows go through in tiles. A tile has a vector for each unit of each layer, the inputs included, and
a row in each lane. It stays in the processor's first cache from the inputs to the gradient.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import product
from typing import Any, Self

from torch import Tensor, nn

from ppo_gym.agents.control.compiled.jit import (
    Floats,
    Int,
    Record,
    Vectors,
    has_wide_registers,
    kernel,
    vectors,
)
from ppo_gym.agents.control.compiled.tracing import (
    VECTOR,
    Variable,
    at_least,
    at_most,
    exp,
    log,
    loop,
    tanh,
    total,
    where,
)
from ppo_gym.errors import InputError


@dataclass(eq=False)
class Layer(Record):
    weight: Floats  # [fan_out, fan_in]
    bias: Floats
    d_weight: Floats
    d_bias: Floats
    fan_in: Int
    fan_out: Int
    first: Int  # its first input's unit. Its outputs follow its inputs


@dataclass(eq=False)
class MLP(Record):
    layers: list[Layer]
    depth: Int
    is_tanh: Int  # or else ReLU
    inputs: Int
    outputs: Int
    width: Int  # of a tile
    first_output: Int
    units: Vectors  # [tiles, width]
    d_units: Vectors  # the loss's derivative by each unit, before its activation

    @classmethod
    def of(
        cls, mlp: nn.Sequential, tiles: int = 1, gradients: Mapping[Tensor, Tensor] | None = None
    ) -> Self:
        """`gradients` says where each weight's is added up."""
        layers, first, none = [], 0, vectors(0)
        for x in mlp:
            if isinstance(x, nn.Linear):
                d_weight, d_bias = (gradients[w] if gradients else none for w in (x.weight, x.bias))
                fan_out, fan_in = x.weight.shape
                layers.append(Layer(x.weight, x.bias, d_weight, d_bias, fan_in, fan_out, first))
                first += fan_in
        inputs, outputs = layers[0].fan_in, layers[-1].fan_out
        width = (first + outputs) | 1  # odd, so that tiles do not compete for the same cache lines
        is_tanh = any(isinstance(x, nn.Tanh) for x in mlp)
        memory = vectors(tiles * width), vectors(tiles * width) if gradients else none
        return cls(layers, len(layers), is_tanh, inputs, outputs, width, first, *memory)


def check_width(inputs: Tensor, width: int) -> None:
    """Or a kernel would read what is not there."""
    if inputs.numel() != inputs.shape[0] * width:
        raise InputError(
            f"An observation has {inputs[0].numel()} numbers, and its space has {width}. Mend the "
            "env, or its observation_space."
        )


@kernel
def forward(mlp: MLP, units: Vectors) -> None:
    """From a tile's inputs to its outputs."""
    for index in loop(mlp.depth):
        layer = mlp.layers[index]
        x = units + layer.first
        y = x + layer.fan_in
        _multiply(layer.weight, (layer.fan_in, 1), x, layer.fan_in, y, layer.fan_out, layer.bias)
        hidden = where(index < mlp.depth - 1, layer.fan_out, 0)
        for i in loop(hidden * mlp.is_tanh):
            y[i] = tanh(y[i])
        for i in loop(hidden * (1 - mlp.is_tanh)):
            y[i] = at_least(y[i], 0)


@kernel
def backward(mlp: MLP, units: Vectors, d_units: Vectors) -> None:
    """From the derivatives by a tile's outputs to those by its hidden units."""
    for back in loop(mlp.depth - 1):
        layer = mlp.layers[mlp.depth - 1 - back]
        x, d_x = units + layer.first, d_units + layer.first
        d_y = d_x + layer.fan_in
        _multiply(layer.weight, (1, layer.fan_in), d_y, layer.fan_out, d_x, layer.fan_in)
        for i in loop(layer.fan_in):
            by_relu = where(x[i] <= 0, 0, d_x[i])
            d_x[i] = where(mlp.is_tanh > 0, d_x[i] * (1 - x[i] * x[i]), by_relu)


@kernel
def add_gradients(mlp: MLP, tiles: Int) -> None:
    """Of the weights, from the first so many tiles."""
    at_once = (4, 4) if has_wide_registers() else (2, 2)
    for index in loop(mlp.depth):
        layer = mlp.layers[index]
        x, d_y = mlp.units + layer.first, mlp.d_units + layer.first + layer.fan_in
        for outputs in _several(layer.fan_out, at_once[0]):
            for inputs in _several(layer.fan_in, at_once[1]):
                pairs = [(j, i, Variable(VECTOR)) for j, i in product(outputs, inputs)]
                for tile in loop(tiles):
                    for j, i, summed in pairs:
                        summed += (d_y + tile * mlp.width)[j] * (x + tile * mlp.width)[i]
                # All are read before any is written, so a repeated index is added to once.
                places = [(j * layer.fan_in + i, total(summed)) for j, i, summed in pairs]
                for place, new in [(k, layer.d_weight[k] + more) for k, more in places]:
                    layer.d_weight[place] = new
        for j in loop(layer.fan_out):
            summed = Variable(VECTOR)
            for tile in loop(tiles):
                summed += d_y[tile * mlp.width + j]
            layer.d_bias[j] += total(summed)


@kernel
def log_softmax(logits: Vectors, size: Int) -> None:
    """In place."""
    top, odds = Variable(VECTOR, logits[0]), Variable(VECTOR)
    for i in loop(size):
        top.set(at_least(logits[i], top))
    for i in loop(size):
        odds += exp(logits[i] - top)
    log_odds = log(odds)
    for i in loop(size):
        logits[i] = logits[i] - top - log_odds


def _multiply(
    matrix: Any, strides: tuple[Any, Any], x: Any, columns: Any, y: Any, rows: Any, bias: Any = None
) -> None:
    """y = matrix @ x + bias"""
    for some in _several(rows, 8 if has_wide_registers() else 4):
        sums = [Variable(VECTOR, 0 if bias is None else bias[row]) for row in some]
        for column in loop(columns):
            for row, summed in zip(some, sums, strict=True):
                summed += (matrix + row * strides[0])[column * strides[1]] * x[column]
        for row, summed in zip(some, sums, strict=True):
            y[row] = summed


def _several(end: Any, count: int) -> Iterator[list[Any]]:
    """A loop over `count` indices at a time, since the processor overlaps sums that do not depend
    on each other. In the last turn the last index fills any places that are left."""
    for first in loop(end, count):
        yield [at_most(first + k, end - 1) for k in range(count)]
