"""A script's bonus and auxiliary loss, and the weights and state that its parts may have."""

import inspect
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ppo_gym.algorithm.advantages import Rollout
from ppo_gym.algorithm.agent import Agent, device_of, module_of
from ppo_gym.distributed import ranks
from ppo_gym.errors import InputError, excerpt
from ppo_gym.rollout.stores import Batch

Bonus = Callable[[Rollout], Tensor]
"""Gives `[steps, envs]`, which is added to the rewards that are learned from."""

AuxiliaryLoss = Callable[[Any, Batch, Tensor], Tensor | tuple[Tensor, Mapping[str, Tensor | float]]]
"""From the agent and what its `evaluate` gets: one loss or one for each step, and any metrics."""

_ARGUMENTS = {
    "bonus": ["rollout"],
    "advantage": ["rollout"],
    "policy_loss": ["batch"],
    "auxiliary_loss": ["agent", "observations", "actions"],
}


def owner_of(part: object) -> object:
    """The object that a method is bound to, or else the part itself."""
    part = part.func if isinstance(part, partial) else part
    return getattr(part, "__self__", part)


def has_state(thing: object) -> bool:
    return hasattr(thing, "state_dict") and not isinstance(thing, type)


def reached_state(part: object) -> dict[str, Any]:
    """By name: what a function uses that has a state, such as the network in `lambda r: net(r)`."""
    used: dict[str, Any] = {}
    if isinstance(part, partial):
        used, part = {str(i): x for i, x in enumerate(part.args)} | part.keywords, part.func
    if inspect.isfunction(part):
        with suppress(ValueError):  # a name that it reads has no value yet
            variables = inspect.getclosurevars(part)
            used |= {**variables.globals, **variables.nonlocals}
    restorable = {k: x for k, x in used.items() if has_state(x) and hasattr(x, "load_state_dict")}
    return {k: x for k, x in restorable.items() if not hasattr(x, "iterate")}  # which is the PPO


def check_form(name: str, part: Any, *arguments: str) -> None:
    """Now, and not after the first rollout."""
    if part is None:
        return
    if callable(part) and not isinstance(getattr(part, "func", part), type):
        try:
            inspect.signature(part).bind(*arguments)
        except ValueError:  # it has no signature to ask
            return
        except TypeError:
            pass
        else:
            return
    raise InputError(
        f"{name}= takes a function of ({', '.join(arguments)}), or an object that is called so, "
        f"and not {excerpt(part)}."
    )


def set_up(agent: Agent, **parts: object) -> dict[str, Any]:
    """Puts modules beside the agent. Gives, by name, all that a checkpoint must hold: each part
    that has a `state_dict`, what a function uses that has one, and a module's optimisers."""
    found: dict[str, Any] = {}
    for name, part in parts.items():
        check_form(name, part, *_ARGUMENTS[name])
        owner = owner_of(part)
        if has_state(owner) and not hasattr(owner, "load_state_dict"):
            raise InputError(f"{name}= has a state_dict. Give it a load_state_dict too.")
        reached = {f"{name}.{key}": x for key, x in reached_state(part).items()}
        for key, thing in ({name: owner} | reached).items():
            known = (*module_of(agent).modules(), *found.values())
            if not has_state(thing) or any(thing is x for x in known):
                continue
            found[key] = thing
            if isinstance(thing, nn.Module):
                found |= {f"{key}.{own}": x for own, x in _optimizers_of(thing).items()}
        if isinstance(owner, nn.Module) and name in found:
            ranks.broadcast(owner.to(device_of(agent)).parameters())
    return found


def weights_to_train(loss: AuxiliaryLoss | None, agent: Agent) -> dict[str, nn.Parameter]:
    """Those of the loss's module, unless the agent or an optimiser of its own has them."""
    if not isinstance(module := owner_of(loss), nn.Module):
        return {}
    taken = {*agent.parameters(), *self_trained(_optimizers_of(module).values())}
    return {
        f"auxiliary_loss.{name}": weight
        for name, weight in module.named_parameters()
        if weight.requires_grad and weight not in taken
    }


def self_trained(parts: Iterable[object]) -> list[Tensor]:
    """The weights of the optimisers among these."""
    optimizers = [x for x in parts if isinstance(x, torch.optim.Optimizer)]
    return [weight for x in optimizers for group in x.param_groups for weight in group["params"]]


def bonus_of(bonus: Bonus, rollout: Rollout) -> Tensor:
    given = bonus(rollout)
    if getattr(given, "shape", None) != rollout.rewards.shape:
        found = list(given.shape) if hasattr(given, "shape") else excerpt(given)
        raise InputError(
            f"bonus must give a [steps, envs] tensor, of shape {list(rollout.rewards.shape)}, not "
            f"{found}."
        )
    added = torch.as_tensor(given).detach().cpu().float().where(rollout.valid, 0.0)
    if not added.isfinite().all():
        raise InputError("bonus gave a number that is not finite. Check what it divides by.")
    return added


def check_all_are_trained(loss: Tensor, trained: Collection[Tensor]) -> None:
    """A function's own layer, which PPO cannot know of, would stay random in silence."""
    known, seen, waiting = set(map(id, trained)), set(), [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) is None or node in seen:
            continue
        seen.add(node)
        waiting += [earlier for earlier, _ in node.next_functions]
        weight = getattr(node, "variable", None)
        if isinstance(weight, nn.Parameter) and id(weight) not in known:
            raise InputError(
                "auxiliary_loss reads weights that PPO does not train. Make it an nn.Module that "
                "holds them, put them in the agent, or freeze them with requires_grad_(False)."
            )


def _optimizers_of(module: nn.Module) -> dict[str, torch.optim.Optimizer]:
    return {
        f"{path}.{name}".lstrip("."): value
        for path, part in module.named_modules()
        for name, value in vars(part).items()
        if isinstance(value, torch.optim.Optimizer)
    }
