"""From what a user gave to the `RunSpec`. It is the one place where the layers meet.

Each layer overrides those before it: the plain defaults, the agent's, the preset, the run that this
one starts from, the recipe, and the user's. It imports no torch, because `--help` shows its result.
"""

import os
import shlex
from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from typing import NamedTuple

from gymnasium import Space, spaces
from gymnasium.envs.registration import EnvSpec

from ppo_gym.api import own as own_parts
from ppo_gym.config import presets
from ppo_gym.config.agents import LanguageSettings, MLPSettings
from ppo_gym.config.envs import WEIGHT, ControlEnvSettings, TextEnvSettings, TextSettings, of_task
from ppo_gym.config.fields import Settings, Values
from ppo_gym.config.layers import task_settings
from ppo_gym.config.needs import ESTIMATOR_NEEDS, Needs, needs_of
from ppo_gym.config.own import OwnSettings
from ppo_gym.config.ppo import PPOConfig
from ppo_gym.config.recipes import RECIPES
from ppo_gym.config.spec import FLAGS, FOR_CONTROL, FOR_TEXT, SHARED, RunSpec, flags_of
from ppo_gym.data.locations import portable_source
from ppo_gym.envs.control.families import preset_for, suite_of
from ppo_gym.envs.control.named_wrappers import ACTION_MASK, NO_WRAPPER, NamedWrapper
from ppo_gym.envs.factory import OF_MAKE_VEC, find_spec, in_task, make_env, probe
from ppo_gym.envs.registration import (
    GAMES_FOR_SEVERAL,
    GYMNASIUM,
    PETTING_ZOO,
    PETTING_ZOO_TEXT,
    is_text_env,
)
from ppo_gym.envs.user_code import names_code
from ppo_gym.errors import InputError, flag, name_and_flag
from ppo_gym.models.hub import adapter_rank, pinned
from ppo_gym.rollout.actions import TO_IGNORE_MASK, has_choices, holds_mask
from ppo_gym.rollout.env import offers_mask
from ppo_gym.rollout.tasks import TaskWeights
from ppo_gym.runs.record import check_same_policy, read_parent

_MOST_EVAL_ENVS = 20
_OF_SINGLE_ENVS = ("wrap", "vectorization_mode", "autoreset_mode")
_OF_A_TASK = {
    name: declared
    for name, declared in FLAGS.items()
    if name == "opponent" or name in flags_of(ControlEnvSettings, TextSettings)
    if name not in ("num_envs", "tasks", "trust_code")
}
_HELD_OUT_SHARE, _TEXT_ENVS = 0.1, 32


def resolve(given: Values) -> RunSpec:
    """`given` is what `given_settings` gives, with a single `seed`."""
    if given.get("tasks"):
        return _mix(given)
    registered = find_spec(given["env_id"])
    given = _with_players(given, registered)
    if registered.id == PETTING_ZOO and "model" in given:
        given = given | {"env_id": PETTING_ZOO_TEXT}
        registered = find_spec(PETTING_ZOO_TEXT)
    if not is_text_env(registered) and "model" in given:
        given, registered = _as_game(given, registered), find_spec(GYMNASIUM)
    if registered.id == GYMNASIUM and "action_mask" in given:
        given = _with_game_mask(given)
    if is_text_env(registered):
        _refuse_others(given, FOR_TEXT, "control", "")
        return _text(given, registered)
    _refuse_others(given, FOR_CONTROL, "text", ", or add --model")
    return _control(given, registered)


def _mix(given: Values) -> RunSpec:
    """The settings of envs that stand outside `tasks` count for each. The agent and PPO are the
    first task's, if the presets of all agree on the agent."""
    if given.get("env_id") is not None:
        raise InputError("Each of tasks names its own env_id. Leave out the one beside them.")
    shared = {name: x for name, x in given.items() if name != "tasks"}
    each, weights, specs = {}, {}, {}
    for name, values in given["tasks"].items():
        with in_task(name):
            weights[name], own = task_settings(name, values, _OF_A_TASK)
            kwargs = (shared.get("env_kwargs") or {}) | (own.get("env_kwargs") or {})
            each[name] = shared | own | ({"env_kwargs": kwargs} if kwargs else {})
            if "model" not in given and not is_text_env(registered := find_spec(own["env_id"])):
                if registered.entry_point is None:
                    raise InputError(
                        f"{registered.id} has no single env to mix. Train it by itself."
                    )
                each[name].setdefault("vectorization_mode", "sync")
            specs[name] = resolve(each[name])
    TaskWeights(weights)
    first, *others = specs.values()
    if any(type(x.env) is not type(first.env) for x in others):
        raise InputError("A mix of text and control tasks needs a language model: add --model.")
    if any(getattr(x.env, "vectorization_mode", "sync") != "sync" for x in specs.values()):
        raise InputError("A mix steps copies of its envs. Leave out --vectorization-mode.")
    if any(x.agent != first.agent for x in others):
        generic = "none" if isinstance(first.env, TextEnvSettings) else "generic"
        first = resolve(next(iter(each.values())) | {"preset": given.get("preset") or generic})
    tasks = {name: {WEIGHT: weights[name]} | of_task(x.env) for name, x in specs.items()}
    counts = {
        "num_envs": first.env.num_envs,
        "num_eval_envs": max(x.env.num_eval_envs for x in specs.values()),
    }
    trust = type(first.env).among({"trust_code": given.get("trust_code", False)})
    env = type(first.env).of({"env_id": "+".join(tasks), "tasks": tasks, **counts, **trust})
    return replace(first, env=env)


def _with_players(given: Values, registered: EnvSpec) -> Values:
    """The opponent is an argument of the game, and for an MLP so is the task."""
    given, own = dict(given), dict[str, object]()
    if registered.id == PETTING_ZOO and (others := given.keys() & set(_OF_SINGLE_ENVS)):
        raise InputError(
            f"A game takes no {flag(min(others))}. To wrap it, name a function that makes it, with "
            "--task file.py:function."
        )
    if (opponent := given.pop("opponent", None)) is not None:
        if registered.id not in GAMES_FOR_SEVERAL:
            raise InputError(f"{registered.id} is no game for several. Leave out --opponent.")
        own |= {} if opponent == "self" else {"opponent": opponent_setting(opponent)}
    if registered.id == PETTING_ZOO and "model" not in given and "task" in given:
        own["task"] = _absolute(given.pop("task"))
    elif registered.id == PETTING_ZOO and "task" in given:
        given["task"] = _absolute(given["task"])
    return given | ({"env_kwargs": (given.get("env_kwargs") or {}) | own} if own else {})


def opponent_setting(opponent: object) -> object:
    return opponent if opponent in ("self", "random") else _absolute(opponent)


def num_eval_envs(episodes: int) -> int:
    """Of a control task."""
    return min(episodes, _MOST_EVAL_ENVS)


def with_whole_paths(settings: Values) -> Values:
    """Files and folders by absolute path, so that the run can be evaluated from anywhere."""
    whole = dict(settings)
    for name, value in settings.items():
        names = TextSettings.declared()[name].names
        if names == "data" and isinstance(value, str):
            whole[name] = portable_source(value)
        elif name == "mcp":
            whole[name] = [
                x if "://" in x else shlex.join(map(_whole_word, _words(x))) for x in value
            ]
        elif names in ("code", "path"):
            whole[name] = _absolute(value)
    return whole


def _ppo(given: Values, preset: presets.Preset, of_agent: Values) -> PPOConfig:
    of_own = getattr(own_parts.found("agent", given.get("agent")), "defaults", None)
    of_agent = of_agent | (dict(of_own) if isinstance(of_own, Mapping) else {})
    layers = of_agent, preset.config.given(), PPOConfig.among(_recipe(given))
    needs = {"estimator": _needs(given, "estimator"), "loss": _needs(given, "policy_loss")}
    return PPOConfig(**PPOConfig.among(given)).resolved(*layers, has_turns=True, **needs)


def _needs(given: Values, part: str) -> Needs | None:
    return needs_of(own_parts.found(part, given.get(part)))


def _estimator(given: Values, ppo: PPOConfig) -> Needs:
    return _needs(given, "estimator") or ESTIMATOR_NEEDS[ppo.advantage]


def _own(given: Values, agent: Settings) -> OwnSettings:
    named = OwnSettings.among(given)
    own = OwnSettings.of({k: _absolute(x) if isinstance(x, str) else x for k, x in named.items()})
    if given.get("recipe") == "distill" and own.reference is None:
        raise InputError(f"distill needs a teacher. Name one with {name_and_flag('reference')}.")
    made_by = {name: own_parts.found(name, x) for name, x in own.code().items()}.get("agent")
    if own.agent_kwargs and (made_by is None or own_parts.is_built(made_by)):
        raise InputError(f"{name_and_flag('agent_kwargs')} are for a class that agent names.")
    if made_by is None:
        return own
    kwargs = own_parts.passed_on(made_by, agent, given) | (own.agent_kwargs or {})
    return replace(own, agent_kwargs=kwargs or None)


def _recipe(given: Values) -> Values:
    return RECIPES[given["recipe"]] if given.get("recipe") else {}


def _control(given: Values, registered: EnvSpec) -> RunSpec:
    is_cleanrl = given.get("preset") in presets.CLEANRL
    if is_cleanrl and given.get("vectorization_mode") != "native":
        given = given | {"autoreset_mode": given.get("autoreset_mode") or "same-step"}
    env = _control_env(given, registered)
    seen = _probed(env)

    preset = _control_preset(given, registered, seen.action_space)
    own = _agent_layers(given, preset, MLPSettings)
    if is_cleanrl and presets.suits_cleanrl(seen.action_space):
        own.setdefault("scale_actions", False)
    agent = MLPSettings(**own)
    ppo = _ppo(given, preset, agent.ppo_defaults(seen.observation_space))
    uses_critic = _estimator(given, ppo).critic
    agent = replace(agent, seed=ppo.seed, critic="separate" if uses_critic else "none")

    if ppo.group_size > 1 and env.vectorization_mode == "native" and registered.id != PETTING_ZOO:
        env = _control_env(given, registered, needs_copies=True)
        seen = _probed(env)
    if given.get("init_from") is not None:
        _check_nothing_is_left_unsaid(
            given, env, ignores_mask=seen.has_mask and not agent.action_mask
        )
    # An env that is only native takes no wrapper. Its mask must be in its observation.
    is_native = registered.entry_point is None or given.get("vectorization_mode") == "native"
    if agent.action_mask and (seen.has_mask or "action_mask" in own) and not is_native:
        env = _control_env(given, registered, masks=True)

    num_envs = given.get("num_envs") or preset.num_envs or env.num_envs
    if is_cleanrl and ppo.total_timesteps and ppo.num_steps:  # it plays whole batches alone
        batch = num_envs * ppo.num_steps
        ppo = replace(ppo, total_timesteps=max(1, ppo.total_timesteps // batch) * batch)
    env = replace(env, num_envs=num_envs, num_eval_envs=num_eval_envs(ppo.eval_episodes))
    return RunSpec(env, agent, ppo, _own(given, agent))


def _control_env(
    given: Values, registered: EnvSpec, needs_copies: bool = False, masks: bool = False
) -> ControlEnvSettings:
    """With all its wrappers, and the way that it is vectorised."""
    env = ControlEnvSettings(**ControlEnvSettings.among(given))
    if reserved := (env.env_kwargs or {}).keys() & OF_MAKE_VEC:
        raise InputError(
            f'"{min(reserved)}" is no argument of the env itself. Leave it out: see --help.'
        )
    family, mode = suite_of(registered.id), env.vectorization_mode
    own = [x for x in env.wrap if x.lower() != NO_WRAPPER]
    wrappers = [*own, *(family.wrappers if family else ()), *[ACTION_MASK] * masks]
    if needs_copies or wrappers or env.autoreset_mode not in (None, "next-step"):
        if mode == "native" or registered.entry_point is None:
            raise InputError(
                "A native vector env has one seed and its own way to restart, so it takes no "
                "groups, wrappers, masks or --autoreset-mode. Use --vectorization-mode sync, on an "
                "env that has a single version."
            )
        mode = mode or "sync"
    mode = mode or ("native" if registered.vector_entry_point else "sync")
    return replace(
        env,
        wrap=tuple(str(NamedWrapper.parse(x)) for x in wrappers),
        vectorization_mode=mode,
        autoreset_mode=None if mode == "native" else env.autoreset_mode,
    )


class _Probed(NamedTuple):
    observation_space: Space
    action_space: Space
    has_mask: bool


def _probed(env: ControlEnvSettings) -> _Probed:
    with probe(env) as envs:
        observations, actions, has_mask = (
            envs.single_observation_space,
            envs.single_action_space,
            False,
        )
        if has_choices(actions):
            has_mask = holds_mask(observations) or offers_mask(envs, envs.reset(seed=0)[1])
    return _Probed(observations, actions, has_mask)


def _control_preset(given: Values, registered: EnvSpec, action_space: Space) -> presets.Preset:
    """The one asked for, the env's own, or else the one for its kind of action."""
    asked, is_continuous = given.get("preset"), isinstance(action_space, spaces.Box)
    if asked not in (None, "generic"):
        return presets.preset(
            "cleanrl-continuous" if asked == "cleanrl" and is_continuous else asked
        )
    own = None if asked else preset_for(registered.id)
    preset = presets.preset(own or ("continuous" if is_continuous else "discrete"))
    if registered.id == PETTING_ZOO:  # its games are whole, with a memory too
        return preset
    return presets.with_memory(preset) if given.get("recurrent") else preset


def _check_nothing_is_left_unsaid(
    given: Values, env: ControlEnvSettings, ignores_mask: bool
) -> None:
    """Of a run with a parent, where keeping to the parent and the default are both likely."""
    path, _, parent = read_parent(given["init_from"])
    lost = [x for x in getattr(parent.spec.env, "wrap", ()) if x not in (*env.wrap, ACTION_MASK)]
    if lost and "wrap" not in given:
        raise InputError(
            f"{path} was trained with --wrap {lost[0]}. Name this run's wrappers too, or say "
            f"--wrap {NO_WRAPPER}."
        )
    if ignores_mask and "action_mask" not in given:
        raise InputError(
            f"{given['env_id']} says which actions are legal, and {path} ignored that. To obey "
            f"the mask, set action_mask=True (--action-mask). {TO_IGNORE_MASK}"
        )


def _text(given: Values, registered: EnvSpec) -> RunSpec:
    if given.get("preset") in presets.CLEANRL:
        raise InputError("CleanRL has no settings for text. Leave out --preset.")
    usual = registered.id if registered.id in presets.PRESETS else "none"
    preset = presets.preset(given.get("preset") or usual)

    own: Values = {"model": registered.kwargs.get("tokenizer")} | _agent_layers(
        given, preset, LanguageSettings
    )
    if isinstance(given.get("model"), str) and not own.get("lora_rank"):
        own["lora_rank"] = adapter_rank(pinned(given["model"], own.get("revision")))
    agent = LanguageSettings(**own)
    ppo = _ppo(given, preset, agent.ppo_defaults())
    estimator = _estimator(given, ppo)
    if not estimator.critic and "critic" not in given:
        agent = replace(agent, critic="none", critic_model=given.get("critic_model"))
    if estimator.critic == (agent.critic == "none"):
        raise InputError(
            f"--critic {agent.critic} does not go with --advantage {estimator.name}: gae needs a "
            "critic, and the others have none. Leave out --critic."
        )

    own = TextSettings.among(_recipe(given) | given)
    if own.get("prompts") is not None:
        own.setdefault("eval_prompts", _HELD_OUT_SHARE)
    own = TextSettings.among(registered.kwargs) | with_whole_paths(own) | {"tokenizer": None}
    own["needs_reward"] = estimator.name != "none"
    num_envs = given.get("num_envs") or preset.num_envs or _TEXT_ENVS
    env = TextEnvSettings(env_id=given["env_id"], num_envs=num_envs, **own)
    if env.turn_gamma < 1 and estimator.groups:
        raise InputError(f"{estimator.name} discounts nothing. Leave out --turn-gamma.")
    if env.holds_out and ppo.eval_episodes:
        env = replace(env, num_eval_envs=num_envs)
    return RunSpec(env, replace(agent, seed=ppo.seed), ppo, _own(given, agent))


def _as_game(given: Values, registered: EnvSpec) -> Values:
    """A Gymnasium env that a language model plays is a task of our text env."""
    if "task" in given:
        raise InputError(f"{given['env_id']} is no suite of tasks. Leave out --task.")
    if callable(given["env_id"]):
        raise InputError("A language model plays an env by its name. Give it as file.py:Name.")
    task = given["env_id"] if ":" in given["env_id"] else registered.id
    kwargs = {key: x for key, x in (given.get("env_kwargs") or {}).items() if key != "action_mask"}
    with closing(make_env(task, kwargs)) as game:
        has_few_actions = isinstance(game.action_space, spaces.Discrete)
    preset = {"preset": "few-replies"} if has_few_actions else {}
    return preset | given | {"env_id": GYMNASIUM, "task": task}


def _with_game_mask(given: Values) -> Values:
    """The game takes `action_mask` among its arguments, so that its run records it."""
    given = dict(given)
    own = {"action_mask": given.pop("action_mask")}
    return given | {"env_kwargs": (given.get("env_kwargs") or {}) | own}


def _refuse_others(
    given: Values, own: tuple[type[Settings], ...], other: str, way_out: str
) -> None:
    known = flags_of(*SHARED, *own)
    if foreign := [name for name in given if name not in known]:
        raise InputError(
            f"{flag(foreign[0])} is for {other} tasks, and {given.get('task', given['env_id'])} is "
            f"not one here. Leave it out{way_out}."
        )


def _agent_layers(given: Values, preset: presets.Preset, kind: type[Settings]) -> Values:
    """The preset's, under those of the run that this one starts from, under the user's."""
    inherited = {} if given.get("init_from") is None else _inherited(given, kind)
    return kind.among(preset.agent | inherited | given)


def _inherited(given: Values, kind: type[Settings]) -> Values:
    path, _, parent = read_parent(given["init_from"])
    is_own = "agent" in parent.custom or parent.spec.own.agent is not None
    if is_own and given.get("agent") is not None:  # PPO checks that its weights fit
        passed_on = {*(parent.spec.own.agent_kwargs or ()), "model"} - {"critic", "log_std_init"}
        theirs = kind.among((parent.spec.agent or Settings()).given())
        return {k: x for k, x in theirs.items() if k in passed_on and kind.declared()[k].inherited}
    if not isinstance(parent.spec.agent, kind) or is_own:
        raise InputError(
            f"{path} trained another kind of agent than {given['env_id']} takes. Start from a run "
            f"of such a task or, for an agent of your own, name it with {name_and_flag('agent')}."
        )
    check_same_policy(path, parent, given)
    if "log_std_init" in given:
        raise InputError(
            f"A run that starts from {path} takes its standard deviation with its weights. Leave "
            "out log_std_init (--log-std-init)."
        )
    settings = {k: x for k, x in parent.spec.agent.given().items() if kind.declared()[k].inherited}
    if settings.get("critic") == "none":
        del settings["critic"]
    if "model" in given:
        settings.pop("revision", None)
    if not settings.get("lora_rank"):
        settings.pop("lora_targets", None)
    return settings


def _words(command: str) -> list[str]:
    try:
        return shlex.split(command)
    except ValueError as error:
        raise InputError(
            f"The command of --mcp cannot be read ({error}). Check its quotes."
        ) from None


def _whole_word(word: str) -> str:
    return os.path.abspath(word) if os.path.isfile(word) else word


def _absolute(source: object) -> object:
    if isinstance(source, list | tuple):
        return [_absolute(item) for item in source]
    if not isinstance(source, str):
        return source
    path = source.rpartition(":")[0] if names_code(source) else source.partition("#")[0]
    is_module = names_code(source) and not path.endswith(".py")
    return source if is_module or not os.path.exists(path) else os.path.abspath(source)
