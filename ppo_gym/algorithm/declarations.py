"""An advantage estimator or a policy loss says what it needs, and PPO sets the run up for it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeVar

F = TypeVar("F", bound=Callable[..., object])


@dataclass(frozen=True, kw_only=True)
class Needs:
    name: str
    critic: bool
    groups: bool
    whole_episodes: bool
    defaults: Mapping[str, object]


def needs(
    *,
    critic: bool = False,
    groups: bool = False,
    whole_episodes: bool = False,
    defaults: Mapping[str, object] | None = None,
) -> Callable[[F], F]:
    """Declares what an advantage estimator or a policy loss needs.

    `critic` is for one that reads values. `groups` is for one that compares episodes which share a
    start, and implies `whole_episodes`. `defaults` are `PPOConfig` settings that suit it.
    """

    def declare(function: F) -> F:
        function.needs = Needs(  # type: ignore[attr-defined]
            name=getattr(function, "__name__", type(function).__name__),
            critic=critic,
            groups=groups,
            whole_episodes=whole_episodes or groups,
            defaults=defaults or {},
        )
        return function

    return declare


def needs_of(function: object) -> Needs | None:
    """None for a function that has declared nothing."""
    declared = getattr(function, "needs", None)
    return declared if isinstance(declared, Needs) else None
