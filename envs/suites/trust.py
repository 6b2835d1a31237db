"""A static check of whether a suite's env may execute the model's reply as code.

It follows every name that a method uses: into helpers, base classes and the objects that the env
holds, such as the env in a wrapper. So it errs towards refusing.
"""

import builtins
import inspect
import os
import sys
from collections.abc import Iterator
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType

from ppo_gym.errors import InputError

_EXEC_FUNCTIONS = (eval, exec, os.system, os.popen)
# Nearly any function of sympy parses text that it is given, and its parser calls `eval`.
_EXEC_PACKAGES = {
    *("subprocess", "runpy", "pty", "timeit", "pickle", "docker"),
    *("sympy", "math_verify", "latex2sympy2", "latex2sympy2_extended"),
}
_NOT_FOLLOWED = {
    *sys.stdlib_module_names,
    *("numpy", "scipy", "pandas", "datasets", "nltk", "torch", "transformers", "openai"),
}
# They call `eval` only on text of the task's own.
_HARMLESS = {
    "reasoning_gym.algorithmic.number_sorting.NumberSortingDataset.score_answer",
    "reasoning_gym.arithmetic.bitwise_arithmetic.verify_solution",
}
_SCALARS = (str, bytes, int, float, type(None))


def check_no_code_execution(task: str, env: object, method: str) -> None:
    """Raises if `method`, which gets the reply, may execute it. `env` is a class or an instance."""
    if _reaches_exec([env], {method}, {}):
        raise InputError(
            f'"{task}" may run the model\'s answer as Python, so the model could do anything that '
            "you can. To allow that, in a sandbox, add --trust-code."
        )


def _reaches_exec(
    known: list[object], names: set[str], followed: dict[tuple[int, int], object]
) -> bool:
    """Whether code execution is reachable from `known`, through attributes in `names`."""
    pending: list[tuple[object, object]] = [(value, None) for value in known]
    seen: dict[tuple[int, int], object] = {}  # it keeps each alive, so that no id is used again
    while pending:
        value, owner = pending.pop()
        key = id(value), id(owner) if isinstance(value, FunctionType) else 0
        if isinstance(value, _SCALARS) or key in seen:
            continue
        seen[key] = value
        if any(value is x for x in _EXEC_FUNCTIONS) or _package(value) in _EXEC_PACKAGES:
            return True
        pending += _members(value, owner, names)
        if isinstance(value, FunctionType) and _should_follow(value) and key not in followed:
            followed[key] = value
            used = set(_names(value.__code__))
            if used & _EXEC_PACKAGES:  # imported inside it
                return True
            if _reaches_exec([owner, *_in_scope(value, used)], used, followed):
                return True
    return False


def _members(value: object, owner: object, names: set[str]) -> list[tuple[object, object]]:
    """The objects reachable from `value` in one step, each paired with its owner."""
    if isinstance(value, MethodType):
        return [(value.__func__, value.__self__)]
    if isinstance(value, staticmethod | classmethod):
        return [(value.__func__, owner)]
    if isinstance(value, property):
        return [(value.fget, owner)]
    if isinstance(value, partial):
        return [(x, owner) for x in (value.func, *value.args, *value.keywords.values())]
    if isinstance(value, dict | list | tuple):
        items = value.values() if isinstance(value, dict) else value
        return [(x, owner) for x in items if not isinstance(x, _SCALARS)]
    if isinstance(value, ModuleType):
        return [(vars(value).get(name), None) for name in names]
    classes = (value if isinstance(value, type) else type(value)).__mro__  # for `super()`
    namespaces = [getattr(value, "__dict__", {}), *map(vars, classes)]
    wanted = names | {"__call__", "__wrapped__"}
    return [
        (namespace[name], value) for namespace in namespaces for name in wanted if name in namespace
    ]


def _should_follow(function: FunctionType) -> bool:
    name = f"{function.__module__}.{function.__qualname__}"
    return _package(function) not in _NOT_FOLLOWED and name not in _HARMLESS


def _package(value: object) -> str:
    name = value.__name__ if inspect.ismodule(value) else getattr(value, "__module__", None)
    return str(name).partition(".")[0]


def _names(code: CodeType) -> Iterator[str]:
    for name in code.co_names:
        yield from {name, name.partition(".")[0]}
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names(inner)


def _in_scope(function: FunctionType, names: set[str]) -> list[object]:
    # Modules stand for what the function imports itself.
    scope = {**sys.modules, **vars(builtins), **function.__globals__}
    return [
        *(scope.get(name) for name in names),
        *(cell.cell_contents for cell in function.__closure__ or ()),
        *(function.__defaults__ or ()),
    ]
