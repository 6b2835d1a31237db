"""`ppo-gym train`: from flags to a `PPO`, with the cheap checks before the slow loads."""

import gc
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Annotated, Any

import tyro
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import VectorEnv

import ppo_gym
from ppo_gym import agents
from ppo_gym.agents.control.settings import MLPSettings
from ppo_gym.agents.language.settings import LanguageSettings
from ppo_gym.algorithm.config import PPOConfig
from ppo_gym.cli import flags
from ppo_gym.cli.env_flags import EnvFlags
from ppo_gym.envs.registration import TEXT_ENVS
from ppo_gym.envs.settings import TextSettings
from ppo_gym.errors import InputError
from ppo_gym.recipes import presets
from ppo_gym.recipes.environments import (
    close,
    find_spec,
    held_out_envs,
    is_text_env,
    make_envs,
    try_a_step,
)
from ppo_gym.runs.paths import check_free, user_path
from ppo_gym.settings import Settings, setting

_CONTROL_ENVS, _TEXT_ENVS = 4, 32


@dataclass(frozen=True, kw_only=True)
class TextSources:
    """What a text task is made of."""

    model: str | None = None
    """A causal language model or a LoRA adapter: a name on huggingface.co, or a folder."""
    prompts: str | None = None
    """A .txt, .jsonl, .json, .csv, .tsv or .parquet file."""
    eval_prompts: float | str = 0.1
    """Held-out prompts: a share or a count of --prompts, or a file. 0 skips evaluation."""
    reward: tyro.conf.UseAppendAction[tuple[str, ...]] = ()
    """file.py:function, module:function, or a classifier as NAME or NAME#LABEL. Repeat it to add
    rewards up. It replaces the env's own."""
    dialogue: str | None = None
    """In place of --prompts: a class with start and respond, as file.py:Class."""


@dataclass(frozen=True, kw_only=True)
class Train(Settings):
    """Train an agent. A known env starts from its tuned preset, and a flag overrides that.

    To see the defaults for an env, put its id before --help.
    """

    env_id: Annotated[tyro.conf.Positional[str], tyro.conf.arg(metavar="ENV_ID")]
    """Any Gymnasium id, or module:Id to import the module that registers it."""
    preset: str | None = None
    """Start from another env's preset, or from "cleanrl", or from "none"."""
    num_envs: int = setting(_CONTROL_ENVS, at_least=1)
    """Environments that are stepped together."""
    ppo: PPOConfig
    env: EnvFlags = field(default_factory=EnvFlags)
    mlp: MLPSettings = field(default_factory=MLPSettings)
    sources: TextSources = field(default_factory=TextSources)
    text: TextSettings = field(default_factory=TextSettings)
    language: LanguageSettings = field(default_factory=LanguageSettings)


def run(args: list[str]) -> None:
    args, seeds = _take_seeds(args)
    train = flags.parse(Train, "train", args, _defaults_to_show(args))
    spec = find_spec(train.env_id)
    runs = [replace(train.ppo, seed=seed) for seed in seeds or [train.ppo.seed]]
    if train.ppo.run_dir is not None:
        if len(runs) > 1:
            check_free(user_path(train.ppo.run_dir))
            runs = [replace(x, run_dir=Path(train.ppo.run_dir, f"seed{x.seed}")) for x in runs]
        for config in runs:
            check_free(user_path(str(config.run_dir)))
    for config in runs:
        _train_one(replace(train, ppo=config), spec, args)
        gc.collect()  # the next run needs the memory


def _take_seeds(args: list[str]) -> tuple[list[str], list[int]]:
    """The numbers after the last `--seed`, and the arguments with only the first of them.

    A flag that took any number of values would swallow an env id that follows it.
    """
    kept: list[str] = []
    seeds: list[int] = []
    for arg in args:
        if arg.startswith("--seed"):
            seeds = []
        if arg.isdecimal() and kept[-1:] == ["--seed"]:
            seeds = [int(arg)]
        elif arg.isdecimal() and kept[-2:-1] == ["--seed"] and seeds:
            seeds.append(int(arg))
            continue
        kept.append(arg)
    return kept, list(dict.fromkeys(seeds))


def _train_one(train: Train, spec: EnvSpec, args: list[str]) -> None:
    preset = presets.preset(_preset_name(train, spec))
    config = PPOConfig(**flags.typed(train.ppo, args)).filled(preset.config.given())
    command = _Command(train, args, preset, config)
    if train.preset and train.preset.startswith("cleanrl"):
        command = _as_in_cleanrl(command)
    envs, agent = (_text_task if is_text_env(spec) else _control_task)(command, spec)
    with ExitStack() as opened:
        opened.callback(close, envs)
        config = command.config
        eval_envs = held_out_envs(envs, config.resolved(agent.defaults).eval_episodes)
        if eval_envs is not None:
            opened.callback(close, eval_envs)
        ppo_gym.PPO(envs, agent, config, eval_envs=eval_envs).train()


@dataclass(frozen=True)
class _Command:
    train: Train
    args: list[str]
    preset: presets.Preset
    config: PPOConfig

    def typed(self, *groups: Any) -> dict[str, Any]:
        return {k: v for group in groups for k, v in flags.typed(group, self.args).items()}

    def num_envs(self, otherwise: int) -> int:
        return self.typed(self.train).get("num_envs", self.preset.num_envs or otherwise)

    def refuse(self, kind: str, *groups: Any) -> None:
        for name in self.typed(*groups):
            raise InputError(
                f"{flags.flag(name)} is for {kind} tasks, and {self.train.env_id} is not one. "
                "Leave it out."
            )


def _preset_name(train: Train, spec: EnvSpec) -> str:
    """The one asked for, the env's own, or else the one for its kind of action."""
    if is_text_env(spec):
        if train.preset and train.preset.startswith("cleanrl"):
            raise InputError("CleanRL has no settings for text. Leave out --preset.")
        return train.preset or (spec.id if spec.id in presets.PRESETS else "none")
    if train.preset not in (None, "cleanrl"):
        return str(train.preset)
    if train.preset is None and spec.id in presets.PRESETS:
        return spec.id
    with closing(make_envs(train.env_id, 1, train.env.kwargs(needs_own_seeds=False))) as probe:
        continuous = isinstance(probe.single_action_space, spaces.Box)
    if train.preset == "cleanrl":
        return "cleanrl-continuous" if continuous else "cleanrl"
    return "continuous" if continuous else "discrete"


def _as_in_cleanrl(command: _Command) -> _Command:
    """There every step of a batch is a transition, and the budget is cut to whole batches."""
    train, config = command.train, command.config.resolved({})
    if train.env.vectorization_mode != "native" and train.env.autoreset_mode is None:
        train = replace(train, env=replace(train.env, autoreset_mode="same-step"))
    if config.total_timesteps and config.num_steps:
        batch = command.num_envs(_CONTROL_ENVS) * config.num_steps
        whole = max(1, config.total_timesteps // batch) * batch
        command = replace(command, config=replace(command.config, total_timesteps=whole))
    return replace(command, train=train)


def _control_task(command: _Command, spec: EnvSpec) -> tuple[VectorEnv, Any]:
    train = command.train
    command.refuse("text", train.sources, train.text, train.language)
    settings = _only(MLPSettings, command.preset.agent) | command.typed(train.mlp)
    config = command.config.resolved({})
    kwargs = train.env.kwargs(needs_own_seeds=config.group_size > 1)
    if train.env.env_kwargs:
        try_a_step(train.env_id, kwargs)
    envs = make_envs(train.env_id, command.num_envs(_CONTROL_ENVS), kwargs)
    both = envs.single_observation_space, envs.single_action_space
    settings |= {} if config.uses_critic else {"critic": "none"}
    return envs, agents.MLPAgent(*both, seed=config.seed, **settings)


def _text_task(command: _Command, spec: EnvSpec) -> tuple[VectorEnv, Any]:
    train = command.train
    command.refuse("control", train.env, train.mlp)
    settings = _only(LanguageSettings, command.preset.agent) | command.typed(train.language)
    config = command.config.resolved(LanguageSettings(**settings).ppo_defaults())
    if not config.uses_critic:
        settings.setdefault("critic", "none")
    if config.uses_critic == (LanguageSettings(**settings).critic == "none"):
        raise InputError(
            f"--critic {settings['critic']} does not go with --advantage {config.advantage}: gae "
            "needs a critic, and the others have none. Leave out --critic."
        )
    kwargs = command.typed(train.sources, train.text)
    model = kwargs.pop("model", command.preset.agent.get("model", spec.kwargs.get("tokenizer")))
    sources = {**spec.kwargs, **kwargs, "model": model}
    needed = ("model",) if sources.get("dialogue") else ("model", "prompts", "reward")
    if missing := [flags.flag(name) for name in needed if not sources.get(name)]:
        raise InputError(f"{train.env_id} needs {' and '.join(missing)}. See --help.")
    if "prompts" in kwargs:
        kwargs.setdefault("eval_prompts", TextSources.eval_prompts)
    if "stop_strings" in kwargs:  # a shell hands over \n as two characters
        kwargs["stop_strings"] = [stop.replace("\\n", "\n") for stop in kwargs["stop_strings"]]

    from ppo_gym.compute.devices import choose_device
    from ppo_gym.models.causal_lm import check_causal, tokenizer_beside

    choose_device(config.device)
    check_causal(model, settings.get("train_blocks", "all"))
    kwargs["tokenizer"] = tokenizer_beside(model)
    envs = make_envs(train.env_id, command.num_envs(_TEXT_ENVS), kwargs)
    return envs, agents.LanguageAgent(model, seed=config.seed, **settings)


def _defaults_to_show(args: list[str]) -> Train:
    """What `--help` lists as the defaults: those of the env that is named, if we know it."""
    known = [arg for arg in args if arg in presets.PRESETS or arg in TEXT_ENVS] or ["discrete"]
    env_id, preset = known[0], presets.PRESETS.get(known[-1], presets.Preset())
    registered = TEXT_ENVS.get(env_id, {})
    mlp = MLPSettings(**_only(MLPSettings, preset.agent))
    language = LanguageSettings(**_only(LanguageSettings, preset.agent))
    shown = Train(
        env_id="",
        num_envs=preset.num_envs or (_TEXT_ENVS if env_id in TEXT_ENVS else _CONTROL_ENVS),
        ppo=preset.config.resolved(language.ppo_defaults() if env_id in TEXT_ENVS else {}),
        mlp=mlp,
        sources=TextSources(**_only(TextSources, registered | preset.agent | {"reward": ()})),
        text=TextSettings(**_only(TextSettings, registered)),
        language=language,
    )
    object.__setattr__(shown, "env_id", tyro.MISSING)
    return shown


def _only(kind: type, values: dict[str, Any]) -> dict[str, Any]:
    return {f.name: values[f.name] for f in fields(kind) if f.name in values}
