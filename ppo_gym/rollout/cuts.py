"""Counts the episodes that a limit cut short, and stops a run that would leave most of them out."""

from collections import Counter

from ppo_gym.config.fields import Values
from ppo_gym.distributed import ranks
from ppo_gym.errors import InputError, name_and_flag
from ppo_gym.rollout.chunks import Info

_FEWEST_EPISODES = 16  # among fewer, most may be cut by bad luck


class Cuts:
    """Of all ranks."""

    def __init__(self) -> None:
        self.episodes = self.cut = 0
        self._recent: list[str | None] = []  # for each episode, the setting that left it out

    def add(self, final_infos: list[Info]) -> None:
        own = [(bool(x.get("was_cut")), x.get("cut_by")) for x in final_infos]
        for was_cut, setting in ranks.all_gather_list(own):
            self.episodes += 1
            self.cut += was_cut
            self._recent.append(setting)

    def check(self, at_least: int = _FEWEST_EPISODES) -> None:
        """What was learned from the rest would hold only for short episodes."""
        if len(self._recent) < at_least:
            return
        recent, self._recent = self._recent, []
        settings = Counter(filter(None, recent))
        if 2 * settings.total() > len(recent):
            [(setting, _)] = settings.most_common(1)
            raise InputError(
                f"{settings.total()} of {len(recent)} episodes were cut by a default limit or by "
                f"the model's context, and so have no score. Set {name_and_flag(setting)} to what "
                "they need and the model can read. An episode that is cut at your limit is scored."
            )

    def state_dict(self) -> Values:
        return {"episodes": self.episodes, "cut": self.cut, "recent": self._recent}

    def load_state_dict(self, state: Values) -> None:
        self.episodes, self.cut, self._recent = state["episodes"], state["cut"], state["recent"]
