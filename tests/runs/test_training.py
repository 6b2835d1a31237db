import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.text.text_plugin import text_array_to_html

import ppo_gym
from helpers import (
    Countdown,
    KnownValues,
    byte_tokenizer,
    make_ppo,
    text_envs,
    tiny_agent,
    vector,
    weights_of,
)
from ppo_gym import InputError
from ppo_gym.spaces import space_from_json, space_to_json


def cartpole_ppo(**settings):
    envs, eval_envs = gym.make_vec("CartPole-v1", 4), gym.make_vec("CartPole-v1", 4)
    return make_ppo(envs, eval_envs=eval_envs, **{"eval_episodes": 4, "run_dir": "run"} | settings)


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_a_run_holds_its_settings_and_cleanrl_s_curves():
    ppo = cartpole_ppo(num_iterations=2, kl_coef=0.1)
    result = ppo.train()
    config = json.loads((result.run_dir / "config.json").read_text("utf-8"))
    assert (config["spec"]["ppo"]["gamma"], config["spec"]["env"]["env_id"]) == (
        0.99,
        "CartPole-v1",
    )
    assert (config["spec"]["ppo"]["advantage"], config["custom"]) == ("gae", {})
    events = EventAccumulator("run").Reload()
    tags = {
        "charts": "episodic_return episodic_length learning_rate SPS",
        "losses": "policy_loss value_loss entropy old_approx_kl approx_kl clipfrac "
        "explained_variance",
        "objective": "scores kl kl_coef non_score_reward",
        "eval": "episodic_return kl",
    }
    for group, names in tags.items():
        for name in names.split():
            *_, last = events.Scalars(f"{group}/{name}")
            assert last.step == ppo.steps
    assert events.Scalars("eval/episodic_return")[-1].value == result.after.mean_return


def test_a_run_is_never_overwritten():
    cartpole_ppo().train()
    before = contents("run")
    with pytest.raises(InputError, match="already holds a run"):
        cartpole_ppo().train()
    assert contents("run") == before


def test_runs_without_a_name_each_get_a_folder():
    assert len({cartpole_ppo(run_dir=None).train().run_dir for _ in range(3)}) == 3


def test_a_run_that_fails_at_once_frees_its_name_and_spares_other_files():
    Path("run").mkdir()
    Path("run/notes.txt").write_text("mine", "utf-8")
    with pytest.raises(InputError, match="reward nan"):
        make_ppo(vector(Countdown(reward=np.nan)), run_dir="run").train()
    assert contents("run") == {Path("run/notes.txt"): b"mine"}


@pytest.mark.parametrize("failure", [ZeroDivisionError, KeyboardInterrupt])
def test_a_run_that_fails_later_keeps_what_it_learned(failure):
    def reward(completions):
        if ppo.iteration == 2:
            raise failure
        return [len(text) for text in completions]

    ppo = make_ppo(text_envs(reward=reward), tiny_agent(), num_iterations=5, run_dir="run")
    with pytest.raises((InputError, KeyboardInterrupt), match="saved up to iteration 2"):
        ppo.train()
    assert torch.equal(weights_of(ppo_gym.load("run", tiny_agent()).agent), weights_of(ppo.agent))


def test_users_text_stays_text_in_tensorboard_and_in_the_terminal(capsys):
    tokenizer = byte_tokenizer()
    prompts = ["<b>bold</b>\n\n# title\r**x** \x1b[2J"]
    envs = text_envs(
        2, tokenizer=tokenizer, prompts=prompts, eval_prompts=prompts, max_prompt_tokens=64
    )
    agent = tiny_agent(config={"vocab_size": len(tokenizer)}, tokenizer=tokenizer)
    make_ppo(envs, agent, eval_envs=envs.held_out(), run_dir="run", quiet=False).train()
    [event] = EventAccumulator("run").Reload().Tensors("samples/train")
    html = text_array_to_html(np.array(event.tensor_proto.string_val[0]), enable_markdown=True)
    assert "&lt;b&gt;bold&lt;/b&gt;\n\n# title\n**x**" in html
    printed = capsys.readouterr().out
    assert r"<b>bold</b>\n\n# title\r**x** \x1b[2J" in printed
    assert "\x1b" not in printed


def test_a_loaded_policy_has_the_trained_weights_and_acts_within_bounds():
    ppo = make_ppo(vector(Countdown(5, action_space=spaces.Box(2, 3, (2,)))), run_dir="run")
    ppo.train()
    policy = ppo_gym.load("run")
    assert torch.equal(weights_of(policy.agent), weights_of(ppo.agent))
    assert policy.predict([10.0]) == pytest.approx([2.5, 2.5], abs=0.1)
    far = ppo_gym.load("run")
    torch.nn.init.constant_(far.agent.actor.mlp[-1].bias, -9)
    assert far.predict([10.0]).tolist() == [2, 2]


def test_a_user_s_own_agent_must_be_passed_to_load():
    ppo = make_ppo(vector(Countdown(5)), KnownValues(), run_dir="run")
    ppo.train()
    with pytest.raises(InputError, match="agent=agent"):
        ppo_gym.load("run")
    with pytest.raises(InputError, match="does not fit"):
        ppo_gym.load("run", tiny_agent())
    assert torch.equal(weights_of(ppo_gym.load("run", KnownValues()).agent), weights_of(ppo.agent))


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        ("config.json", "{", "not a run"),
        ("config.json", "[]", "damaged"),
        ("config.json", '{"format_version": 99}', "Upgrade"),
        ("config.json", '{"format_version": 1, "ppo": {}, "env": {}, "agent": {}}', "damaged"),
        ("checkpoints/00000001/agent.safetensors", "half", "damaged"),
    ],
)
def test_a_damaged_run_says_so(file, text, message):
    cartpole_ppo().train()
    Path("run", file).write_text(text, "utf-8")
    with pytest.raises(InputError, match=message):
        ppo_gym.load("run")


def test_spaces_survive_strict_json():
    space = spaces.Dict(
        box=spaces.Box(np.float32([-np.inf, 0]), np.float32([np.inf, 0.1])),
        image=spaces.Box(0, 255, (4, 4, 3), np.uint8),
        parts=spaces.Tuple([spaces.Discrete(3, start=-1), spaces.MultiBinary([2, 2])]),
        choices=spaces.MultiDiscrete([2, 3], start=[1, -1]),
    )
    assert space_from_json(json.loads(json.dumps(space_to_json(space), allow_nan=False))) == space
