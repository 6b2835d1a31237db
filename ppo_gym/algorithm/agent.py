"""All that PPO asks of a network: four members, and some hooks that it may add."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Protocol, cast

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor, nn

from ppo_gym.algorithm.losses import PolicyBatch
from ppo_gym.algorithm.optimizer import Optimizer
from ppo_gym.config.fields import Values
from ppo_gym.config.ppo import PPOConfig
from ppo_gym.distributed import sharding
from ppo_gym.errors import InputError
from ppo_gym.hooks import Hooks
from ppo_gym.rollout.buffer import RolloutBuffer
from ppo_gym.rollout.chunks import ActInChunks
from ppo_gym.rollout.recurrent import SequenceStore
from ppo_gym.rollout.stores import Batch, StackedStore, Store
from ppo_gym.spaces import Tree

_REQUIRED = ("act", "evaluate", "value", "critic")


class Agent(Protocol):
    """An `nn.Module` that acts and evaluates. PPO keeps it in `eval()` mode: dropout is off.

    Observations arrive as tensors on the agent's device, one row per step, in the dicts and
    tuples of their space. `AgentHooks` has the optional members.
    """

    @property
    def critic(self) -> nn.Module | None:
        """The weights that only the value depends on. Warm-up trains these alone. It may be None
        under a group baseline, which reads no value."""

    def act(
        self, obs: Tree, env_ids: np.ndarray, cache: dict[str, Any], deterministic: bool
    ) -> tuple[Tensor, ...]:
        """An action for each row, and its log-prob under exactly the distribution sampled from.

        `env_ids` says which env each row is from. `cache` is the agent's to use, and is empty at
        the start of each rollout. An agent that has the values at hand may give them third, which
        saves a pass over the rollout. What it adds to a dict `obs` reaches its store.
        """

    def evaluate(self, batch: Batch, actions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Log-prob, entropy and value, each `[steps]` and with gradients."""

    def value(self, batch: Batch) -> Tensor:
        """The values alone, `[steps]`."""

    def parameters(self) -> Iterator[nn.Parameter]: ...


@dataclass(frozen=True, kw_only=True)
class AgentHooks(Hooks):
    """The optional members of an agent, each with what PPO takes if it is absent."""

    defaults: Mapping[str, object] = field(default_factory=dict)
    """The `PPOConfig` settings that suit this agent."""
    check_spaces: Callable[[Space, Space], None] | None = None
    """Given an env's observation space and action space, raises if they do not fit."""
    from_key_order: Callable[[Space, Space, dict[str, Tensor]], dict[str, Tensor]] | None = None
    """For `init_from`: given its spaces with their keys in another order, and the weights that go
    with those, gives the weights in its own order."""
    initial_state: Tensor | None = None
    """Gives it memory: `act` gets each env's `state` and `episode_start` beside its `observation`,
    in a dict, and adds the `next_state`. `evaluate` and `value` get `Sequences`."""
    new_store: Callable[[], Store] | None = None
    """Makes the store of a rollout's observations, in place of the usual one."""
    act_in_chunks: ActInChunks | None = None
    """In place of `act`, on an env that takes chunks. Its store then needs `add_chunk`."""
    takes_chunks: bool = True
    """False turns that off."""
    longest_sequence: int | None = None
    """The most that it can read, for an env whose observation grows."""
    remote_actor: "RemoteActor | None" = None
    """Acts in its place, somewhere else."""
    begin_rollout: Callable[[], None] | None = None
    """Called on the agent that is trained, where a copy of it is to play a rollout."""
    misses_mask: bool = False
    """It would obey a mask of legal actions, and its observations hold none. PPO then refuses an
    env that offers one elsewhere."""
    prefers_cpu: bool = False
    """It is too small to gain from a GPU, so `device="auto"` takes the CPU."""
    observes_on_cpu: bool = False
    """`act` and the store get observations on the CPU, wherever the agent is."""
    log_prob: Callable[[Batch, Tensor], Tensor] | None = None
    """The first result of `evaluate`, where that alone is cheaper."""
    closed_form: Callable[[Optimizer, RolloutBuffer], "ClosedForm | None"] | None = None
    """For one update: a way to take its steps without autograd."""
    update_statistics: Callable[[Batch], None] | None = None
    """Called with a rollout's observations after its update."""
    describe: Callable[[], Values] = dict
    """Its settings, for the run's `config.json`."""
    describe_actions: Callable[[list[Any]], Mapping[str, list[str]]] | None = None
    """More columns for `report.inspect()`."""
    vocabulary: Callable[[], dict[str, int]] | None = None
    """Its actions by name. A teacher must have the same."""
    blocks_to_shard: Callable[[], Iterable[nn.Module]] = list
    """The modules that `shard` gathers one at a time."""
    must_be_sharded: bool = False
    """It was built for `shard`, which `blocks_to_shard` completes."""
    is_sharded: bool = False
    """Set by PPO, once it has split the weights over the ranks."""
    kernel_settings: Callable[[], AbstractContextManager[None]] = nullcontext
    """A context around its work, for settings of torch that hold for the whole process."""
    memory_advice: str = ""
    """What to say, besides PPO's own settings, when memory runs out."""

    def store(self) -> Store:
        usual = StackedStore if self.initial_state is None else SequenceStore
        return (self.new_store or usual)()


class LastingCache(dict[str, Any]):
    """A `cache` for `act` that is not one rollout's. While it lives, threads may share it, and a
    script may copy it or move the weights."""


class RemoteActor(Protocol):
    """It has an agent's `act` and `parameters`, and those of its hooks that concern acting."""

    def check(self) -> None:
        """Refuses to act for this agent, while that still has its first weights."""

    def send_weights(self) -> None:
        """From here on it acts with the agent's weights as they are now. Every rank calls it."""

    def release(self) -> None:
        """Takes back what it has sent."""


ClosedForm = Callable[
    [np.ndarray, PolicyBatch, bool, PPOConfig, float], tuple[float, dict[str, np.ndarray]]
]
"""Takes the optimiser's step on the built-in loss, given a minibatch's steps, the rollout's batch,
whether to normalise the advantages, and the learning rate. It gives the gradient's norm, and each
step's `log_ratio`, `entropy`, `policy_loss` and `value_loss`."""


def check_agent(agent: Agent, needs_critic: bool, warns: bool = True) -> None:
    if not isinstance(agent, nn.Module) or not all(hasattr(agent, name) for name in _REQUIRED):
        raise InputError(
            f"{type(agent).__name__} is no agent: it must be an nn.Module with act, evaluate, "
            "value and critic. See ppo_gym.algorithm.Agent."
        )
    if warns:
        AgentHooks.warn_of_misspellings(agent)
    if needs_critic and not critic_weights(agent):
        raise InputError(
            "The advantage estimator or critic_warmup would need a critic with weights to train, "
            "and this agent has none. Build it with one, or set advantage (--advantage) to one "
            "without, such as grpo."
        )


def place(agent: Agent, device: torch.device, shard: bool) -> None:
    """Put the agent on the device, with the same weights on every rank or split over them."""
    module, hooks = module_of(agent), AgentHooks.of(agent)
    # Dropout would make the same action's probability differ between sampling and the update.
    module.eval()
    if not hooks.is_sharded:
        optional = [name for name in ("log_prob", "act_in_chunks") if getattr(hooks, name)]
        passes = ["act", "evaluate", "value", *optional]
        sharding.place(
            module,
            device,
            hooks.blocks_to_shard if shard or hooks.must_be_sharded else None,
            passes,
        )


def module_of(agent: Agent) -> nn.Module:
    """The same object. A protocol cannot say that it is also an `nn.Module`."""
    return cast(nn.Module, agent)


def device_of(agent: Agent) -> torch.device:
    return next(agent.parameters()).device


def observation_device(agent: Agent) -> torch.device:
    return torch.device("cpu") if AgentHooks.of(agent).observes_on_cpu else device_of(agent)


def critic_weights(agent: Agent) -> list[nn.Parameter]:
    """Those that can be trained."""
    if agent.critic is None:
        return []
    return [weight for weight in agent.critic.parameters() if weight.requires_grad]
