"""Changing the env id is all it takes."""

import json
import sys
from pathlib import Path

import gymnasium as gym
import imageio_ffmpeg
import pytest
from PIL import Image

from ppo_gym.config.presets import PRESETS

QUICK = "--num-iterations 1 --num-envs 2 --num-steps 16 --eval-episodes 2 --run-dir run"


def recorded():
    return json.loads(Path("run/config.json").read_text("utf-8"))["spec"]


@pytest.mark.parametrize(
    "env_id",
    [
        *(name for name in PRESETS if name in gym.registry and "/" not in name),
        "Blackjack-v1",
        "FrozenLake-v1",
        "InvertedPendulum-v5",
        "CarRacing-v3 --env-kwargs max_episode_steps=3",
    ],
)
def test_an_env_id_is_enough(cli, env_id):
    if env_id.startswith(("LunarLander", "CarRacing")):
        pytest.importorskip("Box2D")
    after = cli(f"train {env_id} {QUICK}").splitlines()[-1].split()[1:]
    assert cli("eval run").splitlines()[-1].split()[1:] == after


@pytest.mark.parametrize("mode", ["next-step", "same-step", "disabled"])
def test_sync_and_async_envs_give_the_same_run(cli, mode):
    def weights(kind):
        flags = f"--vectorization-mode {kind} --autoreset-mode {mode} --run-dir {kind}"
        cli(f"train CartPole-v1 {QUICK} --num-steps 64 {flags}")
        cli(f"eval {kind}")
        return Path(kind, "checkpoints/00000001/agent.safetensors").read_bytes()

    assert weights("sync") == weights("async")


def test_keyword_arguments_reach_the_env_in_training_and_evaluation(cli):
    flags = "--env-kwargs is_slippery=false desc=['SG']"
    flags += " --env-kwargs map_name=none reward_schedule=7,0,0"
    assert "7.0 +/- 0" in cli(f"train FrozenLake-v1 {QUICK} {flags}")
    assert "7.0 +/- 0" in cli("eval run --seed 3 --episodes 5")
    kwargs = recorded()["env"]["env_kwargs"]
    assert (kwargs["is_slippery"], kwargs["map_name"]) == (False, "none")


@pytest.mark.parametrize(
    ("env_id", "expected"),
    [
        ("CartPole-v1", (4, 128, 4, 4, 2.5e-4, 0.01, False, 512)),
        ("Pendulum-v1", (1, 2048, 32, 10, 3e-4, 0.0, True, 2048)),
    ],
)
def test_the_cleanrl_preset_has_its_settings_and_its_whole_batches(cli, env_id, expected):
    budget = expected[-1] + 300
    flags = f"--total-timesteps {budget} --eval-episodes 0 --run-dir run"
    printed = cli(f"train {env_id} --preset cleanrl {flags}")
    config = recorded()["ppo"] | recorded()["env"]
    names = "num_envs num_steps num_minibatches update_epochs learning_rate ent_coef norm_reward"
    assert tuple(config[name] for name in names.split()) == expected[:-1]
    assert recorded()["agent"]["norm_obs"] == config["norm_reward"]
    assert f"{expected[-1]:,} steps (1 iteration)" in printed


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("Pendulum-v1 --env-kwargs gravity=3", "unexpected keyword argument 'gravity'"),
        ("Pendulum-v1 --env-kwargs g", "KEY=VALUE"),
        ("Pendulum-v1 --env-kwargs num_envs=2", "no argument of the env"),
        ("Pendulum-v1 --vectorization-mode native", "vector entry point"),
        ("CartPole-v1 --vectorization-mode native --autoreset-mode disabled", "sync"),
        ("ppo_gym/Sentiment-v0 --preset cleanrl", "no settings for text"),
        ("ppo_gym/Sentiment-v0 --env-kwargs a=1", "needs a dialogue"),
    ],
)
def test_bad_flags_for_the_env(refusal, command, message):
    [line] = refusal(f"train {command}").splitlines()
    assert message in line
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("env_id", "module", "extra"),
    [("LunarLander-v3", "Box2D", "box2d"), ("Hopper-v5", "mujoco", "mujoco")],
)
def test_a_missing_extra_says_what_to_install(refusal, monkeypatch, env_id, module, extra):
    for name in [name for name in sys.modules if name.startswith(f"gymnasium.envs.{extra}")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, module, None)
    [line] = refusal(f"train {env_id}").splitlines()
    assert f'pip install "gymnasium[{extra}]"' in line


def test_an_episode_is_filmed(cli, refusal):
    cli(f"train Pendulum-v1 {QUICK} --env-kwargs max_episode_steps=9")
    cli("eval run --video films/a.gif"), cli("eval run --video a.mp4")
    with Image.open("films/a.gif") as gif:
        assert (gif.size, gif.n_frames) == ((500, 500), 5)
    assert imageio_ffmpeg.count_frames_and_secs("a.mp4")[0] == 10
    assert "nothing is overwritten" in refusal("eval run --video a.mp4")
    assert ".gif or .mp4" in refusal("eval run --video a.avi")


def test_an_env_that_draws_nothing_is_not_filmed(cli, refusal, monkeypatch):
    spec = gym.envs.registration.EnvSpec("Blind-v0", "helpers:Countdown")
    monkeypatch.setitem(gym.registry, "Blind-v0", spec)
    cli(f"train Blind-v0 {QUICK}")
    assert "draws no pictures" in refusal("eval run --video a.gif")


def test_an_argument_that_fails_only_in_step_is_refused(refusal):
    assert "--env-kwargs" in refusal("train Pendulum-v1 --env-kwargs g=abc")
