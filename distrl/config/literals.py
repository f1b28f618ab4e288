"""Writes plain values that gin has no syntax for as literals, and rebuilds them. Nothing is unpickled."""

import argparse
import copy
import dataclasses
import enum
import pkgutil
from collections.abc import Collection
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from distrl.config.gin_files import is_literal
from distrl.core.scripts import is_importable

Literal = tuple[Any, ...]  # The name of a form, and then its arguments.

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
