"""From one run's settings to its `PPO`, with the cheap checks before the slow loads."""

import gc
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from typing import TYPE_CHECKING, cast

from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import VectorEnv

from ppo_gym import agents
from ppo_gym.algorithm.agent import Agent, AgentHooks
from ppo_gym.config import presets
from ppo_gym.config.agents import LanguageSettings, MLPSettings
from ppo_gym.config.envs import TextSettings
from ppo_gym.config.fields import Values
from ppo_gym.config.needs import ESTIMATOR_NEEDS
from ppo_gym.config.ppo import PPOConfig
from ppo_gym.config.recipes import RECIPES
from ppo_gym.config.spec import FOR_CONTROL, FOR_TEXT, EnvSettings, TextSources, given_for
from ppo_gym.distributed.devices import choose_device
from ppo_gym.envs.control.families import preset_for
from ppo_gym.envs.control.named_wrappers import ACTION_MASK, NO_WRAPPER
from ppo_gym.envs.factory import (
    close_envs,
    find_spec,
    has_mask,
    held_out_envs,
    is_text_env,
    make_env,
    make_envs,
    try_a_step,
    vector_kwargs,
)
from ppo_gym.envs.registration import GYMNASIUM
from ppo_gym.errors import InputError, flag
from ppo_gym.models.hub import pinned
from ppo_gym.ppo import PPO
from ppo_gym.rollout.actions import TO_IGNORE_MASK
from ppo_gym.runs.names import LANGUAGE_AGENT, MLP_AGENT
from ppo_gym.runs.parent import check_same_policy, open_parent

if TYPE_CHECKING:
    from ppo_gym.envs.text.vector_env import TextVectorEnv

# The agent is made last, because it is slow to load. It may then add to the config.
_Task = tuple[VectorEnv, PPOConfig, Callable[[], Agent]]
_NOT_INHERITED = ("seed", "fast_paths", "precision", "gradient_checkpointing")


def build(given: Values) -> PPO:
    """`given` is what `gather_settings` gives, with a single `seed`."""
    gc.collect()  # an earlier run may still hold its model, or its envs' processes
    given, preset, (envs, config, make_agent) = _task(given)
    with ExitStack() as on_failure:
        on_failure.callback(close_envs, envs)
        eval_envs = held_out_envs(envs, config.eval_episodes)
        if eval_envs is not None:
            on_failure.callback(close_envs, eval_envs)
        agent = make_agent()
        config = _config(given, preset, dict(AgentHooks.of(agent).defaults))
        ppo = PPO(envs, agent, config, eval_envs=eval_envs)
        on_failure.pop_all()
    return ppo


def preview(given: Values) -> str:
    """The first episodes of a text task, as the model would read them. It loads no weights."""
    with closing(text_envs(given)) as envs:
        return cast("TextVectorEnv", envs).preview()


def text_envs(given: Values) -> VectorEnv:
    """Those of a text task, without loading its model."""
    if not is_text_env(find_spec(given["env_id"])) and "model" not in given:
        raise InputError(f"A preview is of a text task, and {given['env_id']} has no --model.")
    *_, (envs, *_) = _task(given)
    return envs


def _task(given: Values) -> tuple[Values, presets.Preset, _Task]:
    spec = find_spec(given["env_id"])
    if not is_text_env(spec) and "model" in given:
        given, spec = _as_game(given, spec), find_spec(GYMNASIUM)
    if spec.id == GYMNASIUM and "action_mask" in given:
        given = _with_game_mask(given)
    is_text = is_text_env(spec)
    other_kind, not_ours = ("control", FOR_CONTROL) if is_text else ("text", FOR_TEXT)
    if names := given_for(not_ours, given):
        env_id, way_out = given.get("task", given["env_id"]), "" if is_text else ", or add --model"
        raise InputError(
            f"{flag(names[0])} is for {other_kind} tasks, and {env_id} is not one here. Leave it "
            f"out{way_out}."
        )
    preset = presets.preset(_preset_name(given, spec))
    if given.get("recurrent") and given.get("preset") is None:
        preset = presets.with_memory(preset)
    given = {"num_envs": presets.usual_num_envs(preset, is_text)} | given
    if given.get("preset") in presets.CLEANRL:
        given = _as_in_cleanrl(given, preset)
    task = _text_task(given, preset, spec) if is_text else _control_task(given, preset, spec)
    return given, preset, task


def _as_game(given: Values, spec: EnvSpec) -> Values:
    """A Gymnasium env that a language model plays is a task of our text env."""
    if "task" in given:
        raise InputError(f"{given['env_id']} is no suite of tasks. Leave out --task.")
    task = given["env_id"] if ":" in given["env_id"] else spec.id
    with closing(make_env(task, _kwargs_of_game(given))) as probe:
        has_few_actions = isinstance(probe.action_space, spaces.Discrete)
    preset = {"preset": "few-replies"} if has_few_actions else {}
    return preset | given | {"env_id": GYMNASIUM, "task": task}


def _with_game_mask(given: Values) -> Values:
    """The game takes `action_mask` among its arguments, so that its run records it."""
    given = dict(given)
    own = {"action_mask": given.pop("action_mask")}
    return given | {"env_kwargs": (given.get("env_kwargs") or {}) | own}


def _kwargs_of_game(given: Values) -> Values:
    return {key: x for key, x in (given.get("env_kwargs") or {}).items() if key != "action_mask"}


def _config(given: Values, preset: presets.Preset, of_agent: Values) -> PPOConfig:
    recipe = PPOConfig.among(_recipe(given))
    return PPOConfig(**PPOConfig.among(given)).resolved(of_agent, preset.config.given(), recipe)


def _recipe(given: Values) -> Values:
    return RECIPES[given["recipe"]] if given.get("recipe") else {}


def _preset_name(given: Values, spec: EnvSpec) -> str:
    """The one asked for, the env's own, or else the one for its kind of action."""
    asked = given.get("preset")
    if is_text_env(spec):
        if asked in presets.CLEANRL:
            raise InputError("CleanRL has no settings for text. Leave out --preset.")
        return asked or (spec.id if spec.id in presets.PRESETS else "none")
    if asked not in (None, "cleanrl"):
        return str(asked)
    if asked is None and (own := preset_for(spec.id)):
        return own
    kwargs = vector_kwargs(spec, EnvSettings(**EnvSettings.among(given)))
    with closing(make_envs(given["env_id"], 1, kwargs)) as probe:
        continuous = isinstance(probe.single_action_space, spaces.Box)
    if asked == "cleanrl":
        return "cleanrl-continuous" if continuous else "cleanrl"
    return "continuous" if continuous else "discrete"


def _as_in_cleanrl(given: Values, preset: presets.Preset) -> Values:
    """There every step of a batch is a transition, and the budget is cut to whole batches."""
    given, config = dict(given), _config(given, preset, {})
    if given.get("vectorization_mode") != "native" and given.get("autoreset_mode") is None:
        given["autoreset_mode"] = "same-step"
    if config.total_timesteps and config.num_steps:
        batch = given["num_envs"] * config.num_steps
        given["total_timesteps"] = max(1, config.total_timesteps // batch) * batch
    return given


def _agent_settings(given: Values, preset: presets.Preset, agent_class: str) -> Values:
    """The preset's, under those of the run that this one starts from, under the user's."""
    if given.get("init_from") is None:
        return preset.agent | given
    parent, _ = open_parent(given["init_from"])
    if parent.config["agent"].get("class") != agent_class:
        raise InputError(
            f"{parent.path} trained another kind of agent than {given['env_id']} takes. Start from "
            "a run of such a task or, for an agent of your own, pass PPOConfig(init_from=...)."
        )
    check_same_policy(parent, given)
    recorded = parent.config["agent"].get("settings", {})
    if recorded.get("lora_rank"):
        recorded = {"lora_targets": "all-linear"} | recorded  # as the first two releases had it
    if commit := parent.config["agent"].get("commit"):
        recorded = recorded | {"revision": None if "model" in given else commit}
    inherited = {name: x for name, x in recorded.items() if name not in _NOT_INHERITED}
    if "log_std_init" in given:
        raise InputError(
            f"A run that starts from {parent.path} takes its standard deviation with its weights. "
            "Leave out log_std_init (--log-std-init)."
        )
    if inherited.get("critic") == "none" or not _config(given, preset, {}).uses_critic:
        inherited.pop("critic", None)
        inherited.pop("critic_model", None)
    return preset.agent | inherited | given


def _control_task(given: Values, preset: presets.Preset, spec: EnvSpec) -> _Task:
    settings = MLPSettings.among(_agent_settings(given, preset, MLP_AGENT))
    config = _config(given, preset, {})
    env = EnvSettings(**EnvSettings.among(given))
    kwargs = vector_kwargs(spec, env, config.group_size > 1)
    if given.get("init_from") is not None:
        _check_nothing_is_left_unsaid(given, settings, kwargs)
    if "action_mask" not in settings and has_mask(given["env_id"], kwargs):
        settings["action_mask"] = True
    # A native env takes no wrapper. Its mask must be in its observation, and PPO checks that.
    is_native = spec.entry_point is None or env.vectorization_mode == "native"
    if settings.get("action_mask") and not is_native:
        kwargs = vector_kwargs(spec, env, config.group_size > 1, masks=True)
    if env.env_kwargs or env.wrap:
        try_a_step(given["env_id"], kwargs)
    envs = make_envs(given["env_id"], given["num_envs"], kwargs)
    if given.get("preset") in presets.CLEANRL and presets.suits_cleanrl(envs.single_action_space):
        settings.setdefault("scale_actions", False)
    make_agent = partial(
        agents.MLPAgent,
        envs.single_observation_space,
        envs.single_action_space,
        seed=config.seed,
        critic="separate" if config.uses_critic else "none",
        **settings,
    )
    return envs, config, make_agent


def _check_nothing_is_left_unsaid(given: Values, settings: Values, kwargs: Values) -> None:
    """Of a run with a parent, where keeping to the parent and the default are both likely."""
    parent, _ = open_parent(given["init_from"])
    then, now = parent.config["env"]["kwargs"].get("wrappers", ()), kwargs.get("wrappers", ())
    lost = [x for x in then if x not in (*now, ACTION_MASK)]
    if lost and "wrap" not in given:
        raise InputError(
            f"{parent.path} was trained with --wrap {lost[0]}. Name this run's wrappers too, or "
            f"say --wrap {NO_WRAPPER}."
        )
    was_unmasked = "action_mask" not in given and not settings.get("action_mask")
    if was_unmasked and has_mask(given["env_id"], kwargs):
        raise InputError(
            f"{given['env_id']} says which actions are legal, and {parent.path} ignored that. "
            f"To obey the mask, set action_mask=True (--action-mask). {TO_IGNORE_MASK}"
        )


def _text_task(given: Values, preset: presets.Preset, spec: EnvSpec) -> _Task:
    layered = _agent_settings(given, preset, LANGUAGE_AGENT)
    settings = LanguageSettings.among(layered)
    config = _config(given, preset, LanguageSettings(**settings).ppo_defaults())
    if not config.uses_critic and "critic" not in given:
        settings["critic"] = "none"
    if config.uses_critic == (LanguageSettings(**settings).critic == "none"):
        raise InputError(
            f"--critic {settings['critic']} does not go with --advantage {config.advantage}: gae "
            "needs a critic, and the others have none. Leave out --critic."
        )

    kwargs = TextSources.among(given) | TextSettings.among(_recipe(given) | given)
    kwargs.pop("model", None)
    model = layered.get("model", spec.kwargs.get("tokenizer"))
    sources = {**spec.kwargs, **kwargs, "model": model}
    makes_prompts = sources.get("dialogue") or sources.get("environment_factory")
    needed = ("model",) if makes_prompts else ("model", "prompts", "reward")
    if missing := [flag(name) for name in needed if sources.get(name) is None]:
        raise InputError(f"{given['env_id']} needs {' and '.join(missing)}. See --help.")
    if kwargs.get("turn_gamma", 1) < 1 and ESTIMATOR_NEEDS[config.advantage].groups:
        raise InputError(f"{config.advantage} discounts nothing. Leave out --turn-gamma.")
    if kwargs.get("prompts") is not None:
        kwargs.setdefault("eval_prompts", TextSources.eval_prompts)

    # A control run never imports transformers.
    from ppo_gym.models.causal_lm import check_causal, tokenizer_beside

    choose_device(config.device)
    model = pinned(sources["model"], settings.get("revision"))
    check_causal(model, settings.get("train_blocks", "all"))
    kwargs["tokenizer"] = tokenizer_beside(model)
    envs = make_envs(given["env_id"], given["num_envs"], kwargs)
    make_agent = partial(agents.LanguageAgent, sources["model"], seed=config.seed, **settings)
    return envs, config, make_agent
