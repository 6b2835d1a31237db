"""What `reference` names: a run, one of its checkpoints, or a language model."""

import os
from collections.abc import Callable
from typing import Any

from gymnasium.vector import VectorEnv

from ppo_gym import agents
from ppo_gym.algorithm.teacher import check_same_vocabulary
from ppo_gym.api.load import load
from ppo_gym.config.agents import LanguageSettings, SamplingSettings
from ppo_gym.config.envs import TextEnvSettings
from ppo_gym.config.spec import RunSpec
from ppo_gym.errors import InputError, name_and_flag
from ppo_gym.runs.parent import check_same_spaces, open_parent
from ppo_gym.writing import user_path


def teacher_for(spec: RunSpec, envs: VectorEnv) -> Callable[[], Any]:
    """Refuses one that cannot teach on these envs. What it gives loads it, which may be slow."""
    source = spec.own.reference
    if not isinstance(source, str | os.PathLike):
        return lambda: source
    path = user_path(source)
    is_run = (path / "checkpoints").is_dir() or path.parent.name == "checkpoints"
    load_teacher = _of_run(spec, envs) if is_run else _of_model(spec, envs)
    if not (spec.ppo.kl_coef or spec.ppo.log_kl):
        raise InputError(
            f"The reference would teach nothing. Set {name_and_flag('kl_coef')} or add --recipe "
            f"distill to learn from it, or {name_and_flag('log_kl')} to measure the KL alone."
        )
    return load_teacher


def _of_run(spec: RunSpec, envs: VectorEnv) -> Callable[[], Any]:
    run, checkpoint = open_parent(spec.own.reference)
    if isinstance(spec.env, TextEnvSettings) and isinstance(run.spec.agent, LanguageSettings):
        _check_vocabulary(str(run.path), run.spec.agent.tokenizer, envs)
    check_same_spaces(run, envs, "Name a teacher")
    return lambda: load(run.path, checkpoint=checkpoint, trust_code=spec.own.trust_code)


def _of_model(spec: RunSpec, envs: VectorEnv) -> Callable[[], Any]:
    name = os.fspath(spec.own.reference)
    if not isinstance(spec.env, TextEnvSettings):
        raise InputError(f"{name} is no run with a checkpoint. Name a run's folder as the teacher.")

    # A control run never imports transformers.
    from ppo_gym.models.causal_lm import check_causal, tokenizer_beside

    check_causal(name)
    _check_vocabulary(name, tokenizer_beside(name), envs)
    sampling = SamplingSettings.among(spec.flags())
    return lambda: agents.LanguageAgent(name, critic="none", **sampling)


def _check_vocabulary(teacher: str, tokenizer: str | None, envs: Any) -> None:
    from ppo_gym.models.pretrained import load_tokenizer

    if tokenizer is not None:
        theirs = load_tokenizer(tokenizer, "teacher").get_vocab()
        check_same_vocabulary(f'"{teacher}"', theirs, envs.tokenizer.get_vocab())
