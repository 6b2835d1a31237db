"""Finds the parts that `OwnSettings` names, and makes them. Importing it imports no torch."""

import copy
import inspect
import warnings
from collections.abc import Callable
from typing import Any

from gymnasium import Space

from ppo_gym.config.agents import LanguageSettings, MLPSettings
from ppo_gym.config.fields import Settings, Values
from ppo_gym.config.own import OwnSettings
from ppo_gym.envs.user_code import import_named, name_of, names_code
from ppo_gym.errors import (
    InputError,
    InputWarning,
    brief,
    excerpt,
    flag,
    in_users_code,
    name_and_flag,
)

_OF_PPO = {"estimator": "advantage"}  # where its argument has another name
_BASES = {"MLPAgent": MLPSettings, "LanguageAgent": LanguageSettings}


def found(name: str, source: object) -> Any:
    """The object that a setting names, or is."""
    if names_code(source):
        return import_named(str(source))
    if source is not None and not callable(source):
        raise InputError(
            f"{name_and_flag(name)} takes file.py:Name, module:Name or, in a script, the thing "
            f"itself, and not {excerpt(source)}."
        )
    return source


def hooks(own: OwnSettings, observation_space: Space, action_space: Space) -> Values:
    """As `PPO` takes them. Each run gets its own copy of a named object, which may learn."""
    sources = {name: x for name, x in own.code().items() if name != "agent"}
    parts = {name: found(name, source) for name, source in sources.items()}
    parts |= apart({name: parts[name] for name, x in sources.items() if isinstance(x, str)})
    for name, part in parts.items():
        if isinstance(getattr(part, "func", part), type) and name != "optimizer":
            spaces = (observation_space, action_space) if _takes(part, 2) else ()
            parts[name] = call(name, part, *spaces)
    return {_OF_PPO.get(name, name): part for name, part in parts.items()}


def apart(parts: Values) -> Values:
    """With copies of those that are objects, which may learn. Two methods of one stay so."""

    def is_an_object(part: Any) -> bool:
        part = getattr(part, "func", part)
        owner = getattr(part, "__self__", part)
        return callable(part) and not (
            inspect.isroutine(owner) or inspect.isclass(owner) or inspect.ismodule(owner)
        )

    return parts | copy.deepcopy({name: x for name, x in parts.items() if is_an_object(x)})


def is_built(agent: object) -> bool:
    """Whether it is an agent, and not something that makes one."""
    return hasattr(agent, "act") and not isinstance(agent, type)


def built_in_settings(agent: object) -> type[Settings] | None:
    """Of the built-in agent that it is a subclass of."""
    kind = getattr(agent, "func", agent)
    bases = kind.__mro__ if isinstance(kind, type) else ()
    ours = [x.__name__ for x in bases if x.__module__.startswith("ppo_gym.agents.")]
    return _BASES.get(ours[0]) if ours else None


def passed_on(agent: object, settings: Settings, given: Values) -> Values:
    """What a subclass of ours gets of the settings: those that differ from the plain defaults. So
    it may fix the others itself. A flag that it would miss is refused."""
    own, kind = dict[str, Any](), built_in_settings(agent)
    for name, value in settings.given().items():
        declared = settings.declared()[name]
        if name in ("model", "tokenizer", "revision", "seed") or value == declared.default:
            continue
        if name in getattr(agent, "keywords", ()) and name not in given:  # of a partial
            continue
        if kind is type(settings) and accepts(agent, name):
            own |= {} if declared.resume == "incidental" else {name: value}
        elif name in given and name not in ("action_mask", "fast_paths"):  # the env reads those
            raise InputError(
                f"{name_of(agent)} takes no {name}. Leave out {flag(name)}, and give it arguments "
                f"with {name_and_flag('agent_kwargs')}."
            )
        elif kind is type(settings) and name not in given and name != "critic":
            warnings.warn(
                f"{name_of(agent)} takes no {name}, so it goes without the preset's {value}. Have "
                "it take **settings and pass them on.",
                InputWarning,
                stacklevel=1,
            )
    return own


def accepts(function: Any, keyword: str) -> bool:
    parameters = inspect.signature(function).parameters
    return keyword in parameters or any(x.kind is x.VAR_KEYWORD for x in parameters.values())


def call(name: str, function: Callable[..., Any], /, *args: object, **kwargs: object) -> Any:
    try:
        return function(*args, **kwargs)
    except InputError:
        raise
    except Exception as error:
        if place := in_users_code(error):
            raise InputError(f"The {name} raised {place}. Fix it.") from error
        raise InputError(
            f"Cannot make the {name} {name_of(function)} ({brief(error)}). Check the arguments "
            f"that it takes against the help of {flag(name)}."
        ) from error


def _takes(kind: Any, count: int) -> bool:
    """Whether it asks for so many arguments."""
    parameters = inspect.signature(kind).parameters.values()
    named = [x for x in parameters if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD)]
    return sum(x.default is x.empty or x.name.endswith("_space") for x in named) >= count
