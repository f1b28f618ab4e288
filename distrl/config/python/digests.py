"""Digests of Python values that are the same in every process, which their pickles are not."""

import argparse
import contextlib
import copy
import dataclasses
import hashlib
import os
import random
import re
import secrets
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from types import CellType, CodeType, FunctionType, MappingProxyType, ModuleType
from typing import Any

import cloudpickle
import gin
import gymnasium
import numpy as np
import psutil

from distrl.core.experiment import Experiment, Runtime
from distrl.core.scripts import is_importable
from distrl.core.settings import Settings

ATOMS = (type(None), bool, int, float, complex, str)
# A call may change these fields of `Experiment`, and all of `Runtime`, and still resume its run.
FREE_FIELDS = ("max_env_steps", "max_seconds", "stop_at_return", "eval_period", "save_period", "eval_callback")

_SECRET = re.compile(
    r"(?i)(^token$)|(api|access|secret|private|licen[cs]e|auth|session|hf|hub|wandb|distrl)[_-]?(key|token)(s|_?id)?$"
    r"|secret|passw|credential|authorization"
)
_POSSIBLE_SECRET_NAME = re.compile(r"(?i)key|token|secret|auth|pass|pwd|credential|cookie|header|login|dsn")
_POSSIBLE_SECRET_TEXT = re.compile(r"://.*[@?]|(?=[A-Za-z]*\d)[A-Za-z\d]{16}")  # A URL's user or query, or a token.
_USER_IN_URL = re.compile(r"(?<=://)[^/@\s]+@")
_PROCESS_START = psutil.Process().create_time() - 2  # The kernel knows it only to a second or so.


def digest(value: Any) -> str:
    """Returns the digest of one value."""
    return Digester().of(value)


def members(holder: Any) -> dict[Any, Any]:
    """Returns a dict's items or an object's attributes, without those that Python adds to a class or a module."""
    if isinstance(holder, dict):
        return dict(holder)
    if isinstance(holder, FunctionType):
        return {"__defaults__": holder.__defaults__, "__kwdefaults__": holder.__kwdefaults__}
    if not isinstance(holder, type | ModuleType):
        return dict(vars(holder))
    return {
        name: value
        for name, value in list(vars(holder).items())
        if isinstance(value, FunctionType) or not (name == "_abc_impl" or name[:1] == name[-1:] == "_")
    }


def is_secret(name: Any, value: Any) -> bool:
    """Returns whether a value is surely a credential, which may change from call to call of one run."""
    return isinstance(value, str) and bool(_SECRET.search(str(name)))


def might_hold_secret(value: Any, name: str = "") -> bool:
    """Returns whether any text in a literal might be a credential, by its name or its form."""
    if isinstance(value, dict):
        return any(might_hold_secret(part, f"{name} {key}") for key, part in value.items())
    if isinstance(value, list | tuple):
        return any(might_hold_secret(part, name) for part in value)
    if not isinstance(value, str | bytes):
        return False
    return bool(_POSSIBLE_SECRET_NAME.search(name) or _POSSIBLE_SECRET_TEXT.search(str(value)))


def is_clock_reading(value: Any) -> bool:
    """Returns whether `time.time()` or `time.monotonic()` can have returned a value in this process."""
    if type(value) is not float or round(value, 3) == value:
        return False
    age = time.time() - _PROCESS_START
    return any(now - age < value <= now for now in (time.time(), time.monotonic()))


def free_arguments(experiment: Experiment, runtime: Runtime, root_dir: object = None) -> dict[str, Any]:
    """Returns the arguments of a call that may change while it still resumes its run."""
    free = {name: getattr(experiment, name) for name in FREE_FIELDS}
    return vars(runtime) | free | {"steps": experiment.max_env_steps, "root_dir": root_dir}


def is_free_argument(name: Any, value: Any, free: Mapping[str, Any]) -> bool:
    """Returns whether a field such as `args.steps` has the name and the value of one of the `free_arguments`."""
    if name in ("num_collectors", "num_learners") or (name == "steps" and value is None):
        return bool(free)
    if name not in free:
        return False
    if isinstance(value, str | Path) and isinstance(free[name], str | Path):
        return Path(value) == Path(free[name])
    return type(value) in ATOMS and value == free[name]


class Digester:
    """Digests values, and notes the modules and the strings that they hold.

    A class or function that can be imported counts by its name. Any other counts with all that is copied to the roles
    with it. Credentials and readings of a clock say nothing about a task, and do not count.

    Args:
        home: A module, two imports of which are to be compared. Then every value counts, and so does its code.
        with_code: If False, only a lambda's code counts.
        free: The call's `free_arguments`. They do not count in a script's `argparse.Namespace`.
    """

    def __init__(self, home: str | None = None, with_code: bool = True, free: Mapping[str, Any] | None = None) -> None:
        self.modules: set[str] = set()
        self.strings: set[str] = set()
        self._home = home
        self._with_code = with_code
        self._free = free or {}
        # By id. Each entry holds its value, so that the id stays taken.
        self._known: dict[int, tuple[Any, str]] = {
            id(one): (one, "the process's own")
            for one in (os.environ, sys.argv, sys.path, sys.modules, sys.stdout, sys.stderr, gymnasium.registry)
        }

    def of(self, value: Any) -> str:
        """Returns a value's digest. One that is nested too deeply equals no other."""
        try:
            return self._digest(value)
        except RecursionError:
            return secrets.token_hex(8)

    def function_parts(self, function: FunctionType) -> list[Any]:
        """Returns all that decides what a function does, but for its defaults."""
        module = function.__globals__.get("__name__")
        self.modules.add(str(module))
        cells = []
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # It is empty.
                cells.append(cell.cell_contents)
        parts = [function.__qualname__, module, cells, vars(function)]
        if self._with_code or function.__code__.co_name == "<lambda>":
            parts.append(function.__code__)
        if module == "__main__":
            parts += [{name: self._without_free(function.__globals__[name])} for name in _copied_globals(function)]
        return parts

    def _without_free(self, value: Any) -> Any:
        if not isinstance(value, argparse.Namespace):
            return value
        return {name: field for name, field in vars(value).items() if not is_free_argument(name, field, self._free)}

    def _digest(self, value: Any) -> str:
        kind = type(value)
        if kind is str:
            self.strings.add(value)
            return repr(value if self._home else _USER_IN_URL.sub("", value))
        if kind in ATOMS:
            return "a time" if not self._home and is_clock_reading(value) else repr(value)
        if id(value) not in self._known:
            self._known[id(value)] = value, "a cycle"
            self._known[id(value)] = value, hashlib.sha256(self._content(value)).hexdigest()[:16]
        return self._known[id(value)][1]

    def _content(self, value: Any) -> bytes:
        if type(value) is bytes:
            return value
        if type(value) is CodeType:  # Code is opaque: another digester takes it, so that its strings are not noted.
            parts = [value.co_code, " ".join(value.co_names).encode(), value.co_consts]
            return "\n".join(map(Digester(self._home).of, parts)).encode()
        return "\n".join(map(self._digest, self._parts(value))).encode()

    def _parts(self, value: Any) -> list[Any]:
        kind = type(value)
        if kind in (tuple, list):
            return [kind.__name__, *value]
        if kind in (dict, MappingProxyType):
            return [item for item in value.items() if self._home or not is_secret(*item)]
        if kind in (set, frozenset):
            return [kind.__name__, *sorted(map(self._digest, value))]
        if issubclass(kind, ModuleType):
            self.modules.add(value.__name__)
            return [value.__name__]
        if kind is FunctionType or issubclass(kind, type):
            if not hasattr(value, "__module__"):  # As with some of SWIG's classes.
                return [value.__qualname__]
            self.modules.add(str(value.__module__))
            is_function_of_home = kind is FunctionType and value.__module__ == self._home
            if is_importable(value) and not is_function_of_home:
                return [value.__module__, value.__qualname__]
            if kind is FunctionType:
                return [*self.function_parts(value), members(value)]
            return [value.__qualname__, value.__bases__, members(value)]
        if kind is gin.config.ConfigurableReference:
            self.modules.add(str(value.configurable.wrapped.__module__))
            return [repr(value)]
        return [kind, *_state(value)]


def _copied_globals(function: FunctionType) -> list[str]:
    """Returns the names of the script's globals that cloudpickle copies with a function, by copying a blank one."""
    code = function.__code__
    blank_globals = dict.fromkeys(function.__globals__) | {"__name__": "__main__"}
    blank = FunctionType(code, blank_globals, closure=tuple(CellType() for _ in code.co_freevars))
    copied = cloudpickle.loads(cloudpickle.dumps(blank)).__globals__
    return sorted(name for name in copied if not name[:2] == name[-2:] == "__")


def _state(value: Any) -> list[Any]:
    """Returns what tells an object from the others of its class."""
    kind = type(value)
    if kind is property:
        return [value.fget, value.fset]
    if kind in (staticmethod, classmethod):
        return [value.__func__]
    if issubclass(kind, random.Random | np.random.RandomState | np.random.Generator):
        # Their state moves with every draw. NumPy keeps the seed, and one of 128 bits came from the system.
        seed = getattr(getattr(getattr(value, "bit_generator", None), "seed_seq", None), "entropy", None)
        return [seed] if isinstance(seed, int) and seed < 2**64 else []
    if issubclass(kind, gymnasium.Space) and "_np_random" in vars(value):
        value = copy.copy(value)
        value._np_random = None  # A sample makes it, as in a run in this process, and the space stays the same.
    if issubclass(kind, Settings):
        return changed_fields(value)
    try:
        if "__wrapped__" in getattr(value, "__dict__", ()):  # A cached or compiled function.
            return [value.__wrapped__]
        if hasattr(kind, "detach") and hasattr(kind, "numpy"):  # The pickle of a torch tensor has an address.
            return [value.detach().cpu().numpy()]
        reduced = value.__reduce_ex__(4)
        if isinstance(reduced, str):
            return [reduced]
        iterators = (3, 4)  # Where `__reduce_ex__` puts the items of a list and of a dict.
        return [list(part) if index in iterators and part else part for index, part in enumerate(reduced)]
    except Exception:  # An open file, a lock, a generator or the like.
        with contextlib.suppress(Exception):
            return [str(getattr(value, "name", None) or value.__qualname__)]
        return []


def changed_fields(settings: Settings) -> list[tuple[str, Any]]:
    """Returns the fields that are not at their defaults, so that a release that adds a field changes no digest."""
    fields = [(field, getattr(settings, field.name)) for field in dataclasses.fields(settings)]
    return [(field.name, value) for field, value in fields if digest(value) != digest(field.default)]
