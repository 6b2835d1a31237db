"""The small networks of control tasks, with the orthogonal first weights usual in PPO."""

import math
from itertools import pairwise

import torch
from torch import Tensor, nn

from ppo_gym.agents.control.features import Features, Inputs
from ppo_gym.agents.control.settings import MLPSettings

_ACTIVATIONS = {"tanh": nn.Tanh, "relu": nn.ReLU}
_IMAGE_FEATURES = 256
# Each layer's channels, kernel, stride and padding. The first are those of Mnih et al. (2015).
_LARGE_IMAGE_LAYERS = ((32, 8, 4, 0), (64, 4, 2, 0), (64, 3, 1, 0))
_SMALL_IMAGE_LAYERS = ((16, 3, 1, 1), (32, 3, 2, 1))
_LARGE_IMAGE = 36  # pixels on a side: the least that the large layers can take


class Network(nn.Module):
    """An MLP over the vector and over what a CNN makes of each image."""

    def __init__(
        self, features: Features, outputs: int, settings: MLPSettings, last_gain: float
    ) -> None:
        super().__init__()
        self.cnns = nn.ModuleList(map(_cnn, features.image_shapes))
        sizes = (features.size + _IMAGE_FEATURES * len(self.cnns), *settings.hidden_sizes)
        self.mlp = nn.Sequential()
        for fan_in, fan_out in pairwise(sizes):
            self.mlp.append(_orthogonal(nn.Linear(fan_in, fan_out)))
            self.mlp.append(_ACTIVATIONS[settings.activation]())
        self.mlp.append(_orthogonal(nn.Linear(sizes[-1], outputs), last_gain))

    def forward(self, inputs: Inputs) -> Tensor:
        if not inputs.images:
            return self.mlp(inputs.vector)
        encoded = [cnn(image) for cnn, image in zip(self.cnns, inputs.images, strict=True)]
        return self.mlp(torch.cat([inputs.vector, *encoded], 1))


def _cnn(shape: tuple[int, ...]) -> nn.Sequential:
    channels, *sides = shape
    layers = _LARGE_IMAGE_LAYERS if min(sides) >= _LARGE_IMAGE else _SMALL_IMAGE_LAYERS
    cnn = nn.Sequential()
    for width, kernel, stride, padding in layers:
        cnn.extend([_orthogonal(nn.Conv2d(channels, width, kernel, stride, padding)), nn.ReLU()])
        channels = width
    size = cnn(torch.zeros(1, *shape)).numel()
    return cnn.extend([nn.Flatten(), _orthogonal(nn.Linear(size, _IMAGE_FEATURES)), nn.ReLU()])


def _orthogonal(layer: nn.Linear | nn.Conv2d, gain: float = math.sqrt(2)) -> nn.Module:
    assert layer.bias is not None
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer
