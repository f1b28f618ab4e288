"""Digests what the user's modules hold: in this process, and after a fresh import in another."""

import argparse
import contextlib
import importlib.util
import os
import pickle
import re
import signal
import subprocess
import sys
import sysconfig
import tempfile
import traceback
from collections.abc import Collection, Iterable, Iterator
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import cloudpickle
import gymnasium

from distrl.config.python.digests import ATOMS, Digester, members
from distrl.core import scripts
from distrl.core.errors import ConfigError
from distrl.core.settings import Settings

Keys = tuple[Any, ...]  # The way from a module to a value: names of attributes, or keys of dicts.

_STANDARD = sysconfig.get_path("stdlib")
DEEPEST = 4
_MOST_FIELDS = 1000


class Fresh(NamedTuple):
    """The result of a fresh import."""

    digests: dict[str, dict[Keys, str]]  # By module.
    variables: set[str]  # The environment variables that the user's code names.
    fields: dict[str, dict[Keys, str]]  # By module: the digests of the fields of its dicts and objects.


def is_installed(file: str) -> bool:
    return file.startswith(_STANDARD) or not {"site-packages", "dist-packages"}.isdisjoint(file.split("/"))


def watched() -> dict[str, ModuleType]:
    """Returns the loaded modules whose state counts: the user's own, and installed envs and algorithms."""
    bases: list[type] = [gymnasium.Env, gymnasium.vector.VectorEnv, Settings]
    if pettingzoo := sys.modules.get("pettingzoo"):
        bases += [pettingzoo.AECEnv, pettingzoo.ParallelEnv]
    for base in bases:
        bases += [kind for kind in base.__subclasses__() if not issubclass(kind, gymnasium.Wrapper)]
    packages = {_package(kind.__module__) for kind in bases} - {"gymnasium"}
    found = {}
    for name, module in list(sys.modules.items()):
        file = str(vars(module).get("__file__")) if isinstance(module, ModuleType) else ""
        is_stock_env = name.startswith("gymnasium.envs.") and name != "gymnasium.envs.registration"
        is_other = _package(name) != "distrl" and module is not sys.modules["__main__"]
        if file.endswith(".py") and is_other and (is_stock_env or _package(name) in packages or not is_installed(file)):
            found[name] = module
    return found


def _package(module: str) -> str:
    return module.partition(".")[0]


def specs_named(strings: Iterable[str]) -> list[Any]:
    """Returns the registered envs that any of `strings` names, with or without a version."""
    ids = {text.rpartition(":")[2] for text in strings} - {""}
    return [spec for spec in gymnasium.registry.values() if {spec.id, spec.id.rpartition("-v")[0]} & ids]


def registrations(strings: Iterable[str]) -> list[Any]:
    """Returns how the envs with these ids are registered.

    It leaves out those of other installed packages, which the script may or may not have imported so far.
    """
    found = []
    for spec in specs_named(text for text in strings if ":" not in text):
        package = _package(str(spec.entry_point).partition(":")[0])
        file = getattr(sys.modules.get(package), "__file__", None)
        if package == "gymnasium" or not (file and is_installed(file)):
            found.append([spec.entry_point, spec.kwargs, spec.max_episode_steps, spec.additional_wrappers])
    return found


def mentioned(digester: Digester) -> set[str]:
    """Returns the modules of what has been digested, and of the envs that its strings name."""
    digester.of(specs_named(digester.strings))
    names = {text.partition(":")[0] for text in digester.strings if re.fullmatch(r"[\w.]+:[A-Za-z][\w./-]*", text)}
    return digester.modules | names


def is_users_module(name: str) -> bool:
    """Whether a module, or that of an env's name, is the user's own, and no script. It imports no package."""
    module = name.partition(":")[0].removesuffix(".py")
    if _package(module) in ("distrl", "__main__", scripts.main_name()):
        return False
    with contextlib.suppress(ImportError, ValueError, AttributeError):
        spec = importlib.util.find_spec(module if module.rpartition(".")[0] in sys.modules else _package(module))
        places = [spec.origin, *(spec.submodule_search_locations or ())] if spec else []
        return any(place and "/" in place and not is_installed(place) for place in places)
    return False


def slots(holder: Any, digester: Digester, module: str, keys: Keys = ()) -> Iterator[tuple[Keys, str, Any]]:
    """Yields each value in a module with its keys and digest, a holder before its members.

    The module's own classes and functions are taken apart, and so is an object that cannot be pickled whole.
    """
    names: dict[int, Any] = {}  # The first name of each object.
    for key, value in members(holder).items():
        if key == "metadata" and isinstance(holder, type) and is_installed(str(sys.modules[module].__file__)):
            continue  # Vector envs and PettingZoo write to that of the env's class.
        kind, here = type(value), (*keys, key)
        is_own = (kind is FunctionType or issubclass(kind, type)) and value.__module__ == module
        if is_own and kind is FunctionType:
            outline: Any = digester.function_parts(value)
        elif is_own and value.__qualname__ == ".".join(map(str, here)):
            outline = [value, value.__bases__]
        elif len(here) < DEEPEST and _is_container(value) and not _can_pickle(value):
            outline = kind
        else:
            if not (issubclass(kind, ModuleType) and value.__name__ == f"{module}.{key}"):
                # Two objects may be equal, and still mean two things, as in `MODE is HARD`.
                name = key if issubclass(kind, (*ATOMS, tuple, bytes)) else names.setdefault(id(value), key)
                yield here, digester.of(value) + f" is {name}" * (name != key), value
            continue
        yield here, digester.of(outline), value
        yield from slots(value, digester, module, here)


def _fields(value: Any, digester: Digester, keys: Keys) -> Iterator[tuple[Keys, str]]:
    is_record = type(value) in (dict, argparse.Namespace) or _is_container(value)
    held = members(value) if is_record and len(keys) < DEEPEST else {}
    for key, field in held.items() if len(held) <= _MOST_FIELDS else ():
        if type(key) is str:
            yield (*keys, key), digester.of(field)
            yield from _fields(field, digester, (*keys, key))


def _is_container(value: Any) -> bool:
    if type(value) is dict:
        is_the_process = value is sys.modules or value is gymnasium.registry
        return not is_the_process and all(type(key) in ATOMS for key in value)
    file = getattr(sys.modules.get(type(value).__module__), "__file__", None)
    is_users = bool(file and not is_installed(file)) and not issubclass(type(value), type)
    return type(value) is SimpleNamespace or (is_users and hasattr(value, "__dict__"))


def _can_pickle(value: Any) -> bool:
    try:
        with open(os.devnull, "wb") as nowhere:  # noqa: PTH123
            cloudpickle.dump(value, nowhere)
    except Exception:
        return False
    return True


def import_afresh(names: Collection[str], loaded: Collection[str], timeout: float) -> Fresh:
    """Imports `names` in a new process, with the modules that they go on to use. `loaded` are this process's own."""
    with tempfile.TemporaryFile() as result, tempfile.TemporaryFile() as log:
        request = pickle.dumps((sys.path, list(names), list(loaded), result.fileno()))
        start = "import pickle, sys; sys.path, *request = pickle.load(sys.stdin.buffer); "
        command = [sys.executable, "-c", f"{start}from {__name__} import answer; answer(*request)"]
        options: dict[str, Any] = {"pass_fds": [result.fileno()], "start_new_session": True, "timeout": timeout}
        with contextlib.suppress(subprocess.TimeoutExpired):
            subprocess.run(command, input=request, stdout=log, stderr=log, check=False, **options)
        result.seek(0)
        log.seek(0)
        try:
            return Fresh(*pickle.load(result))  # noqa: S301 - our own child wrote it, to a file with no name.
        except EOFError:
            raise ConfigError(
                f"A new process ended or hung as it imported {', '.join(names)}, which the roles must import too. "
                f"If it needs over {timeout:g} s, raise Runtime.env_timeout.\n"
                + log.read()[-2000:].decode(errors="replace")
            ) from None


def answer(names: list[str], loaded: list[str], descriptor: int) -> None:
    """The other side of `import_afresh`."""
    try:
        fresh = _survey(names, loaded)
        with os.fdopen(descriptor, "wb") as result:
            pickle.dump(tuple(fresh), result)
    except Exception:
        traceback.print_exc()
    finally:
        os.killpg(0, signal.SIGKILL)  # This process, and whatever an import has started.


def _survey(names: list[str], loaded: list[str]) -> Fresh:
    tried, wanted = set[str](), names
    while True:
        for name in wanted:
            with contextlib.suppress(Exception, SystemExit):  # A role that needs the module will say so.
                scripts.import_module(name.partition(":")[0].removesuffix(".py"))
        tried.update(wanted)
        fresh, used = Fresh({}, set(), {}), set[str]()
        for name, module in watched().items():
            digester = Digester(home=name)
            found = list(slots(module, digester, name))
            fresh.digests[name] = {keys: digest for keys, digest, _ in found}
            if not is_installed(str(module.__file__)):
                apart = Digester(home=name)
                fresh.fields[name] = dict(one for keys, _, value in found for one in _fields(value, apart, keys))
                with contextlib.suppress(AttributeError):  # Not every loader keeps the module's own code.
                    digester.of(module.__loader__.get_code(name))  # type: ignore[union-attr]
                fresh.variables.update(digester.strings & os.environ.keys())
                used |= mentioned(digester) | {text for text in digester.strings if text in loaded}
        used.update(str(spec.entry_point).partition(":")[0] for spec in specs_named(names))
        wanted = sorted(name for name in used - tried - sys.modules.keys() if name in loaded or is_users_module(name))
        if not wanted:
            return fresh
