"""Running statistics that keep observations and rewards near unit scale."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ppo_gym.distributed import ranks

LARGEST = 10.0  # in standard deviations
EPSILON = 1e-8
_RARE = 2  # so many values of a batch can be a glitch, and more are the task's
_RARE_SPIKE, _ANY_SPIKE = 1e3, 1e6  # times the usual size
_MOST = 1e18  # its square fits float32


class RunningMoments(nn.Module):
    """Mean and variance of all rows so far. They are buffers, so they are saved with a module."""

    count: Tensor  # of the rows. It is negative while `is_for_trained`
    mean: Tensor
    variance: Tensor

    def __init__(self, *shape: int, epsilon: float = EPSILON) -> None:
        super().__init__()
        self.epsilon = epsilon
        self.clips_at_once = False  # else rows pass unchanged until there are statistics
        self.register_buffer("count", torch.zeros((), dtype=torch.int64))
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("variance", torch.ones(shape))

    def forward(self, rows: Tensor) -> Tensor:
        """clip((x - mean) / std, -10, 10). This changes no statistic."""
        scale = (self.variance + self.epsilon).rsqrt()
        normalized = (rows - self.mean).mul_(scale).clamp_(-LARGEST, LARGEST)
        return normalized if self.clips_at_once else normalized.where(self.count != 0, rows)

    @property
    def std(self) -> Tensor:
        return (self.variance + self.epsilon).sqrt()

    @property
    def is_for_trained(self) -> bool:
        """Whether they serve a network that was trained on other inputs than they give."""
        return bool(self.count < 0)

    @torch.no_grad()
    def update(self, rows: Tensor, for_trained: bool = False) -> None:
        """Merge in all ranks' `[rows, *shape]`, as Chan et al. (1979) do, but for any with a spike.

        `for_trained` holds from then on. The variance then never falls, because the clip would
        hide inputs that the network knows.
        """
        rows = ranks.all_gather_cat(rows)
        rows = rows[~self.spikes(rows).reshape(len(rows), self.mean.numel()).any(1)]
        if not len(rows):
            return
        for_trained |= self.is_for_trained
        least = self.variance * for_trained
        self.count.abs_().add_(len(rows))
        share = len(rows) / self.count
        variance, mean = torch.var_mean(rows, 0, correction=0)
        between = share * (1 - share) * (mean - self.mean).square()
        self.variance.lerp_(variance, share).add_(between).clamp_(min=least)
        self.mean.lerp_(mean, share)
        if for_trained:
            self.keep_for_trained()

    def keep_for_trained(self) -> None:
        """The count's sign says so, which every checkpoint has room for."""
        self.count.abs_().neg_()

    def spikes(self, rows: Tensor) -> Tensor:
        """The entries that are not finite, or so far beyond the others as to drown them."""
        size = rows.abs().nan_to_num(torch.inf, torch.inf)
        usual = (self.mean.abs() + self.std).clamp(min=1)
        if not (size > (_RARE_SPIKE * usual).clamp(max=_MOST)).any():
            return torch.zeros_like(size, dtype=torch.bool)
        recurring = size.topk(min(_RARE + 1, len(size)), 0).values[-1].maximum(usual)
        median = size.where(size > 0, torch.nan).nanmedian(0).values.fmax(usual)
        return size > (_RARE_SPIKE * recurring).minimum(_ANY_SPIKE * median).clamp(max=_MOST)


class RewardScaler:
    """Divides rewards by the running standard deviation of their discounted sum."""

    def __init__(self, num_envs: int, gamma: float) -> None:
        self._gamma = gamma
        self.moments = RunningMoments()
        self.discounted = torch.zeros(num_envs)  # over each env's episode so far

    def state_dict(self) -> dict[str, Any]:
        moments = {f"moments.{name}": x.tolist() for name, x in self.moments.state_dict().items()}
        return {"discounted": self.discounted.tolist(), **moments}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.discounted = torch.tensor(state["discounted"])
        self.load_moments(state)

    def load_moments(self, state: dict[str, Any]) -> None:
        names = self.moments.state_dict()
        self.moments.load_state_dict({x: torch.tensor(state[f"moments.{x}"]) for x in names})

    def drop_episodes(self) -> None:
        self.discounted.zero_()

    def __call__(self, rewards: Tensor, ends: Tensor, valid: Tensor) -> Tensor:
        """Take in a rollout's rewards, `[steps, envs]`, and give them scaled."""
        sums, running = np.empty(rewards.shape, np.float32), self.discounted.numpy()
        is_spike = self.moments.spikes(rewards.where(valid, 0.0).flatten()).view_as(valid)
        steps = zip(rewards.where(valid & ~is_spike, 0.0).numpy(), ends.numpy(), strict=True)
        for t, (reward, end) in enumerate(steps):
            sums[t] = self._gamma * running + reward
            running = np.where(end, 0, sums[t])
        self.discounted = torch.from_numpy(running)
        self.moments.update(torch.from_numpy(sums)[valid])
        if self.moments.variance <= EPSILON:  # sums that have never varied have no scale
            return rewards.where(~is_spike, rewards.clamp(-LARGEST, LARGEST))
        return (rewards * self.moments.variance.rsqrt()).clamp(-LARGEST, LARGEST)
