"""`ppo-gym train`: from flags to a `PPO`, with the cheap checks before the slow loads."""

from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Annotated, Any

import tyro
from gymnasium.vector import VectorEnv

import ppo_gym
from ppo_gym import agents
from ppo_gym.agents.settings import LanguageSettings, MLPSettings
from ppo_gym.algorithm.config import PPOConfig
from ppo_gym.cli import flags, presets
from ppo_gym.cli.environments import find_spec, held_out_envs, is_text_env, make_envs
from ppo_gym.envs.registration import TEXT_ENVS
from ppo_gym.envs.settings import TextSettings
from ppo_gym.errors import InputError
from ppo_gym.runs.paths import check_free
from ppo_gym.settings import Settings, setting

_CONTROL_ENVS, _TEXT_ENVS = 4, 32


@dataclass(frozen=True, kw_only=True)
class TextSources:
    """What a text task is made of."""

    model: str | None = None
    """A causal language model: a name on huggingface.co, or a folder."""
    prompts: str | None = None
    """A file of prompts."""
    eval_prompts: float | str = 0.1
    """Held-out prompts: a share or a count of --prompts, or a file. 0 skips evaluation."""
    reward: str | None = None
    """A sequence classifier, as NAME or NAME#LABEL."""


@dataclass(frozen=True, kw_only=True)
class Train(Settings):
    """Train an agent. A known env starts from its tuned preset, and a flag overrides that.

    To see the defaults for an env, put its id before --help.
    """

    env_id: Annotated[tyro.conf.Positional[str], tyro.conf.arg(metavar="ENV_ID")]
    """Any Gymnasium id, or module:Id to import the module that registers it."""
    preset: str | None = None
    """Start from another env's preset, or from "none"."""
    num_envs: int = setting(_CONTROL_ENVS, at_least=1)
    """Environments that are stepped together."""
    ppo: PPOConfig
    mlp: MLPSettings = field(default_factory=MLPSettings)
    sources: TextSources = field(default_factory=TextSources)
    text: TextSettings = field(default_factory=TextSettings)
    language: LanguageSettings = field(default_factory=LanguageSettings)


def run(args: list[str]) -> None:
    train = flags.parse(Train, "train", args, _defaults_to_show(args))
    spec = find_spec(train.env_id)
    preset = presets.preset(train.preset or (spec.id if spec.id in presets.PRESETS else "none"))
    config = PPOConfig(**flags.typed(train.ppo, args)).filled(preset.config.given())
    if config.run_dir is not None:
        check_free(Path(config.run_dir).expanduser())
    num_envs = flags.typed(train, args).get("num_envs", preset.num_envs)
    mlp, sources, text, language = (
        flags.typed(group, args) for group in (train.mlp, train.sources, train.text, train.language)
    )

    if is_text_env(spec):
        _refuse(mlp, train.env_id, "control")
        agent_settings = _of_kind(preset, LanguageSettings, "model") | language
        model = sources.pop("model", None) or agent_settings.get("model")
        agent_settings.pop("model", None)
        model = model or spec.kwargs.get("tokenizer")
        config = config.resolved(LanguageSettings(**agent_settings).ppo_defaults())
        kwargs = _text_kwargs(train, spec.kwargs, model, sources | text)
        _check_device(config)
        _check_model(kwargs["tokenizer"], agent_settings)
        envs = make_envs(train.env_id, num_envs or _TEXT_ENVS, kwargs)
        agent: Any = agents.LanguageAgent(model, seed=config.seed, **agent_settings)
    else:
        _refuse(sources | text | language, train.env_id, "text")
        agent_settings = _of_kind(preset, MLPSettings) | mlp
        config = config.resolved(MLPSettings(**agent_settings).ppo_defaults())
        kwargs = {"vectorization_mode": "sync"} if config.group_size > 1 else {}
        envs = make_envs(train.env_id, num_envs or _CONTROL_ENVS, kwargs)
        spaces = envs.single_observation_space, envs.single_action_space
        agent = agents.MLPAgent(*spaces, seed=config.seed, **agent_settings)

    eval_envs: VectorEnv | None = held_out_envs(envs, kwargs, config.eval_episodes)
    try:
        ppo_gym.PPO(envs, agent, config, eval_envs=eval_envs).train()
    finally:
        for opened in filter(None, (envs, eval_envs)):
            opened.close()


def _defaults_to_show(args: list[str]) -> Train:
    """What `--help` lists as the defaults: those of the env that is named, if we know it."""
    env_id = next((arg for arg in args if arg in presets.PRESETS or arg in TEXT_ENVS), "none")
    preset = presets.PRESETS.get(env_id, presets.Preset())
    registered = TEXT_ENVS.get(env_id, {})
    mlp = MLPSettings(**_of_kind(preset, MLPSettings))
    language = LanguageSettings(**_of_kind(preset, LanguageSettings))
    shown = Train(
        env_id="",
        num_envs=preset.num_envs or (_TEXT_ENVS if env_id in TEXT_ENVS else _CONTROL_ENVS),
        ppo=preset.config.resolved((language if env_id in TEXT_ENVS else mlp).ppo_defaults()),
        mlp=mlp,
        sources=TextSources(**_only(TextSources, registered | preset.agent)),
        text=TextSettings(**_only(TextSettings, registered)),
        language=language,
    )
    object.__setattr__(shown, "env_id", tyro.MISSING)
    return shown


def _text_kwargs(
    train: Train, registered: dict[str, Any], model: str | None, given: dict[str, Any]
) -> dict[str, Any]:
    kwargs = {"tokenizer": model, **given}
    if "eval_prompts" not in given and ("prompts" in given or "eval_prompts" not in registered):
        kwargs["eval_prompts"] = TextSources.eval_prompts
    needed = {"model": model} | {
        name: (registered | kwargs).get(name) for name in ("prompts", "reward")
    }
    if missing := [flags.flag(name) for name, value in needed.items() if not value]:
        raise InputError(f"{train.env_id} needs {' and '.join(missing)}. See --help.")
    return kwargs


def _check_device(config: PPOConfig) -> None:
    from ppo_gym.algorithm.runtime import choose_device

    choose_device(config.device)


def _check_model(model: str, settings: dict[str, Any]) -> None:
    from ppo_gym.agents.causal_lm import check_causal

    check_causal(model, settings.get("train_blocks", "all"))


def _refuse(given: dict[str, Any], env_id: str, kind: str) -> None:
    if given:
        raise InputError(
            f"{flags.flag(next(iter(given)))} is for {kind} tasks, and {env_id} is not one. "
            "Leave it out."
        )


def _of_kind(preset: presets.Preset, kind: type, *others: str) -> dict[str, Any]:
    return _only(kind, preset.agent) | {k: preset.agent[k] for k in others if k in preset.agent}


def _only(kind: type, values: dict[str, Any]) -> dict[str, Any]:
    return {f.name: values[f.name] for f in fields(kind) if f.name in values}
