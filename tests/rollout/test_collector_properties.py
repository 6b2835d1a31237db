"""The collector and GAE against a plain loop over one env at a time."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers import Countdown, KnownValues, vector
from ppo_gym import PPOConfig
from ppo_gym.algorithm import passes
from ppo_gym.algorithm.advantages import Rollout, gae
from ppo_gym.rollout.collector import Collector

GAMMA, LAMBDA = 0.9, 0.5
# For each episode, in a cycle: its length, and whether it terminates, is truncated, or both.
ENDINGS = st.sampled_from([(True, False), (False, True), (True, True)])
PLANS = st.lists(
    st.lists(st.tuples(st.integers(1, 6), ENDINGS), min_size=1, max_size=3), min_size=1, max_size=4
)
MODES = st.sampled_from(["NextStep", "SameStep", "Disabled"])


class Planned(Countdown):
    """Every observation and reward tells its episode and its step. A seed restarts the plan."""

    def __init__(self, plan):
        super().__init__()
        self.plan = plan

    def reset(self, *, seed=None, options=None):
        self.episode, self.steps = 0 if seed is not None else self.episode + 1, 0
        return self.observe(), {}

    def step(self, action):
        length, ending = self.plan[self.episode % len(self.plan)]
        self.steps += 1
        ending = ending if self.steps == length else (False, False)
        return self.observe(), self.episode - self.steps / 4, *ending, {}

    def observe(self):
        return np.array([10 * self.episode + self.steps + 1], np.float32)


def plain_steps(plan, resets_take_a_step):
    """(value, reward, next value, end), or None for a step that is spent on a reset."""
    env = Planned(plan)
    [obs], _ = env.reset(seed=0)
    while True:
        [following], reward, terminated, truncated, _ = env.step(0)
        yield obs, reward, 0 if terminated else following, terminated or truncated
        obs = following
        if terminated or truncated:
            [obs], _ = env.reset()
            if resets_take_a_step:
                yield None


def plain_advantages(steps):
    advantages, later = [], 0
    for value, reward, next_value, end in reversed(steps):
        later = reward + GAMMA * next_value - value + GAMMA * LAMBDA * later * (not end)
        advantages.insert(0, later)
    return advantages


def check(buffer, agent, expected):
    values, next_values = passes.values(agent, buffer, PPOConfig().resolved())
    tensors = {"values": values, "rewards": buffer.rewards.float(), "next_values": next_values}
    tensors |= {"ends": buffer.ends}
    rollout = Rollout(**tensors, valid=buffer.valid, group=None, gamma=GAMMA, gae_lambda=LAMBDA)
    advantages, _ = gae(rollout)
    for env, steps in enumerate(expected):
        valid = buffer.valid[:, env]
        assert list(zip(*(x[valid, env].tolist() for x in tensors.values()), strict=True)) == steps
        assert advantages[valid, env].tolist() == pytest.approx(plain_advantages(steps), abs=1e-3)


@given(PLANS, MODES, st.integers(1, 9))
def test_rollouts_by_steps(plans, mode, num_steps):
    agent, config = KnownValues(), PPOConfig(num_steps=num_steps).resolved()
    collector = Collector(vector(*map(Planned, plans), mode=mode), agent, config)
    plain = [plain_steps(plan, mode == "NextStep") for plan in plans]
    running = [0] * len(plans)
    for _ in range(3):
        expected = [list(filter(None, itertools.islice(x, num_steps))) for x in plain]
        buffer, scores = collector.collect(seed=0), []
        check(buffer, agent, expected)
        for env, steps in enumerate(expected):
            for _, reward, _, end in steps:
                running[env] += reward
                if end:
                    scores.append(running[env])
                    running[env] = 0
        assert sorted(episode.score for episode in buffer.episodes) == sorted(scores)


@given(PLANS, MODES)
def test_rollouts_of_whole_episodes(plans, mode):
    agent, config = KnownValues(), PPOConfig(num_steps=None).resolved()
    collector = Collector(vector(*map(Planned, plans), mode=mode), agent, config)
    expected = [list(itertools.islice(plain_steps(plan, False), plan[0][0])) for plan in plans]
    for _ in range(2):
        check(collector.collect(seed=0), agent, expected)
