"""Copies a batch's images to the GPU while the update before it runs."""

import weakref

import numpy as np

from distrl.core import nests
from distrl.core.lazy import tf
from distrl.core.nests import Nest
from distrl.core.types import Array

_LEAST_BYTES = 1 << 18

_staged: dict[tuple[int, int], Array] = {}


def stage(nest: Nest, device: str) -> Nest:
    """Returns the same values. Large arrays of bytes become read-only, so that their copies stay true."""

    def staged(leaf: np.ndarray) -> np.ndarray:
        if leaf.dtype != np.uint8 or leaf.nbytes < _LEAST_BYTES:
            return leaf
        array = np.array(leaf, order="C")
        array.flags.writeable = False
        with tf.device(device):
            _staged[_place(array)] = tf.identity(array)
        weakref.finalize(array, _staged.pop, _place(array))
        return array

    return nests.map_leaves(staged, nest)


def as_tensor(leaf: Array) -> Array:
    """The copy of a staged array, in whatever shape that has been given since, or else a new one."""
    is_like_one = _staged and isinstance(leaf, np.ndarray) and leaf.dtype == np.uint8 and leaf.flags.c_contiguous
    if not is_like_one or (tensor := _staged.get(_place(leaf))) is None:
        return tf.constant(leaf)
    with tf.device(tensor.device):
        return tf.reshape(tensor, leaf.shape)


def _place(array: np.ndarray) -> tuple[int, int]:
    return array.ctypes.data, array.nbytes
