"""Runs Keras layers, which own their variables, as functions of given weights."""

import contextlib
import random
from collections.abc import Iterator, Mapping
from typing import Any

from distrl.core.lazy import tf
from distrl.core.types import Array


def restore_classes(layer: Any) -> None:
    """Making a layer in a `tf.Graph` moves its class onto Keras' TF1 bases, which breaks every other instance of it.

    Keras moves the class back when the next instance is made outside a graph.
    """
    kinds: set[Any] = {type(part) for part in layer._flatten_layers()}
    for kind in kinds:
        kind.__new__(kind)


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seeds the initializers of layers made inside, which draw their seeds from Python's global stream.

    Keras' `set_random_seed` would also give every collector the same streams for its actions and its envs.
    """
    before = random.getstate()
    random.seed(seed)
    try:
        yield
    finally:
        random.setstate(before)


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
