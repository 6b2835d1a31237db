"""`RunSpec`: every setting of one PPO run.

`api/resolve.py` makes it from the layers. It is what `--help` shows, what `api/build.py` takes and
what `config.json` holds, so resuming and evaluating build from it too.
"""

from dataclasses import dataclass, field, replace
from typing import Any

from ppo_gym.config.agents import LanguageSettings, MLPSettings
from ppo_gym.config.envs import ControlEnvSettings, EnvSettings, TextEnvSettings, TextSettings
from ppo_gym.config.fields import Setting, Settings, Values, setting
from ppo_gym.config.needs import Needs
from ppo_gym.config.own import OwnSettings
from ppo_gym.config.ppo import PPOConfig, merge_layers
from ppo_gym.config.recipes import RecipeName
from ppo_gym.config.stages import StageSettings
from ppo_gym.errors import InputError, name_and_flag


@dataclass(frozen=True)
class RunSpec:
    env: ControlEnvSettings | TextEnvSettings
    agent: MLPSettings | LanguageSettings | None
    """None for a stored run whose agent is of neither kind."""
    ppo: PPOConfig
    """With the runner's settings, since a script gives `PPO` both as one config."""
    own: OwnSettings = field(default_factory=OwnSettings)

    def parts(self) -> dict[str, Settings]:
        return {name: part for name, part in vars(self).items() if part is not None}

    def flags(self) -> Values:
        """The value of each flag, except those that the env or the agent fills in as it loads."""
        return {
            name: value
            for part in self.parts().values()
            for name, value in part.given().items()
            if part.declared()[name].is_flag
        }

    def changed(self, changes: Values) -> "RunSpec":
        """A flag sets its field in every part that has one."""
        own = {
            name: x for name, x in vars(self.ppo).items() if not PPOConfig.declared()[name].alias_of
        }
        # What an estimator of the user's needs is checked once that is imported.
        needs = Needs(critic=not self.ppo.refill_groups) if self.own.estimator else None
        ppo = PPOConfig(**merge_layers([own, PPOConfig.among(changes)])).resolved(estimator=needs)
        agent = self.agent and replace(self.agent, **self.agent.among(changes))
        return RunSpec(self.env.changed(self.env.among(changes)), agent, ppo, self.own)


@dataclass(frozen=True, kw_only=True)
class LaunchSettings(Settings):
    """Which runs to make. They choose the layers, and are no part of a run."""

    preset: str | None = setting(None, metavar="NAME")
    """Start from another env's preset, or from "cleanrl", or from "none"."""
    recipe: RecipeName | None = None
    """A published algorithm: a few settings that override the preset, and that flags override."""
    seed: tuple[int, ...] = setting((1,), at_least=0, below=2**63)
    """Fixes the first weights, the episodes, the actions and the minibatches. Several seeds make a
    run each."""
    opponent: Any = setting(None, flag_type=str | None, metavar="{self,random,RUN_DIR}")
    """In a game for several: who has the other seats. Left out, the policy plays them all, and is
    evaluated against a random player. The run records it among the env's arguments."""
    jobs: int = setting(1, at_least=1)
    """Train this many seeds side by side, each on its share of the cores."""
    preview: bool = False
    """Print the first episodes of a text task as the model will read them, and train nothing."""


def flags_of(*kinds: type[Settings]) -> dict[str, Setting]:
    """By name. Of two that share one, the first is the flag."""
    flags: dict[str, Setting] = {}
    for kind in kinds:
        flags |= {k: x for k, x in kind.declared().items() if x.is_flag and k not in flags}
    return flags


SHARED = (LaunchSettings, EnvSettings, PPOConfig, OwnSettings)
FOR_CONTROL = (ControlEnvSettings, MLPSettings)
FOR_TEXT = (TextSettings, LanguageSettings)
FLAGS = flags_of(*SHARED, *FOR_CONTROL, *FOR_TEXT)
"""Those of `ppo-gym train`, which are also the keywords of `make` and the keys of a config file."""


RESUME_FLAGS = flags_of(*SHARED, *FOR_CONTROL, *FOR_TEXT, StageSettings)
"""All that a stored run may have. Each says whether a resume may change it."""


def check_may_change(name: str) -> None:
    if not (RESUME_FLAGS[name].may_change or RESUME_FLAGS[name].may_hold_secret):
        raise InputError(
            f"A resumed run keeps its {name_and_flag(name)}. To change that, start a new run from "
            "this one with init_from (--init-from)."
        )
