"""The few array operations that networks need, on NumPy and on TensorFlow.

A network is written once against `Ops`. Learners and exports run it on TensorFlow. Collectors and eval run it on
NumPy, where a small call costs a tenth of what a call into TensorFlow does. Reductions act on the last axis.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from distrl.core.lazy import tf
from distrl.core.types import Array

_FEW = 256  # Up to this many numbers, the count of NumPy calls matters more than the work in them.
_CACHED = 2**17  # Floats that fit a core's own cache.
_LARGE, _STRIP_PRODUCTS, _STRIP_ROWS = 2**19, 2**18, 16


def _in_strips(x: np.ndarray, kernel: np.ndarray) -> np.ndarray:
    """`x @ kernel`. OpenBLAS copies the kernel of a large product, which few rows of `x` do not repay.

    It skips that for a small product. With 8 rows and the Nature CNN's dense layer, strips take a third as long.
    """
    rows = _STRIP_PRODUCTS // max(1, len(x) * kernel.shape[1])
    if len(x) == 1 or rows < _STRIP_ROWS:
        return x.dot(kernel)
    product = x[..., :rows].dot(kernel[:rows])
    for start in range(rows, len(kernel), rows):
        product += x[..., start : start + rows].dot(kernel[start : start + rows])
    return product


class NumpyOps:
    def __init__(self, seed: Any = None) -> None:
        self.tanh, self.exp, self.log, self.where = np.tanh, np.exp, np.log, np.where
        self.minimum, self.maximum = np.minimum, np.maximum
        self.matmul, self.transpose, self.pad = np.matmul, np.transpose, np.pad
        self._rng = np.random.default_rng(seed)

    def normal_like(self, x: Array) -> Array:
        return self._rng.standard_normal(x.shape, np.float32)

    def uniform_like(self, x: Array) -> Array:
        return self._rng.random(x.shape, np.float32)

    def gumbel_like(self, x: Array) -> Array:
        return self._rng.gumbel(size=x.shape)

    def dense(self, x: Array, kernel: Array, bias: Array) -> Array:
        product = x.dot(kernel) if kernel.size < _LARGE else _in_strips(x, kernel)
        product += bias
        return product

    def conv2d(self, x: Array, kernel: Array, bias: Array, stride: int) -> Array:
        """`x [B, H, W, C]` and `kernel [K, K, C, F]`, without padding. A few images at a time stay in the cache."""
        size, _, channels, filters = kernel.shape
        if not x.flags.c_contiguous:  # As a stack of frames is, whose patches then take three times as long to gather.
            x = np.stack([x[..., channel] for channel in range(channels)], -1)
        patches = sliding_window_view(x, (1, size, size, channels))[:, ::stride, ::stride, 0, 0]
        matrix = kernel.reshape(-1, filters)
        result = np.empty((*patches.shape[:3], filters), np.float32)
        group = max(1, _CACHED // math.prod(patches.shape[1:]))
        for start in range(0, len(x), group):
            rows = slice(start, start + group)
            np.dot(patches[rows].reshape(-1, len(matrix)), matrix, out=result[rows].reshape(-1, filters))
        result += bias
        return result

    def block_dense(self, x: Array, kernel: Array, bias: Array) -> Array:
        """`x [B, G * I]`, `kernel [G, I, O]` -> `[B, G * O]`: a dense layer whose matrix is block-diagonal."""
        blocks = x.reshape(len(x), *kernel.shape[:2]).swapaxes(0, 1)
        return (blocks @ kernel).swapaxes(0, 1).reshape(len(x), -1) + bias

    def max_pool(self, x: Array) -> Array:
        """`[B, H, W, C]` -> `[B, H / 2, W / 2, C]`, for even sides."""
        rows = np.maximum(x[:, ::2], x[:, 1::2])
        return np.maximum(rows[:, :, ::2], rows[:, :, 1::2])

    def rms_norm(self, x: Array, epsilon: float) -> Array:
        return x / np.sqrt(np.add.reduce(x * x, -1, keepdims=True) / np.float32(x.shape[-1]) + np.float32(epsilon))

    def relu(self, x: Array) -> Array:
        return np.maximum(x, 0)

    def silu(self, x: Array) -> Array:
        return x * self.sigmoid(x)

    def softplus(self, x: Array) -> Array:
        return np.logaddexp(x, 0)

    def sigmoid(self, x: Array) -> Array:
        return 0.5 * np.tanh(0.5 * x) + 0.5

    def split(self, x: Array, parts: int) -> list[Array]:
        size = x.shape[-1] // parts
        return [x[..., start : start + size] for start in range(0, size * parts, size)]

    def log_softmax(self, x: Array) -> Array:
        if x.size <= _FEW:
            return x - np.logaddexp.reduce(x, -1, keepdims=True)
        # NumPy reduces a short last axis one row at a time, and a first axis all at once.
        shifted = np.ascontiguousarray(x.T)
        shifted = shifted - shifted.max(0)
        return (shifted - np.log(np.exp(shifted).sum(0))).T

    def softmax(self, x: Array) -> Array:
        return np.exp(self.log_softmax(x))

    def sum(self, x: Array) -> Array:
        return x[..., 0] if x.shape[-1] == 1 else np.add.reduce(x, -1)

    def pick(self, x: Array, index: Array) -> Array:
        """`x [..., N]` at `index [...]`."""
        return x.take(np.arange(0, x.size, x.shape[-1]).reshape(index.shape) + index)

    def argmax(self, x: Array) -> Array:
        return x.argmax(-1).astype(np.int32)

    def one_hot(self, x: Array, depth: int) -> Array:
        return (x[..., None] == np.arange(depth)).astype(np.float32)

    def narrow(self, x: Array) -> Array:
        """As the floats that convolutions compute in."""
        return x.astype(np.float32, copy=False)

    def cast(self, x: Array, dtype: Any) -> Array:
        return x.astype(dtype, copy=False)

    def reshape(self, x: Array, shape: Sequence[int]) -> Array:
        return x.reshape(shape)

    def concat(self, parts: Sequence[Array]) -> Array:
        return parts[0] if len(parts) == 1 else np.concatenate(parts, -1)


class TensorFlowOps:
    """Draws its random numbers from TensorFlow's global generator.

    Unless it is `portable`, as an export must be, networks may use operations that only suit TensorFlow on a CPU.
    """

    def __init__(self, portable: bool = True) -> None:
        self.portable = portable
        self.tanh, self.exp, self.log, self.where, self.pad = tf.tanh, tf.exp, tf.math.log, tf.where, tf.pad
        self.minimum, self.maximum, self.relu, self.softplus = tf.minimum, tf.maximum, tf.nn.relu, tf.nn.softplus
        self.log_softmax, self.cast, self.reshape = tf.nn.log_softmax, tf.cast, tf.reshape
        self.sigmoid, self.softmax, self.matmul, self.transpose = tf.sigmoid, tf.nn.softmax, tf.matmul, tf.transpose

    def split(self, x: Array, parts: int) -> list[Array]:
        return list(tf.split(x, parts, -1))

    def normal_like(self, x: Array) -> Array:
        return tf.random.normal(tf.shape(x))

    def uniform_like(self, x: Array) -> Array:
        return tf.random.uniform(tf.shape(x))

    def gumbel_like(self, x: Array) -> Array:
        return -tf.math.log(-tf.math.log(self.uniform_like(x) + 1e-20))

    def dense(self, x: Array, kernel: Array, bias: Array) -> Array:
        return tf.nn.bias_add(tf.matmul(x, kernel), bias)

    def dense_backward(self, gradient: Array, kernel: Array) -> Array:
        return tf.matmul(gradient, kernel, transpose_b=True)

    def narrow(self, x: Array) -> Array:
        return tf.cast(x, tf.float32)

    def conv2d(self, x: Array, kernel: Array, bias: Array, stride: int | tuple[int, int]) -> Array:
        return tf.nn.bias_add(tf.nn.conv2d(x, kernel, stride, "VALID"), bias)

    def block_dense(self, x: Array, kernel: Array, bias: Array) -> Array:
        count, inputs, outputs = kernel.shape
        blocks = tf.transpose(tf.reshape(x, (-1, count, inputs)), (1, 0, 2))
        return tf.reshape(tf.transpose(self._blocks_product(blocks, kernel), (1, 0, 2)), (-1, count * outputs)) + bias

    def _blocks_product(self, blocks: Array, kernel: Array) -> Array:
        return blocks @ kernel

    def max_pool(self, x: Array) -> Array:
        return tf.nn.max_pool2d(x, 2, 2, "VALID")

    def rms_norm(self, x: Array, epsilon: float) -> Array:
        return x * tf.math.rsqrt(tf.reduce_mean(tf.square(x), -1, keepdims=True) + epsilon)

    def silu(self, x: Array) -> Array:
        return x * tf.sigmoid(x)

    def sum(self, x: Array) -> Array:
        return tf.reduce_sum(x, -1)

    def pick(self, x: Array, index: Array) -> Array:
        return self.sum(x * self.one_hot(index, x.shape[-1]))

    def argmax(self, x: Array) -> Array:
        return tf.argmax(x, -1, tf.int32)

    def one_hot(self, x: Array, depth: int) -> Array:
        return tf.one_hot(x, depth)

    def concat(self, parts: Sequence[Array]) -> Array:
        return parts[0] if len(parts) == 1 else tf.concat(parts, -1)


Ops = NumpyOps | TensorFlowOps  # What a network computes with: NumPy, or the backend.
