"""Running statistics: those that keep observations and rewards near unit scale, and totals."""

import numpy as np
import torch
from torch import Tensor, nn

from ppo_gym.compute import ranks

LARGEST = 10.0  # in standard deviations
EPSILON = 1e-8


class RunningMoments(nn.Module):
    """Mean and variance of all rows so far. They are buffers, so they are saved with a module."""

    count: Tensor
    mean: Tensor
    variance: Tensor

    def __init__(self, *shape: int, epsilon: float = EPSILON) -> None:
        super().__init__()
        self.epsilon = epsilon
        self.register_buffer("count", torch.zeros((), dtype=torch.int64))
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("variance", torch.ones(shape))

    def forward(self, rows: Tensor) -> Tensor:
        """clip((x - mean) / std, -10, 10). This changes no statistic."""
        scale = (self.variance + self.epsilon).rsqrt()
        return (rows - self.mean).mul_(scale).clamp_(-LARGEST, LARGEST)

    @torch.no_grad()
    def update(self, rows: Tensor) -> None:
        """Merge in the finite ones of all ranks' `[rows, *shape]`, as Chan et al. (1979) do."""
        rows = ranks.all_gather_cat(rows)
        rows = rows[rows.reshape(len(rows), self.mean.numel()).isfinite().all(1)]
        if len(rows):
            self.count += len(rows)
            share = len(rows) / self.count
            variance, mean = torch.var_mean(rows, 0, correction=0)
            between = share * (1 - share) * (mean - self.mean).square()
            self.variance.lerp_(variance, share).add_(between)
            self.mean.lerp_(mean, share)


class RewardScaler(nn.Module):
    """Divides rewards by the running standard deviation of their discounted sum."""

    discounted: Tensor  # [envs]: over each env's episode so far

    def __init__(self, num_envs: int, gamma: float) -> None:
        super().__init__()
        self._gamma = gamma
        self.moments = RunningMoments()
        self.register_buffer("discounted", torch.zeros(num_envs))

    def forward(self, rewards: Tensor, ends: Tensor, valid: Tensor) -> Tensor:
        """Take in a rollout's rewards, `[steps, envs]`, and give them scaled."""
        sums, running = np.empty(rewards.shape, np.float32), self.discounted.numpy()
        steps = zip(rewards.where(valid, 0.0).numpy(), ends.numpy(), strict=True)
        for t, (reward, end) in enumerate(steps):
            sums[t] = self._gamma * running + reward
            running = np.where(end, 0, sums[t])
        self.discounted = torch.from_numpy(running)
        self.moments.update(torch.from_numpy(sums)[valid])
        if self.moments.variance <= EPSILON:  # sums that have never varied have no scale
            return rewards
        return (rewards * self.moments.variance.rsqrt()).clamp(-LARGEST, LARGEST)


class EpisodeTotals:
    """Adds up a quantity over each episode, across the rollouts that an episode spans."""

    def __init__(self, num_envs: int) -> None:
        self.running = np.zeros(num_envs)

    def add(self, per_step: np.ndarray, ends: np.ndarray) -> np.ndarray:
        """The totals of the episodes that ended, in the order of `ends.nonzero()`."""
        if len(self.running) != ends.shape[1]:  # whole episodes, with more of them in a refill
            self.running = np.zeros(ends.shape[1])
        cumulative = self.running + per_step.cumsum(0, dtype=float)
        counted = np.zeros_like(self.running)
        totals = []
        for t, env in zip(*ends.nonzero(), strict=True):
            totals.append(cumulative[t, env] - counted[env])
            counted[env] = cumulative[t, env]
        self.running = cumulative[-1] - counted
        return np.array(totals)
