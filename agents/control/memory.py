"""A recurrent layer: one step at a time while acting, and whole sequences in the update."""

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from ppo_gym.rollout.recurrent import Sequences


class Memory(nn.Module):
    """Its state is one row: the hidden state and, for an LSTM, the cell after it."""

    def __init__(self, kind: str, size: int) -> None:
        super().__init__()
        self.rnn = nn.LSTM(size, size) if kind == "lstm" else nn.GRU(size, size)
        self.state_size = 2 * size if kind == "lstm" else size
        for name, weight in self.rnn.named_parameters():
            nn.init.zeros_(weight) if name.startswith("bias") else nn.init.orthogonal_(weight)

    def step(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """The output and the next state. Written out, it exports as plain operations."""
        to_input, to_hidden, input_bias, hidden_bias = self.rnn.parameters()
        hidden = state[:, : self.rnn.hidden_size]
        of_input, of_hidden = (
            linear(x, to_input, input_bias),
            linear(hidden, to_hidden, hidden_bias),
        )
        if isinstance(self.rnn, nn.LSTM):
            enter, keep, new, show = (of_input + of_hidden).chunk(4, 1)
            cell = keep.sigmoid() * state[:, self.rnn.hidden_size :] + enter.sigmoid() * new.tanh()
            hidden = show.sigmoid() * cell.tanh()
            return hidden, torch.cat([hidden, cell], 1)
        reset, keep, _ = (of_input + of_hidden).sigmoid().chunk(3, 1)
        new = (of_input.chunk(3, 1)[2] + reset * of_hidden.chunk(3, 1)[2]).tanh()
        hidden = new + keep * (hidden - new)
        return hidden, hidden

    def replay(self, x: Tensor, state: Tensor, steps: Sequences) -> Tensor:
        """The output at each step, from the `state` before each sequence."""
        parts = [part[None].contiguous() for part in state.split(self.rnn.hidden_size, 1)]
        # cuDNN keeps what the backward pass needs only in train mode, which has no dropout here.
        self.rnn.train(torch.is_grad_enabled())
        outputs, _ = self.rnn(steps.padded(x), tuple(parts) if len(parts) == 2 else parts[0])
        self.rnn.eval()
        return steps.unpadded(outputs)
