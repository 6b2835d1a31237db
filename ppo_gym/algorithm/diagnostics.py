"""The losses and diagnostics of one update, kept as tensors and reduced once, at the end."""

import warnings
from collections import defaultdict

import torch
from torch import Tensor

from ppo_gym.distributed import ranks
from ppo_gym.errors import InputError, InputWarning

_WAY_OUT = "Lower the learning rate, and check the scale of the rewards and observations."


class Diagnostics:
    def __init__(self, clip_low: float, clip_high: float) -> None:
        self._clip_range = clip_low, clip_high
        self._kept: dict[str, list[Tensor]] = defaultdict(list)
        self._pending: list[tuple[str, Tensor]] = []  # of the minibatch under way
        self._log_ratios: list[list[Tensor]] = []  # by minibatch
        self.norms: list[float] = []
        self.skipped = 0

    def add(self, **values: Tensor) -> None:
        self._pending += [(name, value.detach()) for name, value in values.items()]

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
        totals: dict[str, Tensor] = defaultdict(lambda: torch.zeros(2))
        own = [(name, torch.cat(parts).float().cpu()) for name, parts in self._kept.items()]
        for name, total, count in ranks.all_gather_list(
            [(k, float(x.sum()), len(x)) for k, x in own]
        ):
            totals[name] += torch.tensor([total, count])
        means: dict[str, Tensor | float] = {
            **{name: total / count for name, (total, count) in totals.items()},
            "old_approx_kl": -log_ratio.mean(),
            "approx_kl": _approx_kl(log_ratio),
            "clipfrac": ((change < -low) | (change > high)).float().mean(),
            # Before the first step, sampling and training run the same weights and should agree.
            "sampler_gap": _all_ranks(self._log_ratios[0]).abs().mean(),
            "gradient_norm": sum(self.norms) / len(self.norms),
            "skipped_minibatches": self.skipped,
        }
        return {f"losses/{name}": float(mean) for name, mean in means.items()}


def _all_ranks(parts: list[Tensor]) -> Tensor:
    return ranks.all_gather_cat(torch.cat(parts))


def _approx_kl(log_ratio: Tensor) -> Tensor:
    return (log_ratio.expm1() - log_ratio).mean()
