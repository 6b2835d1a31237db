"""Reads the optional members of a user's object into a dataclass that has their defaults."""

import difflib
import warnings
from dataclasses import dataclass, fields
from functools import cache
from typing import Self

from ppo_gym.errors import InputWarning

_MISSING = object()
_COMMON_NAMES = {"log_probs", "logprobs", "logprob"}  # near `log_prob`, and rarely meant as it


@dataclass(frozen=True)
class Hooks:
    @classmethod
    def of(cls, owner: object) -> Self:
        members = {name: getattr(owner, name, _MISSING) for name in cls.__dataclass_fields__}
        return cls(**{name: member for name, member in members.items() if member is not _MISSING})

    @classmethod
    def warn_of_misspellings(cls, owner: object) -> None:
        """A member whose name is nearly a hook's would otherwise be skipped in silence."""
        names = tuple(hook.name for hook in fields(cls))
        for member in sorted(set(dir(owner)) - set(names) - _COMMON_NAMES):
            if not member.startswith("_") and (nearest := _nearest(member, names)):
                warnings.warn(
                    f"PPO does not read {type(owner).__name__}.{member}. If you meant "
                    f"{nearest[0]}, rename it.",
                    InputWarning,
                    stacklevel=1,
                )


@cache
def _nearest(member: str, names: tuple[str, ...]) -> list[str]:
    return difflib.get_close_matches(member, names, n=1, cutoff=0.88)


def overrides(owner: object, base: type, *methods: str) -> bool:
    """Whether a subclass or a script has replaced one, which a shortcut around it would skip."""
    members = {name: getattr(owner, name) for name in methods}
    return any(getattr(x, "__func__", x) is not getattr(base, name) for name, x in members.items())
