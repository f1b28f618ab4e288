"""How a config refers to Python values that gin has no name or syntax for. Nothing is ever unpickled for them.

A class or a function is written by its path, and a plain value as a literal. Anything else stays in the process that
trained, and the config has only a key to it.
"""

import argparse
import contextlib
import copy
import dataclasses
import enum
import functools
import pkgutil
import secrets
import sys
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from distrl.config.gin.statements import Statement, bindings_in, is_literal
from distrl.core import scripts
from distrl.core.errors import ConfigError

Literal = tuple[Any, ...]  # The name of a form, and then its arguments.

PYTHON_OBJECT = "distrl.python_object"
SCRIPT_STATE = "distrl.script_state"
UNCOUNTED = f"{SCRIPT_STATE}.uncounted"
MAIN_OF = "__main__ of "  # Followed by the name of a script.
REBUILD_ERRORS = (ImportError, AttributeError, ValueError)  # A literal's class is missing, or has changed.

_COLLECTIONS = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
_LARGEST_ARRAY = 5000

_held: dict[str, Any] = {}  # What this process has trained with, by key, so that it can open its own runs.


class MissingObject(ConfigError):
    """A config refers to something that only the process that wrote it had."""

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.message = message  # Gin appends its call stack to the error's own text.


@contextlib.contextmanager
def advising(way_out: str) -> Iterator[None]:
    """Adds advice to a `MissingObject` that the block raises."""
    try:
        yield
    except MissingObject as error:
        raise ConfigError(f"{error.message} {way_out}") from None


def python_object(
    path: str,
    key: str | None = None,
    keywords: dict[str, Any] | None = None,
    call: bool = False,
    digest: str | None = None,
    setting: str | None = None,
    literal: Literal | None = None,
) -> Any:
    """Returns the object that `@distrl.python_object()` stands for in a config.

    Args:
        path: Its `module:name`.
        key: Finds it in the process that wrote the config.
        keywords: Arguments to bind to it.
        call: Whether to call it with those.
        digest: Stands for the values that it held, so that a resume can tell if they have changed.
        setting: Where it was given, for messages.
        literal: Rebuilds a plain value, such as a small array.
    """
    found = _held[key] if key in _held else _find(literal, path, setting)
    if call:
        return found(**keywords or {})
    return functools.partial(found, **keywords) if keywords else found


def script_state(
    values: dict[str, Any] | None = None,
    digests: dict[str, str] | None = None,
    objects: dict[str, tuple[int, Literal]] | None = None,
    uncounted: dict[str, Literal] | None = None,
) -> None:
    """Holds in its bindings what the script had changed in modules, by `module:name`. It is never called.

    Args:
        values: Those that gin can say.
        digests: Stand for those that a config cannot hold.
        objects: Other plain values, each with a number. Names with the same number hold one object.
        uncounted: Those that do not make another task, such as a time or `args.steps`.
    """


def locate(value: Any) -> dict[str, str]:
    """Returns the `path` by which `python_object` finds a value, and a `key` unless another process can import it."""
    is_named = hasattr(value, "__qualname__")
    module = getattr(value if is_named else type(value), "__module__", "")
    name = value.__qualname__ if is_named else f"<{type(value).__qualname__}>"
    if module != "__main__" and scripts.member(sys.modules.get(module), name) is value:
        return {"path": f"{module}:{name}"}
    key = secrets.token_hex(4)
    _held[key] = value
    if module == "__main__" and (script := scripts.main_name()):
        module = MAIN_OF + script
    return {"path": f"{module}:{name}", "key": key}


def can_be_found(path: str) -> bool:
    """Returns whether another process can follow a `path` from `locate`."""
    module = path.partition(":")[0]
    if "<" in path:
        return False
    return scripts.has_guard(module.removeprefix(MAIN_OF)) if module.startswith(MAIN_OF) else module != "__main__"


def held_objects(statements: Sequence[Statement]) -> dict[str, Any]:
    """Returns the objects that a config refers to and that only this process has, for `hold` in another."""
    keys = [one.value for one in bindings_in(statements) if one.key.endswith("python_object.key")]
    return {key: _held[key] for key in keys if key in _held}


def hold(objects: dict[str, Any]) -> None:
    """Lets this process's configs refer to the `held_objects` of another."""
    _held.update(objects)


def _find(literal: Literal | None, path: str, setting: str | None) -> Any:
    """Rebuilds or imports an object that this process does not hold."""
    if literal:
        with contextlib.suppress(*REBUILD_ERRORS):
            return from_literal(literal)
    module, _, name = path.partition(":")
    problem = "which only the program that trained had"
    if module.startswith(MAIN_OF):
        script = module.removeprefix(MAIN_OF)
        module = script if script in sys.modules or scripts.has_guard(script) else "__main__"
    if "<" not in name:
        try:
            if (found := scripts.member(scripts.import_module(module), name)) is not None:
                return found
        except ImportError as error:
            problem = f"which cannot be imported ({error}). Run this from its folder, or put that on PYTHONPATH"
    place = f" It is in {setting}." if setting else ""
    raise MissingObject(f"The run was trained with {path}, {problem}.{place}")


@dataclasses.dataclass
class Fields:
    """Some fields of a dict or an object. The others keep the values that they have."""

    of_dict: bool
    values: dict[str, Any]

    def set_in(self, old: Any) -> Any:
        """Returns a copy of `old` with these fields, or a new holder if `old` is none."""
        old_values = old if type(old) is dict else getattr(old, "__dict__", {})
        values = {
            name: value.set_in(old_values.get(name)) if isinstance(value, Fields) else value
            for name, value in self.values.items()
        }
        if self.of_dict:
            return (old if type(old) is dict else {}) | values
        new = copy.copy(old) if hasattr(old, "__dict__") and not callable(old) else SimpleNamespace()
        vars(new).update(values)
        return new


def literal_of(value: Any, shared: Collection[int] = ()) -> Literal | None:
    """Returns a value as a literal, or None unless it is plain throughout. It copies no object whose id is `shared`."""
    try:
        return _to_literal(value, shared)
    except (TypeError, RecursionError):
        return None


def _to_literal(value: Any, shared: Collection[int]) -> Literal:
    kind = type(value)
    if is_literal(value):
        return "value", value
    if kind is float:
        return "float", repr(value)
    if kind is type(Path()):
        return "path", str(value)
    if isinstance(value, enum.Enum) and scripts.is_importable(kind):
        return "enum", f"{kind.__module__}:{kind.__qualname__}", _to_literal(value.value, ())
    if kind in _COLLECTIONS.values():
        parts = [_to_literal(part, shared) for part in value]
        return kind.__name__, parts if kind in (list, tuple) else sorted(parts, key=repr)
    if kind is dict and is_literal(list(value)):
        return "dict", {key: _to_literal(part, shared) for key, part in value.items()}
    if kind is Fields:
        return "fields", value.of_dict, _to_literal(value.values, shared)
    is_numeric = (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in "biuf"
    if is_numeric and value.size <= _LARGEST_ARRAY:
        shape = value.shape if kind is np.ndarray else None
        return "array", str(value.dtype), shape, _to_literal(value.ravel().tolist(), ())
    is_dataclass = dataclasses.is_dataclass(kind) and scripts.is_importable(kind) and kind.__new__ is object.__new__
    if (is_dataclass or kind in (argparse.Namespace, SimpleNamespace)) and id(value) not in shared:
        return "object", f"{kind.__module__}:{kind.__qualname__}", _to_literal(vars(value), shared)
    raise TypeError(kind)


def from_literal(literal: Literal) -> Any:
    """Returns the value that `literal_of` was given."""
    match literal:
        case "value", value:
            return value
        case "float", text:
            return float(text)
        case "path", text:
            return Path(text)
        case "enum", name, value:
            return pkgutil.resolve_name(name)(from_literal(value))
        case "dict", parts:
            return {key: from_literal(part) for key, part in parts.items()}
        case "fields", of_dict, values:
            return Fields(of_dict, from_literal(values))
        case "array", dtype, shape, values:
            array = np.array(from_literal(values), dtype)
            return array[0] if shape is None else array.reshape(shape)
        case "object", name, values:
            kind = pkgutil.resolve_name(name)
            found = kind.__new__(kind)
            vars(found).update(from_literal(values))
            return found
    return _COLLECTIONS[literal[0]](map(from_literal, literal[1]))
