"""From an agent's actions, one row each, to what a vector env takes.

For a `Dict` or `Tuple` space a row is its parts, each flattened, side by side as floats.
"""

import math

import numpy as np
from gymnasium import Space, spaces
from gymnasium.vector import VectorEnv
from gymnasium.vector.utils import batch_space

from ppo_gym.errors import InputError
from ppo_gym.spaces import Tree, leaves, map_leaves, parts_of

MASK = "action_mask"  # the key of an observation that says which actions are legal
TO_IGNORE_MASK = "To ignore the mask, set action_mask=False (--no-action-mask)."
Composite = spaces.Dict | spaces.Tuple
_NO_BOUND = 1e9  # a bound this large, and far beyond the other one, stands for infinity


def is_continuous(space: Space) -> bool:
    return isinstance(space, spaces.Box) and space.dtype.kind == "f"


def has_densities(space: Space) -> bool:
    """Whether any part of an action is continuous."""
    return any(map(is_continuous, leaves(parts_of(space))))


def center_and_scale(space: spaces.Box) -> tuple[np.ndarray, np.ndarray]:
    """For each entry of a `Box` of floats: the middle and half the width of the range to explore.

    Without a second bound, that range is [-1, 1] if this fits, and else it starts at the one bound.
    """
    low, high = (x.ravel().astype(float) for x in (space.low, space.high))
    largest = min(_NO_BOUND, float(np.finfo(space.dtype.name).max))
    no_low, no_high = (low <= -largest) & (low / 1e3 < high), (high >= largest) & (high / 1e3 > low)
    low = np.where(no_high, low.clip(min=-1), low)
    high = np.where(no_low, high.clip(max=1), high)
    low = np.where(no_low & ~no_high, high - 2 * np.abs(high).clip(1, 1e300), low)
    high = np.where(no_high, low + 2 * np.abs(low).clip(1, 1e300), high)
    return low / 2 + high / 2, np.where(high > low, high / 2 - low / 2, 1.0)


def row_format(space: Space) -> tuple[np.dtype, tuple[int, ...]]:
    if isinstance(space, Composite):
        return np.dtype(np.float32), (sum(math.prod(x.shape) for x in leaves(parts_of(space))),)
    return np.dtype(space.dtype), space.shape or ()


def split_rows(rows: Tree, space: Space) -> Tree:
    """An array or a tensor, as the parts of the space."""
    if not isinstance(space, Composite):
        return rows
    end = 0

    def next_part(part: spaces.Box) -> Tree:
        nonlocal end
        start, end = end, end + math.prod(part.shape)
        return rows[:, start:end].reshape(rows.shape[0], *part.shape)

    return map_leaves(next_part, parts_of(space))


def for_env(rows: np.ndarray, space: Space) -> Tree:
    """Of the space's dtypes and, in a `Box`, clipped to its bounds."""
    if isinstance(space, Composite):
        return map_leaves(for_env, split_rows(rows, space), parts_of(space))
    if isinstance(space, spaces.Box) and len(rows):
        rows = np.minimum(np.maximum(rows, space.low), space.high)  # np.clip has more overhead
    return rows.astype(space.dtype, copy=False)


def mask_size(space: Space) -> int | None:
    """One entry for each choice, of a space that can be masked."""
    if isinstance(space, spaces.Discrete):
        return int(space.n)
    return int(space.nvec.sum()) if isinstance(space, spaces.MultiDiscrete) else None


def checked_mask_size(space: Space) -> int:
    if (size := mask_size(space)) is None:
        raise InputError(
            f"Masks are for Discrete and MultiDiscrete actions, and these are {space}. "
            + TO_IGNORE_MASK
        )
    return size


def has_choices(space: Space) -> bool:
    """Whether any part of an action is discrete, so that a mask could mean something."""
    kinds = spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary
    return any(isinstance(x, kinds) and not is_continuous(x) for x in leaves(parts_of(space)))


def holds_mask(observation_space: Space) -> bool:
    return isinstance(observation_space, spaces.Dict) and MASK in observation_space.spaces


class Filler:
    """Actions for envs that have finished, and must be stepped with the others."""

    def __init__(self, envs: VectorEnv, seed: int) -> None:
        self._single, self._count = envs.single_action_space, envs.num_envs
        self._space = envs.action_space
        if self._space == self._single:  # EnvPool's is not batched
            self._space = batch_space(self._single, envs.num_envs)
        self._space.seed(seed)
        self._rng, self._ignored = np.random.default_rng(seed), self._space.sample()

    def around(self, rows: np.ndarray, live: np.ndarray, obs: Tree, is_played: bool) -> Tree:
        """The actions of all envs, given the live ones'. Filler that `is_played` is new each time,
        because the action that ended one episode could end another at every step."""
        if len(rows) == self._count:
            return for_env(rows, self._single)
        actions = self.drawn(obs) if is_played else map_leaves(np.copy, self._ignored)
        if len(rows):
            map_leaves(
                lambda x, given: x.__setitem__(live, given), actions, for_env(rows, self._single)
            )
        return actions

    def drawn(self, obs: Tree) -> Tree:
        actions, space = self._space.sample(), self._single
        mask = obs.get(MASK) if isinstance(obs, dict) else None
        if not isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
            return actions
        if not isinstance(mask, np.ndarray) or mask[0].size != mask_size(space):
            return actions
        chances = (mask.reshape(len(mask), -1) != 0) + self._rng.random((len(mask), mask[0].size))
        counts = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec)
        legal = [part.argmax(1) for part in np.split(chances, counts.cumsum()[:-1], 1)]
        return (np.stack(legal, 1).reshape(actions.shape) + space.start).astype(space.dtype)
