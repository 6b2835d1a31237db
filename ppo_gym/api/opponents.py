"""A run as the frozen opponent in a game. An env takes a policy, and a spec names its folder."""

import os
from dataclasses import replace
from typing import Any

from ppo_gym.api.load import load
from ppo_gym.api.policy import Policy
from ppo_gym.config.envs import TextEnvSettings
from ppo_gym.envs.games.table import RANDOM, SELF
from ppo_gym.envs.registration import GAMES_FOR_SEVERAL
from ppo_gym.errors import InputError
from ppo_gym.runs import storage
from ppo_gym.runs.checkpoints import WEIGHTS
from ppo_gym.runs.parent import open_parent
from ppo_gym.writing import user_path


class FrozenPolicy(Policy, os.PathLike):
    """As a path, it is recorded by its folder."""

    def __init__(self, source: str, is_text: bool, trust_code: bool) -> None:
        if not user_path(source).is_dir():
            raise InputError(
                f'The opponent is self, random or a run\'s folder, and not "{source}".'
            )
        run, checkpoint = open_parent(source)
        if isinstance(run.spec.env, TextEnvSettings) != is_text:
            raise InputError(f"{source} trained another kind of policy. Name one like this run's.")
        vars(self).update(vars(load(run.path, checkpoint=checkpoint, trust_code=trust_code)))
        self.fingerprint = storage.checksum(run.checkpoints.choose(checkpoint).path / WEIGHTS)
        self._source = source

    def __fspath__(self) -> str:
        return self._source

    def __deepcopy__(self, memo: object) -> "FrozenPolicy":
        return self  # Gymnasium copies an env's arguments


def with_frozen_opponents(env: Any, trust_code: bool) -> Any:
    if env.tasks:
        kwargs = {
            k: with_frozen_opponents(x, trust_code).env_kwargs for k, x in env.by_task().items()
        }
        return replace(env, tasks={k: x | {"env_kwargs": kwargs[k]} for k, x in env.tasks.items()})
    source = (env.env_kwargs or {}).get("opponent")
    if (
        env.env_id not in GAMES_FOR_SEVERAL
        or not isinstance(source, str)
        or source in (SELF, RANDOM)
    ):
        return env
    policy = FrozenPolicy(source, isinstance(env, TextEnvSettings), trust_code)
    return replace(env, env_kwargs=env.env_kwargs | {"opponent": policy})
