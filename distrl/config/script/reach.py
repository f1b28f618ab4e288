"""Finds which values in the user's modules the roles can read, by following the names in the code that they run."""

import builtins
import gc
import importlib
import inspect
import sys
from collections.abc import Collection, Iterable, Iterator, Sequence
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from distrl.config import bytecode
from distrl.config.bytecode import Access, Step
from distrl.config.python.digests import ATOMS, members
from distrl.config.script.modules import Keys, is_installed, is_users_module

# Code that uses one of these can read any value without naming it.
_FIND_ANYTHING = (globals, eval, exec, __import__, importlib.import_module, sys.modules, sys._getframe)
_MISSING = object()


def is_users(space: dict[str, Any]) -> bool:
    """Whether these are the globals of the user's own code."""
    return str(space.get("__name__")).partition(".")[0] != "distrl" and not is_installed(str(space.get("__file__")))


def held_by_packages() -> Iterator[Any]:
    """Yields the user's functions, classes and objects that another package holds, as a patch or in a registry."""
    loaded = {name: vars(module) for name, module in list(sys.modules.items()) if type(module) is ModuleType}
    users = {name for name, space in loaded.items() if space.get("__file__") and is_users(space)}
    for name in loaded.keys() - users - {"__main__", "builtins", "sys"}:
        for value in list(loaded[name].values()) if name.partition(".")[0] != "distrl" else ():
            is_class = issubclass(type(value), type) and value.__module__ == name
            for held in (value, *_parts(vars(value).copy() if is_class else value)):
                if type(held) is FunctionType:
                    home = held.__globals__.get("__name__")
                else:
                    home = vars(held if issubclass(type(held), type) else type(held)).get("__module__")
                if type(home) is str and home in users:
                    yield held


def _parts(value: Any) -> list[Any]:
    return gc.get_referents(value) if issubclass(type(value), dict | list | set) else []


class Reach:
    """What can be read from `roots`. An object that code uses other than by a named field can be read whole."""

    def __init__(self, roots: Iterable[Any], is_unlimited: bool, unloaded: Collection[str] = ()) -> None:
        """`unloaded` has the user's modules that this process has not imported, and whose code is unknown here."""
        self._is_unlimited, self._unloaded = is_unlimited, unloaded
        self._whole: dict[int, Any] = {}  # By id. Each entry holds its value, so that the id stays taken.
        self._named: dict[int, set[str]] = {}  # The fields that are read, by the id of their holder.
        self._waiting = list(roots)
        while self._waiting and not self._is_unlimited:
            self._visit(self._waiting.pop())

    def includes(self, module: ModuleType, keys: Keys, value: Any) -> bool:
        """Whether the roles can read the `value` that is at `keys` in a module."""
        holder: Any = vars(module)
        for key in keys[:-1]:
            holder = members(holder)[key]
        is_named = id(holder) in self._whole or keys[-1] in self._named.get(id(holder), ())
        is_held_elsewhere = id(value) in self._whole or id(value) in self._named
        return self._is_unlimited or is_named or is_held_elsewhere or not is_users(vars(module))

    def fields_of(self, value: Any) -> dict[str, Any] | None:
        """Returns the fields that are read of a dict or an instance, or None if all of it can be."""
        is_partly_read = id(value) in self._named and id(value) not in self._whole and not self._is_unlimited
        if not is_partly_read or isinstance(value, type):
            return None
        return {name: (value if type(value) is dict else vars(value))[name] for name in sorted(self._named[id(value)])}

    def _visit(self, value: Any) -> None:
        kind = type(value)
        if kind is str and value not in sys.modules:  # It may be an entry point, such as "envs:make" or "envs.make".
            module, _, name = value.replace(".py:", ":").partition(":") if ":" in value else value.rpartition(".")
            name = name.partition(".")[0]
            self._is_unlimited |= module in self._unloaded
            if module in sys.modules and name in getattr(sys.modules[module], "__dict__", ()):
                self._follow(sys.modules[module], [(Access.ATTRIBUTE, name)])
        if kind in ATOMS or id(value) in self._whole:
            return
        self._whole[id(value)] = value
        self._is_unlimited |= any(value is one for one in _FIND_ANYTHING)
        if issubclass(kind, ModuleType):
            if "__file__" in vars(value) or "__path__" in vars(value):
                self._whole[id(vars(value))] = vars(value)
                self._waiting += members(value).values() if is_users(vars(value)) else ()
        elif issubclass(kind, type):
            self._waiting += [kind, *value.__bases__, *members(value).values()]
        elif kind is CodeType:
            self._is_unlimited |= "__subclasses__" in value.co_names
            self._waiting += value.co_consts
        elif kind is FunctionType:
            self._waiting += [value.__closure__, vars(value), *members(value).values()]
            if is_users(value.__globals__):
                self._read(value)
        else:
            holds_objects = issubclass(kind, np.ndarray) and value.dtype == object
            self._waiting += [kind, *gc.get_referents(value), *(value.flat if holds_objects else ())]

    def _read(self, function: FunctionType) -> None:
        # A module that is imported late runs its top level with the script's changes in place.
        self._is_unlimited |= any(map(is_users_module, bytecode.imports(function)))
        self._waiting.append(function.__code__)
        for name, steps in bytecode.accesses(function.__code__):
            self._named.setdefault(id(function.__globals__), set()).add(name)
            self._follow(function.__globals__.get(name, vars(builtins).get(name)), steps)

    def _follow(self, value: Any, steps: Sequence[Step]) -> None:
        for access, name in steps:
            if access is Access.TRUTH and _is_always_true(value):
                self._named.setdefault(id(value), set())
                return
            field = _field(value, access, name)
            if field is _MISSING:
                break
            self._named.setdefault(id(vars(value) if isinstance(value, ModuleType) else value), set()).add(name)
            value = field
        self._waiting.append(value)


def _is_always_true(value: Any) -> bool:
    is_instance = hasattr(value, "__dict__") and not callable(value) and not isinstance(value, ModuleType)
    return is_instance and not hasattr(type(value), "__bool__") and not hasattr(type(value), "__len__")


def _field(holder: Any, access: Access, name: str) -> Any:
    """Returns a field if it is simply stored in its holder, so that no other code runs to read it."""
    if access is Access.ITEM and type(holder) is dict:
        return holder.get(name, _MISSING)
    if access is not Access.ATTRIBUTE or isinstance(holder, FunctionType):
        return _MISSING
    field = getattr(holder, "__dict__", {}).get(name, _MISSING)
    is_method = isinstance(holder, type) and hasattr(type(field), "__get__")
    return field if inspect.getattr_static(holder, name, None) is field and not is_method else _MISSING
