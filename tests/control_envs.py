"""Small control envs that need memory, masks or several kinds of action at once."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Doors(gym.Env):
    """A cue shows at the start. After a walk, take a door of its parity: one of the two is open."""

    observation_space, action_space = spaces.Box(-1, 1, (2,)), spaces.Discrete(4)

    def __init__(self, source="info", truncate=False):
        self.source, self.truncate = source, truncate
        if source == "observation":
            parts = {"cue": self.observation_space, "action_mask": spaces.MultiBinary(4)}
            self.observation_space = spaces.Dict(parts)
        if source == "method":
            self.action_masks = lambda: self.mask.astype(bool).tolist()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.left = self.np_random.integers(2), self.np_random.integers(2, 5)
        return self.shown(2 * self.cue - 1)

    def step(self, action):
        assert self.mask[action], "an illegal move"
        self.left -= 1
        done = bool(self.left == 0)
        obs, info = self.shown(0)
        reward = float(done and action % 2 == self.cue)
        return obs, reward, done and not self.truncate, done and self.truncate, info

    def shown(self, cue):
        self.mask = np.zeros(4, np.int8)
        self.mask[2 * self.np_random.integers(2, size=2) + [0, 1]] = self.left > 0
        obs = np.array([cue, self.left == 1], np.float32)
        if self.source == "observation":
            return {"cue": obs, "action_mask": self.mask}, {}
        return obs, {"action_mask": self.mask} if self.source == "info" else {}


class Workshop(gym.Env):
    """Pick the tool that is shown, and set a dial to 0.5."""

    observation_space = spaces.Discrete(3)
    action_space = spaces.Dict(
        tool=spaces.Discrete(3, start=1),
        settings=spaces.Tuple([spaces.Box(-1, 1, (1,)), spaces.MultiBinary(2)]),
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.wanted = int(self.np_random.integers(3))
        return self.wanted, {}

    def step(self, action):
        assert self.action_space.contains(action)
        reward = (action["tool"] == self.wanted + 1) - abs(action["settings"][0][0] - 0.5)
        return self.wanted, float(reward), bool(self.np_random.random() < 0.8), False, {}
