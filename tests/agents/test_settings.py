"""An agent's signature shows its settings, and agrees with the dataclass that declares them."""

import inspect
from dataclasses import fields
from functools import partial

import pytest
from gymnasium import spaces

from helpers import tiny_agent
from ppo_gym import InputError
from ppo_gym.agents import LanguageAgent, MLPAgent
from ppo_gym.config.agents import LanguageSettings, MLPSettings

mlp_agent = partial(MLPAgent, spaces.Box(-1, 1, (3,)), spaces.Discrete(2))


@pytest.mark.parametrize(
    ("agent", "settings", "others"),
    [(MLPAgent, MLPSettings, {"seed", "critic"}), (LanguageAgent, LanguageSettings, {"seed"})],
)
def test_the_keywords_are_the_settings(agent, settings, others):
    parameters = inspect.signature(agent).parameters.values()
    keywords = {x.name: x for x in parameters if x.kind is x.KEYWORD_ONLY and x.name not in others}
    defaults = vars(settings()) | ({"grids": None} if agent is MLPAgent else {})  # which warns
    assert {name: x.default for name, x in keywords.items()} == defaults
    for field in fields(settings):
        if field.name not in ("hidden_sizes", "grids"):  # a list is kept as a tuple
            assert keywords[field.name].annotation == field.type


@pytest.mark.parametrize("agent", [MLPAgent, LanguageAgent])
def test_the_docstring_explains_every_argument(agent):
    parameters = inspect.signature(agent).parameters.values()
    names = [x.name for x in parameters if x.kind is not x.VAR_KEYWORD]
    assert [name for name in names if f" {name}: " not in agent.__doc__] == []


@pytest.mark.parametrize(
    ("build", "settings"),
    [(mlp_agent, MLPSettings), (partial(LanguageAgent, "never-loaded"), LanguageSettings)],
)
def test_every_keyword_reaches_the_settings_and_is_checked(build, settings):
    for field in fields(settings):
        with pytest.raises(InputError, match=f"^{field.name} .* must be"):
            build(**{field.name: object()})


@pytest.mark.parametrize("build", [mlp_agent, tiny_agent])
def test_an_unknown_keyword_is_named_beside_the_known_ones(build):
    with pytest.raises(InputError, match=r'no setting "fast_path".*fast_paths'):
        build(fast_path=False)


@pytest.mark.parametrize("build", [mlp_agent, tiny_agent])
def test_fast_paths_are_on_unless_switched_off_and_a_run_records_which(build):
    assert build().describe()["settings"]["fast_paths"] is True
    assert build(fast_paths=False).describe()["settings"]["fast_paths"] is False
