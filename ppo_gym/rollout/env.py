"""What PPO asks of a vector env, and what one may offer it beyond Gymnasium's API."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypedDict

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from ppo_gym.config.fields import Values
from ppo_gym.errors import InputError, excerpt, name_and_flag
from ppo_gym.hooks import Hooks
from ppo_gym.rollout.actions import MASK, TO_IGNORE_MASK
from ppo_gym.rollout.chunks import ChunkedEnv, Info
from ppo_gym.rollout.tasks import TaskWeights

# By the attribute that holds their statistics, which is found through any other wrapper.
_NORMALIZERS = {
    "obs_rms": ("NormalizeObservation", "the policy would not work afterwards", "norm_obs"),
    "return_rms": ("NormalizeReward", "scores would be in no fixed unit", "norm_reward"),
}


@dataclass(frozen=True, kw_only=True)
class EnvHooks(Hooks):
    """Optional members of the unwrapped vector env."""

    set_progress: Callable[[int, int], None] | None = None
    """Told the iterations so far and those expected in all, before each rollout."""
    set_first_seed: Callable[[int], None] | None = None
    """Told the seed of the run's first episode, from which the others count on."""
    set_device: Callable[[str], None] | None = None
    """Told the agent's torch device, for any model of its own."""
    release: Callable[[], None] | None = None
    """Told that `train` has ended, so that it can close what it holds open."""
    in_chunks: ChunkedEnv | None = None
    """The same envs, for an agent that acts in chunks. Under a wrapper they are stepped."""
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
    task_weights: TaskWeights | None = None
    """Of a mix of tasks. They are checkpointed, and each task gets curves of its own."""
    autoreset_mode: AutoresetMode | None = None
    """Counts before the metadata's, which some envs share with others."""


class Metadata(TypedDict, total=False):
    autoreset_mode: AutoresetMode
    """An env that names none is refused."""
    can_idle: bool
    """The env takes the `ResetOptions`."""
    must_idle: bool
    """It never restarts by itself, so it plays only whole episodes."""
    has_turns: bool
    """It says which steps are `mid_turn`."""
    takes_limits: bool
    """It takes `max_steps` and `max_length` alone."""


class ResetOptions(TypedDict, total=False):
    may_idle: bool
    """One episode is wanted of each env, so a finished env need not start another."""
    as_they_come: bool
    """An outcome may be given as soon as it is there, though that makes the order unrepeatable."""
    max_steps: int | None
    """The env is to end an episode after this many steps, and score it."""
    max_length: int | None
    """The agent's `longest_sequence`."""


class StepInfo(TypedDict, total=False):
    waiting: np.ndarray
    """`[envs]`, after `may_idle`: these have had their action, and give its outcome later. After
    a reset: these wait for their first turn."""
    step_discount: np.ndarray
    """`[envs]`: discounts what follows this step, on top of gamma. It is 1 where it is left out."""
    mid_turn: np.ndarray
    """`[envs]`: the next step belongs to the same turn, so neither gamma nor lambda acts here."""


class FinalInfo(TypedDict, total=False):
    """Of one env, on the last step of an episode."""

    exclude_episode: bool
    """The episode stays out of the update and the curves."""
    metrics: dict[str, float]
    """Averaged over the episodes and logged by name."""
    ran_out: bool
    """It terminated, but for lack of steps. `mask_truncated` counts it as truncated."""
    was_cut: bool
    """A limit cut some part of it short. Summaries count these."""
    cut_by: str
    """It is excluded because it met a limit that the user did not set, with this setting."""
    task_score: float
    """The return without the env's own shaping. `refill_groups` compares episodes by it."""
    is_success: bool
    task: str
    """In a mix, the task's name."""
    player: str
    outcome: str
    """Against an opponent: "win", "draw" or "loss"."""
    start_id: str
    """Held-out episodes with the same one are repeats, for the standard error."""


def autoreset_mode(envs: VectorEnv) -> AutoresetMode:
    # One env's entry in the base class's dict, such as ALE's, says nothing of another env.
    metadata = {} if envs.metadata is VectorEnv.metadata else envs.metadata
    named = EnvHooks.of(envs.unwrapped).autoreset_mode or metadata.get("autoreset_mode")
    try:
        return AutoresetMode(named)
    except ValueError:
        said = "no autoreset mode" if named is None else f"the autoreset mode {excerpt(named)}"
        raise InputError(
            f"{type(envs.unwrapped).__name__} names {said}, and a wrong guess would lose a step of "
            'each episode. Set its metadata = {"autoreset_mode": MODE}, where MODE is '
            "gymnasium.vector.AutoresetMode.SAME_STEP if it restarts in the step that ends an "
            "episode, NEXT_STEP if in the one after, or DISABLED if reset must be called."
        ) from None


def check_no_normalizer(envs: VectorEnv) -> None:
    """Gymnasium's, around the vector env or inside it. One that is frozen does no harm."""
    layers = [envs]
    while layers[-1] is not envs.unwrapped and hasattr(layers[-1], "env"):
        layers.append(layers[-1].env)
    for attribute, (name, harm, setting) in _NORMALIZERS.items():
        around = (hasattr(x, attribute) and getattr(x, "update_running_mean", 0) for x in layers)
        is_inside = _each_has(envs, attribute) and _each_has(envs, "update_running_mean")
        if any(around) or (is_inside and any(layers[-1].get_attr("update_running_mean"))):  # type: ignore[attr-defined]
            raise InputError(
                f"{name} keeps statistics that no checkpoint holds, so {harm}. Use "
                f"{name_and_flag(setting)} in its place."
            )


def gives_mask(infos: Info | list[Info]) -> bool:
    first = infos[0] if isinstance(infos, list) and infos else infos
    return isinstance(first, Mapping) and (MASK in first or f"{MASK}s" in first)


def offers_mask(envs: VectorEnv, infos: Info | list[Info]) -> bool:
    """Outside the observation. `infos` are those of a reset."""
    has_method = hasattr(envs.unwrapped, "action_masks") or _each_has(envs, "action_masks")
    return has_method or gives_mask(infos)


def missed_mask() -> InputError:
    return InputError(
        "The env says which actions are legal, and the agent does not see it. Have it say so at "
        "each reset too, and in a script wrap each env in "
        f'ppo_gym.envs.ActionMask or, in a native vector env, put the mask under "{MASK}" in the '
        f"observation. {TO_IGNORE_MASK}"
    )


def _each_has(envs: VectorEnv, attribute: str) -> bool:
    base = envs.unwrapped
    return isinstance(base, SyncVectorEnv | AsyncVectorEnv) and all(
        base.call("has_wrapper_attr", attribute)
    )
