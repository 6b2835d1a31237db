"""`ppo_gym.resume`: continues a run from its last whole checkpoint, or extends it."""

import os
import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import gymnasium as gym

from ppo_gym.api import stored
from ppo_gym.api.build import build
from ppo_gym.api.jobs import run_jobs
from ppo_gym.config.fields import Values, checked
from ppo_gym.config.layers import checked_settings
from ppo_gym.config.spec import RESUME_FLAGS, RunSpec, check_may_change, flags_of
from ppo_gym.envs.control.families import suite_of
from ppo_gym.envs.factory import closing_envs
from ppo_gym.errors import InputError, InputWarning, name_and_flag
from ppo_gym.models.hub import pinned
from ppo_gym.runs.folder import RunFolder
from ppo_gym.runs.paths import STAGE_RUN
from ppo_gym.runs.record import reading
from ppo_gym.secrets import hidden_in_errors
from ppo_gym.training.callbacks import Callback
from ppo_gym.training.ppo_run import Result
from ppo_gym.writing import user_path

if TYPE_CHECKING:
    from ppo_gym.supervised.stages import Result as StageResult

_IN_A_SCRIPT = "Resume it there, with .train(resume=True)."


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
    changes = checked_settings(changes, RESUME_FLAGS)
    for name in changes:
        check_may_change(name)
    path = user_path(run_dir)
    runs = sorted(file.parent for file in path.glob("seed*/config.json"))
    if (path / "config.json").exists() or not runs:
        if runs:
            message = f"{path} is a run itself, so those inside it, such as {runs[0]}, are left."
            warnings.warn(f"{message} Resume each by its name.", InputWarning, stacklevel=2)
        return _resume(path, changes, callbacks, trust_code)
    each = {run.name: partial(_resume, run, changes, callbacks, trust_code) for run in runs}
    env_id = getattr(RunFolder.open(runs[0]).record.parts().get("env"), "env_id", "")
    envs = [gym.registry[env_id]] if env_id in gym.registry and not suite_of(env_id) else []
    return run_jobs(each, checked("jobs", jobs, int, at_least=1), envs)


def _resume(
    path: Path, changes: Values, callbacks: Sequence[Callback[Any]], trust_code: bool
) -> "Result | StageResult":
    run = RunFolder.open(path)
    if os.environ.get("RANK", "0") == "0":
        run.lock()  # only to refuse before a large model loads
        run.close()
    run.checkpoints.check_none_lost()
    is_ppo = isinstance(run.record.spec, RunSpec)
    own = flags_of(*map(type, run.record.parts().values()))
    if foreign := [name for name in changes if name not in own]:
        budget = "--total-timesteps or --num-iterations" if is_ppo else "--epochs"
        raise InputError(
            f"{run.path} has no setting {name_and_flag(foreign[0])}. Its budget is {budget}."
        )
    changes = {"quiet": False} | changes
    if not is_ppo:
        return _resume_stage(run, changes, callbacks, trust_code)
    with reading(run.path):
        ppo = build(_changed_spec(run, changes, trust_code), run)
    with closing_envs(ppo.envs, ppo.eval_envs):
        return ppo.train(resume=True, callbacks=callbacks, allow_changes=True)


def _changed_spec(run: RunFolder, changes: Values, trust_code: bool) -> RunSpec:
    parts = "policy_loss", "advantage", "eval_envs", "env", "agent", *run.record.custom
    stored.check_built_in(run, parts, _IN_A_SCRIPT)
    stored.check_trusted(run, run.spec.own.code().values(), trust_code)
    # Once there is a checkpoint, the run no longer needs the one that it started from.
    parent, init_from = run.record.parent, None
    if parent and not run.checkpoints.all():
        init_from = Path(parent["run_dir"], "checkpoints", str(parent["iteration"]))
    tuned = {name: x for name, x in changes.items() if not RESUME_FLAGS[name].may_hold_secret}
    spec = run.spec.changed(tuned | {"run_dir": run.path, "init_from": init_from})
    run.check_reference_for(run.spec.ppo, spec.ppo)

    if "sampler" not in changes:
        stored.check_sampler(run, trust_code)
    env = stored.with_secrets(run, changes)
    if not trust_code:
        stored.check_is_harmless(run, env)
    env = stored.usable_env(run, env.changed(env.among(tuned)), trust_code)
    return replace(spec, env=env, own=replace(spec.own, trust_code=trust_code))


def _resume_stage(
    run: RunFolder, changes: Values, callbacks: Sequence[Callback[Any]], trust_code: bool
) -> "StageResult":
    # A control run never imports transformers.
    from ppo_gym.supervised.examples import read_examples
    from ppo_gym.supervised.stages import run_stage

    settings = replace(run.record.spec, **changes)
    if settings.data is None or settings.eval_data is None:
        raise InputError(
            f"The data of {run.path} was built in a script. Resume it there, with resume=True."
        )

    def has_the_same_rows() -> bool:
        examples = read_examples(pinned(settings.model, settings.revision), settings)
        return examples.fingerprint(run.record) == run.record.built["stage"]["data_fingerprint"]

    if not trust_code:
        with reading(run.path):
            stored.check_files_are_its_own(run, settings, has_the_same_rows)
    out, own_name = os.path.split(os.path.abspath(run.path))
    if own_name != STAGE_RUN:
        raise InputError(
            f'A stage writes its model to the folder above its run. Rename {run.path} to "'
            f'{STAGE_RUN}", inside a folder of its own.'
        )
    options: Values = {"resume": True, "allow_changes": True, "callbacks": callbacks}
    return run_stage(type(settings), out, **options, **vars(settings))
