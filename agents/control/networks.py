"""The MLP, CNN and recurrent networks of control tasks, with PPO's orthogonal initialisation."""

import math
from contextlib import nullcontext
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from ppo_gym.agents.control.features import Features, Inputs
from ppo_gym.config.agents import MLPSettings
from ppo_gym.distributed.devices import has_fast_bf16
from ppo_gym.rollout.recurrent import Sequences

_ACTIVATIONS = {"tanh": nn.Tanh, "relu": nn.ReLU}
IMAGE_FEATURES = 256
# Each layer's channels, kernel, stride and padding.
_LARGE_IMAGE_LAYERS = {
    "dqn": ((32, 8, 4, 0), (64, 4, 2, 0), (64, 3, 1, 0)),  # Mnih et al. (2015)
    "a3c": ((16, 8, 4, 0), (32, 4, 2, 0)),  # Mnih et al. (2016)
}
_SMALL_IMAGE_LAYERS = ((16, 3, 1, 1), (32, 3, 2, 1))
_LARGE_IMAGE = 36  # the smallest side, in pixels, that the large layers accept


class Trunk(nn.Module):
    """Concatenates the observation vector, each image's CNN features and the RNN's output."""

    def __init__(self, features: Features, settings: MLPSettings) -> None:
        super().__init__()
        self.cnns = nn.ModuleList(_cnn(shape, settings.cnn) for shape in features.image_shapes)
        self.size = features.size + IMAGE_FEATURES * len(self.cnns)
        self.allows_bf16 = settings.cnn_precision == "auto"
        self.memory: Memory | None = None
        if settings.recurrent:
            to_memory = _orthogonal(nn.Linear(self.size, settings.memory_size))
            self.to_memory = nn.Sequential(to_memory, _ACTIVATIONS[settings.activation]())
            self.memory = Memory(settings.recurrent, settings.memory_size)
            self.size += settings.memory_size

    def step(self, inputs: Inputs, state: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Returns the features of one step, and the next recurrent state."""
        x = self._encoded(inputs)
        if self.memory is None or state is None:
            return x, None
        memory, state = self.memory.step(self.to_memory(x), state)
        return torch.cat([x, memory], 1), state

    def replay(self, inputs: Inputs, state: Tensor | None, steps: Sequences) -> Tensor:
        """Returns the features of whole sequences, from the `state` before each."""
        x = self._encoded(inputs)
        if self.memory is None or state is None:
            return x
        return torch.cat([x, self.memory.replay(self.to_memory(x), state, steps)], 1)

    def _encoded(self, inputs: Inputs) -> Tensor:
        if not inputs.images:
            return inputs.vector
        device = inputs.vector.device
        use_bf16 = self.allows_bf16 and has_fast_bf16(device)
        with torch.autocast(device.type, torch.bfloat16) if use_bf16 else nullcontext():
            encoded = [cnn(image) for cnn, image in zip(self.cnns, inputs.images, strict=True)]
        return torch.cat([inputs.vector, *(x.float() for x in encoded)], 1)


class Network(Trunk):
    """An MLP on its own trunk."""

    features: Features  # only of a critic that reads more than the actor

    def __init__(
        self, features: Features, outputs: int, settings: MLPSettings, last_gain: float
    ) -> None:
        super().__init__(features, settings)
        self.mlp = _mlp(self.size, outputs, settings, last_gain)
        self.last_gain = last_gain

    def forward(self, inputs: Inputs) -> Tensor:
        """Only for a network that is not recurrent."""
        return self.mlp(self._encoded(inputs))


class Head(nn.Module):
    """A value head on the actor's trunk."""

    last_gain = 1.0

    def __init__(self, inputs: int, settings: MLPSettings) -> None:
        super().__init__()
        self.mlp = _mlp(inputs, 1, settings, self.last_gain)


def is_untrained(network: Network | Head) -> bool:
    """Whether it looks newly initialised: zero biases, and the last layer at its initial norm."""
    layers = [x for x in network.mlp.modules() if isinstance(x, nn.Linear)]
    last = layers[-1]
    initial_norm = network.last_gain * math.sqrt(min(last.weight.shape))
    has_bias = any(x.bias is not None and x.bias.any() for x in layers)
    return not has_bias and math.isclose(last.weight.detach().norm(), initial_norm, rel_tol=0.01)


def _mlp(inputs: int, outputs: int, settings: MLPSettings, last_gain: float) -> nn.Sequential:
    sizes = (inputs, *settings.hidden_sizes)
    mlp = nn.Sequential()
    for fan_in, fan_out in pairwise(sizes):
        mlp.extend([_orthogonal(nn.Linear(fan_in, fan_out)), _ACTIVATIONS[settings.activation]()])
    return mlp.append(_orthogonal(nn.Linear(sizes[-1], outputs), last_gain))


def _cnn(shape: tuple[int, ...], kind: str) -> nn.Sequential:
    channels, *sides = shape
    layers = _LARGE_IMAGE_LAYERS[kind] if min(sides) >= _LARGE_IMAGE else _SMALL_IMAGE_LAYERS
    cnn = nn.Sequential()
    for width, kernel, stride, padding in layers:
        cnn.extend([_orthogonal(nn.Conv2d(channels, width, kernel, stride, padding)), nn.ReLU()])
        channels = width
    size = cnn(torch.zeros(1, *shape)).numel()
    return cnn.extend([nn.Flatten(), _orthogonal(nn.Linear(size, IMAGE_FEATURES)), nn.ReLU()])


def _orthogonal(layer: nn.Linear | nn.Conv2d, gain: float = math.sqrt(2)) -> nn.Module:
    assert layer.bias is not None
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


class Memory(nn.Module):
    """An LSTM or a GRU. Its state is the hidden state and, for an LSTM, then the cell state."""

    def __init__(self, kind: str, size: int) -> None:
        super().__init__()
        self.rnn = nn.LSTM(size, size) if kind == "lstm" else nn.GRU(size, size)
        self.state_size = 2 * size if kind == "lstm" else size
        for name, weight in self.rnn.named_parameters():
            if name.startswith("bias"):
                nn.init.zeros_(weight)
            else:
                nn.init.orthogonal_(weight)

    def step(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the output and the next state. Written out so that it exports as plain ops."""
        input_weight, hidden_weight, input_bias, hidden_bias = self.rnn.parameters()
        hidden = state[:, : self.rnn.hidden_size]
        from_input = linear(x, input_weight, input_bias)
        from_hidden = linear(hidden, hidden_weight, hidden_bias)
        if isinstance(self.rnn, nn.LSTM):
            input_gate, forget_gate, candidate, output_gate = (from_input + from_hidden).chunk(4, 1)
            cell = state[:, self.rnn.hidden_size :]
            cell = forget_gate.sigmoid() * cell + input_gate.sigmoid() * candidate.tanh()
            hidden = output_gate.sigmoid() * cell.tanh()
            return hidden, torch.cat([hidden, cell], 1)
        reset_gate, update_gate, _ = (from_input + from_hidden).sigmoid().chunk(3, 1)
        candidate = (from_input.chunk(3, 1)[2] + reset_gate * from_hidden.chunk(3, 1)[2]).tanh()
        hidden = candidate + update_gate * (hidden - candidate)
        return hidden, hidden

    def replay(self, x: Tensor, state: Tensor, steps: Sequences) -> Tensor:
        """The output at each step, from the `state` before each sequence."""
        parts = [part[None].contiguous() for part in state.split(self.rnn.hidden_size, 1)]
        # cuDNN keeps what the backward pass needs only in train mode, which has no dropout here.
        self.rnn.train(torch.is_grad_enabled())
        outputs, _ = self.rnn(steps.padded(x), tuple(parts) if len(parts) == 2 else parts[0])
        self.rnn.eval()
        return steps.unpadded(outputs)
