"""Imports on first use, so that `--help` loads no torch and a control run no transformers."""

from collections.abc import Callable
from importlib import import_module
from typing import Any


def lazy_exports(package: str, exports: dict[str, list[str]]) -> Callable[[str], Any]:
    """A `__getattr__` for `package`, given the names that each of its modules exports."""

    def get(name: str) -> Any:
        for module, names in exports.items():
            if name in names:
                return getattr(import_module(f"{package}.{module}"), name)
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return get
