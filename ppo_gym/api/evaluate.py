"""`ppo_gym.evaluate`: plays held-out episodes with the agent of a run, or with any model."""

import math
import os
import warnings
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NoReturn

import gymnasium as gym
from gymnasium.vector import VectorEnv

from ppo_gym import agents, limits
from ppo_gym.algorithm.agent import device_of
from ppo_gym.algorithm.reference import Reference
from ppo_gym.analysis import verdict
from ppo_gym.analysis.evaluation import Evaluation, play_held_out, with_deterministic
from ppo_gym.analysis.video import Camera
from ppo_gym.api import stored
from ppo_gym.api.build import build_envs, held_out_envs
from ppo_gym.api.load import load
from ppo_gym.api.policy import Policy
from ppo_gym.api.resolve import num_eval_envs, opponent_setting, resolve
from ppo_gym.config.agents import LanguageSettings, SamplingSettings
from ppo_gym.config.envs import ControlEnvSettings, TextEnvSettings
from ppo_gym.config.fields import Values, check_names, checked
from ppo_gym.config.layers import given_settings
from ppo_gym.config.ppo import PPOConfig
from ppo_gym.config.spec import FLAGS, RunSpec, flags_of
from ppo_gym.distributed.devices import choose_device, seeded
from ppo_gym.envs.factory import closing_envs, make_renderer
from ppo_gym.envs.registration import GAMES_FOR_SEVERAL
from ppo_gym.errors import InputError, name_and_flag
from ppo_gym.models.hub import pinned
from ppo_gym.rollout.env import EnvHooks
from ppo_gym.runs.checkpoints import WEIGHTS
from ppo_gym.runs.folder import RunFolder
from ppo_gym.runs.paths import check_new_file
from ppo_gym.runs.record import reading
from ppo_gym.secrets import hidden_in_errors
from ppo_gym.writing import user_path

Location = str | os.PathLike

_IN_A_SCRIPT = "Evaluate there, with ppo_gym.load(run_dir).predict(observation)."
_OF_PROMPTS = ("prompts", "prompt_column", "encoding")

_LONGEST_VIDEO = 10_000  # steps


@hidden_in_errors()
def evaluate(
    run_dir: Location,
    *,
    episodes: int | None = None,
    checkpoint: str | int = "last",
    seed: int = 0,
    deterministic: bool | None = None,
    video: Location | None = None,
    device: str = "auto",
    trust_code: bool = False,
    samples: int = 1,
    model: Location | None = None,
    against: Location | int | None = None,
    replies: Location | None = None,
    agent: object = None,
    **settings: object,
) -> Evaluation:
    """Play held-out episodes as `ppo-gym eval` does. The run is not changed.

    `episodes` and `deterministic` default to the run's. Seed 0 plays the episodes of the run's own
    summary, and any other seed fresh ones. Each is played `samples` times. `video` films one more,
    to a .gif or .mp4 file, and `replies` keeps all in a .jsonl file. Code that the run names is
    imported only with `trust_code`. `agent` is as in `load`.

    `model` plays in place of the run's agent, and `against` beside it: a checkpoint, a run or a
    model. `settings` may replace the run's `prompts`, `env_kwargs` and `opponent`. With a `model`,
    an env's id may stand for the run, and `settings` are then the env's, as in `make`.
    """
    episodes = checked(
        "episodes", episodes, int | None, at_least=1, at_most=limits.EVAL_EPISODES.most
    )
    samples = checked("samples", samples, int, at_least=1, at_most=limits.COPIED_ENVS.most)
    seed = checked("seed", seed, int, at_least=0)
    if samples > 1 and deterministic:
        raise InputError("The likeliest action is always the same. Leave out --samples.")
    file = None if replies is None else check_new_file(replies, "--replies", (".jsonl",))
    check_names(settings, FLAGS)
    if model is None and not user_path(run_dir).exists() and str(run_dir) in gym.registry:
        raise InputError(f"{run_dir} is an env. Name a run's folder, or add a model with --model.")
    if model is None or user_path(run_dir).is_dir():
        task = _task_of_run(RunFolder.open(run_dir), given_settings(settings, FLAGS), trust_code)
    else:
        named = {"env_id": str(run_dir), "model": os.fspath(model), "trust_code": trust_code}
        task = _task_of_env(given_settings(settings, FLAGS), named)
    task = replace(task, agent=agent, trust_code=trust_code)
    first = _policy(task, model or checkpoint, model is not None, str(checkpoint))
    second = None if against is None else _policy(task, against, is_model=None)
    camera = None if video is None else Camera(Path(video), partial(make_renderer, task.spec.env))

    def play(source: _PolicySource, camera: Camera | None) -> Evaluation:
        envs = _held_out_envs(task, source.tokenizer, samples, episodes)
        with closing_envs(envs):
            config = _config(task, envs, episodes, samples, deterministic)
            policy, reference = source.load(device)
            evaluation = play_held_out(envs, policy.agent, config, reference, seed, samples)
            evaluation = with_deterministic(evaluation, envs, policy.agent, config, seed)
        if camera:
            act = partial(policy.predict, deterministic=config.eval_deterministic)
            try:
                with seeded(seed, device_of(policy.agent), config.num_threads):
                    camera.film(act, seed, config.episode_step_limit or _LONGEST_VIDEO)
            except BaseException as error:
                error.add_note(f"Only the video is lost: {evaluation}")
                raise
        return evaluation

    evaluation = play(first, camera)
    if second is not None:
        evaluation = replace(evaluation, against=play(second, None))
    if file is not None:
        verdict.write_episodes(evaluation, file)
    return evaluation


@dataclass(frozen=True)
class _Task:
    """What is played."""

    spec: RunSpec
    run: RunFolder | None  # that the spec is from
    plays_every_prompt: bool  # and not only those that are held out
    sampling: Values  # for a model that is no run
    agent: object = None  # for its own run, as `load` takes it
    trust_code: bool = False


@dataclass(frozen=True)
class _PolicySource:
    tokenizer: str | None  # None keeps the task's
    load: Callable[[str], tuple[Policy, Reference | None]]  # onto a device


def _task_of_run(run: RunFolder, changes: Values, trust_code: bool) -> _Task:
    """A run's held-out episodes, perhaps with other `prompts` or `env_kwargs`."""
    of_prompts = {name: changes[name] for name in _OF_PROMPTS if name in changes}
    if run.spec.env.tasks and changes:
        raise InputError(f"A mix is evaluated as it was. Leave out {name_and_flag(min(changes))}.")
    if "opponent" in changes:
        if run.spec.env.env_id not in GAMES_FOR_SEVERAL:
            raise InputError(f"{run.path} played no game for several. Leave out --opponent.")
        run.record.built["env"]["opponent_fingerprint"] = None
        own = {"opponent": opponent_setting(changes.pop("opponent"))}
        changes["env_kwargs"] = changes.get("env_kwargs", {}) | own
    if foreign := [x for x in changes if x not in of_prompts and not FLAGS[x].may_hold_secret]:
        raise InputError(
            f"A run is evaluated with its own {name_and_flag(min(foreign))}. To change that, "
            "export it, and evaluate an env's id with --model."
        )
    stored.check_built_in(run, ["env"], _IN_A_SCRIPT)
    env = stored.with_secrets(run, changes | {"env_kwargs": None})  # any of those may be tried
    if of_prompts and not isinstance(env, TextEnvSettings):
        _refuse_text(run)
    if isinstance(env, TextEnvSettings) and "prompts" in changes:  # its own may be gone
        env = replace(env, prompts=None, eval_prompts=None, encoding=None)
        run.record.built["env"]["held_out_fingerprint"] = None
    if not trust_code:
        with reading(run.path):
            stored.check_is_harmless(run, env)
    run.warn_of_changed_files(replace(run.record, spec=replace(run.spec, env=env)))
    env = stored.with_env_kwargs(replace(env, **of_prompts), changes.get("env_kwargs"))
    env, parts = (
        stored.usable_env(run, env, trust_code),
        replace(run.spec.own, trust_code=trust_code),
    )
    spec = replace(run.spec, env=env, own=parts)
    return _Task(spec, run, "prompts" in changes, SamplingSettings.among(spec.flags()))


def _task_of_env(given: Values, named: Values) -> _Task:
    """A text env by its id. Its `prompts` are all played, unless some are to be held out."""
    sampling = SamplingSettings.among(given) | {k: x for k, x in given.items() if k == "revision"}
    if unused := (flags_of(PPOConfig, LanguageSettings).keys() - sampling.keys()) & given.keys():
        raise InputError(f"{name_and_flag(min(unused))} is for training. Leave it out.")
    plays_every_prompt = "prompts" in given and "eval_prompts" not in given
    held_out = {"eval_prompts": 0} if plays_every_prompt else {}
    env = resolve({"num_envs": 32} | given | held_out | named).env
    spec = RunSpec(env, None, PPOConfig(num_steps=None).resolved())
    return _Task(spec, None, plays_every_prompt, sampling)


def _held_out_envs(
    task: _Task, tokenizer: str | None, samples: int, episodes: int | None
) -> VectorEnv:
    spec, run = task.spec, task.run
    env = replace(spec.env, num_envs=math.ceil(spec.env.num_envs / samples) * samples)
    if isinstance(env, ControlEnvSettings):
        assert run is not None
        if tokenizer:
            _refuse_text(run)
        if env.tasks or env.env_id in GAMES_FOR_SEVERAL:
            with reading(run.path), closing(envs := build_envs(replace(spec, env=env), run)):
                return held_out_envs(spec, envs)
        if samples == 1:
            env = replace(env, num_envs=num_eval_envs(episodes or spec.ppo.eval_episodes or 100))
        elif str(env.env_id).startswith("EnvPool/"):
            raise InputError("EnvPool cannot start several envs alike. Leave out --samples.")
        else:
            env = replace(env, vectorization_mode="sync")
        with reading(run.path):
            return build_envs(replace(spec, env=env), run)
    if run and not (env.holds_out or task.plays_every_prompt):
        raise InputError(f"{run.path} held out no prompts. Name some with --prompts.")
    if tokenizer is not None:  # of another model
        spec, env = replace(spec, agent=None), replace(env, tokenizer=tokenizer)
    envs = build_envs(spec := replace(spec, env=env), run)
    return held_out_envs(spec, envs) if env.holds_out else envs


def _refuse_text(run: RunFolder) -> NoReturn:
    raise InputError(
        f"{run.path} is no text run, so it takes no prompts and no language model. Evaluate its "
        "env's id with --model."
    )


def _config(
    task: _Task, envs: VectorEnv, episodes: int | None, samples: int, deterministic: bool | None
) -> PPOConfig:
    config, prompts = task.spec.ppo, EnvHooks.of(envs).describe().get("training_prompts")
    starts = config.eval_episodes or 100
    if prompts and (task.plays_every_prompt or samples > 1):
        starts = prompts if task.plays_every_prompt else min(prompts, starts)
    total = (episodes or starts) * samples
    plays_groups = samples == 1 and EnvHooks.of(envs).compares_groups
    if task.plays_every_prompt and plays_groups and not episodes:
        total *= config.group_size
    limits.EVAL_EPISODES.check(total, "With its samples, the evaluation has", "Lower --episodes.")
    if deterministic is None:
        deterministic = config.eval_deterministic and samples == 1
    return replace(config, eval_episodes=total, eval_deterministic=deterministic)


def _policy(
    task: _Task, name: Location | int, is_model: bool | None, checkpoint: str = "last"
) -> _PolicySource:
    """A checkpoint of the task's run, another run, or a model. None tells which by the name."""
    is_checkpoint = str(name) in ("start", "last", "best") or str(name).isdecimal()
    if is_model is False or (is_model is None and is_checkpoint):
        if task.run is None:
            raise InputError(
                f'"{name}" is a checkpoint, and there is no run. Name a model or a run.'
            )
        return _policy_of_run(task, task.run, str(name), None)
    if (user_path(str(name)) / "checkpoints").is_dir():
        other = RunFolder.open(str(name))
        agent = other.spec.agent
        tokenizer = agent.tokenizer if isinstance(agent, LanguageSettings) else None
        if task.run is None and task.sampling:
            raise InputError(
                f"{name} is a run, and samples as it was trained. Leave out "
                f"{name_and_flag(min(task.sampling))}, or export it first."
            )
        if task.run is not None and tokenizer is None:
            _check_same_spaces(task.run, other)
        return _policy_of_run(task, other, checkpoint, tokenizer)
    if checkpoint != "last":
        raise InputError(f"{name} is no run, so it has no checkpoints. Leave out --checkpoint.")

    from ppo_gym.models.causal_lm import check_causal, tokenizer_beside  # imports transformers

    settings = dict(task.sampling)
    revision = settings.pop("revision", None)
    source = pinned(str(name), revision if is_model else None)
    check_causal(source)

    def load_model(device: str) -> tuple[Policy, None]:
        agent = agents.LanguageAgent(source, critic="none", **settings).to(choose_device(device))
        return Policy(agent, gym.spaces.Discrete(len(agent.tokenizer))), None

    return _PolicySource(tokenizer_beside(source), load_model)


def _policy_of_run(
    task: _Task, run: RunFolder, checkpoint: str, tokenizer: str | None
) -> _PolicySource:
    agent = task.agent if run is task.run else None
    if agent is None:
        stored.check_trusted(run, [run.spec.own.agent], task.trust_code)
    if checkpoint != "start":
        with warnings.catch_warnings(action="ignore"):  # loading it will warn of any damage
            run.checkpoints.choose(checkpoint, WEIGHTS)

    def load_run(device: str) -> tuple[Policy, Reference | None]:
        policy = load(run.path, agent, device, checkpoint, trust_code=task.trust_code)
        config, has_teacher = run.spec.ppo, "reference" in run.record.built
        if checkpoint == "start" or has_teacher or not (config.kl_coef or config.log_kl):
            return policy, None
        reference = Reference(policy.agent)
        run.load_reference(reference.tensors)
        return policy, reference

    return _PolicySource(tokenizer, load_run)


def _check_same_spaces(ours: RunFolder, theirs: RunFolder) -> None:
    def shapes(space: object) -> object:
        if not isinstance(space, dict):
            return space
        return {key: shapes(x) for key, x in space.items() if key not in ("low", "high")}

    for kind in ("observation_space", "action_space"):
        if shapes(ours.record.built["env"][kind]) != shapes(theirs.record.built["env"][kind]):
            raise InputError(
                f"{theirs.path} cannot play the env of {ours.path}: it was trained on another env, "
                "or with other wrappers or masks. Evaluate each by itself."
            )
