"""Action distributions, and checks of action masks.

They are written out because torch.distributions costs more than a small network's forward pass.
"""

import math
from collections.abc import Iterator

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor, nn

from ppo_gym.agents.categorical import categorical_entropy, log_prob_of, sample_categorical
from ppo_gym.errors import InputError
from ppo_gym.rollout.actions import (
    MASK,
    TO_IGNORE_MASK,
    center_and_scale,
    checked_mask_size,
    split_rows,
)
from ppo_gym.spaces import Tree, leaves, map_leaves, parts_of

_MAX_INTEGERS = 256  # in an entry of a Box, where each gets a logit
_MIN_FLOAT_STEPS = 64  # distinct float32 values between a range's center and its bound


class Categorical(nn.Module):
    """For `Discrete`: the actor's outputs are logits."""

    def __init__(self, space: spaces.Discrete) -> None:
        super().__init__()
        self.size, self.start = int(space.n), int(space.start)

    def sample(self, outputs: Tensor, deterministic: bool) -> tuple[Tensor, Tensor]:
        log_probs = outputs.log_softmax(-1)
        index = sample_categorical(log_probs, deterministic)
        return index + self.start, log_prob_of(log_probs, index)

    def score(self, outputs: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        log_probs = outputs.log_softmax(-1)
        return log_prob_of(log_probs, actions - self.start), categorical_entropy(log_probs)

    def probabilities(self, outputs: Tensor) -> Tensor:
        return outputs.softmax(-1)


class MultiCategorical(nn.Module):
    """For `MultiDiscrete` and `MultiBinary`: one independent choice for each entry."""

    start: Tensor

    def __init__(self, counts: np.ndarray, start: np.ndarray) -> None:
        super().__init__()
        self.shape = counts.shape
        self.counts = counts.ravel().tolist()
        self.size = int(counts.sum())
        self.register_buffer("start", torch.tensor(start.ravel()).long(), persistent=False)

    def sample(self, outputs: Tensor, deterministic: bool) -> tuple[Tensor, Tensor]:
        choices = self._choices(outputs)
        indices = [sample_categorical(choice, deterministic) for choice in choices]
        log_prob = torch.stack(list(map(log_prob_of, choices, indices))).sum(0)
        actions = torch.stack(indices, 1) + self.start
        return actions.view(-1, *self.shape), log_prob

    def score(self, outputs: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        choices = self._choices(outputs)
        indices = actions.reshape(actions.shape[0], -1) - self.start
        log_prob = torch.stack(list(map(log_prob_of, choices, indices.unbind(1)))).sum(0)
        return log_prob, categorical_entropy(torch.cat(choices, 1))

    def probabilities(self, outputs: Tensor) -> Tensor:
        return torch.cat(self._choices(outputs), 1).exp()

    def _choices(self, outputs: Tensor) -> list[Tensor]:
        """For each entry of an action, its log-probs `[rows, count]`."""
        return [logits.log_softmax(-1) for logits in outputs.split(self.counts, 1)]


class Gaussian(nn.Module):
    """For `Box`: the actor's outputs are means, and the log std is a state-independent parameter.

    Both are in units of `scale` around `center`. Actions and their densities are in the env's
    units. The env gets an action clipped, and the log-prob is of the sample.
    """

    center: Tensor
    scale: Tensor

    def __init__(self, space: spaces.Box, log_std: float, scale_actions: bool) -> None:
        super().__init__()
        self.shape, self.size = space.shape, math.prod(space.shape)
        self.log_std = nn.Parameter(torch.full((self.size,), log_std))
        center, scale = np.zeros(self.size), np.ones(self.size)
        if scale_actions:
            center, scale = center_and_scale(space)
            _check_float32_resolves(space, center, scale)
        self.is_scaled = bool(center.any() or (scale != 1).any())
        self.log_volume = float(np.log(scale).sum())
        # Saved if scaled, so that weights for another action range are not loaded unnoticed.
        for name, value in (("center", center), ("scale", scale)):
            self.register_buffer(name, torch.tensor(value).float(), persistent=self.is_scaled)

    def sample(self, outputs: Tensor, deterministic: bool) -> tuple[Tensor, Tensor]:
        noise = torch.zeros_like(outputs) if deterministic else torch.randn_like(outputs)
        actions = outputs + noise * self.log_std.exp()
        if self.is_scaled:
            actions = self.center + self.scale * actions
            noise = self._noise(outputs, actions)  # recomputed, to round as the update will
        return actions.view(-1, *self.shape), self._log_density(noise)

    def score(self, outputs: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        noise = self._noise(outputs, actions.reshape(outputs.shape))
        entropy = (self.log_std + 0.5 * math.log(2 * math.pi * math.e)).sum() + self.log_volume
        return self._log_density(noise), entropy.expand(outputs.shape[0])

    def probabilities(self, outputs: Tensor) -> dict[str, Tensor]:
        mean = (self.center + self.scale * outputs).view(-1, *self.shape)
        std = self.scale * self.log_std.exp()
        return {"mean": mean, "std": std.view(self.shape).expand_as(mean)}

    def _noise(self, outputs: Tensor, actions: Tensor) -> Tensor:
        return ((actions - self.center) / self.scale - outputs) / self.log_std.exp()

    def _log_density(self, noise: Tensor) -> Tensor:
        terms = -0.5 * noise.square() - self.log_std - 0.5 * math.log(2 * math.pi)
        return terms.sum(-1) - self.log_volume


def _check_float32_resolves(space: spaces.Box, center: np.ndarray, scale: np.ndarray) -> None:
    """Actions are float32, which a range of float64 can be too narrow or too large for."""
    float32 = np.finfo(np.float32)
    varies = (space.low < space.high).ravel()
    step = np.abs(center) * float32.eps + float32.tiny
    is_too_narrow = space.dtype.itemsize > 4 and (scale < _MIN_FLOAT_STEPS * step)[varies].any()
    if is_too_narrow or np.abs(center).max(initial=0) > float32.max / 16:
        raise InputError(
            f"MLPAgent acts in float32, which cannot tell the actions of {space} apart. Wrap the "
            'env in gymnasium.wrappers.RescaleAction, as --wrap "RescaleAction(-1.0, 1.0)" does.'
        )


class Joint(nn.Module):
    """For `Dict` and `Tuple`: independent parts. An action is one row of floats."""

    def __init__(self, space: Space, log_std: float, scale_actions: bool) -> None:
        super().__init__()
        self._space = space
        self._parts = [distribution_for(x, log_std, scale_actions) for x in leaves(parts_of(space))]
        self.parts = nn.ModuleList(self._parts)
        self.size: int = sum(part.size for part in self._parts)

    def sample(self, outputs: Tensor, deterministic: bool) -> tuple[Tensor, Tensor]:
        drawn = [
            part.sample(part_outputs, deterministic) for part, part_outputs in self._split(outputs)
        ]
        rows = [action.reshape(action.shape[0], -1).float() for action, _ in drawn]
        return torch.cat(rows, 1), torch.stack([log_prob for _, log_prob in drawn]).sum(0)

    def score(self, outputs: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        pairs = zip(self._split(outputs), leaves(split_rows(actions, self._space)), strict=True)
        scores = [
            part.score(part_outputs, action if isinstance(part, Gaussian) else action.long())
            for (part, part_outputs), action in pairs
        ]
        log_prob, entropy = (torch.stack(terms).sum(0) for terms in zip(*scores, strict=True))
        return log_prob, entropy

    def probabilities(self, outputs: Tensor) -> Tree:
        each = (part.probabilities(part_outputs) for part, part_outputs in self._split(outputs))
        return map_leaves(lambda _: next(each), parts_of(self._space))

    def _split(self, outputs: Tensor) -> Iterator[tuple["Distribution", Tensor]]:
        return zip(self._parts, outputs.split([part.size for part in self._parts], 1), strict=True)


Distribution = Categorical | MultiCategorical | Gaussian | Joint


def distribution_for(space: Space, log_std: float, scale_actions: bool) -> Distribution:
    match space:
        case spaces.Dict() | spaces.Tuple() if leaves(parts_of(space)):
            return Joint(space, log_std, scale_actions)
        case spaces.Discrete():
            return Categorical(space)
        case spaces.MultiDiscrete():
            return MultiCategorical(space.nvec, space.start)
        case spaces.MultiBinary():
            return MultiCategorical(np.full(space.shape, 2), np.zeros(space.shape, int))
        case spaces.Box() if np.issubdtype(space.dtype, np.floating):
            return Gaussian(space, log_std, scale_actions)
        case spaces.Box() if space.is_bounded():
            counts = space.high.astype(float) - space.low + 1
            if counts.max() <= _MAX_INTEGERS:
                return MultiCategorical(np.array(counts, int), space.low)
    raise InputError(
        f"MLPAgent cannot act in {space}: it takes Discrete, MultiDiscrete, MultiBinary, a Box of "
        f"floats or of up to {_MAX_INTEGERS} integers, and a Dict or Tuple of those. Wrap the env "
        "to change its actions, or write an agent of your own."
    )


def check_can_mask(observation_space: Space, action_space: Space) -> None:
    size = checked_mask_size(action_space)
    mask = parts_of(observation_space)[MASK]
    if math.prod(getattr(mask, "shape", None) or ()) != size:
        raise InputError(
            f"The mask is {mask}. Give it one entry for each of the {size} choices of "
            f"{action_space}, as ppo_gym.envs.ActionMask does. {TO_IGNORE_MASK}"
        )


def check_mask_values(mask: Tensor, counts: list[int]) -> None:
    """`counts` has the number of choices for each entry of an action."""
    if (mask < 0).any():  # as in a mask to add to logits, where 0 is legal
        raise InputError(f"An action mask is negative. Make it true or false. {TO_IGNORE_MASK}")
    for entry, part in enumerate(mask.reshape(len(mask), -1).split(counts, 1)):
        if not part.any(1).all():
            where = f" in entry {entry}" if len(counts) > 1 else ""
            raise InputError(
                f"An action mask allows no action{where}. End the episode there, or make one "
                "action legal, such as passing."
            )
