"""Makes the envs of a run again from its `config.json`, running no code that it was not told to."""

from typing import TYPE_CHECKING, Any

from gymnasium.vector import VectorEnv

from ppo_gym.errors import InputError
from ppo_gym.recipes.environments import code_named, make_envs

if TYPE_CHECKING:
    from ppo_gym.runs.folder import RunFolder


def recorded_envs(folder: "RunFolder", trust_code: bool, in_a_script: str) -> VectorEnv:
    """`in_a_script` says what to do if they cannot be made from here."""
    if "ppo" not in folder.config:
        raise InputError(f"{folder.path} is no PPO run. Its model is in the folder above it.")
    env = folder.config["env"]
    if not env["rebuildable"]:
        raise InputError(
            f"The envs of {folder.path} were built in a script, and a run folder holds no code. "
            + in_a_script
        )
    if not trust_code and (code := code_named(env["id"], env["kwargs"])):
        raise InputError(
            f"{folder.path} names Python code ({', '.join(dict.fromkeys(code))}), and importing "
            "that runs it. If you trust it, add --trust-code."
        )
    envs: Any = make_envs(env["id"], env["num_envs"], env["kwargs"])
    recorded = env["settings"].get("held_out_fingerprint")
    if recorded and recorded != envs.describe()["held_out_fingerprint"]:
        raise InputError(
            f"The prompts have changed since {folder.path} was trained, so other ones would be "
            "held out. Put the original file back."
        )
    judges = env["settings"].get("reward_fingerprints")
    if judges and judges != envs.describe()["reward_fingerprints"]:
        raise InputError(
            f"A reward model has changed since {folder.path} was trained, so scores would not "
            "compare. Put the original back, or export the run and train that on the new reward."
        )
    return envs
