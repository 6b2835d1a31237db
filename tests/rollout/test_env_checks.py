"""Vector envs that PPO would learn the wrong thing from are refused."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import wrappers
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from helpers import Countdown, make_ppo, mlp_for, vector
from ppo_gym import InputError


class Restarts(VectorEnv):
    """Pays 1 for each of three steps, restarts in the last, and keeps no last observation."""

    num_envs, truncates = 1, False
    single_observation_space, single_action_space = gym.spaces.Box(0, 3), gym.spaces.Discrete(2)
    action_space = batch_space(single_action_space, 1)

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.zeros((1, 1)), {}

    def step(self, actions):
        self.time = (self.time + 1) % 3
        end = np.array([self.time == 0])
        ends = end & (not self.truncates), end & self.truncates
        return np.full((1, 1), float(self.time)), np.ones(1), *ends, {}


def first_scores(envs):
    report = next(make_ppo(envs, mlp_for(envs), num_steps=9).iterate())
    return [episode.score for episode in report.episodes]


@pytest.mark.parametrize("metadata", [{}, {"autoreset_mode": "soon"}])
def test_an_env_must_name_its_autoreset_mode(metadata):
    envs = Restarts()
    envs.metadata = metadata
    with pytest.raises(InputError, match="SAME_STEP"):
        first_scores(envs)
    envs.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
    assert first_scores(envs) == [3, 3, 3]


def test_another_env_s_mode_in_the_shared_metadata_does_not_count(monkeypatch):
    monkeypatch.setitem(VectorEnv.metadata, "autoreset_mode", AutoresetMode.NEXT_STEP)
    with pytest.raises(InputError, match="names no autoreset mode"):
        first_scores(Restarts())


def test_a_truncation_without_its_last_observation_is_refused():
    envs = Restarts()
    envs.autoreset_mode, envs.truncates = AutoresetMode.SAME_STEP, True
    with pytest.raises(InputError, match="final_obs"):
        first_scores(envs)


@pytest.mark.parametrize(
    ("name", "way_out"), [("NormalizeObservation", "norm_obs"), ("NormalizeReward", "norm_reward")]
)
def test_gymnasium_s_normalisers_are_refused_unless_frozen(name, way_out):
    around = getattr(wrappers.vector, name)(vector(Countdown(3)))
    inside = getattr(wrappers, name)(Countdown(3))
    for normalizer, envs in [
        (around, wrappers.vector.RecordEpisodeStatistics(around)),
        (inside, vector(wrappers.TimeLimit(inside, 9))),
    ]:
        with pytest.raises(InputError, match=way_out):
            first_scores(envs)
        normalizer.update_running_mean = False
        assert len(first_scores(envs)) == 2
