"""Turns torch tensors into NumPy arrays and back. It never imports torch: where that is not loaded, none exist."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np


def loaded_torch() -> Any:
    """Returns torch if this process has imported it, or else None."""
    return sys.modules.get("torch")


def is_tensor(value: Any) -> bool:
    return isinstance(value, getattr(loaded_torch(), "Tensor", ()))


def device_of(value: Any) -> Any:
    """Returns the device of the first tensor in a value or its dicts, tuples and lists, or None if it has none."""
    if is_tensor(value):
        return value.device
    if not (loaded_torch() and isinstance(value, Mapping | tuple | list)):
        return None
    devices = map(device_of, value.values() if isinstance(value, Mapping) else value)
    return next((device for device in devices if device is not None), None)


def to_numpy(value: Any) -> Any:
    """Returns a value with a copy of each tensor as an array. Short floats become float32, and a TensorDict a dict."""
    if is_tensor(value):
        is_short = value.is_floating_point() and value.element_size() < 4
        return value.detach().to("cpu", loaded_torch().float32 if is_short else value.dtype, copy=True).numpy()
    if isinstance(value, Mapping):
        return {key: to_numpy(part) for key, part in value.items()}
    if type(value) in (tuple, list):
        return type(value)(map(to_numpy, value))
    if isinstance(value, np.ndarray) and value.dtype == object:
        return np.frompyfunc(to_numpy, 1, 1)(value)
    return value


def to_tensors(value: Any, device: Any) -> Any:
    """Returns a value with a copy of each array or number as a tensor on `device`, of the same dtype."""
    if isinstance(value, dict):
        return {key: to_tensors(part, device) for key, part in value.items()}
    if isinstance(value, tuple):
        return tuple(to_tensors(part, device) for part in value)
    if isinstance(value, np.ndarray | np.generic | int | float):
        return loaded_torch().from_numpy(np.array(value)).to(device)
    return value
