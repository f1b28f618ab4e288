"""How a config refers to a value that was given from Python and has no gin name. Nothing is ever unpickled for it."""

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

from distrl.config.gin.statements import Binding, Statement, is_literal
from distrl.core import scripts
from distrl.core.errors import ConfigError
from distrl.core.scripts import is_importable

Literal = tuple[Any, ...]  # The name of a form, and then its arguments.
MAIN_OF = "__main__ of "  # Followed by the name of a script.
_held: dict[str, Any] = {}  # What this process has trained with, so that it can open its own runs.


class MissingObject(ConfigError):
    """A config refers to something that only the process that wrote it had."""

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.message = message


@contextlib.contextmanager
def advising(way_out: str) -> Iterator[None]:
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
    """The object at `module:name`, with `keywords` bound to it, and called if `call`.

    `digest` stands for the values that it held, so that a resume can tell if they have changed.
    `setting` is where it was given, for messages. A plain value, such as a small array, is rebuilt from `literal`.
    """
    found = _held[key] if key in _held else _rebuilt(literal, path, setting)
    if call:
        return found(**keywords or {})
    return functools.partial(found, **keywords) if keywords else found


def locate(value: Any) -> dict[str, str]:
    """The arguments by which `python_object` finds `value`. There is a `key` unless another process can import it."""
    is_named = hasattr(value, "__qualname__")
    module = getattr(value if is_named else type(value), "__module__", "")
    name = value.__qualname__ if is_named else f"<{type(value).__qualname__}>"
    if module != "__main__" and scripts.member(sys.modules.get(module), name) is value:
        return {"path": f"{module}:{name}"}
    key, script = secrets.token_hex(4), scripts.main_name()
    _held[key] = value
    if module == "__main__" and script:
        module = MAIN_OF + script
    return {"path": f"{module}:{name}", "key": key}


def held_objects(statements: Sequence[Statement]) -> dict[str, Any]:
    """Returns the objects that a config refers to and that only this process has, for `hold` in another."""
    keys = [one.value for one in statements if isinstance(one, Binding) and one.key.endswith("python_object.key")]
    return {key: _held[key] for key in keys if key in _held}


def hold(objects: dict[str, Any]) -> None:
    _held.update(objects)


def can_be_imported(path: str) -> bool:
    module = path.partition(":")[0]
    is_script = module.startswith(MAIN_OF)
    return "<" not in path and (scripts.has_guard(module.removeprefix(MAIN_OF)) if is_script else module != "__main__")


def _rebuilt(literal: Literal | None, path: str, setting: str | None) -> Any:
    if literal:
        with contextlib.suppress(ImportError, AttributeError, ValueError):  # Its class is missing, or has changed.
            return rebuilt(literal)
    module, _, name = path.partition(":")
    problem = "which only the program that trained had"
    if module.startswith(MAIN_OF):
        script = module.removeprefix(MAIN_OF)
        module = script if script in sys.modules or scripts.has_guard(script) else "__main__"
    if "<" not in name:
        try:
            found = scripts.member(scripts.import_module(module), name)
        except ImportError as error:
            problem = f"which cannot be imported ({error}). Run this from its folder, or put that on PYTHONPATH"
        else:
            if found is not None:
                return found
    raise MissingObject(f"The run was trained with {path}, {problem}." + f" It is in {setting}." * bool(setting))


_COLLECTIONS = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
_LARGEST_ARRAY = 5000


@dataclasses.dataclass
class Fields:
    """Some fields of a dict or an object. The others keep the values that they have."""

    of_dict: bool
    values: dict[str, Any]

    def set_in(self, old: Any) -> Any:
        """Returns a copy of `old` with these fields, or a new holder if `old` is none."""
        values = {
            name: value.set_in((old if type(old) is dict else getattr(old, "__dict__", {})).get(name))
            if isinstance(value, Fields)
            else value
            for name, value in self.values.items()
        }
        if self.of_dict:
            return (old if type(old) is dict else {}) | values
        new = copy.copy(old) if hasattr(old, "__dict__") and not callable(old) else SimpleNamespace()
        vars(new).update(values)
        return new


def literal_of(value: Any, shared: Collection[int] = ()) -> Literal | None:
    """Returns None unless `value` is plain throughout. `shared` has the ids of objects that must not be copied."""
    try:
        return _written(value, shared)
    except (TypeError, RecursionError):
        return None


def _written(value: Any, shared: Collection[int]) -> Literal:
    kind = type(value)
    if is_literal(value):
        return "value", value
    if kind is float:
        return "float", repr(value)
    if kind is type(Path()):
        return "path", str(value)
    if isinstance(value, enum.Enum) and is_importable(kind):
        return "enum", f"{kind.__module__}:{kind.__qualname__}", _written(value.value, ())
    if kind in _COLLECTIONS.values():
        parts = [_written(part, shared) for part in value]
        return kind.__name__, parts if kind in (list, tuple) else sorted(parts, key=repr)
    if kind is dict and is_literal(list(value)):
        return "dict", {key: _written(part, shared) for key, part in value.items()}
    if kind is Fields:
        return "fields", value.of_dict, _written(value.values, shared)
    is_numeric = (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in "biuf"
    if is_numeric and value.size <= _LARGEST_ARRAY:
        shape = value.shape if kind is np.ndarray else None
        return "array", str(value.dtype), shape, _written(value.ravel().tolist(), ())
    is_dataclass = dataclasses.is_dataclass(kind) and is_importable(kind) and kind.__new__ is object.__new__
    if (is_dataclass or kind in (argparse.Namespace, SimpleNamespace)) and id(value) not in shared:
        return "object", f"{kind.__module__}:{kind.__qualname__}", _written(vars(value), shared)
    raise TypeError(kind)


def rebuilt(literal: Literal) -> Any:
    """The reverse of `literal_of`."""
    match literal:
        case "value", value:
            return value
        case "float", text:
            return float(text)
        case "path", text:
            return Path(text)
        case "enum", name, value:
            return pkgutil.resolve_name(name)(rebuilt(value))
        case "dict", parts:
            return {key: rebuilt(part) for key, part in parts.items()}
        case "fields", of_dict, values:
            return Fields(of_dict, rebuilt(values))
        case "array", dtype, shape, values:
            array = np.array(rebuilt(values), dtype)
            return array[0] if shape is None else array.reshape(shape)
        case "object", name, values:
            kind = pkgutil.resolve_name(name)
            found = kind.__new__(kind)
            vars(found).update(rebuilt(values))
            return found
    return _COLLECTIONS[literal[0]](map(rebuilt, literal[1]))


def script_state(
    values: dict[str, Any] | None = None,
    digests: dict[str, str] | None = None,
    objects: dict[str, tuple[int, Literal]] | None = None,
) -> None:
    """What the script had changed in modules, by `module:name`: plain values and objects, and digests of the others.

    Names whose objects have the same number hold one object.
    """


RECORD = "distrl.script_state"  # The name under which a config lists the changes.
