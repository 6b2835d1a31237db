"""The losses and diagnostics of one update, kept as tensors and reduced once, at the end."""

import warnings
from collections import defaultdict

import numpy as np
import torch
from torch import Tensor

from ppo_gym.distributed import ranks
from ppo_gym.errors import InputError, InputWarning

Numbers = Tensor | np.ndarray

_WAY_OUT = "Lower the learning rate, and check the scale of the rewards and observations."


class Diagnostics:
    def __init__(self, clip_low: float, clip_high: float) -> None:
        self._clip_range = clip_low, clip_high
        self._kept: dict[str, list[Numbers]] = defaultdict(list)
        self._pending: list[tuple[str, Numbers]] = []  # of the minibatch under way
        self._log_ratios: list[list[Numbers]] = []  # by minibatch
        self.norms: list[float] = []
        self.skipped = 0

    def add(self, **values: Numbers) -> None:
        self._pending += [
            (name, x if isinstance(x, np.ndarray) else x.detach()) for name, x in values.items()
        ]

    def keep_minibatch(self, gradient_norm: float) -> None:
        self.norms.append(gradient_norm)
        self._log_ratios.append([])
        for name, value in self._pending:
            (self._log_ratios[-1] if name == "log_ratio" else self._kept[name]).append(value)
        self._pending = []

    def skip_minibatch(self) -> None:
        self.skipped += 1
        self._pending = []

    def report_skipped(self) -> None:
        if not self.norms:
            raise InputError(
                "The gradient is not finite in any minibatch, so training stopped before it "
                f"reached the weights. {_WAY_OUT}"
            )
        if self.skipped:
            message = f"A minibatch was skipped because its gradient is not finite. {_WAY_OUT}"
            warnings.warn(message, InputWarning, stacklevel=1)

    def last_approx_kl(self) -> float:
        return float(_approx_kl(_all_ranks(self._log_ratios[-1]))) if self._log_ratios else 0.0

    def means(self) -> dict[str, float]:
        log_ratio = _all_ranks([part for parts in self._log_ratios for part in parts])
        change, (low, high) = log_ratio.expm1(), self._clip_range
        # A user's loss may give a metric on some ranks only.
        totals, counts = defaultdict[str, float](float), defaultdict[str, int](int)
        own = [(name, _joined(parts).float()) for name, parts in self._kept.items()]
        for name, total, count in ranks.all_gather_list(
            [(k, float(x.sum()), len(x)) for k, x in own]
        ):
            totals[name] += total
            counts[name] += count
        means: dict[str, Tensor | float] = {
            **{name: total / max(1, counts[name]) for name, total in totals.items()},
            "old_approx_kl": -log_ratio.mean(),
            "approx_kl": _approx_kl(log_ratio),
            "clipfrac": ((change < -low) | (change > high)).float().mean(),
            # Before the first step, sampling and training run the same weights and should agree.
            "sampler_gap": _all_ranks(self._log_ratios[0]).abs().mean(),
            "gradient_norm": sum(self.norms) / len(self.norms),
            "skipped_minibatches": self.skipped,
        }
        return {f"losses/{name}": float(mean) for name, mean in means.items()}


def _joined(parts: list[Numbers]) -> Tensor:
    if all(isinstance(part, np.ndarray) for part in parts):
        return torch.from_numpy(np.concatenate(parts))
    return torch.cat([torch.as_tensor(part) for part in parts])


def _all_ranks(parts: list[Numbers]) -> Tensor:
    return ranks.all_gather_cat(_joined(parts))


def _approx_kl(log_ratio: Tensor) -> Tensor:
    return (log_ratio.expm1() - log_ratio).mean()
