"""`PPO(optimizer=...)`: any of torch's kind takes Adam's place, under PPO's rate and clipping."""

import inspect
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import nn

from ppo_gym.config.fields import Values
from ppo_gym.errors import InputError, brief, excerpt

OptimizerFactory = Callable[[list[Values]], torch.optim.Optimizer | Sequence[torch.optim.Optimizer]]
"""From parameter groups, makes an optimiser, or several that share the groups out."""


class OwnOptimizer:
    def __init__(
        self,
        factory: OptimizerFactory,
        weights: Mapping[str, nn.Parameter],
        options: Mapping[str, tuple[float, float]],
        learning_rate: float,
    ) -> None:
        """`options` has each weight's factor for the learning rate, and its decay."""
        groups = _groups(weights, options, learning_rate)
        try:
            made = factory(groups)
        except (TypeError, ValueError) as error:
            raise InputError(
                f"optimizer= could not be made from the parameter groups ({brief(error)}). Pass a "
                "function that gives each group to an optimiser that suits it."
            ) from error
        self._optimizers = list(made) if isinstance(made, Sequence) else [made]
        if not all(hasattr(x, "param_groups") for x in self._optimizers):
            raise InputError(f"optimizer= gave {excerpt(made)}. Have it give a torch optimiser.")
        self._factors = [float(x["lr"]) / learning_rate for x in self._groups()]
        taken = [id(weight) for group in self._groups() for weight in group["params"]]
        for name, weight in weights.items():
            if (count := taken.count(id(weight))) != 1:
                raise InputError(
                    f'optimizer= trains "{name}" {count} times. Give each group to one optimiser, '
                    "or freeze that weight."
                )
        for optimizer in self._optimizers:
            _check_rate_is_used(optimizer, learning_rate, "lr" in getattr(factory, "keywords", ()))

    def step(self, learning_rate: float) -> None:
        for group, factor in zip(self._groups(), self._factors, strict=True):
            group["lr"] = factor * learning_rate
        for optimizer in self._optimizers:
            optimizer.step()

    def state_dict(self) -> list[Values]:
        return [optimizer.state_dict() for optimizer in self._optimizers]

    def load_state_dict(self, states: list[Values]) -> None:
        """A resume may change the decay."""
        decays = [{k: x[k] for k in x.keys() & {"weight_decay"}} for x in self._groups()]
        for optimizer, state in zip(self._optimizers, states, strict=True):
            optimizer.load_state_dict(state)
        for group, decay in zip(self._groups(), decays, strict=True):
            group.update(decay)

    def _groups(self) -> list[Values]:
        return [group for optimizer in self._optimizers for group in optimizer.param_groups]


def _groups(
    weights: Mapping[str, nn.Parameter], options: Mapping[str, tuple[float, float]], rate: float
) -> list[Values]:
    """Matrices are kept apart from the rest, since some optimisers take nothing else."""
    alike = defaultdict(list)
    for name, weight in weights.items():
        alike[*options[name], weight.ndim == 2].append(name)
    decays = any(decay for _, decay in options.values())
    return [
        {"params": [weights[x] for x in names], "param_names": names, "lr": factor * rate}
        | ({"weight_decay": decay} if decays else {})
        for (factor, decay, _), names in alike.items()
    ]


def _check_rate_is_used(
    optimizer: torch.optim.Optimizer, learning_rate: float, is_named: bool
) -> None:
    """In torch, a group's own rate counts before the optimiser's."""
    asked = optimizer.defaults.get("lr")
    usual = getattr(inspect.signature(type(optimizer)).parameters.get("lr"), "default", asked)
    rates = [learning_rate, *(group["lr"] for group in optimizer.param_groups)]
    if (
        asked is not None
        and (is_named or asked != usual)
        and not any(math.isclose(asked, x) for x in rates)
    ):
        raise InputError(
            f"{type(optimizer).__name__} was given lr={asked:g}, and would train at PPO's "
            f'learning_rate of {learning_rate:g}. Set that in its place, or a group\'s own "lr".'
        )
