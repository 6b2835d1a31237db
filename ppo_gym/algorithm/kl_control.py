"""Beta, the weight of the KL penalty, and the KL per episode that steers it."""

import numpy as np
from torch import Tensor

from ppo_gym.algorithm.buffer import RolloutBuffer
from ppo_gym.algorithm.config import PPOConfig
from ppo_gym.compute import ranks
from ppo_gym.compute.normalizers import EpisodeTotals


class KLController:
    def __init__(self, config: PPOConfig, num_envs: int) -> None:
        self.coef = config.kl_coef
        self.totals = EpisodeTotals(num_envs)
        self._target = config.adaptive_kl

    def track(self, buffer: RolloutBuffer, reference: Tensor, adapt: bool) -> dict[str, float]:
        """Metrics of the episodes that ended, given the reference's log-probs."""
        metrics = {"objective/kl_coef": self.coef}
        ends = buffer.ends.numpy()
        kls = self.totals.add((buffer.log_probs - reference).numpy(), ends)
        if scores := ranks.all_gather_list([episode.score for episode in buffer.episodes]):
            kl = float(np.mean(ranks.all_gather_list(kls[buffer.valid.numpy()[ends]].tolist())))
            score = float(np.mean(scores))
            metrics["objective/kl"] = kl
            metrics["objective/scores"] = score
            metrics["objective/non_score_reward"] = -self.coef * kl
            metrics["objective/rlhf_reward"] = score - self.coef * kl
            if adapt and self._target is not None:
                self.coef = adapt_kl_coef(self.coef, kl, self._target)
        return metrics


def adapt_kl_coef(kl_coef: float, kl: float, target: float) -> float:
    """beta (1 + clip(KL / target - 1, -0.2, 0.2) / 2): at most 10% an iteration.

    The controller of Ziegler et al. (2019), with a gain that suits runs of tens of iterations.
    """
    return kl_coef * (1 + min(max(kl / target - 1, -0.2), 0.2) / 2)
