"""Refuses a vector env that PPO would learn the wrong thing from."""

from collections.abc import Mapping

from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from ppo_gym.algorithm.env import EnvHooks, Info
from ppo_gym.compute.actions import MASK, TO_IGNORE_MASK
from ppo_gym.errors import InputError, excerpt
from ppo_gym.settings import name_and_flag

# By the attribute that holds their statistics, which is found through any other wrapper.
_NORMALIZERS = {
    "obs_rms": ("NormalizeObservation", "the policy would not work afterwards", "norm_obs"),
    "return_rms": ("NormalizeReward", "scores would be in no fixed unit", "norm_reward"),
}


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
