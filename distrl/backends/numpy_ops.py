"""`Ops` on NumPy, which collectors and eval act with."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from distrl.core.types import Array

_FEW_NUMBERS = 256  # Up to this many, the count of NumPy calls matters more than the work in them.
_CACHED_FLOATS = 2**17  # As many as fit a core's own cache.
_LARGE_KERNEL = 2**19  # From this many weights on, a dense layer is multiplied in strips.
_STRIP_PRODUCTS = 2**18  # The multiplications in one strip.
_LEAST_STRIP_ROWS = 16


def _product_in_strips(x: np.ndarray, kernel: np.ndarray) -> np.ndarray:
    """Returns `x @ kernel`, as a sum over strips of the kernel's rows.

    OpenBLAS copies the kernel of a large product, which a few rows of `x` do not repay, and skips that for a small one.
    With 8 rows and the Nature CNN's dense layer, strips take a third as long.
    """
    rows = _STRIP_PRODUCTS // max(1, len(x) * kernel.shape[1])
    if len(x) == 1 or rows < _LEAST_STRIP_ROWS:
        return x.dot(kernel)
    product = x[..., :rows].dot(kernel[:rows])
    for start in range(rows, len(kernel), rows):
        product += x[..., start : start + rows].dot(kernel[start : start + rows])
    return product


class NumpyOps:
    """`Ops` on NumPy arrays. Its noise comes from a generator of its own, with `seed`."""

    portable = True

    tanh: Any = staticmethod(np.tanh)
    exp: Any = staticmethod(np.exp)
    log: Any = staticmethod(np.log)
    where: Any = staticmethod(np.where)
    minimum: Any = staticmethod(np.minimum)
    maximum: Any = staticmethod(np.maximum)
    matmul: Any = staticmethod(np.matmul)
    transpose: Any = staticmethod(np.transpose)
    pad: Any = staticmethod(np.pad)

    def __init__(self, seed: Any = None) -> None:
        self._rng = np.random.default_rng(seed)

    def constant(self, array: np.ndarray) -> Array:
        return array

    def has_type(self, x: Array, dtype: Any) -> bool:
        return bool(x.dtype == dtype)

    def normal_like(self, x: Array) -> Array:
        return self._rng.standard_normal(x.shape, np.float32)

    def uniform_like(self, x: Array) -> Array:
        return self._rng.random(x.shape, np.float32)

    def gumbel_like(self, x: Array) -> Array:
        return self._rng.gumbel(size=x.shape)

    def dense(self, x: Array, kernel: Array, bias: Array) -> Array:
        product = x.dot(kernel) if kernel.size < _LARGE_KERNEL else _product_in_strips(x, kernel)
        product += bias
        return product

    def conv2d(self, x: Array, kernel: Array, bias: Array, stride: int) -> Array:
        size, _, channels, filters = kernel.shape
        if not x.flags.c_contiguous:  # As a stack of frames is, whose patches then take three times as long to gather.
            x = np.stack([x[..., channel] for channel in range(channels)], -1)
        patches = sliding_window_view(x, (1, size, size, channels))[:, ::stride, ::stride, 0, 0]
        matrix = kernel.reshape(-1, filters)
        result = np.empty((*patches.shape[:3], filters), np.float32)
        group = max(1, _CACHED_FLOATS // math.prod(patches.shape[1:]))  # A few images at a time stay in the cache.
        for start in range(0, len(x), group):
            rows = slice(start, start + group)
            np.dot(patches[rows].reshape(-1, len(matrix)), matrix, out=result[rows].reshape(-1, filters))
        result += bias
        return result

    def block_dense(self, x: Array, kernel: Array, bias: Array) -> Array:
        blocks = x.reshape(len(x), *kernel.shape[:2]).swapaxes(0, 1)
        return (blocks @ kernel).swapaxes(0, 1).reshape(len(x), -1) + bias

    def max_pool(self, x: Array) -> Array:
        rows = np.maximum(x[:, ::2], x[:, 1::2])
        return np.maximum(rows[:, :, ::2], rows[:, :, 1::2])

    def rms_norm(self, x: Array, epsilon: float) -> Array:
        mean_square = np.add.reduce(x * x, -1, keepdims=True) / np.float32(x.shape[-1])
        return x / np.sqrt(mean_square + np.float32(epsilon))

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
        if x.size <= _FEW_NUMBERS:
            return x - np.logaddexp.reduce(x, -1, keepdims=True)
        # NumPy reduces a short last axis one row at a time, and a first axis all at once.
        shifted = np.ascontiguousarray(x.T)
        shifted = shifted - shifted.max(0)
        return (shifted - np.log(np.exp(shifted).sum(0))).T

    def softmax(self, x: Array) -> Array:
        powers = np.exp(x - x.max(-1, keepdims=True))
        return powers / powers.sum(-1, keepdims=True)

    def sum(self, x: Array) -> Array:
        return x[..., 0] if x.shape[-1] == 1 else np.add.reduce(x, -1)

    def pick(self, x: Array, index: Array) -> Array:
        return x.take(np.arange(0, x.size, x.shape[-1]).reshape(index.shape) + index)

    def argmax(self, x: Array) -> Array:
        return x.argmax(-1).astype(np.int32)

    def one_hot(self, x: Array, depth: int) -> Array:
        return (x[..., None] == np.arange(depth)).astype(np.float32)

    def narrow(self, x: Array) -> Array:
        return x.astype(np.float32, copy=False)

    def cast(self, x: Array, dtype: Any) -> Array:
        return x.astype(dtype, copy=False)

    def reshape(self, x: Array, shape: Sequence[int]) -> Array:
        return x.reshape(shape)

    def concat(self, parts: Sequence[Array]) -> Array:
        return parts[0] if len(parts) == 1 else np.concatenate(parts, -1)
