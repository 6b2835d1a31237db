"""The settings that put a user's own parts, or a teacher, into a run."""

from dataclasses import dataclass
from typing import Any

from ppo_gym.config.fields import Settings, Values, setting

_CODE: Values = {"flag_type": str | None, "names": "code"}


@dataclass(frozen=True, kw_only=True)
class OwnSettings(Settings):
    """Parts of your own. A script may give the object itself, but only a name can be recorded."""

    agent: Any = setting(None, metavar="FILE:CLASS", **_CODE)
    """An agent of your own, as file.py:Class. It is made with the env's two spaces or, if it is a
    LanguageAgent, with the model."""
    agent_kwargs: dict | None = None
    """More arguments for that class, as in width=128."""
    policy_loss: Any = setting(None, metavar="FILE:FUNCTION", **_CODE)
    """In place of the surrogate, as file.py:function."""
    estimator: Any = setting(None, metavar="FILE:FUNCTION", **_CODE)
    """In place of the estimator that --advantage names, as file.py:function."""
    bonus: Any = setting(None, metavar="FILE:NAME", **_CODE)
    """Adds to the rewards that are learned from. Here and in the three other functions, a class is
    made first, with the env's two spaces if it takes them."""
    auxiliary_loss: Any = setting(None, metavar="FILE:NAME", **_CODE)
    """Adds to the loss."""
    optimizer: Any = setting(None, metavar="MODULE:NAME", **_CODE)
    """In place of Adam, as in torch.optim:RMSprop."""
    reference: Any = setting(None, flag_type=str | None, names="path", metavar="MODEL_OR_RUN")
    """A teacher, in place of the starting policy: a run, one of its checkpoints, or a language
    model with the same vocabulary."""
    trust_code: bool = setting(False, resume="implied")
    """Import the code that a teacher's run names, and allow a task whose scorer runs the model's
    answer as Python."""

    def code(self) -> Values:
        """The parts that are given as code, by name or as objects."""
        given = {name: x for name, x in self.given().items() if x is not None}
        return {name: x for name, x in given.items() if self.declared()[name].names == "code"}
