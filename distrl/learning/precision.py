"""Mixed precision: large products in bfloat16, and weights, losses and all else in float32.

bfloat16 has the range of float32, so losses need no scaling. It has three digits, too few for a value or a
log-probability, so narrow layers, as most outputs are, stay in float32. They would gain nothing anyway.
"""

import logging

from distrl.core.lazy import tf
from distrl.core.types import Array
from distrl.learning.devices import visible_devices
from distrl.learning.xla import CpuXlaOps
from distrl.networks.ops import TensorFlowOps

_WIDE = 128  # Inputs and outputs of a dense layer, from which on its product repays the conversions.

log = logging.getLogger(__name__)


def training_ops(xla_on_cpu: bool) -> TensorFlowOps:
    devices = visible_devices()
    if devices.mixed and xla_on_cpu:
        log.warning(
            "training in float32: this network runs under XLA, which gains nothing from bfloat16 on a CPU. "
            "Runtime.xla = False allows mixed precision, but makes small networks slower."
        )
    elif devices.mixed:
        log.info(
            f"training in mixed precision: bfloat16 for any convolution, and any dense layer with {_WIDE} or more "
            "inputs and outputs."
        )
    kind = CpuXlaOps if xla_on_cpu else MixedOps if devices.mixed else TensorFlowOps
    return kind(portable=devices.has_gpu)


class MixedOps(TensorFlowOps):
    """Each result has the type of its input. So a series of convolutions converts once, with `narrow`."""

    def narrow(self, x: Array) -> Array:
        return tf.cast(x, tf.bfloat16)

    def dense(self, x: Array, kernel: Array, bias: Array) -> Array:
        if min(kernel.shape) < _WIDE:
            return super().dense(x, kernel, bias)
        return tf.nn.bias_add(tf.cast(tf.matmul(self.narrow(x), self.narrow(kernel)), x.dtype), bias)

    def dense_backward(self, gradient: Array, kernel: Array) -> Array:
        if min(kernel.shape) < _WIDE:
            return super().dense_backward(gradient, kernel)
        return tf.cast(super().dense_backward(self.narrow(gradient), self.narrow(kernel)), gradient.dtype)

    def conv2d(self, x: Array, kernel: Array, bias: Array, stride: int | tuple[int, int]) -> Array:
        return tf.cast(super().conv2d(self.narrow(x), self.narrow(kernel), self.narrow(bias), stride), x.dtype)
