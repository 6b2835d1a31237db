"""What a vector env may offer PPO beyond Gymnasium's API. A plain one needs none of it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypedDict

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from ppo_gym.hooks import Hooks
from ppo_gym.settings import Values

Info = dict[str, Any]
"""Gymnasium's `info`, in which an env may put anything."""


@dataclass(frozen=True, kw_only=True)
class EnvHooks(Hooks):
    """Optional members of the unwrapped vector env."""

    set_progress: Callable[[int, int], None] | None = None
    """Told the iterations so far and those expected in all, before each rollout."""
    set_device: Callable[[str], None] | None = None
    """Told the agent's torch device, for any model of its own."""
    describe: Callable[[], Values] = dict
    """Its settings, for the run's `config.json`."""
    held_out: Callable[[], VectorEnv] | None = None
    """Makes the envs to evaluate on."""
    held_out_of: VectorEnv | None = None
    """On such envs: those that made them."""
    max_episode_steps: int | None = None
    """The most that an episode can have, if its spec does not say."""
    compares_groups: bool = False
    """Its rewards depend on the rest of an episode's group, so evaluation plays groups too."""
    autoreset_mode: AutoresetMode | None = None
    """Counts before the metadata's, which some envs share with others."""


class Metadata(TypedDict, total=False):
    autoreset_mode: AutoresetMode
    """An env that names none is refused."""
    can_idle: bool
    """The env takes the reset option `may_idle`."""


class ResetOptions(TypedDict, total=False):
    may_idle: bool
    """One episode is wanted of each env, so a finished env need not start another."""


class StepInfo(TypedDict, total=False):
    waiting: np.ndarray
    """`[envs]`, after `may_idle`: these have had their action, and give its outcome later."""
    step_discount: np.ndarray
    """`[envs]`: discounts what follows this step, on top of gamma. It is 1 where it is left out."""


class FinalInfo(TypedDict, total=False):
    """Of one env, on the last step of an episode."""

    exclude_episode: bool
    """The episode stays out of the update and the curves."""
    metrics: dict[str, float]
    """Averaged over the episodes and logged by name."""
    ran_out: bool
    """It terminated, but for lack of steps. `mask_truncated` counts it as truncated."""
    task_score: float
    """The return without the env's own shaping. `refill_groups` compares episodes by it."""
    is_success: bool
    start_id: str
    """Held-out episodes with the same one are repeats, for the standard error."""
