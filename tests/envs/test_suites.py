"""Other people's control envs and wrappers, through their real packages."""

import json
import warnings
from pathlib import Path

import envpool
import gymnasium as gym
import numpy as np
import pytest
import torch
from minigrid.wrappers import FullyObsWrapper
from PIL import Image

import ppo_gym
from helpers import make_ppo, mlp_for, weights_of
from ppo_gym.agents import MLPAgent
from ppo_gym.envs import MiniGridFeatures

SHORT = "--num-envs 2 --num-steps 8 --eval-episodes 2 --episode-step-limit 20 --no-anneal-lr"
pytestmark = pytest.mark.filterwarnings("ignore:An episode was truncated")


@pytest.mark.parametrize(
    "task",
    [
        pytest.param("ALE/Pong-v5", marks=pytest.mark.slow),
        "MiniGrid-DoorKey-5x5-v0",
        "MinAtar/Breakout-v1",
        "popgym-MineSweeperEasy-v0",
        "EnvPool/CartPole-v1",
        "Taxi-v4",
        "CartPole-v1 --wrap ppo_gym.envs:KeepEntries(0,2) --wrap FrameStackObservation(3)",
    ],
)
def test_it_trains_evaluates_and_resumes_exactly_from_its_id(task, cli):
    cli(f"train {task} {SHORT} --num-iterations 3 --run-dir whole")
    cli(f"train {task} {SHORT} --num-iterations 1 --run-dir run")
    cli("resume run --num-iterations 3")
    assert torch.equal(*(weights_of(ppo_gym.load(x).agent) for x in ("whole", "run")))
    assert cli("eval run --json") == cli("eval whole --json")


def test_atari_logs_game_scores_learns_from_clipped_ones_and_is_filmed(cli):
    settings = {"num_envs": 2, "num_steps": 100, "num_iterations": 1, "update_epochs": 1}
    ppo = ppo_gym.make(
        "ALE/SpaceInvaders-v5", episode_step_limit=9, eval_episodes=1, run_dir="run", **settings
    )
    reports = []
    ppo.train(callbacks=[reports.append])
    assert reports[0].rollout.rewards.max() == 1
    assert ppo.collector.scores.running.sum() >= 5 * reports[0].rollout.rewards.sum()
    cli("eval run --episodes 1 --video game.gif")
    assert Image.open("game.gif").size == (160, 210)


@pytest.mark.filterwarnings("ignore:EnvPool seeds")
@pytest.mark.parametrize(
    "make",
    [
        lambda: envpool.make_gymnasium("CartPole-v1", num_envs=3),
        lambda: gym.wrappers.vector.DictInfoToList(gym.make_vec("CartPole-v1", 3)),
    ],
)
def test_a_script_s_own_vector_env_trains_and_evaluates(make):
    envs = make()
    result = make_ppo(envs, mlp_for(envs), eval_envs=make(), eval_episodes=6).train()
    assert len(result.after.episodes) == 6


def test_a_grid_of_codes_is_no_picture():
    space, codes = gym.spaces.Box(0, 255, (7, 7, 3), np.uint8), torch.full((1, 7, 7, 3), 8)
    as_pixels = MLPAgent(space, gym.spaces.Discrete(2), grids=False).features(codes).images[0]
    as_codes = MLPAgent(space, gym.spaces.Discrete(2)).features(codes).images[0]
    assert as_pixels.max() < 0.05 < 1 < as_codes.max()
    with warnings.catch_warnings(action="ignore"):
        assert ppo_gym.make("MinAtar/Seaquest-v1").agent.features.image_shapes == [(10, 10, 10)]


@pytest.mark.parametrize(
    ("wrappers", "image"),
    [
        ("FullyObsWrapper", (20, 11, 11)),
        ("OneHotPartialObsWrapper", (20, 7, 7)),
        ("SymbolicObsWrapper", (11, 11, 11)),
        ("DictObservationSpaceWrapper", (20, 7, 7)),
        ("FullyObsWrapper DictObservationSpaceWrapper", (20, 11, 11)),
        ("ImgObsWrapper", (3, 7, 7)),
        ("RGBImgObsWrapper", (3, 48, 88)),
        ("RGBImgPartialObsWrapper(tile_size=4)", (3, 28, 28)),
        ("RGBImgPartialObsWrapper ImgObsWrapper", (3, 56, 56)),
    ],
)
def test_minigrid_trains_through_its_own_wrappers(wrappers, image):
    wrap = [f"minigrid.wrappers:{name}" for name in wrappers.split()]
    settings = {"num_envs": 2, "num_steps": 16, "update_epochs": 1, "eval_episodes": 0}
    ppo = ppo_gym.make("MiniGrid-Unlock-v0", wrap=wrap, **settings)
    next(ppo.iterate())
    assert ppo.agent.features.image_shapes == [image]


def test_a_full_view_of_minigrid_shows_each_direction():
    env = MiniGridFeatures(FullyObsWrapper(gym.make("MiniGrid-Empty-5x5-v0")))
    env.reset(seed=0)
    assert len({env.step(0)[0]["image"].tobytes() for _ in range(4)}) == 4


def test_a_parent_s_wrapper_is_not_dropped_in_silence(cli, refusal):
    train = f"train CartPole-v1 {SHORT} --num-iterations 1"
    cli(f"{train} --wrap ClipReward(0.0,0.5) --run-dir parent")
    assert "--wrap none" in refusal(f"{train} --init-from parent")
    cli(f"{train} --init-from parent --wrap none --run-dir child")


def test_a_wrapper_of_your_own_is_recorded_and_needs_trust(cli, refusal):
    Path("mine.py").write_text(
        "import gymnasium as gym\n"
        "def scaled(env, by): return gym.wrappers.TransformReward(env, lambda r: by * r)",
        "utf-8",
    )
    cli(f"train CartPole-v1 --wrap mine.py:scaled(by=-2) {SHORT} --num-iterations 1 --run-dir run")
    assert "mine.py" in refusal("eval run")
    assert json.loads(cli("eval run --trust-code --json"))["mean_return"] < -10


@pytest.mark.parametrize(
    ("wrapper", "message"),
    [
        ("NormalizeObservation", "--norm-obs"),
        ("FrameStackObservation", "stack_size"),
        ("FrameStackObservation(int('4'))", "Python literals"),
        ("gymnasium.wrappers:Nothing", 'no function or class "Nothing"'),
        ("a=b", "names no wrapper"),
    ],
)
def test_a_bad_wrapper_is_refused(wrapper, message, refusal):
    assert message in refusal(f"train CartPole-v1 --wrap {wrapper}")


def test_a_run_may_not_name_a_wrapper_that_writes(cli, refusal):
    cli(f"train CartPole-v1 --wrap TimeAwareObservation {SHORT} --num-iterations 1 --run-dir run")
    config = Path("run/config.json")
    config.write_text(
        config.read_text("utf-8").replace("TimeAwareObservation", "RecordVideo('elsewhere')"),
        "utf-8",
    )
    assert "--trust-code" in refusal("eval run")


def test_a_grid_of_floats_is_filmed(cli):
    cli(f"train MinAtar/Breakout-v1 {SHORT} --num-iterations 1 --run-dir run")
    cli("eval run --video game.gif")
    assert Image.open("game.gif").size == (200, 200)


def test_a_function_cannot_bring_in_a_normaliser(refusal):
    Path("mine.py").write_text(
        "from gymnasium.wrappers import NormalizeObservation, TimeLimit\n"
        "def usual(env): return TimeLimit(NormalizeObservation(env), 9)",
        "utf-8",
    )
    assert "--norm-obs" in refusal("train CartPole-v1 --wrap mine.py:usual")


def test_a_category_out_of_range_is_refused():
    agent = MLPAgent(gym.spaces.MultiDiscrete([3, 3]), gym.spaces.Discrete(2))
    with pytest.raises(ppo_gym.InputError, match="not in MultiDiscrete"):
        agent.value(torch.tensor([[3, 1]]))


def test_normalised_pixels_lose_their_background():
    space = gym.spaces.Box(0, 255, (2, 8, 8), "uint8")
    agent = MLPAgent(space, gym.spaces.Discrete(2), norm_pixels=True, grids=False)
    frames = torch.full((70, 2, 8, 8), 100, dtype=torch.uint8)
    agent.update_statistics(frames)
    frames[0, 1, 2, 3] = 151
    expected = torch.zeros(1, 2, 8, 8)
    expected[0, 1, 2, 3] = 0.2 / 0.05
    torch.testing.assert_close(agent.features(frames[:1]).images[0], expected, atol=1e-4, rtol=0)
