"""Digests what the user's modules hold: in this process, and after a fresh import in another."""

import argparse
import contextlib
import importlib.util
import os
import pickle
import signal
import subprocess
import sys
import sysconfig
import tempfile
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import cloudpickle
import gymnasium

from distrl.config.python.digests import ATOMS, Digester, members
from distrl.core import scripts
from distrl.core.errors import ConfigError
from distrl.core.plain_data import can_pickle
from distrl.core.settings import Settings

Keys = tuple[Any, ...]  # The way from a module to a value: names of attributes, or keys of dicts.
Digests = dict[str, dict[Keys, str]]  # By module.

SHAPE = ...  # As a last key, it stands for the type of a record and the names of its fields.
_MAX_DEPTH = 4
_MAX_FIELDS = 1000
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


class FreshImport(NamedTuple):
    """What modules hold when they have only been imported."""

    values: Digests  # From `module_values`.
    fields: Digests  # Of the same values, and of the shape and the fields of each that is a record.


def is_installed(file: object) -> bool:
    """Returns whether a file belongs to the standard library or to an installed package."""
    path = str(file)
    return path.startswith(_STANDARD_LIBRARY) or not {"site-packages", "dist-packages"}.isdisjoint(Path(path).parts)


def is_users_module(name: str) -> bool:
    """Returns whether a module, or that of an env's name, is the user's own. It imports no package."""
    module = name.partition(":")[0].removesuffix(".py")
    if _package(module) in ("distrl", "__main__"):
        return module == "__main__"
    with contextlib.suppress(ImportError, ValueError, AttributeError):
        is_parent_loaded = module.rpartition(".")[0] in sys.modules
        spec = importlib.util.find_spec(module if is_parent_loaded else _package(module))
        places = [spec.origin, *(spec.submodule_search_locations or ())] if spec else []
        return any(place and os.sep in place and not is_installed(place) for place in places)
    return False


def watched() -> dict[str, ModuleType]:
    """Returns the loaded modules whose state counts: the user's own, and installed envs and algorithms."""
    kinds: list[type] = [gymnasium.Env, gymnasium.vector.VectorEnv, Settings]
    if pettingzoo := sys.modules.get("pettingzoo"):
        kinds += [pettingzoo.AECEnv, pettingzoo.ParallelEnv]
    for kind in kinds:
        kinds += [child for child in kind.__subclasses__() if not issubclass(child, gymnasium.Wrapper)]
    packages = {_package(kind.__module__) for kind in kinds} - {"gymnasium"}
    found = {}
    for name, module in list(sys.modules.items()):
        file = str(vars(module).get("__file__")) if isinstance(module, ModuleType) else ""
        if not file.endswith(".py") or _package(name) == "distrl" or module is sys.modules["__main__"]:
            continue
        is_stock_env = name.startswith("gymnasium.envs.") and name != "gymnasium.envs.registration"
        if is_stock_env or _package(name) in packages or not is_installed(file):
            found[name] = module
    return found


def _package(module: str) -> str:
    return module.partition(".")[0]


def is_record(value: Any, keys: Keys) -> bool:
    """Returns whether the value at `keys` can be taken apart: a dict or an object that is no more than its fields."""
    kind: Any = type(value)
    if len(keys) >= _MAX_DEPTH or value is sys.modules or value is gymnasium.registry:
        return False
    if kind is dict:
        return len(value) <= _MAX_FIELDS and all(type(key) in ATOMS for key in value)
    home = getattr(kind, "__module__", "")
    file = getattr(sys.modules.get(home), "__file__", None)
    is_users = home == "__main__" or (file and not is_installed(file) and _package(home) != "distrl")
    has_only_fields = kind.__new__ is object.__new__ and not getattr(kind, "__slots__", ())
    is_users_record = bool(is_users) and has_only_fields and hasattr(value, "__dict__")
    return is_users_record or kind in (argparse.Namespace, SimpleNamespace)


def shape_of(record: Any) -> list[Any]:
    """Returns what `SHAPE` stands for."""
    return [type(record), list(members(record))]


def module_values(module: str) -> Iterator[tuple[Keys, str, Any]]:
    """Yields each value in a loaded module with its keys and its digest, a holder before its members.

    The module's own classes and functions are taken apart, and so is a record that cannot be pickled whole.
    """
    return _values(sys.modules[module], Digester(home=module), module, ())


def _values(holder: Any, digester: Digester, module: str, keys: Keys) -> Iterator[tuple[Keys, str, Any]]:
    first_names: dict[int, Any] = {}  # By an object's id.
    for key, value in members(holder).items():
        kind = type(value)
        here = (*keys, key)
        if key == "metadata" and isinstance(holder, type) and is_installed(sys.modules[module].__file__):
            continue  # Vector envs and PettingZoo write to that of the env's class.
        if issubclass(kind, ModuleType) and value.__name__ == f"{module}.{key}":
            continue  # A submodule is there only once something has imported it.
        is_own = (kind is FunctionType or issubclass(kind, type)) and getattr(value, "__module__", None) == module
        if is_own and kind is FunctionType:
            outline: Any = digester.function_parts(value)
        elif is_own and value.__qualname__ == ".".join(map(str, here)):
            outline = [value, value.__bases__]
        elif is_record(value, here) and not can_pickle(value, cloudpickle.dump):
            outline = kind
        else:
            # Two objects may be equal, and still mean two things, as in `MODE is HARD`.
            name = key if issubclass(kind, (*ATOMS, tuple, bytes)) else first_names.setdefault(id(value), key)
            yield here, digester.of(value) + ("" if name == key else f" is {name}"), value
            continue
        yield here, digester.of(outline), value
        yield from _values(value, digester, module, here)


def _field_digests(value: Any, digester: Digester, keys: Keys) -> Iterator[tuple[Keys, str]]:
    yield keys, digester.of(value)
    if is_record(value, keys):
        yield (*keys, SHAPE), digester.of(shape_of(value))
        for key, field in members(value).items():
            yield from _field_digests(field, digester, (*keys, key))


def import_afresh(names: Sequence[str], timeout: float) -> FreshImport:
    """Imports modules in a new process, and returns what they and the watched modules that they import hold."""
    if not names:
        return FreshImport({}, {})
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as log:
        result = Path(folder, "result")
        request = pickle.dumps((sys.path, list(names), result))
        start = "import pickle, sys; sys.path, *request = pickle.load(sys.stdin.buffer); "
        command = [sys.executable, "-c", f"{start}from {__name__} import report_import; report_import(*request)"]
        options: dict[str, Any] = {"start_new_session": True, "timeout": timeout}
        with contextlib.suppress(subprocess.TimeoutExpired):
            subprocess.run(command, input=request, stdout=log, stderr=log, check=False, **options)
        log.seek(0)
        try:
            return FreshImport(*pickle.loads(result.read_bytes()))  # noqa: S301 - our child wrote it, in private.
        except (FileNotFoundError, EOFError):
            own = [name for name in names if is_users_module(name)] or names
            raise ConfigError(
                f"A new process ended or hung as it imported {', '.join(own)}, which the roles may import too. "
                f"If it needs over {timeout:g} s, raise Runtime.env_timeout.\n"
                + log.read()[-2000:].decode(errors="replace")
            ) from None


def report_import(names: list[str], result: Path) -> None:
    """Runs in the process that `import_afresh` starts, and writes the `result`."""
    try:
        for name in names:
            with contextlib.suppress(Exception, SystemExit):  # A role that needs the module will say so.
                scripts.import_module(name)
        fresh = FreshImport({}, {})
        for name in watched():
            values = list(module_values(name))
            digester = Digester(home=name)
            fresh.values[name] = {keys: text for keys, text, _ in values}
            fresh.fields[name] = dict(one for keys, _, value in values for one in _field_digests(value, digester, keys))
        result.write_bytes(pickle.dumps(tuple(fresh)))
    except Exception:
        traceback.print_exc()
    finally:
        if hasattr(os, "killpg"):
            os.killpg(0, signal.SIGKILL)  # This process, and whatever an import has started.
        os._exit(0)
