"""DAPO's dynamic sampling: groups of equal scores teach nothing, so others are played."""

import copy

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from ppo_gym.rollout.buffer import Episode, RolloutBuffer, renumber
from ppo_gym.rollout.env import Info
from ppo_gym.tensors import take


def varied_groups(buffer: RolloutBuffer, group_size: int) -> Tensor:
    """`[groups]`: whether its scored episodes differ."""
    scores = buffer.rewards.sum(0)
    for env, info in zip(buffer.ends.nonzero()[:, 1], buffer.final_infos, strict=True):
        scores[env] = info.get("task_score", scores[env])
    scores = scores.view(-1, group_size)
    is_scored = buffer.valid.any(0).view(-1, group_size)
    return scores.where(is_scored, -torch.inf).amax(1) > scores.where(is_scored, torch.inf).amin(1)


def concatenate(buffers: list[RolloutBuffer], group_size: int) -> RolloutBuffer:
    """Rollouts of whole episodes that share a store, as one with their envs side by side. Only as
    many varied groups as one rollout has groups are valid or, if none is varied, the first's."""
    varied = torch.cat([varied_groups(buffer, group_size) for buffer in buffers])
    wanted, steps = len(varied) // len(buffers), max(len(buffer.valid) for buffer in buffers)
    kept = (
        varied & (varied.cumsum(0) <= wanted)
        if varied.any()
        else torch.arange(len(varied)) < wanted
    )

    def joined(parts: list[Tensor]) -> Tensor:
        return torch.cat([pad(part, (0, 0, 0, steps - len(part))) for part in parts], dim=1)

    whole = copy.copy(buffers[-1])
    for name in ("valid", "rewards", "log_probs", "discounts", "ends", "needs_bootstrap"):
        setattr(whole, name, joined([getattr(buffer, name) for buffer in buffers]))
    whole.valid &= kept.repeat_interleave(group_size)
    whole.episode = torch.arange(whole.valid.shape[1]).expand(steps, -1)
    whole.sequence_ids = renumber(whole.episode[whole.valid].numpy())
    first_rows = np.cumsum([0, *(len(buffer.all_actions) for buffer in buffers)])
    rows = joined(
        [torch.from_numpy(x.row + first) for x, first in zip(buffers, first_rows, strict=False)]
    )
    whole.rows = rows[whole.valid].numpy()
    whole.all_actions = torch.cat([buffer.all_actions for buffer in buffers])
    whole.actions = take(whole.all_actions, whole.rows)

    infos: dict[int, Info] = {}  # by column
    episodes: dict[int, Episode] = {}
    for number, buffer in enumerate(buffers):
        column = number * buffer.ends.shape[1] + buffer.ends.nonzero()[:, 1]
        infos |= dict(zip(column.tolist(), buffer.final_infos, strict=True))
        episodes |= dict(
            zip(column[buffer.valid[buffer.ends]].tolist(), buffer.episodes, strict=True)
        )
    whole.final_infos = [infos[x] for x in whole.ends.nonzero()[:, 1].tolist()]
    whole.episodes = [episodes.pop(x) for x in (whole.ends & whole.valid).nonzero()[:, 1].tolist()]
    whole.dropped = list(episodes.values())
    return whole
