"""The versions of the packages that a run's envs are made of, since its scores depend on them."""

import inspect
import sys
from contextlib import suppress
from importlib import metadata
from types import ModuleType

from gymnasium.vector import VectorEnv

from ppo_gym.envs.control.families import suite_of
from ppo_gym.envs.registration import GAME_PACKAGES
from ppo_gym.rollout.env import EnvHooks


def env_versions(envs: VectorEnv) -> dict[str, str]:
    """Of the packages that define an env or its wrappers, and of those that these files import,
    such as a simulator."""
    layers, base = _layers(envs), envs.unwrapped
    if EnvHooks.of(base).task_weights is not None:
        return {
            k: x for task in vars(base)["tasks"].values() for k, x in env_versions(task).items()
        }
    if isinstance(inner := vars(base).get("envs"), list):
        layers += _layers(inner[0] if inner else None)
    files = {kind.__module__ for layer in layers for kind in type(layer).__mro__}
    spec = getattr(base, "spec", None)
    files |= {str(getattr(spec, "entry_point", "")).partition(":")[0]}
    names = set(files)
    for module in filter(None, map(sys.modules.get, files)):
        for member in vars(module).values():
            if isinstance(member, ModuleType):
                names.add(member.__name__)
            elif inspect.isclass(member):
                names.update(kind.__module__ for kind in member.__mro__)
    packages = {name.partition(".")[0] for name in names}
    env_id = getattr(spec, "id", "")  # we import these suites only when they are played
    packages.add(suite.package if (suite := suite_of(env_id)) else GAME_PACKAGES.get(env_id, ""))
    versions = {}
    for package in sorted(packages - sys.stdlib_module_names - {"", "ppo_gym", "__main__"}):
        name = package.replace("_", "-")
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
        if isinstance(own := getattr(sys.modules.get(package), "__version__", None), str):
            versions.setdefault(name, own)
    return versions


def _layers(env: object) -> list[object]:
    inner = vars(env).get("env") if hasattr(env, "__dict__") else None
    return [env, *(_layers(inner) if inner is not None else ())]
