"""Finds what an env's name stands for: a registered id, a factory, or one of PettingZoo's env modules."""

import importlib
import importlib.util
import pkgutil
from collections.abc import Callable
from types import ModuleType
from typing import Any

import gymnasium

from distrl.core.errors import ConfigError, did_you_mean
from distrl.core.scripts import import_module

# The modules that register well-known ids.
_HOMES = {"ALE/": "ale_py", "MiniGrid-": "minigrid", "Foraging-": "lbforaging"}
_HOMES |= dict.fromkeys(("FetchReach", "FetchPush", "FetchSlide", "FetchPickAndPlace"), "gymnasium_robotics")
# The releases of mpe2 for Python 3.10 have this env under its earlier name. It plays the same.
_EARLIER_NAMES = {"simple_spread_v4": "simple_spread_v3"}


def resolve(name: str) -> str | Callable[..., Any]:
    """Imports what the name needs, and returns the factory that it names, or else the id to ask gymnasium for."""
    module, _, last = name.rpartition(":")
    module = module.removesuffix(".py") or next(
        (home for prefix, home in _HOMES.items() if last.startswith(prefix)), ""
    )
    if module:
        import_module(module)
    parts = last.split(".")
    if not all(part.isidentifier() for part in parts) or _is_registered(last):
        return last
    if not module and len(parts) == 1 and not importlib.util.find_spec(last):
        return last
    found = import_module(module or parts.pop(0))
    for part in parts:
        found = _member(found, part)
    return _factory(found, name)


def _is_registered(env_id: str) -> bool:
    # Gymnasium takes an id without a version to mean the newest.
    return any(known == env_id or known.rpartition("-v")[0] == env_id for known in gymnasium.registry)


def _member(parent: Any, name: str) -> Any:
    submodules = [info.name for info in pkgutil.iter_modules(vars(parent).get("__path__", []))]
    if name not in submodules and _EARLIER_NAMES.get(name) in submodules:
        name = _EARLIER_NAMES[name]
    if name in submodules and name not in vars(parent):
        return importlib.import_module(f"{parent.__name__}.{name}")
    if not hasattr(parent, name):
        hint = did_you_mean(name, [*submodules, *dir(parent), *gymnasium.registry])
        owner = getattr(parent, "__name__", parent)
        raise ConfigError(f"No env is registered as {name!r}, and {owner} has nothing of that name.{hint}")
    return getattr(parent, name)


def _factory(found: Any, name: str) -> Callable[..., Any]:
    if isinstance(found, ModuleType):
        # A module with only `env` is turn-based.
        found = getattr(found, "parallel_env", None) or getattr(found, "env", None)
    if not callable(found):
        raise ConfigError(
            f"The env {name!r} is neither a function nor a module with a parallel_env or an env. "
            "Write module:function, or module:Id for an id that the module registers."
        )
    return found
