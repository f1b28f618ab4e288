"""When to train under XLA, and how to get vector code from it on a CPU. `cli/environment.py` sets its flags."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from distrl.core.lazy import tf
from distrl.core.types import Array
from distrl.learning.devices import visible_devices
from distrl.networks.ops import TensorFlowOps

if TYPE_CHECKING:
    from distrl.learning.neural import NeuralPolicy

# Measured on CPUs: XLA has the least cost per operation, but runs on one thread, so wide networks are slower under it.
_XLA_LIMIT = 5_000_000  # Weights times rows in a minibatch.


def suits_xla(policy: "NeuralPolicy", weights: int, rows: int) -> bool:
    """`rows` counts those that pass through the network side by side."""
    devices = visible_devices()
    is_small = weights * rows / devices.count <= _XLA_LIMIT and not policy.is_heavy
    return (devices.has_gpu or is_small) if devices.xla is None else devices.xla


class CpuXlaOps(TensorFlowOps):
    """XLA's own code for a small product is about twice as fast as its library's.

    It writes that code only if neither factor is transposed, and only for whole groups of four columns.
    """

    def dense(self, x: Array, kernel: Array, bias: Array) -> Array:
        from tensorflow.compiler.tf2xla.python.xla import optimization_barrier

        def apart(matrix: Array) -> Array:
            return optimization_barrier(matrix)[0]  # Or XLA would fold a transposition back into the product.

        def over_rows(left: Array, right: Array) -> Array:
            """`left.T @ right`. Transposing is slow, so the narrower factor is the one that is turned."""
            if right.shape[1] < left.shape[1]:
                return tf.transpose(apart(over_rows(right, left)))
            return apart(tf.transpose(left)) @ right

        @tf.custom_gradient
        def product(left: Array, right: Array) -> tuple[Array, Any]:
            return left @ right, lambda upstream: (upstream @ apart(tf.transpose(right)), over_rows(left, upstream))

        outputs = kernel.shape[1]
        return product(x, tf.pad(kernel, [[0, 0], [0, -outputs % 4]]))[..., :outputs] + bias


def dislodge(variables: Iterable[Any], never: Array) -> None:
    """Leaves the values as they are, but moves them to other memory. `never` is False, which XLA must not know.

    In a loop, XLA updates a variable in place, and LLVM then finds an overlap and falls back to scalar code.
    """
    for variable in variables:
        if variable.shape.rank:
            variable.assign(tf.where(never, tf.reverse(variable, [0]), variable), read_value=False)
