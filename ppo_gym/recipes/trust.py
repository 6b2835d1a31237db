"""What a run folder may do unless the user trusts it: run no code, and show no file but its own.

A file is the run's own if the run knows its checksum, or a fingerprint of its rows. Whoever wrote
the folder then had the file already.
"""

import os
import warnings
from collections.abc import Callable

from ppo_gym.data.locations import is_collection
from ppo_gym.data.options import ReadOptions
from ppo_gym.errors import InputError
from ppo_gym.recipes.environments import code_named, find_spec, is_text_env
from ppo_gym.runs.folder import RunFolder
from ppo_gym.runs.inputs import unknown_files

_TRUST = "--trust-code, or trust_code=True"


def check_env_is_harmless(folder: RunFolder) -> None:
    env = folder.config["env"]
    if code := code_named(env["id"], env["kwargs"]):
        raise InputError(
            f"{folder.path} names Python code ({', '.join(dict.fromkeys(code))}), and importing "
            f"that runs it. If you trust it, add {_TRUST}."
        )
    spec = find_spec(env["id"])

    def has_the_same_prompts() -> bool:
        if not is_text_env(spec):
            return False
        from ppo_gym.envs.arguments import load_prompts  # a control run never imports transformers

        kwargs = spec.kwargs | env["kwargs"]
        column = kwargs.get("prompt_column", "prompt")
        options = ReadOptions(kwargs.get("encoding"), env["settings"].get("data_version", 1))
        both = load_prompts(
            kwargs.get("prompts"),
            kwargs.get("eval_prompts"),
            column,
            may_lack_prompt=True,
            options=options,
        )
        recorded = [env["settings"][f"{split}_fingerprint"] for split in ("training", "held_out")]
        return recorded == [prompts.fingerprint() if prompts else None for prompts in both]

    check_files_are_its_own(folder, has_the_same_prompts)


def check_files_are_its_own(folder: RunFolder, has_the_same_rows: Callable[[], bool]) -> None:
    """Nothing that `has_the_same_rows` raises or warns is shown, because it may quote a file."""
    files = unknown_files(folder.config)
    if not files:
        return
    try:
        with warnings.catch_warnings(action="ignore"):
            if all(os.path.isfile(x) or is_collection(x) for x in files) and has_the_same_rows():
                return
    except InputError:
        pass
    raise InputError(
        f"{folder.path} names {' and '.join(files)}, and its data or prompts have changed since "
        f"it was trained, or were never those. Put the original back or, to let the run read it, "
        f"add {_TRUST}."
    )
