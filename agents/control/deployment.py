"""A control policy as one file that runs without ppo-gym: ONNX, or an exported torch program."""

import copy
import importlib.util
import io
import logging
import warnings
from typing import Any
from unittest import mock

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor, nn
from torch.distributions import Distribution

from ppo_gym.agents.control.mlp import MLPAgent
from ppo_gym.agents.control.networks import Trunk
from ppo_gym.algorithm.agent import Agent, AgentHooks, LastingCache
from ppo_gym.errors import InputError, brief
from ppo_gym.rollout.actions import MASK, split_rows
from ppo_gym.spaces import Tree, leaves, map_leaves, parts_of

SUFFIXES = (".onnx", ".pt2")
_MASK_NAME = f"observation.{MASK}"


class _DeterministicPolicy(nn.Module):
    """Maps `(*observation leaves, state)` to `(*greedy actions, next state)`, through `act`.

    The state is there only for a recurrent agent. Actions are clipped and cast for the env.
    """

    def __init__(self, agent: Any, observation_space: Space, action_space: Space) -> None:
        super().__init__()
        self.agent = copy.deepcopy(agent).requires_grad_(False)
        for module in self.agent.modules():
            if isinstance(module, Trunk):
                module.allows_bf16 = False
        self._parts, self._action_space = _mask_last(observation_space), action_space
        self.examples = {
            name: _example(part, name, agent)
            for name, part in _named_leaves(self._parts, "observation").items()
        }
        self.unread: set[str] = set()  # no action depends on these, so they are no inputs
        if isinstance(agent, MLPAgent):
            for key in agent.settings.critic_keys:
                self.unread |= set(_named_leaves(self._parts[key], f"observation.{key}"))
        if (state := AgentHooks.of(agent).initial_state) is not None:
            self.examples["state"] = state.detach().float().expand(2, *state.shape).clone()
        self._cache = LastingCache()

    def inputs(self) -> dict[str, Tensor]:
        return {name: x for name, x in self.examples.items() if name not in self.unread}

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        given, rows = dict(zip(self.inputs(), inputs, strict=True)), inputs[0].shape[0]
        each = (
            given[name] if name in given else x[:1].expand(rows, *x.shape[1:])
            for name, x in self.examples.items()
        )
        obs = map_leaves(lambda _: next(each), self._parts)
        if "state" in given:
            starts = (given["state"] == self.examples["state"][:1]).flatten(1).all(1)
            obs = {"observation": obs, "state": given["state"], "episode_start": starts}
        # The first call may set the agent up. Later ones must not leave traced tensors behind.
        cache = dict(self._cache) if torch.compiler.is_exporting() else self._cache
        actions, *_ = self.agent.act(obs, np.arange(2), cache, True)
        parts = map_leaves(
            _to_env_action, split_rows(actions, self._action_space), parts_of(self._action_space)
        )
        return (*leaves(parts), obs["next_state"]) if "state" in given else tuple(leaves(parts))


def check_can_write(suffix: str) -> None:
    if suffix == ".onnx" and not importlib.util.find_spec("onnxscript"):
        raise InputError("ONNX needs more packages: pip install onnx onnxscript. Or name a .pt2.")


def serialize(
    agent: Agent, observation_space: Space, action_space: Space, suffix: str
) -> tuple[bytes, str]:
    """Returns the file's bytes, and a description of its inputs and outputs.

    It writes to memory, because torch aborts the process if its own write to a file fails.
    """
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):  # of torch's own deprecations
        module = _DeterministicPolicy(agent, observation_space, action_space).eval()
        program = _traced(module)
        unused = _unused(program, list(module.inputs())) - {"state"}
        if isinstance(observation_space, spaces.Dict) and set() < unused < set(module.inputs()):
            module.unread |= unused
            program = _traced(module)
        outputs = list(_named_leaves(parts_of(action_space), "action"))
        outputs += ["next_state"] * ("state" in module.examples)
        short = {_MASK_NAME: MASK, "observation.observation": "observation"}
        names, examples = [short.get(x, x) for x in module.inputs()], module.inputs().values()
        data = _as_onnx(program, names, outputs) if suffix == ".onnx" else _as_pt2(program)
    shapes = [
        f"{name} ({str(x.dtype).removeprefix('torch.')} {['batch', *x.shape[1:]]})".replace("'", "")
        for name, x in zip(names, examples, strict=True)
    ]
    return data, f"It takes {', '.join(shapes)}, and gives {', '.join(outputs)}."


def _traced(module: _DeterministicPolicy) -> torch.export.ExportedProgram:
    examples = tuple(module.inputs().values())
    batch = ({0: torch.export.Dim.DYNAMIC},) * len(examples)
    try:
        # torch.distributions would check its arguments, and a trace cannot branch on values.
        with mock.patch.object(Distribution, "_validate_args", False), torch.no_grad():
            module(*examples)
            return torch.export.export(module, examples, dynamic_shapes=(batch,))
    except Exception as error:
        raise InputError(
            f"torch.export cannot trace {type(module.agent).__name__}.act ({brief(error)[:200]}). "
            "Write it in torch alone, without a branch on values, and with x.shape[0] for len(x)."
        ) from error


def _unused(program: torch.export.ExportedProgram, names: list[str]) -> set[str]:
    """The inputs that no output depends on."""
    nodes = list(program.graph.nodes)
    needed = {nodes[-1]}
    for node in reversed(nodes):
        if node in needed and node.target is not torch.ops.aten.sym_size.int:
            needed.update(node.all_input_nodes)
    by_name = dict(zip(program.graph_signature.user_inputs, names, strict=True))
    return {by_name[x.name] for x in nodes if x.name in by_name and x not in needed}


def _example(space: Space, name: str, agent: object) -> Tensor:
    """Two rows, since a trace would take a batch of one for fixed."""
    space.seed(0)
    rows = torch.from_numpy(np.stack([space.sample()] * 2).astype(_input_dtype(space)))
    if name != _MASK_NAME:
        return rows
    is_masked = isinstance(agent, MLPAgent) and agent.settings.action_mask
    return torch.ones_like(rows, dtype=torch.bool if is_masked else None)


def _as_onnx(program: torch.export.ExportedProgram, inputs: list[str], outputs: list[str]) -> bytes:
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass

    converted = torch.onnx.export(program, input_names=inputs, output_names=outputs, verbose=False)
    assert converted is not None
    ClearMetadataAndDocStringPass()(converted.model)  # stack traces, which hold local paths
    return converted.model_proto.SerializeToString()


def _as_pt2(program: torch.export.ExportedProgram) -> bytes:
    for module in program.graph_module.modules():
        if isinstance(module, torch.fx.GraphModule):
            for node in module.graph.nodes:
                node.meta.pop("stack_trace", None)  # it holds local paths
    file = io.BytesIO()
    torch.export.save(program, file)
    return file.getvalue()


def _mask_last(space: Space) -> Tree:
    parts = parts_of(space)
    return dict(sorted(parts.items(), key=lambda x: x[0] == MASK)) if type(parts) is dict else parts


def _input_dtype(space: Space) -> np.dtype:
    return np.dtype(np.float32 if np.dtype(space.dtype).kind == "f" else space.dtype)


def _named_leaves(tree: Tree, name: str) -> dict[str, Space]:
    if not isinstance(tree, dict | tuple):
        return {name: tree}
    items = tree.items() if isinstance(tree, dict) else enumerate(tree)
    return {k: x for key, part in items for k, x in _named_leaves(part, f"{name}.{key}").items()}


def _to_env_action(actions: Tensor, space: Space) -> Tensor:
    if not (isinstance(space, spaces.Box) and space.dtype.kind == "f"):
        return actions.long()
    return actions.clamp(*(torch.tensor(x.astype(np.float32)) for x in (space.low, space.high)))
