"""Describes the code of a run that its settings cannot show: a script's own agent, loss, estimator,
envs, rewards and callbacks. `compare` pools only runs whose descriptions are equal.

Small numbers are kept as they are. Code, text and data are kept as checksums, so none can leak.
"""

import dataclasses
import dis
import inspect
import itertools
import json
import random
import re
import sys
import sysconfig
import uuid
import zlib
from argparse import Namespace
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache, partial
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import nn

from ppo_gym.config.fields import Values
from ppo_gym.config.spec import FLAGS
from ppo_gym.secrets import is_secret, redacted

_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_OF_ONE_RUN = re.compile(
    r"(?<!num_)(?<!level_)seed|(^|_)(run|exp|log|out|output|save|video)_?(name|id|dir|path|folder)$"
)
_RANDOM = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
_ENVS = (gym.Env, gym.vector.VectorEnv)
_CONTAINERS = (Mapping, list, tuple, set, frozenset, deque)
_FILLERS = ("append", "appendleft", "extend", "add", "update", "setdefault")
_MOST_ITEMS = 8  # of a list or a tensor that is kept as it is
_INCIDENTAL = {name for name, declared in FLAGS.items() if declared.resume == "incidental"}
_START = "start"
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))
_NOTHING: Any = object()


def describe_parts(**parts: object) -> Values:
    """By dotted name. Call it before training, which changes them."""
    try:
        described = {name: _Describer().of(part) for name, part in parts.items() if part}
        networks = [part for part in parts.values() if isinstance(part, nn.Module)]
        return dict(_flat(described)) | {_START: _checksum(list(map(_start_of, networks)))}
    except Exception:  # an odd object must not stop training: the run then equals no other
        return {"unknown": uuid.uuid4().hex}


def recorded_name(thing: object) -> str:
    """Of a class or a function. An instance goes by its class, and a partial by its function."""
    if isinstance(thing, partial):
        thing = thing.func
    name = getattr(thing, "__qualname__", type(thing).__qualname__)
    return f"{getattr(thing, '__module__', 'builtins')}.{name}"


def after_resume(recorded: Values | None, now: Values) -> Values | None:
    """A run whose parts changed on the way is a repeat neither of the old ones nor of the new."""
    if not isinstance(recorded, dict):
        return None
    changed = [name for name in now if name != _START and recorded.get(name) != now[name]]
    return recorded | {f"resumed.{name}": now[name] for name in changed}


class _Describer:
    def __init__(self) -> None:
        self._seen: dict[int, object] = {}  # holds them, so that no id is used twice

    def of(self, thing: Any, with_values: bool = True) -> Any:
        """Without `with_values`, it only looks for code, networks and envs inside the thing."""
        if isinstance(thing, _RANDOM):
            return _NOTHING
        if isinstance(thing, int | float | str | bytes | np.generic | np.ndarray | torch.Tensor):
            return _value(thing) if with_values else _NOTHING
        if thing is None:
            return None if with_values else _NOTHING
        if isinstance(thing, ModuleType) or id(thing) in self._seen:
            return _NOTHING
        if isinstance(thing, _CONTAINERS):
            self._seen[id(thing)] = thing
            described = self._container(thing, with_values)
            del self._seen[id(thing)]
            return described
        is_part = isinstance(thing, (*_ENVS, nn.Module, partial)) or _is_ours(thing)
        is_part |= isinstance(thing, MethodType) or _is_users(thing)
        if not (with_values or is_part):
            return _NOTHING
        self._seen[id(thing)] = thing
        if isinstance(thing, partial):
            arguments = {"": thing.func, "args": thing.args or _NOTHING, **thing.keywords}
            return self._named(arguments)
        if isinstance(thing, MethodType):
            return self._named({"": thing.__func__, "self": thing.__self__})
        if isinstance(thing, FunctionType):
            return self._function(thing)
        if isinstance(thing, type):
            return self._class(thing)
        return self._object(thing, with_values)

    def _named(self, things: Mapping[str, Any], with_values: bool = True) -> Values:
        kept = {k: x for k, x in things.items() if x is not _NOTHING and _is_setting(k, x)}
        described = {name: self.of(x, with_values) for name, x in kept.items()}
        return {name: x for name, x in described.items() if x is not _NOTHING and x != {}}

    def _container(self, things: Any, with_values: bool) -> Any:
        if len(things) > _MOST_ITEMS:
            with suppress(TypeError, ValueError):  # it is not just data
                checksum = _checksum(things)
                return checksum if with_values else _NOTHING
        if isinstance(things, Mapping):  # its keys may be data
            named = self._named({str(key): x for key, x in things.items()}, with_values)
            return _checksum(named) if named else _NOTHING
        items = [x for thing in things if (x := self.of(thing, with_values)) is not _NOTHING]
        items = [x for x in items if x != {}]
        if not items:
            return _NOTHING
        if isinstance(things, set | frozenset):
            return _checksum(sorted(map(_checksum, items)))
        if isinstance(items[0], dict):
            return {"": items[0], "others": _checksum(items[1:])} if items[1:] else items[0]
        return items if len(items) <= _MOST_ITEMS else _checksum(items)

    def _function(self, function: FunctionType) -> Values:
        code, read = function.__code__, {}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # it has no value yet
                read[name] = cell.cell_contents
        if not _is_users(function):
            return {"": recorded_name(function), **self._named(read)}
        steps = list(_instructions(code))
        names = dict.fromkeys(x.argval for x in steps if x.opcode in dis.hasname)
        loaded = dict.fromkeys(x.argval for x in steps if x.opname == "LOAD_GLOBAL")
        read |= {x: function.__globals__[x] for x in loaded if x in function.__globals__}
        for name, module in list(read.items()):
            if isinstance(module, ModuleType) and _is_users(module):
                read |= {f"{name}.{x}": vars(module)[x] for x in names if x in vars(module)}
        state = _changed_by(code, "STORE_GLOBAL", "STORE_DEREF")
        read = {name: x for name, x in read.items() if name not in state}
        parameters = inspect.signature(function).parameters.values()
        read |= {x.name: x.default for x in parameters if x.default is not x.empty}
        checksum = _checksum([(x.opname, _operand(x)) for x in steps])
        return {"": function.__qualname__, "code": checksum, **self._named(read)}

    def _class(self, kind: type) -> Values:
        members = {
            name: getattr(member, "fget", None) or getattr(member, "__func__", member)
            for base in filter(_is_users, reversed(kind.__mro__))
            for name, member in vars(base).items()
            if isinstance(member, FunctionType) or not re.match(r"__|_abc_", name)
        }
        name = kind.__qualname__ if _is_users(kind) else recorded_name(kind)
        return {"": name, **self._named(members)}

    def _object(self, thing: Any, with_values: bool) -> Any:
        kind: Any = type(thing)
        attributes = _attributes(thing)
        arguments, state = _arguments_and_state(kind)
        settings = {name for name in attributes if name.lstrip("_") in arguments}
        if _is_users(kind) or isinstance(thing, Namespace | SimpleNamespace):
            settings |= attributes.keys() - state
            if not isinstance(thing, gym.Env):  # a coefficient that decays began as a setting
                settings |= {k for k, x in attributes.items() if isinstance(x, int | float)}
        elif _is_ours(thing):  # config.json has their settings, except a reward's or a wrapper's
            is_described = hasattr(kind, "describe") or isinstance(thing, nn.Module)
            if is_described or not (callable(thing) or isinstance(thing, _ENVS)):
                settings = set()
            state = frozenset()
        elif isinstance(thing, _ENVS):  # a script may have set its gravity
            settings |= {k for k, x in attributes.items() if isinstance(x, float)} - state
            state |= {k for k, x in attributes.items() if isinstance(x, dict)}  # such as a table
        elif isinstance(thing, nn.Module):
            if not kind.__module__.startswith("torch.nn."):
                trained = [name for name, x in thing.named_parameters() if x.requires_grad]
                source = [repr(thing), getattr(thing, "name_or_path", "")] if with_values else []
                return _checksum([*trained, *source])
        elif kind.__repr__ is object.__repr__ or dataclasses.is_dataclass(thing):
            attributes = {name: attributes[name] for name in attributes if name in settings}
        else:
            return _checksum(re.sub(r"0x\w+", "", repr(thing)))
        if isinstance(thing, nn.Module):
            settings |= thing._parameters.keys()
        others = {k: x for k, x in attributes.items() if k not in settings | state}
        described = self._named({k: x for k, x in attributes.items() if k in settings})
        described |= self._named(others, with_values=False)
        if _is_ours(thing) and not (described or callable(thing)):
            return _NOTHING
        described = (self._class(kind) if id(kind) not in self._seen else {}) | described
        self._seen[id(kind)] = kind
        described[""] = kind.__qualname__
        is_layer = isinstance(thing, nn.Module) and kind.__module__.startswith("torch.nn.")
        return _checksum(described) if is_layer else described


def _value(value: Any) -> object:
    if isinstance(value, str):
        return _checksum(redacted(value) if "://" in value else value)
    if isinstance(value, nn.Parameter):
        return f"{list(value.shape)}{'' if value.requires_grad else ', frozen'}"
    if isinstance(value, torch.Tensor):
        return _few_numbers(value) or str(list(value.shape))
    if isinstance(value, np.generic | np.ndarray):
        if value.dtype.kind in "biuf" and value.size <= _MOST_ITEMS:
            return value.tolist() if np.isfinite(value).all() else str(value.tolist())
        return _checksum(str(value.tolist()) if value.dtype.hasobject else value.tobytes())
    if isinstance(value, float):
        return value if np.isfinite(value) else str(value)
    # A long number may be a secret that is kept under another name.
    return _checksum(value) if isinstance(value, bytes) or abs(value) >= 100_000 else value


def _start_of(network: nn.Module) -> Values:
    """The seed draws the weights, except those that start as round numbers."""
    weights = {name: _few_numbers(x) for name, x in network.named_parameters()}
    start = {k: xs for k, xs in weights.items() if all(np.float32(round(x, 3)) == x for x in xs)}
    return {k: xs for k, xs in start.items() if xs} | {
        name: _few_numbers(x) for name, x in network.named_buffers()
    }


def _few_numbers(tensor: torch.Tensor) -> list[float]:
    """All of a small tensor's, or the one that a larger tensor is filled with."""
    if type(tensor) not in (torch.Tensor, nn.Parameter) or tensor.is_meta or tensor.numel() > 1024:
        return []
    numbers = tensor.detach().flatten().float().nan_to_num().tolist()
    return numbers[:1] if len(set(numbers)) == 1 else numbers * (len(numbers) <= _MOST_ITEMS)


def _attributes(thing: object) -> Values:
    slots = [x for base in type(thing).__mro__ for x in vars(base).get("__slots__", ())]
    found = {x: getattr(thing, x, None) for x in slots if not x.startswith("__")}
    found |= getattr(thing, "__dict__", {})
    if isinstance(thing, nn.Module):
        hooks = [*thing._forward_pre_hooks.values(), *thing._forward_hooks.values()]
        found = {name: x for name, x in found.items() if name not in _OF_EVERY_MODULE}
        found = {**thing._parameters, **thing._modules, "hooks": hooks} | found
    if isinstance(thing, _ENVS):
        found = {name: x for name, x in found.items() if not name.endswith("spec")}
    return found


@cache
def _arguments_and_state(kind: type) -> tuple[frozenset[str], frozenset[str]]:
    """The names that its constructors take, and the attributes that change after they have run."""
    members = itertools.chain(*(vars(base).items() for base in kind.__mro__))
    methods = [(name, x) for name, x in members if isinstance(x, FunctionType)]
    constructors = [x for name, x in methods if name in ("__init__", "__post_init__")]
    arguments = {name for x in constructors for name in inspect.signature(x).parameters}
    called = {name for x in constructors for name in x.__code__.co_names} - {"reset", "step"}
    later = [x for name, x in methods if x not in constructors and name not in called]
    state = {name for x in later for name in _changed_by(x.__code__, "STORE_ATTR")}
    return frozenset(arguments), frozenset(state - {"env", "envs"})


@cache  # every layer has the methods of nn.Module
def _changed_by(code: CodeType, *stores: str) -> frozenset[str]:
    """The names that it assigns to with those instructions, or fills as one does a log."""
    names = set()
    for before, step in itertools.pairwise(_instructions(code)):
        if step.opname in stores:
            names.add(step.argval)
        elif step.opname in ("LOAD_ATTR", "LOAD_METHOD") and step.argval in _FILLERS:
            names.add(before.argval)
    return frozenset(name for name in names if isinstance(name, str))


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _operand(step: dis.Instruction) -> object:
    """The same in every process."""
    if isinstance(step.argval, frozenset):
        return sorted(map(repr, step.argval))
    return "" if isinstance(step.argval, CodeType) else repr(step.argval)


def _is_setting(name: str, value: object) -> bool:
    name = name.lstrip("_")
    return not (name in _INCIDENTAL or _OF_ONE_RUN.search(name.lower()) or is_secret(name, value))


def _module_name(thing: object) -> str:
    if isinstance(thing, ModuleType):
        return thing.__name__
    return str((thing if isinstance(thing, type | FunctionType) else type(thing)).__module__)


def _is_ours(thing: object) -> bool:
    return _module_name(thing).partition(".")[0] == "ppo_gym"


def _is_users(thing: object) -> bool:
    """Neither ours, nor Python's, nor of an installed package."""
    name = _module_name(thing)
    if _is_ours(thing) or name.partition(".")[0] in sys.stdlib_module_names:
        return False
    file = str(getattr(sys.modules.get(name), "__file__", ""))
    return name == "__main__" or not (file.startswith(_INSTALLED) or "-packages" in file)


def _checksum(value: object) -> str:
    data = value if isinstance(value, bytes) else json.dumps(value, sort_keys=True).encode()
    return f"#{zlib.crc32(data):08x}"


def _flat(tree: Values, path: Iterable[str] = ()) -> Iterator[tuple[str, object]]:
    for name, value in tree.items():
        if isinstance(value, dict):
            yield from _flat(value, [*path, name])
        elif value is not _NOTHING:
            yield ".".join(filter(None, [*path, name])), value
