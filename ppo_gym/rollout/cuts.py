"""Counts the episodes that a limit cut short, and stops a run that would leave most of them out."""

import math
from collections import Counter, deque

from ppo_gym.config.fields import Values
from ppo_gym.distributed import ranks
from ppo_gym.errors import InputError, name_and_flag
from ppo_gym.rollout.chunks import Info

_FEWEST_GROUPS, _RECENT_GROUPS = 8, 256


class Cuts:
    """Of all ranks. A group's episodes share their start, and so count as one piece of evidence."""

    def __init__(self, group_size: int) -> None:
        self.episodes = self.cut = 0
        self._group_size = group_size
        # For each episode, the setting that left it out. A resume may have changed that.
        self._recent = deque[str | None](maxlen=_RECENT_GROUPS * group_size)

    def add(self, final_infos: list[Info]) -> None:
        own = [(bool(x.get("was_cut")), x.get("cut_by")) for x in final_infos]
        for was_cut, setting in ranks.all_gather_list(own):
            self.episodes += 1
            self.cut += was_cut
            self._recent.append(setting)

    def check(self, none_was_scored: bool = False) -> None:
        """What was learned from the rest would hold only for short episodes."""
        groups = len(self._recent) / self._group_size
        if groups < _FEWEST_GROUPS and not none_was_scored:
            return
        luck = 0 if none_was_scored else 1 / math.sqrt(groups)  # two standard errors of a half
        settings = Counter(filter(None, self._recent))
        if settings.total() > (0.5 + luck) * len(self._recent):
            [(setting, _)] = settings.most_common(1)
            raise InputError(
                f"{settings.total()} of {len(self._recent)} episodes were cut by a default limit "
                f"or by the model's context, and so have no score. Set {name_and_flag(setting)}, "
                "which resume takes too: as high as they need, and so low that a prompt and its "
                "replies fit the context. An episode that is cut at your limit is scored."
            )

    def state_dict(self) -> Values:
        return {"episodes": self.episodes, "cut": self.cut}

    def load_state_dict(self, state: Values) -> None:
        self.episodes, self.cut = state["episodes"], state["cut"]
