"""Calls TensorFlow functions with NumPy arrays."""

import functools
from collections.abc import Callable
from typing import Any

from distrl.core import nests
from distrl.core.lazy import tf
from distrl.core.nests import Nest
from distrl.networks.staging import as_tensor
from distrl.system.process import native_output_hidden


@functools.cache
def start_xla_quietly() -> None:
    """XLA announces its first compilation, whatever the log level."""
    with native_output_hidden():
        tf.function(tf.negative, autograph=False, jit_compile=True)(tf.zeros(()))


class Compiled:
    """A function of nests of NumPy arrays, traced on its first call. Later calls must bring the same shapes.

    With `any_batch`, their first axis may change.
    """

    def __init__(self, function: Callable[..., Any], xla: bool = False, any_batch: bool = False) -> None:
        self._function, self._xla, self._any_batch = function, xla, any_batch
        self._traced: Any = None

    def __call__(self, *arguments: Nest) -> Any:
        flat = [as_tensor(leaf) for leaf in nests.leaves(arguments)]
        if self._traced is None:
            if self._xla:
                start_xla_quietly()
            structure = nests.map_leaves(lambda _: None, arguments)
            function = tf.function(
                lambda *leaves: self._function(*nests.unflatten(structure, list(leaves))),
                autograph=False,
                jit_compile=self._xla,
            )
            inputs = [tf.TensorSpec((None, *x.shape[1:]), x.dtype) for x in flat] if self._any_batch else flat
            self._traced = function.get_concrete_function(*inputs)
        return nests.map_leaves(lambda tensor: tensor.numpy(), self._traced(*flat))
