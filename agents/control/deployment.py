"""A control policy as one file that runs without ppo-gym: ONNX, or an exported torch program."""

import copy
import importlib.util
import io
import logging
import warnings

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor, nn

from ppo_gym.agents.control.mlp import MLPAgent
from ppo_gym.agents.control.networks import Trunk
from ppo_gym.errors import InputError
from ppo_gym.rollout.actions import MASK, split_rows
from ppo_gym.spaces import Tree, leaves, map_leaves, parts_of

SUFFIXES = (".onnx", ".pt2")


class _DeterministicPolicy(nn.Module):
    """Maps `(*observation leaves, state)` to `(*greedy actions, next state)`.

    The state is there only for a recurrent agent. Actions are clipped and cast for the env.
    """

    def __init__(self, agent: MLPAgent, observation_space: Space, action_space: Space) -> None:
        super().__init__()
        self.agent = copy.deepcopy(agent).requires_grad_(False)
        for module in self.agent.modules():
            if isinstance(module, Trunk):
                module.allows_bf16 = False
        self._observation_space, self._action_space = observation_space, action_space

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        given = iter(inputs)
        obs = map_leaves(lambda _: next(given), _mask_last(self._observation_space))
        outputs, _, state = self.agent.step(obs, next(given, None))
        rows, _ = self.agent.distribution.sample(outputs, True)
        parts = map_leaves(
            _to_env_action, split_rows(rows, self._action_space), parts_of(self._action_space)
        )
        return (*leaves(parts), state) if state is not None else tuple(leaves(parts))


def check_can_write(suffix: str) -> None:
    if suffix == ".onnx" and not importlib.util.find_spec("onnxscript"):
        raise InputError("ONNX needs more packages: pip install onnx onnxscript. Or name a .pt2.")


def serialize(
    agent: MLPAgent, observation_space: Space, action_space: Space, suffix: str
) -> tuple[bytes, str]:
    """Returns the file's bytes, and a description of its inputs and outputs.

    It writes to memory, because torch aborts the process if its own write to a file fails.
    """
    inputs = {
        name: torch.from_numpy(np.ones((2, *(part.shape or ())), _input_dtype(part)))
        for name, part in _named_leaves(_mask_last(observation_space), "observation").items()
    }
    mask_name = f"observation.{MASK}"
    if agent.settings.action_mask and mask_name in inputs:
        inputs[mask_name] = inputs[mask_name].bool()
    outputs = list(_named_leaves(parts_of(action_space), "action"))
    if agent.initial_state is not None:
        inputs["state"] = agent.initial_state.repeat(2, 1)
        outputs.append("next_state")
    short = {mask_name: MASK, "observation.observation": "observation"}
    names = [short.get(name, name) for name in inputs]

    examples = tuple(inputs.values())
    batch = {0: torch.export.Dim.DYNAMIC}
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):  # of torch's own deprecations
        module = _DeterministicPolicy(agent, observation_space, action_space).eval()
        program = torch.export.export(module, examples, dynamic_shapes=((batch,) * len(examples),))
        data = _as_onnx(program, names, outputs) if suffix == ".onnx" else _as_pt2(program)
    shapes = [
        f"{name} ({str(x.dtype).removeprefix('torch.')} {['batch', *x.shape[1:]]})".replace("'", "")
        for name, x in zip(names, examples, strict=True)
    ]
    return data, f"It takes {', '.join(shapes)}, and gives {', '.join(outputs)}."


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
