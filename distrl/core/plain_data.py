"""Writes plain Python and NumPy values as JSON, and reads them back with the same types."""

import json
import math
import pickle
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np

_TYPE = "__type__"
_COLLECTIONS: dict[str, Any] = {kind.__name__: kind for kind in (tuple, set, frozenset, bytes, dict)}


def encode(value: Any) -> Any:
    """Returns the value in JSON's own types. Any other type is tagged with its name, or raises `TypeError`."""
    kind = type(value)
    if kind is float and not math.isfinite(value):
        return {_TYPE: "float", "items": repr(value)}
    if value is None or kind in (bool, int, float, str):
        return value
    if kind is list:
        return [encode(item) for item in value]
    if isinstance(value, dict):
        if all(type(key) is str and key != _TYPE for key in value):
            return {key: encode(item) for key, item in value.items()}
        return {_TYPE: "dict", "items": [[encode(key), encode(item)] for key, item in value.items()]}
    if kind in (tuple, bytes):
        return {_TYPE: kind.__name__, "items": encode(list(value))}
    if kind in (set, frozenset):  # Sorted, since their order differs between processes.
        return {_TYPE: kind.__name__, "items": sorted(encode(list(value)), key=json.dumps)}
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufU":
        name = "array" if isinstance(value, np.ndarray) else "scalar"
        return {_TYPE: name, "items": encode(value.tolist()), "dtype": value.dtype.str, "shape": list(value.shape)}
    raise TypeError(f"a value of the type {kind.__name__}")


def decode(data: Any) -> Any:
    """Returns the value that `encode` was given."""
    if isinstance(data, list):
        return [decode(item) for item in data]
    if not isinstance(data, dict):
        return data
    if _TYPE not in data:
        return {key: decode(item) for key, item in data.items()}
    name, items = data[_TYPE], decode(data["items"])
    if name in ("array", "scalar"):
        array = np.array(items, data["dtype"]).reshape(data["shape"])
        return array if name == "array" else array[()]
    return float(items) if name == "float" else _COLLECTIONS[name](items)


def untagged(data: Any) -> Any:
    """Returns the result of `encode` as a person would write it in JSON, where a tuple or an array is a list."""
    if isinstance(data, list):
        return [untagged(item) for item in data]
    if not isinstance(data, dict):
        return data
    if _TYPE not in data:
        return {key: untagged(item) for key, item in data.items()}
    items = untagged(data["items"])
    return {str(key): item for key, item in items} if data[_TYPE] == "dict" else items


def can_pickle(value: Any, dump: Callable[..., None] = pickle.dump) -> bool:
    """Returns whether `dump` takes a value. It keeps none of the bytes."""
    try:
        dump(value, SimpleNamespace(write=lambda _: None))
    except Exception:  # An object's own __reduce__ can raise anything.
        return False
    return True
