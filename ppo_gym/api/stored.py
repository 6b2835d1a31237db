"""What a run folder may do unless the user trusts it: run no code, and show no file but its own.

A file is the run's own if the run knows its checksum, or a fingerprint of its rows. Whoever wrote
the folder then had the file already.
"""

import os
import warnings
from collections.abc import Callable

from gymnasium.vector import VectorEnv

from ppo_gym import agents
from ppo_gym.algorithm.agent import Agent
from ppo_gym.config.envs import TextSettings
from ppo_gym.config.fields import Values
from ppo_gym.data.locations import is_collection
from ppo_gym.data.options import ReadOptions
from ppo_gym.envs.control.named_wrappers import NamedWrapper
from ppo_gym.envs.factory import code_named, find_spec, is_text_env, make_envs, try_a_step
from ppo_gym.envs.registration import GYMNASIUM
from ppo_gym.errors import InputError, excerpt, name_and_flag
from ppo_gym.models.hub import pinned
from ppo_gym.rollout.env import EnvHooks
from ppo_gym.runs.folder import RunFolder
from ppo_gym.runs.inputs import unknown_files
from ppo_gym.runs.names import LANGUAGE_AGENT, MLP_AGENT
from ppo_gym.runs.recorded import READ_BY_MODEL, has_same_base, what_changed
from ppo_gym.runs.spaces import space_from_json
from ppo_gym.secrets import MARKER, redacted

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
        from ppo_gym.envs.text.arguments import (
            load_prompts,  # a control run never imports transformers
        )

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


_FINGERPRINTS = {
    "held_out_fingerprint": "other ones would be held out. Put the original file back.",
    "reward_fingerprints": (
        "scores would not compare. Put the original back, or export the run and train that on the "
        "new reward."
    ),
}


def check_is_ppo(folder: RunFolder) -> None:
    if "ppo" in folder.config:
        return
    if (folder.path.absolute().parent / "config.json").exists():
        raise InputError(f"{folder.path} is no PPO run. Its model is in the folder above it.")
    raise InputError(f"{folder.path} is no PPO run, and has written no model yet. Resume it.")


def with_secrets(folder: RunFolder, given: Values) -> None:
    """Puts secrets back into the env's arguments in `folder.config`, from settings that are given
    again. Nothing but their secrets may differ from what the run recorded."""
    kwargs = folder.config["env"]["kwargs"]
    is_text = "tokenizer" in folder.config["env"]["settings"]
    own = (kwargs.get("env_kwargs") or {}) if is_text else kwargs
    places = [(own, key, value) for key, value in (given.get("env_kwargs") or {}).items()]
    if "task" in given:
        places.append((kwargs, "task", given["task"]))
    if "wrap" in given:
        named = [str(NamedWrapper.parse(x)) for x in given["wrap"]]
        by_record = {redacted(x): x for x in named}
        wrappers = [by_record.pop(redacted(x), x) for x in kwargs.get("wrappers", ())]
        places.append((kwargs, "wrappers", wrappers + list(by_record.values())))
    for arguments, key, value in places:
        then, now = redacted({key: arguments.get(key)})[key], redacted({key: value})[key]
        if then != now:
            raise InputError(
                f"{folder.path} keeps its {key}, which is {excerpt(then)} and not {excerpt(now)}. "
                "Only a secret may be another. To change more, start a new run from this one with "
                "init_from (--init-from)."
            )
        arguments[key] = value


def _check_has_secrets(folder: RunFolder, kwargs: Values) -> None:
    for key, value in (kwargs | (kwargs.get("env_kwargs") or {})).items():
        if key not in (*READ_BY_MODEL, "env_kwargs") and MARKER in str(value):
            flag = {"wrappers": "--wrap ...", "task": "--task ..."}.get(
                key, f"--env-kwargs {key}=..."
            )
            raise InputError(
                f"{folder.path} was given a secret, which no run stores: {key} is "
                f"{excerpt(value)}. Give it again, with {flag} or the keyword of that name."
            )


def rebuild_envs(
    folder: RunFolder,
    trust_code: bool,
    in_a_script: str,
    changes: Values | None = None,
    overrides: Values | None = None,
) -> VectorEnv:
    """Those of `changes` that are a text env's settings replace the recorded ones, and so do
    all `overrides`, which are arguments of the env."""
    check_is_ppo(folder)
    env = folder.config["env"]
    if not env["rebuildable"]:
        raise InputError(
            f"The envs of {folder.path} were built in a script, and a run folder holds no code. "
            + in_a_script
        )
    if not trust_code:
        check_env_is_harmless(folder)
    kwargs = dict(env["kwargs"])
    _check_has_secrets(folder, kwargs | (overrides or {}))
    of_text = TextSettings.among(changes or {})
    if is_text_env(find_spec(env["id"])):
        kwargs |= of_text | _as_it_was(folder.config) | {"trust_code": trust_code}
    elif foreign := of_text.keys() - {"fast_paths"}:
        raise InputError(f"{name_and_flag(min(foreign))} is for text tasks. Leave it out.")
    else:
        try:
            try_a_step(env["id"], kwargs | (overrides or {}))
        except InputError as error:
            error.add_note(f"Its arguments are those in {folder.path / 'config.json'}.")
            raise
    envs = make_envs(env["id"], env["num_envs"], kwargs | (overrides or {}))

    then, now = env["settings"], EnvHooks.of(envs).describe()
    for name, consequence in _FINGERPRINTS.items():
        if then.get(name) and then[name] != now[name]:
            what = what_changed(name, folder.config)
            raise InputError(f"Since {folder.path} was trained, {what}, so {consequence}")
    return envs


def _as_it_was(config: Values) -> Values:
    """Arguments that keep a text env from following later changes to the hub or to our rules."""
    env, agent = config["env"], config["agent"]
    tokens = env["settings"]["end_tokens"]  # a generation config may name some that no reply has
    kwargs: Values = (
        {"end_tokens": tokens} if max(tokens, default=0) < env["action_space"]["n"] else {}
    )
    tokenizer = env["settings"]["tokenizer"]
    if agent.get("commit") and tokenizer == agent["settings"]["model"]:
        kwargs["tokenizer"] = pinned(tokenizer, agent["commit"])
    if env["kwargs"].get("prompts") is not None:
        kwargs["data_version"] = env["settings"].get("data_version", 1)
    if env["id"] == GYMNASIUM and "data_version" not in env["settings"]:  # before games had masks
        kwargs["env_kwargs"] = (env["kwargs"].get("env_kwargs") or {}) | {"action_mask": False}
    return kwargs


def rebuild_agent(folder: RunFolder, in_a_script: str, fast_paths: bool | None = None) -> Agent:
    """As it was before training."""
    recorded, env = folder.config["agent"], folder.config["env"]
    settings = dict(recorded.get("settings", {}))
    if fast_paths is not None:
        settings["fast_paths"] = fast_paths
    if recorded["class"] == MLP_AGENT:
        observation_space = space_from_json(env["observation_space"])
        return agents.MLPAgent(observation_space, space_from_json(env["action_space"]), **settings)
    if recorded["class"] != LANGUAGE_AGENT or not (settings["model"] and settings["tokenizer"]):
        raise InputError(
            f"The agent of {folder.path} ({recorded['class']}) was built in a script. {in_a_script}"
        )
    if recorded.get("commit"):
        settings["revision"] = recorded["commit"]
    settings.setdefault("lora_targets", "all-linear")  # as the first two releases had it
    agent = agents.LanguageAgent(**settings)
    agent.check_spaces(*(space_from_json(env[f"{x}_space"]) for x in ("observation", "action")))
    if not has_same_base(recorded, agent.describe_weights()):
        raise InputError(
            f'"{settings["model"]}" has changed since {folder.path} was trained on top of it. Put '
            'the original back, or point "model" in config.json to it.'
        )
    return agent
