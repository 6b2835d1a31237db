"""The names under which `config.json` records our own classes and functions.

They are part of the run format, so they stay as they are when the code moves.
"""

from functools import partial

MLP_AGENT = "ppo_gym.agents.mlp.MLPAgent"
LANGUAGE_AGENT = "ppo_gym.agents.language.LanguageAgent"

_RECORDED = {  # by where the code is today
    "ppo_gym.agents.control.mlp.MLPAgent": MLP_AGENT,
    "ppo_gym.agents.language.agent.LanguageAgent": LANGUAGE_AGENT,
}


def recorded_name(thing: object) -> str:
    """Of a class or a function. An instance goes by its class, and a partial by its function."""
    if isinstance(thing, partial):
        thing = thing.func
    name = getattr(thing, "__qualname__", type(thing).__qualname__)
    path = f"{getattr(thing, '__module__', 'builtins')}.{name}"
    return _RECORDED.get(path, path)
