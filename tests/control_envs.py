"""Small control envs that need memory, masks or several kinds of action at once."""

import gymnasium as gym
import numpy as np
import torch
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


class Tensors(gym.vector.VectorEnv):
    """A simulator in torch, which writes to the same memory at every step. Steer towards 0."""

    single_observation_space = spaces.Box(-9, 9, (2,))

    def __init__(self, num_envs, device="cpu", mode="SameStep", discrete=False):
        self.num_envs, self.device, self.mode = num_envs, device, mode
        self.metadata = {"autoreset_mode": gym.vector.AutoresetMode(mode)}
        self.single_action_space = spaces.Discrete(2) if discrete else spaces.Box(-1, 1, (1,))
        self.action_space = gym.vector.utils.batch_space(self.single_action_space, num_envs)
        self.starts = torch.linspace(-1, 1, num_envs).to(device)
        self.state, self.rewards = torch.zeros(num_envs, 2).to(device), self.starts.clone()

    def reset(self, *, seed=None, options=None):
        self.done = torch.zeros_like(self.starts).bool()
        self.restart(options["reset_mask"] if options else ~self.done)
        return self.state, {}

    def restart(self, which):
        fresh = torch.stack([self.starts, 0 * self.starts], 1)
        self.state.copy_(fresh.where(which[:, None], self.state))

    def step(self, actions):
        assert actions.device == self.state.device
        push = actions[:, 0] if actions.is_floating_point() else 2.0 * actions - 1
        self.state += torch.stack([0.3 * push, torch.ones_like(push)], 1)
        if self.mode == "NextStep":
            self.restart(self.done)
        self.rewards.copy_(-self.state[:, 0].abs())
        terminated, truncated = self.state[:, 0].abs() > 1.2, self.state[:, 1] >= 5
        self.done, infos = terminated | truncated, {}
        if self.mode == "SameStep":
            infos = {"final_obs": self.state.clone(), "final_info": {}}
            self.restart(self.done)
        return self.state, self.rewards, terminated, truncated, infos
