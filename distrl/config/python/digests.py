"""Digests of Python values that are the same in every process, which their pickles are not."""

import argparse
import contextlib
import dataclasses
import hashlib
import os
import random
import re
import secrets
import sys
import time
from types import CodeType, FunctionType, MappingProxyType, ModuleType
from typing import Any

import gin
import gymnasium
import numpy as np
import psutil

from distrl.config import bytecode
from distrl.core.scripts import is_importable
from distrl.core.settings import Settings

ATOMS = (type(None), bool, int, float, complex, str)

_SECRET = re.compile(
    r"(?i)(^token$)|(api|access|secret|private|licen[cs]e|auth|session|hf|hub|wandb|distrl)[_-]?(key|token)(s|_?id)?$"
    r"|secret|passw|credential|authorization"
)
_SECRET_NAME = re.compile(r"(?i)key|token|secret|auth|pass|pwd|credential|cookie|header|login|dsn")
_SECRET_TEXT = re.compile(r"://.*[@?]|(?=[A-Za-z]*\d)[A-Za-z\d]{16}")  # A URL's user or query, or a random word.
_USERINFO = re.compile(r"(?<=://)[^/@\s]+@")
_STARTED = psutil.Process().create_time() - 2  # The kernel knows it only to a second or so.


def members(holder: Any) -> dict[Any, Any]:
    """Returns a dict's items or an object's attributes, without those that Python keeps for itself."""
    if isinstance(holder, dict):
        return dict(holder)
    if isinstance(holder, FunctionType):
        return {"__defaults__": holder.__defaults__, "__kwdefaults__": holder.__kwdefaults__}
    return {
        name: value
        for name, value in list(vars(holder).items())
        if isinstance(value, FunctionType) or not (name == "_abc_impl" or name[:1] == name[-1:] == "_")
    }


def digest(value: Any, with_code: bool = True) -> str:
    return Digester(with_code=with_code).of(value)


def is_secret(name: Any, value: Any) -> bool:
    """Whether it is surely a credential, which may change from call to call of one run."""
    return isinstance(value, str) and bool(_SECRET.search(str(name)))


def might_hold_secret(value: Any, name: str = "") -> bool:
    """Whether any text in a literal might be a credential, by its name or its form."""
    if isinstance(value, dict):
        return any(might_hold_secret(part, f"{name} {key}") for key, part in value.items())
    if isinstance(value, list | tuple):
        return any(might_hold_secret(part, name) for part in value)
    return isinstance(value, str | bytes) and bool(_SECRET_NAME.search(name) or _SECRET_TEXT.search(str(value)))


class Digester:
    """Digests values, and notes the modules and the strings that they mention.

    What says nothing about a task does not count: credentials, readings of a clock, and what an env writes as it runs.
    A class or function that can be imported counts by its name. Without `with_code`, only a lambda's code counts.

    With a `home`, it is for comparing two imports of that module: every value counts, and so does the module's code.
    """

    def __init__(self, home: str | None = None, with_code: bool = True) -> None:
        self.modules: set[str] = set()
        self.strings: set[str] = set()
        self._home, self._with_code, self._written = home, with_code, set[str]()
        # By id. Each entry holds its value, so that the id stays taken.
        self._known: dict[int, tuple[Any, str]] = {
            id(one): (one, "the process's own")
            for one in (os.environ, sys.argv, sys.path, sys.modules, sys.stdout, sys.stderr, gymnasium.registry)
        }

    def of(self, value: Any) -> str:
        try:
            return self._digest(value)
        except RecursionError:
            return secrets.token_hex(8)

    def _digest(self, value: Any) -> str:
        kind = type(value)
        if kind is str:
            self.strings.add(value)
            value = value if self._home else _USERINFO.sub("", value)
        if kind is float and not self._home and _is_clock_reading(value):
            return "a time"
        if kind in ATOMS:
            return repr(value)
        if id(value) not in self._known:
            self._known[id(value)] = value, "a cycle"
            content = value if kind is bytes else "\n".join(map(self._digest, self._parts(value))).encode()
            self._known[id(value)] = value, hashlib.sha256(content).hexdigest()[:16]
        return self._known[id(value)][1]

    def _parts(self, value: Any) -> Any:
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
        if kind is CodeType:
            return [value.co_code, " ".join(value.co_names).encode(), value.co_consts]
        if kind is FunctionType or issubclass(kind, type):
            self.modules.add(str(value.__module__))
            if is_importable(value) and (kind is not FunctionType or value.__module__ != self._home):
                return [value.__module__, value.__qualname__]
            if kind is FunctionType:
                return [*self.function_parts(value), members(value)]
            held = members(value)
            if not self._home:
                self._written |= bytecode.written_by_envs(x for x in held.values() if isinstance(x, FunctionType))
            return [
                value.__qualname__,
                value.__bases__,
                {name: held[name] for name in held if name not in self._written},
            ]
        if kind is gin.config.ConfigurableReference:
            self.modules.add(str(value.configurable.wrapped.__module__))
            return [repr(value)]
        return [kind, *_state(value)]

    def function_parts(self, function: FunctionType) -> list[Any]:
        """Returns all that decides what a function does, but for its defaults."""
        code, space, cells = function.__code__, function.__globals__, []
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # It is empty.
                cells.append(cell.cell_contents)
        self.modules.update(bytecode.imports(function), [str(space.get("__name__"))])
        parts = [function.__qualname__, space.get("__name__"), cells, vars(function)]
        if self._with_code or code.co_name == "<lambda>":
            parts.append(code)
        if space.get("__name__") == "__main__":  # These globals travel with the function.
            for name, attribute in sorted(bytecode.globals_read(function)):
                if name in space and name not in self._written:
                    # Of `args.pay`, the other arguments do not count.
                    fields = vars(space[name]) if isinstance(space[name], argparse.Namespace) else {}
                    parts.append({attribute: fields[attribute]} if attribute in fields else {name: space[name]})
        return parts


def _is_clock_reading(number: float) -> bool:
    """Whether `time.time()` or `time.monotonic()` can have returned it in this process."""
    age = time.time() - _STARTED
    return any(now - age < number <= now for now in (time.time(), time.monotonic())) and round(number, 3) != number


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
    if issubclass(kind, Settings):  # So a release that adds a field changes no digest.
        fields = [(field, getattr(value, field.name)) for field in dataclasses.fields(value)]
        return [(field.name, given) for field, given in fields if digest(given) != digest(field.default)]
    try:
        if "__wrapped__" in getattr(value, "__dict__", ()):  # A cached or compiled function.
            return [value.__wrapped__]
        if hasattr(kind, "detach") and hasattr(kind, "numpy"):  # The pickle of a torch tensor has an address.
            return [value.detach().cpu().numpy()]
        reduced = value.__reduce_ex__(4)
        if isinstance(reduced, str):
            return [reduced]
        return [list(part) if index in (3, 4) and part else part for index, part in enumerate(reduced)]
    except Exception:  # An open file, a lock, a generator or the like.
        with contextlib.suppress(Exception):
            return [str(getattr(value, "name", None) or value.__qualname__)]
        return []
