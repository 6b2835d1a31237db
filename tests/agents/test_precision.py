import pytest
import torch

from helpers import make_ppo, text_envs, tiny_agent
from ppo_gym.agents import LanguageAgent
from ppo_gym.agents.language import precision


@pytest.fixture
def _fast_bf16(monkeypatch):
    monkeypatch.setattr(precision, "has_fast_bf16", lambda device: True)


def test_auto_stays_in_fp32_without_the_hardware(monkeypatch):
    monkeypatch.setattr(precision, "has_fast_bf16", lambda device: False)
    assert tiny_agent(precision="auto").precision == "fp32"


@pytest.mark.usefixtures("_fast_bf16")
@pytest.mark.parametrize("fast_paths", [False, True])
def test_bf16_trains_fp32_weights_through_a_bf16_trunk_and_an_fp32_head(fast_paths):
    agent, dtypes = tiny_agent(precision="auto", fast_paths=fast_paths), set()
    for name in ("transformer.h.0.mlp", "lm_head"):
        agent.model.get_submodule(name).register_forward_hook(
            lambda _, args, output, name=name: dtypes.add((name, output.dtype))
        )
    list(make_ppo(text_envs(), agent).iterate())
    assert dtypes == {("transformer.h.0.mlp", torch.bfloat16), ("lm_head", torch.float32)}
    assert {weight.dtype for weight in agent.parameters()} == {torch.float32}


@pytest.mark.pretrained
@pytest.mark.usefixtures("_fast_bf16")
@pytest.mark.parametrize(
    ("model", "expected"), [("distilbert/distilgpt2", "bf16"), ("EleutherAI/pythia-70m", "fp32")]
)
@pytest.mark.slow
def test_auto_takes_bf16_only_where_the_ratio_survives(model, expected):
    assert LanguageAgent(model).precision == expected


def test_forcing_an_unsafe_bf16_warns(monkeypatch):
    monkeypatch.setattr(precision, "sampler_gap", lambda agent, device: 0.26)
    with pytest.warns(UserWarning, match="differ by 0.26"):
        assert tiny_agent(precision="bf16").precision == "bf16"
