"""DAPO's dynamic sampling: groups of equal scores teach nothing, so others are played."""

from collections import defaultdict
from collections.abc import Callable

from ppo_gym.distributed import ranks
from ppo_gym.rollout.buffer import RolloutBuffer


def refilled(buffer: RolloutBuffer, play: Callable[[], RolloutBuffer], tries: int) -> RolloutBuffer:
    """As many varied groups as `buffer` has groups or, if none is found, its own."""
    wanted = len(buffer.group.unique())
    for _ in range(tries):
        if all(ranks.all_gather(len(varied_groups(buffer)) >= wanted)):
            break
        buffer = buffer.joined(play())
    kept = set(varied_groups(buffer)[:wanted] or range(wanted))
    return buffer.filtered(lambda trajectory: trajectory.group in kept)


def varied_groups(buffer: RolloutBuffer) -> list[int]:
    """Those whose scored episodes differ."""
    scores = defaultdict(set)
    for trajectory in buffer.trajectories:
        if episode := trajectory.episode:
            scores[trajectory.group].add(float(episode.info.get("task_score", episode.score)))
    return sorted(group for group, distinct in scores.items() if len(distinct) > 1)
