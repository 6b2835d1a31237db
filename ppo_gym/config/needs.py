"""An advantage estimator or a policy loss says what it needs, and PPO sets the run up for it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, TypeVar

F = TypeVar("F", bound=Callable[..., object])


@dataclass(frozen=True, kw_only=True)
class Needs:
    """A decorator, which leaves itself on the function."""

    name: str = ""
    critic: bool = False
    groups: bool = False
    whole_episodes: bool = False
    defaults: Mapping[str, object] = field(default_factory=dict)

    def __call__(self, function: F) -> F:
        name = self.name or getattr(function, "__name__", type(function).__name__)
        function.needs = replace(self, name=name)  # type: ignore[attr-defined]
        return function


def needs(
    *,
    critic: bool = False,
    groups: bool = False,
    whole_episodes: bool = False,
    defaults: Mapping[str, object] | None = None,
) -> Needs:
    """Declares what an advantage estimator or a policy loss needs.

    `critic` is for one that reads values. `groups` is for one that compares episodes which share a
    start, and implies `whole_episodes`. `defaults` are `PPOConfig` settings that suit it.
    """
    return Needs(
        critic=critic,
        groups=groups,
        whole_episodes=whole_episodes or groups,
        defaults=defaults or {},
    )


def needs_of(function: object) -> Needs | None:
    """None for a function that has declared nothing."""
    declared = getattr(function, "needs", None)
    return declared if isinstance(declared, Needs) else None


def _named(**by_name: Needs) -> dict[str, Needs]:
    return {name: replace(declared, name=name) for name, declared in by_name.items()}


# The built-in ones are declared here, because settings are resolved without importing torch.
EstimatorName = Literal["gae", "grpo", "dr_grpo", "rloo", "reinforce", "none"]
ESTIMATOR_NEEDS = _named(
    gae=needs(critic=True),
    # In a group of like scores, dividing by the std would scale a KL in the reward up to full size.
    grpo=needs(groups=True, defaults={"kl_in": "loss"}),
    dr_grpo=needs(groups=True),
    rloo=needs(groups=True),
    reinforce=needs(whole_episodes=True),
    none=needs(),
)
SurrogateName = Literal["clip", "gspo", "sequence", "cispo", "dppo"]
SURROGATE_NEEDS = _named(
    clip=needs(),
    gspo=needs(whole_episodes=True),
    sequence=needs(whole_episodes=True),
    cispo=needs(),
    dppo=needs(),
)
