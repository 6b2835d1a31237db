"""`ppo_gym.make`: what `ppo-gym train` sets up, from a script."""

import copy
import os
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, cast, overload

from ppo_gym import limits
from ppo_gym.algorithm.own_parts import reached_state
from ppo_gym.api import own
from ppo_gym.api.build import build, build_envs
from ppo_gym.api.jobs import run_jobs
from ppo_gym.api.resolve import resolve
from ppo_gym.config.envs import TextEnvSettings
from ppo_gym.config.fields import Values
from ppo_gym.config.layers import given_settings
from ppo_gym.config.own import OwnSettings
from ppo_gym.config.spec import FLAGS, LaunchSettings, RunSpec
from ppo_gym.envs.factory import closing_envs, find_spec
from ppo_gym.errors import InputError
from ppo_gym.ppo import PPO
from ppo_gym.runs.paths import check_free
from ppo_gym.training.callbacks import Callback
from ppo_gym.training.ppo_run import Result
from ppo_gym.training.report import Report
from ppo_gym.training.trackers import create_mlflow_store
from ppo_gym.writing import user_path

Location = str | os.PathLike
Env = str | Callable[..., object]


class SeedRuns:
    """A run for each seed. Each is built when its turn comes, so one model is in memory a job."""

    def __init__(self, given: Values) -> None:
        run = LaunchSettings(**LaunchSettings.among(given))
        if given.get("program") and not given.get("tasks"):
            given = {"env_id": "ppo_gym/Text-v0"} | given
        if given.get("env_id") is None and not given.get("tasks"):
            raise InputError("Name an env, such as CartPole-v1. See ppo-gym train --help.")
        if not run.seed:
            raise InputError("seed (--seed) is empty. Give at least one, or leave it out.")
        limits.SEEDS.check(len(run.seed), "seed (--seed) has at least", "Give fewer.")
        ids = [
            x.get("env_id")
            for x in (given, *(given.get("tasks") or {}).values())
            if isinstance(x, dict)
        ]
        # Each job imports the others itself.
        self._specs = [find_spec(x) for x in ids if isinstance(x, str) and ":" not in x]
        self._jobs = run.jobs
        self._run_dir = given.get("run_dir")
        self.settings: list[Values] = [given | {"seed": seed} for seed in dict.fromkeys(run.seed)]
        if len(self.settings) > 1 and self._run_dir is not None:
            for settings in self.settings:
                settings["run_dir"] = Path(self._run_dir, f"seed{settings['seed']}")

    def train(
        self,
        resume: bool = False,
        *,
        callbacks: Sequence[Callback[Report]] = (),
        allow_changes: bool = False,
    ) -> list[Result]:
        """`PPO.train` for each seed. With `jobs`, each process calls its own copy of a callback."""
        if self.settings[0].get("preview"):
            print(_preview(resolve(self.settings[0])))
            return []
        if min(self._jobs, len(self.settings)) > 1 and self.settings[0].get("sampler"):
            _check_server_can_be_shared(resolve(self.settings[0]).flags())
        if self._run_dir is not None and len(self.settings) > 1:
            check_free(user_path(self._run_dir))
        if self._run_dir is not None and not resume:
            for settings in self.settings:
                check_free(user_path(settings["run_dir"]))
        options: Values = {"resume": resume, "callbacks": callbacks, "allow_changes": allow_changes}
        options = {name: value for name, value in options.items() if value}
        if self._jobs > 1 and "mlflow" in self.settings[0].get("log_to", ()):
            create_mlflow_store()
        train = _train if len(self.settings) == 1 else _train_apart
        jobs = {f"seed {x['seed']}": partial(train, x, options) for x in self.settings}
        return run_jobs(jobs, self._jobs, self._specs)


@overload
def make(
    env_id: Env | None = None,
    *,
    config: Location | None = None,
    seed: int | None = None,
    **settings: object,
) -> PPO: ...
@overload
def make(
    env_id: Env | None = None,
    *,
    config: Location | None = None,
    seed: Sequence[int],
    **settings: object,
) -> SeedRuns: ...
def make(
    env_id: Env | None = None,
    *,
    config: Location | None = None,
    seed: int | Sequence[int] | None = None,
    **settings: object,
) -> PPO | SeedRuns:
    """The `PPO` that `ppo-gym train ENV_ID` would train, with its preset, agent and held-out envs.

    In place of an id it takes a function that makes the env. `agent`, `policy_loss`, `advantage`,
    `bonus`, `auxiliary_loss` and `optimizer` take parts of your own. The commands can make those
    again only if you name them, as `"file.py:Name"`.

    Every flag is a keyword, with underscores: `total_timesteps`, `run_dir`, `num_envs`,
    `learning_rate`, `init_from`, and for text `model`, `prompts` and `reward`. `config` is a TOML
    or YAML file of more, which keywords override. Given several seeds, the result has just
    `train()`, which trains a run for each, `jobs` at a time, and gives their results.
    """
    if "callbacks" in settings:
        raise InputError("Callbacks go to train: make(...).train(callbacks=[...]).")
    named = {"env_id": env_id, "config": config, "seed": seed}
    runs = SeedRuns(
        given_settings({k: x for k, x in named.items() if x is not None} | settings, FLAGS)
    )
    if len(runs.settings) > 1 or isinstance(seed, Sequence) or runs.settings[0].get("preview"):
        return runs
    return build(resolve(runs.settings[0]))


def _train(given: Values, options: Values) -> Result:
    ppo = build(resolve(given))
    with closing_envs(ppo.envs, ppo.eval_envs):
        return ppo.train(**options)


def _train_apart(given: Values, options: Values) -> Result:
    """No seed may start from what an agent or a hook has learned under another."""
    parts = OwnSettings(**OwnSettings.among(given)).code()
    reached = [x for part in parts.values() for x in reached_state(part).values()]
    states = copy.deepcopy([x.state_dict() for x in reached])
    try:
        return _train(given | own.apart(parts), options)
    finally:  # what a function reaches cannot be copied for it
        for thing, state in zip(reached, states, strict=True):
            thing.load_state_dict(state)


def _preview(spec: RunSpec) -> str:
    """The first episodes of a text task, as the model would read them."""
    if not isinstance(spec.env, TextEnvSettings):
        raise InputError(f"A preview is of a text task, and {spec.env.env_id} has no --model.")
    with closing(cast(Any, build_envs(spec))) as envs:
        return envs.preview()


def _check_server_can_be_shared(flags: Values) -> None:
    if flags["sampler"] and not flags["lora_rank"]:
        raise InputError(
            "A server holds one set of weights, so runs side by side would sample from each "
            "other's. Leave out --jobs, or train adapters with --lora-rank."
        )
