"""What is checked before the spec of a stored run is built, and while it is.

Unless the user trusts it, a run folder runs no code, and shows no file but its own. A file is its
own if it knows the checksum, or a fingerprint of the rows: whoever wrote it then had the file.
`in_a_script` says what to do where a part cannot be made from here.
"""

import os
import re
import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from itertools import product
from typing import NoReturn

from gymnasium.vector import VectorEnv

from ppo_gym.api.resolve import with_whole_paths
from ppo_gym.config.agents import LanguageSettings
from ppo_gym.config.envs import ControlEnvSettings, TextEnvSettings
from ppo_gym.config.fields import Settings, Values
from ppo_gym.config.spec import FLAGS
from ppo_gym.data.locations import is_collection
from ppo_gym.envs.control.named_wrappers import NamedWrapper
from ppo_gym.envs.factory import code_named
from ppo_gym.errors import InputError, excerpt, flag, name_and_flag
from ppo_gym.rollout.env import EnvHooks
from ppo_gym.runs.differences import what_changed
from ppo_gym.runs.folder import RunFolder
from ppo_gym.runs.inputs import unknown_files
from ppo_gym.runs.migrations import has_same_base
from ppo_gym.secrets import MARKER, redacted

_TRUST = "--trust-code, or trust_code=True"
_FINGERPRINTS = {
    "held_out_fingerprint": "other ones would be held out. Put the original file back.",
    "opponent_fingerprint": "scores would not compare. Put it back, or evaluate with --opponent.",
    "reward_fingerprints": (
        "scores would not compare. Put the original back, or export the run and train that on the "
        "new reward."
    ),
}

Env = ControlEnvSettings | TextEnvSettings


def check_built_in(run: RunFolder, parts: Iterable[str], in_a_script: str) -> None:
    """Refuses a run in which one of these parts was a script's own."""
    custom, agent = dict(run.record.custom), run.spec.agent
    is_unnamed = isinstance(agent, LanguageSettings) and not (agent.model and agent.tokenizer)
    if is_unnamed or (agent is None and run.spec.own.agent is None):
        custom.setdefault("agent", "LanguageAgent")
    for part in filter(custom.__contains__, parts):
        what = f"The {part} of {run.path} ({custom[part]}) was"
        if part in ("env", "eval_envs"):
            what = f"The {'envs' if part == 'env' else part} of {run.path} were"
        raise InputError(f"{what} built in a script, and a run folder holds no code. {in_a_script}")


def usable_env(run: RunFolder, env: Env, trust_code: bool) -> Env:
    """`env` is the run's, with whatever the user has replaced. Trust is never the run's to give."""
    for name, task in env.by_task().items():
        if any(
            MARKER in str(x) for k, x in task.given().items() if not task.declared()[k].verbatim
        ):
            raise InputError(
                f'The task "{name}" of {run.path} was given a secret, which no run stores. Make '
                "the run again with its tasks, and call train(resume=True)."
            )
    for name, value in env.given().items():
        if not (env.declared()[name].verbatim or name == "tasks") and MARKER in str(value):
            _refuse_missing_secret(run, name, value)
    return replace(env, trust_code=trust_code) if isinstance(env, TextEnvSettings) else env


def with_secrets(run: RunFolder, given: Values) -> Env:
    """The run's env, with the secrets in settings that are given again. Nothing else may differ."""
    env = run.spec.env
    own: Values = {
        name: given[name] for name, x in FLAGS.items() if x.may_hold_secret and given.get(name)
    }
    if foreign := own.keys() - env.declared().keys():
        raise InputError(f"{run.path} has no setting {name_and_flag(min(foreign))}. Leave it out.")
    if "mcp" in own:
        own["mcp"] = tuple(with_whole_paths({"mcp": own["mcp"]})["mcp"])
    if "wrap" in own:  # among those that the run added itself
        by_record = {redacted(str(x)): str(x) for x in map(NamedWrapper.parse, own["wrap"])}
        wrappers = [by_record.pop(redacted(x), x) for x in env.given()["wrap"]]
        own["wrap"] = (*wrappers, *by_record.values())
    then, now = env.given() | (env.env_kwargs or {}), dict(own)
    now |= now.pop("env_kwargs", {})
    for key, value in now.items():
        before, after = redacted(then.get(key), (key,)), redacted(value, (key,))
        if before != after:
            raise InputError(
                f"{run.path} keeps its {key}, which is {excerpt(before)} and not {excerpt(after)}. "
                "Only a secret may be another. To change more, start a new run from this one with "
                "init_from (--init-from)."
            )
    more = own.pop("env_kwargs", None)
    return with_env_kwargs(replace(env, **own), more)


def with_env_kwargs(env: Env, more: Values | None) -> Env:
    return replace(env, env_kwargs=(env.env_kwargs or {}) | more) if more else env


def check_trusted(run: RunFolder, code: Iterable[str | None], trust_code: bool) -> None:
    if (named := list(dict.fromkeys(map(str, filter(None, code))))) and not trust_code:
        raise InputError(
            f"{run.path} names Python code or a server ({', '.join(named)}), and using that "
            f"runs it. If you trust it, add {_TRUST}."
        )


def check_is_harmless(run: RunFolder, env: Env, facts: Values | None = None) -> None:
    """`env` is the run's, less any part that will not be used. `facts` are those of one task."""
    facts = facts or run.record.built["env"]
    if env.tasks:
        for name, task in env.by_task().items():
            check_is_harmless(run, task, facts.get("tasks", {}).get(name))
        return
    check_trusted(run, code_named(str(env.env_id), env.for_make_vec()), False)

    def has_the_same_prompts() -> bool:
        if not isinstance(env, TextEnvSettings):
            return False
        from ppo_gym.envs.text.arguments import load_prompts  # a control run never imports it

        recorded = [facts[f"{split}_fingerprint"] for split in ("training", "held_out")]
        return recorded == [x.fingerprint() if x else None for x in load_prompts(env)]

    check_files_are_its_own(run, env, has_the_same_prompts)


def check_files_are_its_own(
    run: RunFolder, settings: Settings, has_the_same_rows: Callable[[], bool]
) -> None:
    """Nothing that `has_the_same_rows` raises or warns is shown, because it may quote a file."""
    files = unknown_files([settings], run.record.inputs)
    if not files:
        return
    with suppress(InputError), warnings.catch_warnings(action="ignore"):
        if all(os.path.isfile(x) or is_collection(x) for x in files) and has_the_same_rows():
            return
    raise InputError(
        f"{run.path} names {' and '.join(files)}, and its data or prompts have changed since it "
        f"was trained, or were never those. Put the original back or, to let the run read it, add "
        f"{_TRUST}."
    )


def check_sampler(run: RunFolder, trust_code: bool) -> None:
    """A folder from elsewhere must not decide where the user's prompts and key are sent."""
    for url in getattr(run.spec.agent, "sampler", ()):
        is_local = re.fullmatch(r"https?://(localhost|127\.0\.0\.1|\[::1\])(:\d+)?(/v1)?/?", url)
        if MARKER in url or not (is_local or trust_code):
            raise InputError(
                f"{run.path} sampled on {excerpt(url)}. Name the server again, with --sampler URL, "
                "or sample here, with --sampler none."
            )


def end_tokens(run: RunFolder) -> tuple[int, ...]:
    """Those that the run had. A generation config may name some that no reply can have."""
    facts = run.record.built["env"]
    return tuple(token for token in facts["end_tokens"] if token < facts["action_space"]["n"])


def check_same_task(run: RunFolder, envs: VectorEnv) -> None:
    then, now = run.record.built["env"], EnvHooks.of(envs).describe()
    pairs = [(then, now), *((x, now["tasks"][name]) for name, x in then.get("tasks", {}).items())]
    for (then, now), (name, consequence) in product(pairs, _FINGERPRINTS.items()):
        if then.get(name) and then[name] != now.get(name):
            what = what_changed(name, run.record)
            raise InputError(f"Since {run.path} was trained, {what}, so {consequence}")


def check_same_base(run: RunFolder, checksums: Values) -> None:
    if not has_same_base(run.record.built["agent"], checksums):
        raise InputError(
            f'"{run.spec.flags()["model"]}" has changed since {run.path} was trained on top of it. '
            'Put the original back, or point "model" in config.json to it.'
        )


def _refuse_missing_secret(run: RunFolder, name: str, value: object) -> NoReturn:
    how = f"{flag(name)} ..."
    if isinstance(value, dict):
        name, value = next((key, x) for key, x in value.items() if MARKER in str([key, x]))
        how = f"--env-kwargs {name}=..."
    raise InputError(
        f"{run.path} was given a secret, which no run stores: {name} is {excerpt(value)}. Give it "
        f"again, with {how} or the keyword of that name."
    )
