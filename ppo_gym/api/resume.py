"""`ppo_gym.resume`: continues a run from its last whole checkpoint, or extends it."""

import os
import warnings
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import gymnasium as gym

from ppo_gym.algorithm.advantages import ESTIMATORS
from ppo_gym.algorithm.losses import SURROGATES
from ppo_gym.api.jobs import run_jobs
from ppo_gym.api.stored import check_files_are_its_own, rebuild_agent, rebuild_envs, with_secrets
from ppo_gym.config.fields import Values, checked, checked_setting
from ppo_gym.config.layers import check_settings_exist
from ppo_gym.config.needs import needs_of
from ppo_gym.config.ppo import PPOConfig, merge_layers
from ppo_gym.config.spec import DECLARED
from ppo_gym.config.stages import SETTINGS, StageSettings
from ppo_gym.envs.control.families import suite_of
from ppo_gym.envs.factory import close_envs, held_out_envs
from ppo_gym.errors import InputError, InputWarning, name_and_flag
from ppo_gym.models.hub import pinned
from ppo_gym.ppo import PPO
from ppo_gym.runs.folder import RunFolder
from ppo_gym.runs.names import recorded_name
from ppo_gym.runs.paths import STAGE_RUN
from ppo_gym.runs.recorded import OF_CALLS, check_may_change
from ppo_gym.secrets import HOLD_SECRETS, hidden_in_errors
from ppo_gym.training.callbacks import Callback
from ppo_gym.training.ppo_run import Result
from ppo_gym.writing import user_path

if TYPE_CHECKING:
    from ppo_gym.supervised.stages import Result as StageResult

F = TypeVar("F")

_IN_A_SCRIPT = "Resume it there, with .train(resume=True)."
_DECLARED = {declared.name: declared for declared in fields(StageSettings)} | DECLARED


@hidden_in_errors()
def resume(
    run_dir: str | os.PathLike,
    *,
    callbacks: Sequence[Callback[Any]] = (),
    trust_code: bool = False,
    jobs: int = 1,
    **changes: object,
) -> Any:
    """Continue a run as `ppo-gym resume` does, and give its `Result`.

    `changes` are a new budget (`total_timesteps`, `num_iterations`, or a stage's `epochs`), which
    counts from the run's start, and such settings as `learning_rate` and `kl_coef`. The run records
    them. It stores no secret, so give those again, in `env_kwargs`, `wrap` or `task`. Code that the
    run names is imported only with `trust_code`. A folder of seeds is resumed whole, `jobs` at a
    time, and gives a list.
    """
    changes = _checked(changes)
    path = user_path(run_dir)
    runs = sorted(file.parent for file in path.glob("seed*/config.json"))
    if (path / "config.json").exists() or not runs:
        if runs:
            message = f"{path} is a run itself, so those inside it, such as {runs[0]}, are left."
            warnings.warn(f"{message} Resume each by its name.", InputWarning, stacklevel=2)
        return _resume(path, changes, callbacks, trust_code)
    each = {run.name: partial(_resume, run, changes, callbacks, trust_code) for run in runs}
    env_id = RunFolder.open(runs[0]).config.get("env", {}).get("id")
    envs = [gym.registry[env_id]] if env_id in gym.registry and not suite_of(env_id) else []
    return run_jobs(each, checked("jobs", jobs, int, at_least=1), envs)


def _checked(changes: Values) -> Values:
    check_settings_exist(changes, _DECLARED)
    for name in changes.keys() - set(HOLD_SECRETS):
        check_may_change(name)
    return {name: checked_setting(_DECLARED[name], value) for name, value in changes.items()}


def _resume(
    path: Path, changes: Values, callbacks: Sequence[Callback[Any]], trust_code: bool
) -> "Result | StageResult":
    folder = RunFolder.open(path)
    if os.environ.get("RANK", "0") == "0":
        folder.lock()  # only to refuse before a large model loads
        folder.close()
    folder.checkpoints.check_none_lost()
    is_ppo = "ppo" in folder.config
    own = [*StageSettings.names()]
    if is_ppo:
        own = [*PPOConfig.names(), "fast_paths", *OF_CALLS, *HOLD_SECRETS]
    if foreign := [name for name in changes if name not in own]:
        budget = "--total-timesteps or --num-iterations" if is_ppo else "--epochs"
        raise InputError(
            f"{folder.path} has no setting {name_and_flag(foreign[0])}. Its budget is {budget}."
        )
    if is_ppo:
        return _resume_ppo(folder, changes, callbacks, trust_code)
    return _resume_stage(folder, changes, callbacks, trust_code)


def _resume_ppo(
    folder: RunFolder, changes: Values, callbacks: Sequence[Callback[Any]], trust_code: bool
) -> Result:
    with ExitStack() as opened:
        with folder.reading():
            recorded, parent = folder.config["ppo"], folder.config.get("parent")
            # Once there is a checkpoint, the run no longer needs the one that it started from.
            init_from = None
            if parent and not folder.checkpoints.all():
                init_from = Path(parent["run_dir"], "checkpoints", str(parent["iteration"]))
            here = {"run_dir": folder.path, "init_from": init_from, "quiet": False}
            loss = _built_in(folder, "policy_loss", SURROGATES)
            advantage = _built_in(folder, "advantage", ESTIMATORS)
            config = PPOConfig(**merge_layers([recorded, here, PPOConfig.among(changes)]))
            config = config.resolved(estimator=needs_of(advantage), loss=needs_of(loss))
            folder.check_reference_for(recorded, vars(config))
            held_out = folder.config["eval_env"]
            if held_out and not held_out["follows_from_env"]:
                raise InputError(
                    f"The eval_envs of {folder.path} were built in a script. {_IN_A_SCRIPT}"
                )

            with_secrets(folder, changes)
            of_run = {name: x for name, x in changes.items() if name not in HOLD_SECRETS}
            envs = rebuild_envs(folder, trust_code, _IN_A_SCRIPT, of_run)
            opened.callback(close_envs, envs)
            eval_envs = held_out and held_out_envs(envs, config.eval_episodes, held_out["num_envs"])
            if eval_envs:
                opened.callback(close_envs, eval_envs)
            agent = rebuild_agent(folder, _IN_A_SCRIPT, changes.get("fast_paths"))
        ppo = PPO(envs, agent, config, eval_envs=eval_envs, policy_loss=loss, advantage=advantage)
        return ppo.train(resume=True, callbacks=callbacks, allow_changes=True)


def _resume_stage(
    folder: RunFolder, changes: Values, callbacks: Sequence[Callback[Any]], trust_code: bool
) -> "StageResult":
    # A control run never imports transformers.
    from ppo_gym.supervised.examples import read_examples
    from ppo_gym.supervised.stages import run_stage

    with folder.reading():
        name, model = folder.config["stage"]["name"], folder.config["stage"]["model"]
        data, eval_data = folder.config["data"]["data"], folder.config["data"]["eval_data"]
        given = folder.config["settings"] | {"quiet": False} | StageSettings.among(changes)
        revision = folder.config["stage"].get("commit") or given.get("revision")
        settings = SETTINGS[name].of(given | {"revision": revision})
    if data is None or eval_data is None:
        raise InputError(
            f"The data of {folder.path} was built in a script. Resume it there, with resume=True."
        )
    if not trust_code:
        recorded = folder.config["data"]["fingerprint"]
        read = partial(read_examples, pinned(model, revision), data, eval_data, settings, recorded)
        check_files_are_its_own(folder, lambda: read().fingerprint(recorded) == recorded)
    out, own_name = os.path.split(os.path.abspath(folder.path))
    if own_name != STAGE_RUN:
        raise InputError(
            f'A stage writes its model to the folder above its run. Rename {folder.path} to "'
            f'{STAGE_RUN}", inside a folder of its own.'
        )
    options = {"eval_data": eval_data, "callbacks": callbacks, **vars(settings)}
    return run_stage(name, model, data, out, resume=True, allow_changes=True, **options)


def _built_in(folder: RunFolder, name: str, functions: Mapping[str, F]) -> F:
    """The loss or the estimator that the run names."""
    by_name = {recorded_name(function): function for function in functions.values()}
    if folder.config[name] not in by_name:
        raise InputError(
            f"The {name} of {folder.path} ({folder.config[name]}) is from a script, and a run "
            f"folder holds no code. {_IN_A_SCRIPT}"
        )
    return by_name[folder.config[name]]
