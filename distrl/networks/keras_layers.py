"""Runs Keras layers, which own their variables, as functions of given weights. Keras 2 has no call for that."""

import contextlib
import itertools
import random
import types
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

from distrl.core.lazy import tf
from distrl.core.types import Array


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
def bound(pairs: Sequence[tuple[Any, Array]]) -> Iterator[dict[Any, Array]]:
    """Makes each variable read as the value paired with it, wherever a layer keeps it.

    Assignments change no variable, but later reads see them. They go to the dict that this yields, by `variable.ref()`.
    """
    assigned: dict[Any, Array] = {}
    with contextlib.ExitStack() as stack:
        # A layer's own tf.function would keep the values of its first trace.
        stack.callback(tf.config.run_functions_eagerly, tf.config.functions_run_eagerly())
        tf.config.run_functions_eagerly(True)
        for variable, value in pairs:
            stack.callback(setattr, variable, "__class__", type(variable))
            variable.__class__ = _stand_in(variable, tf.cast(value, variable.dtype), assigned)
        yield assigned


def _stand_in(variable: Any, tensor: Array, assigned: dict[Any, Array]) -> type:
    def read(*_: Any, **__: Any) -> Array:
        if variable.ref() not in assigned:
            return tensor
        # The assigned value, with the gradient that a variable would get.
        return tf.stop_gradient(assigned[variable.ref()]) + (tensor - tf.stop_gradient(tensor))

    def assign(self: Any, value: Array, *_: Any, **__: Any) -> Array:
        assigned[variable.ref()] = tf.cast(value, variable.dtype)
        return value

    members = {
        "handle": tensor,  # Embeddings ask for it, only to run on the same device.
        "value": read,
        "read_value": read,
        "_read_variable_op": read,
        "sparse_read": lambda self, indices, name=None: tf.gather(read(), indices),
        "gather_nd": lambda self, indices, name=None: tf.gather_nd(read(), indices),
        "assign": assign,
        "assign_add": lambda self, delta, *_, **__: assign(self, assigned.get(variable.ref(), tensor) + delta),
        "assign_sub": lambda self, delta, *_, **__: assign(self, assigned.get(variable.ref(), tensor) - delta),
    }
    return types.new_class("Bound", (type(variable),), exec_body=lambda namespace: namespace.update(members))


@contextlib.contextmanager
def drawing_from(layer: Any, seed: Array) -> Iterator[None]:
    """Makes the random numbers of Keras' own layers, such as Dropout, a function of `seed [2]`."""
    draws = itertools.count()
    with contextlib.ExitStack() as stack:
        for part in layer._flatten_layers():
            if hasattr(part, "_random_generator"):
                stateless: dict[str, Any] = {"_rng_type": "stateless", "_built": True}
                stateless["make_seed_for_stateless_op"] = lambda: seed + next(draws)
                stack.enter_context(mock.patch.multiple(part._random_generator, **stateless))
        yield
