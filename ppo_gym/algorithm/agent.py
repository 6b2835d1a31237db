"""All that PPO asks of a network."""

from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from ppo_gym.compute import ranks, sharding
from ppo_gym.errors import InputError


class Agent(Protocol):
    """An `nn.Module` that acts and evaluates. PPO keeps it in `eval()` mode: dropout is off.

    Observations arrive as tensors on the agent's device, one row per step, in the dicts and
    tuples of their space. These members are optional:

    - `defaults`: a dict of the `PPOConfig` settings that suit this agent.
    - `check_spaces(observation_space, action_space)`: raises if the env does not fit.
    - `new_store()`: a `Store`, to keep observations some other way than stacked.
    - `log_prob(batch, actions)`: the first result of `evaluate`, where that alone is cheaper.
    - `update_statistics(batch)`: called with a rollout's observations after its update.
    - `describe()`: a JSON-ready dict for the run's `config.json`.
    - `describe_actions(actions)`: more columns for `report.inspect()`, as a dict of lists.
    - `observes_on_cpu`: if true, `act` and the store get observations on the CPU.
    - `blocks_to_shard()`: the modules that `shard` gathers one at a time. It sets `is_sharded`.
    - `memory_advice`: what to say, besides PPO's own settings, when memory runs out.
    """

    @property
    def critic(self) -> nn.Module | None:
        """The weights that only the value depends on. Warm-up trains these alone. It may be None
        under a group baseline, which reads no value."""

    def act(
        self, obs: Any, env_ids: np.ndarray, cache: dict[str, Any], deterministic: bool
    ) -> tuple[Tensor, ...]:
        """An action for each row, and its log-prob under exactly the distribution sampled from.

        `env_ids` says which env each row is from. `cache` is the agent's to use, and is empty at
        the start of each rollout. An agent that has the values at hand may give them third, which
        saves a pass over the rollout.
        """

    def evaluate(self, batch: Any, actions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Log-prob, entropy and value, each `[steps]` and with gradients."""

    def value(self, batch: Any) -> Tensor:
        """The values alone, `[steps]`."""

    def parameters(self) -> Iterator[nn.Parameter]: ...

    def buffers(self) -> Iterator[Tensor]: ...


class Store(Protocol):
    """The observations of one rollout. Rows are numbered in the order that they were added."""

    def add(self, obs: Any, env_ids: np.ndarray) -> None:
        """Keep one row for each of `env_ids`."""

    def batch(self, rows: np.ndarray) -> Any:
        """These rows, in the form that the agent's `evaluate` and `value` take."""

    def units(self) -> np.ndarray | None:
        """A label per row; rows with one label share a minibatch. None if any split will do."""


def prepare(agent: Agent, device: torch.device, needs_critic: bool, shard: bool) -> None:
    missing = [name for name in ("act", "evaluate", "value", "critic") if not hasattr(agent, name)]
    if not isinstance(agent, nn.Module) or missing:
        raise InputError(
            f"{type(agent).__name__} is no agent: it must be an nn.Module with act, evaluate, "
            "value and critic. See ppo_gym.algorithm.Agent."
        )
    if needs_critic and not critic_weights(agent):
        raise InputError(
            "GAE and critic_warmup need a critic with weights to train, and this agent has none. "
            "Build it with one, or set advantage (--advantage) to grpo or rloo."
        )
    # Dropout would make the same action's probability differ between sampling and the update.
    agent.eval()
    if not getattr(agent, "is_sharded", False):
        shard = shard and ranks.world_size() > 1
        agent.to("cpu" if shard else device)  # whole, it may not fit on the device
        ranks.broadcast([*agent.parameters(), *agent.buffers()])
        if shard:
            sharding.shard(agent, device)


def device_of(agent: Agent) -> torch.device:
    return next(agent.parameters()).device


def observation_device(agent: Agent) -> torch.device:
    return torch.device("cpu") if getattr(agent, "observes_on_cpu", False) else device_of(agent)


def critic_weights(agent: Agent) -> list[nn.Parameter]:
    """Those that can be trained."""
    weights = () if agent.critic is None else agent.critic.parameters()
    return [weight for weight in weights if weight.requires_grad]
