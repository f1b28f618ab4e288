"""Runs Keras layers, which own their variables, as functions of given weights."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from distrl.core.lazy import tf
from distrl.core.types import Array


@contextlib.contextmanager
def bound(layer: Any, tensors: Mapping[Any, Array]) -> Iterator[None]:
    """Makes `layer` and its sublayers read `tensors[variable.ref()]` wherever they would read that variable."""
    swapped = [
        (vars(part), name, value)
        for part in layer._flatten_layers()
        for name, value in vars(part).items()
        if isinstance(value, tf.Variable) and value.ref() in tensors
    ]
    try:
        for attributes, name, variable in swapped:
            attributes[name] = tensors[variable.ref()]
        yield
    finally:
        for attributes, name, variable in swapped:
            attributes[name] = variable
