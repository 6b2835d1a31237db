"""An agent takes the settings that its dataclass declares."""

import inspect
from functools import partial

import pytest
from gymnasium import spaces

from helpers import tiny_agent
from ppo_gym import InputError
from ppo_gym.agents import LanguageAgent, MLPAgent
from ppo_gym.config.agents import LanguageSettings, MLPSettings

mlp_agent = partial(MLPAgent, spaces.Box(-1, 1, (3,)), spaces.Discrete(2))


@pytest.mark.parametrize(
    ("build", "settings"),
    [(mlp_agent, MLPSettings), (partial(LanguageAgent, "never-loaded"), LanguageSettings)],
)
def test_every_keyword_reaches_the_settings_and_is_checked(build, settings):
    for name in settings.declared().keys() - {"model", "tokenizer"}:
        assert name in inspect.signature(build).parameters
        with pytest.raises(InputError, match=f"^{name} .* must be"):
            build(**{name: object()})


@pytest.mark.parametrize("build", [mlp_agent, tiny_agent])
def test_an_unknown_keyword_is_named_beside_the_known_ones(build):
    with pytest.raises(InputError, match=r'no setting "fast_path".*fast_paths'):
        build(fast_path=False)


@pytest.mark.parametrize("build", [mlp_agent, tiny_agent])
def test_fast_paths_are_on_unless_switched_off_and_a_run_records_which(build):
    assert build().settings.fast_paths is True
    assert build(fast_paths=False).settings.fast_paths is False
