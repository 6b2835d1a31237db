"""An MLP's forward and backward pass in NumPy, on views of its weights.

For a small network the time goes on the overhead of each call, and NumPy's is lower than torch's.
Arrays are `[features, rows]`, since NumPy is quickest along a long last axis.
"""

from collections.abc import Mapping

import numpy as np
from torch import Tensor, nn


class NumpyMLP:
    """`gradients` says where the backward pass writes each weight's."""

    def __init__(
        self, mlp: nn.Sequential, gradients: Mapping[Tensor, np.ndarray] | None = None
    ) -> None:
        linear = [layer for layer in mlp if isinstance(layer, nn.Linear)]
        self._weights = [(view(x.weight), view(x.bias)[:, None]) for x in linear]
        if gradients is not None:
            self._gradients = [(gradients[x.weight], gradients[x.bias]) for x in linear]
        self._is_tanh = any(isinstance(layer, nn.Tanh) for layer in mlp)
        self.size = sum(weight.size for weight, _ in self._weights)

    def forward(self, x: np.ndarray) -> np.ndarray:
        self._inputs = inputs = list[np.ndarray]()
        for weight, bias in self._weights:
            if inputs:
                x = np.tanh(x, out=x) if self._is_tanh else np.maximum(x, 0, out=x)
            inputs.append(x)
            x = weight.dot(x)
            x += bias
        return x

    def backward(self, gradient: np.ndarray) -> None:
        """Of the latest forward pass, whose activations it uses up."""
        ones = np.ones(gradient.shape[1], np.float32)  # a product is quicker than `sum`
        for layer in reversed(range(len(self._weights))):
            x, (d_weight, d_bias) = self._inputs[layer], self._gradients[layer]
            gradient.dot(x.T, out=d_weight)
            gradient.dot(ones, out=d_bias)
            if layer:
                gradient = self._weights[layer][0].T.dot(gradient)
                gradient *= np.subtract(1, np.square(x, out=x), out=x) if self._is_tanh else x > 0


def view(tensor: Tensor) -> np.ndarray:
    return tensor.detach().numpy()
