"""The two halves of an evaluation: the task that is played, and who plays it."""

import copy
import math
import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import gymnasium as gym
from gymnasium.vector import VectorEnv

from ppo_gym import agents
from ppo_gym.algorithm.reference import Reference
from ppo_gym.api.build import text_envs
from ppo_gym.api.load import load
from ppo_gym.api.policy import Policy
from ppo_gym.api.stored import check_is_ppo, rebuild_envs, with_secrets
from ppo_gym.config.agents import LanguageSettings
from ppo_gym.config.fields import Values
from ppo_gym.config.ppo import PPOConfig
from ppo_gym.distributed.devices import choose_device
from ppo_gym.envs.factory import (
    close_envs,
    held_out_envs,
    make_renderer,
)
from ppo_gym.errors import InputError, name_and_flag
from ppo_gym.models.hub import pinned
from ppo_gym.runs.checkpoints import STATE, WEIGHTS, Checkpoint
from ppo_gym.runs.folder import RunFolder
from ppo_gym.runs.names import LANGUAGE_AGENT
from ppo_gym.secrets import HOLD_SECRETS
from ppo_gym.writing import user_path

_IN_A_SCRIPT = "Evaluate there, with ppo_gym.load(run_dir).predict(observation)."
_SAMPLING = ("temperature", "top_k", "top_p", "precision", "fast_paths")


class RunTask:
    """A run's held-out episodes, perhaps with other `prompts` or `env_kwargs`."""

    def __init__(self, run_dir: str | os.PathLike, changes: Values, trust_code: bool) -> None:
        if foreign := changes.keys() - {"prompts", "prompt_column", "encoding", *HOLD_SECRETS}:
            raise InputError(
                f"A run is evaluated with its own {name_and_flag(min(foreign))}. To change that, "
                "export it, and evaluate an env's id with --model."
            )
        self.folder = folder = RunFolder.open(run_dir)
        check_is_ppo(folder)
        # Other env_kwargs may be tried. The rest only gives the run its secrets again.
        again: Values = {name: changes.pop(name) for name in ("wrap", "task") if name in changes}
        with_secrets(folder, again)
        self._changes, self._trust_code = changes, trust_code
        self.plays_every_prompt = "prompts" in changes
        with folder.reading():
            self.config = PPOConfig(**folder.config["ppo"])
            settings = folder.config["agent"].get("settings", {})
            self.sampling = {name: settings[name] for name in _SAMPLING if name in settings}

    def envs(self, tokenizer: str | None, samples: int, episodes: int | None) -> VectorEnv:
        folder = RunFolder(self.folder.path, copy.deepcopy(self.folder.config))
        with folder.reading():
            env = folder.config["env"]
            overrides = self._overrides(env, tokenizer, samples)
            if self.plays_every_prompt:  # the run's own are not needed, and may be gone
                env["kwargs"] |= {"prompts": None, "eval_prompts": None}
                env["settings"]["held_out_fingerprint"] = None
            env["num_envs"] = math.ceil(env["num_envs"] / samples) * samples
            envs = rebuild_envs(folder, self._trust_code, _IN_A_SCRIPT, overrides=overrides)
            folder.warn_of_changed_files(folder.config)
        if self.plays_every_prompt:
            return envs
        episodes = episodes or self.config.eval_episodes or 100
        held_out = held_out_envs(envs, episodes, None if samples == 1 else envs.num_envs)
        close_envs(envs)
        if held_out is None:
            raise InputError(f"{folder.path} held out no prompts. Name some with --prompts.")
        return held_out

    def renderer(self) -> gym.Env:
        env = self.folder.config["env"]
        return make_renderer(env["id"], env["kwargs"] | (self._changes.get("env_kwargs") or {}))

    def _overrides(self, env: Values, tokenizer: str | None, samples: int) -> Values:
        changes = dict(self._changes)
        env_kwargs = changes.pop("env_kwargs", None) or {}
        if "tokenizer" not in env["settings"]:
            if changes or tokenizer:
                raise InputError(
                    f"{self.folder.path} is no text run, so it takes no prompts and no language "
                    "model. Evaluate its env's id with --model."
                )
            if samples > 1 and env["id"].startswith("EnvPool/"):
                raise InputError("EnvPool cannot start several envs alike. Leave out --samples.")
            return env_kwargs | ({"vectorization_mode": "sync"} if samples > 1 else {})
        if env_kwargs:
            changes["env_kwargs"] = (env["kwargs"].get("env_kwargs") or {}) | env_kwargs
        if "prompts" in changes:
            changes = {
                "prompt_column": env["settings"]["prompt_column"],
                "encoding": None,
            } | changes
        if tokenizer is not None:
            changes |= {"tokenizer": tokenizer, "end_tokens": env["kwargs"].get("end_tokens")}
        return changes


class EnvTask:
    """A text env by its id. Its `prompts` are all played, unless some are to be held out."""

    def __init__(self, env_id: str, given: Values, trust_code: bool) -> None:
        self._given: Values = given | {"env_id": env_id, "trust_code": trust_code}
        self.plays_every_prompt = "prompts" in given and "eval_prompts" not in given
        self.config = PPOConfig(num_steps=None).resolved()
        self.sampling = {x: given[x] for x in (*_SAMPLING, "revision") if x in given}
        unused = {*PPOConfig.names(), *LanguageSettings.names()} - self.sampling.keys()
        if unused := unused & given.keys():
            raise InputError(f"{name_and_flag(min(unused))} is for training. Leave it out.")

    def envs(self, tokenizer: str | None, samples: int, episodes: int | None) -> VectorEnv:
        num_envs = math.ceil(self._given.get("num_envs", 32) / samples) * samples
        given = self._given | {"model": tokenizer, "num_envs": num_envs, "train_blocks": "all"}
        given.pop("revision", None)  # it is in the name by now
        if self.plays_every_prompt:
            return text_envs(given | {"eval_prompts": 0})
        envs = text_envs(given)
        return held_out_envs(envs, 1) or envs

    def renderer(self) -> gym.Env:
        raise InputError("A language model's episodes cannot be filmed. Leave out --video.")


Task = RunTask | EnvTask


@dataclass(frozen=True)
class Contestant:
    tokenizer: str | None  # None keeps the task's
    load: Callable[[str], tuple[Policy, Reference | None]]  # onto a device


def contestant(
    task: Task, name: str | os.PathLike | int, is_model: bool | None, checkpoint: str = "last"
) -> Contestant:
    """A checkpoint of the task's run, another run, or a model. None tells which by the name."""
    is_checkpoint = str(name) in ("start", "last", "best") or str(name).isdecimal()
    if is_model is False or (is_model is None and is_checkpoint):
        if not isinstance(task, RunTask):
            raise InputError(
                f'"{name}" is a checkpoint, and there is no run. Name a model or a run.'
            )
        return _of_run(task.folder, str(name), None)
    if (user_path(str(name)) / "checkpoints").is_dir():
        folder = RunFolder.open(str(name))
        check_is_ppo(folder)
        agent = folder.config["agent"]
        tokenizer = agent["settings"]["tokenizer"] if agent["class"] == LANGUAGE_AGENT else None
        if isinstance(task, EnvTask) and task.sampling:
            raise InputError(
                f"{name} is a run, and samples as it was trained. Leave out "
                f"{name_and_flag(min(task.sampling))}, or export it first."
            )
        if isinstance(task, RunTask) and tokenizer is None:
            _check_same_spaces(task.folder, folder)
        return _of_run(folder, checkpoint, tokenizer)
    if checkpoint != "last":
        raise InputError(f"{name} is no run, so it has no checkpoints. Leave out --checkpoint.")

    from ppo_gym.models.causal_lm import check_causal, tokenizer_beside  # imports transformers

    settings = dict(task.sampling)
    revision = settings.pop("revision", None)
    source = pinned(str(name), revision if is_model else None)
    check_causal(source)
    return Contestant(tokenizer_beside(source), partial(_load_model, source, settings))


def _check_same_spaces(ours: RunFolder, theirs: RunFolder) -> None:
    def shapes(space: object) -> object:
        if not isinstance(space, dict):
            return space
        return {key: shapes(x) for key, x in space.items() if key not in ("low", "high")}

    for kind in ("observation_space", "action_space"):
        if shapes(ours.config["env"][kind]) != shapes(theirs.config["env"][kind]):
            raise InputError(
                f"{theirs.path} cannot play the env of {ours.path}: it was trained on another env, "
                "or with other wrappers or masks. Evaluate each by itself."
            )


def _of_run(folder: RunFolder, checkpoint: str, tokenizer: str | None) -> Contestant:
    if checkpoint != "start":
        with warnings.catch_warnings(action="ignore"):  # loading it will warn of any damage
            folder.checkpoints.choose(checkpoint, WEIGHTS)

    def load_run(device: str) -> tuple[Policy, Reference | None]:
        policy = load(folder.path, device=device, checkpoint=checkpoint)
        config = folder.config["ppo"]
        if checkpoint == "start" or not (config["kl_coef"] or config["log_kl"]):
            return policy, None
        reference = Reference(policy.agent)
        state = folder.checkpoints.read("last", Checkpoint.state, STATE)
        folder.load_reference(reference.tensors, state)
        return policy, reference

    return Contestant(tokenizer, load_run)


def _load_model(source: str, settings: Values, device: str) -> tuple[Policy, None]:
    agent = agents.LanguageAgent(source, critic="none", **settings).to(choose_device(device))
    return Policy(agent, gym.spaces.Discrete(len(agent.tokenizer))), None
