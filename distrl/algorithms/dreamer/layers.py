"""Dreamer's layers. Each hidden one is a linear map, an RMS norm with a learned scale, and the activation."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from distrl.networks import Array, Ops, Weights

HIDDEN = "critic/"  # Starts the names of all that acting does not need, which keeps it from the collectors.

_NORM_EPSILON = 1e-4
_TRUNCATED_STD = 0.8796  # Of a standard normal distribution that is cut at two deviations.


class Network:
    """Its weights are those of its `parts`."""

    parts: Sequence[Any]

    def initial_weights(self, rng: np.random.Generator) -> Weights:
        return {name: array for part in self.parts for name, array in part.initial_weights(rng).items()}


class Linear:
    """The kernel's variance starts at `scale ** 2 / fan_in`. A layer that is a sum of several states its `fan_in`."""

    def __init__(self, name: str, *shape: int, scale: float = 1.0, fan_in: int | None = None) -> None:
        self._kernel, self._bias, self._shape = f"{name}/kernel", f"{name}/bias", shape
        self._std = scale / math.sqrt(fan_in or math.prod(shape[:-1]))
        self.size = shape[-1]

    def initial_weights(self, rng: np.random.Generator) -> Weights:
        kernel = rng.standard_normal(self._shape, np.float32)
        while (outside := np.abs(kernel) > 2).any():
            kernel[outside] = rng.standard_normal(outside.sum(), np.float32)
        kernel *= self._std / _TRUNCATED_STD
        return {self._kernel: kernel, self._bias: np.zeros(self.size, np.float32)}

    def __call__(self, ops: Ops, weights: Weights, x: Array) -> Array:
        return ops.dense(x, weights[self._kernel], weights[self._bias])


class BlockLinear(Linear):
    """Each of `blocks` parts of the input leads to its own part of the output."""

    def __init__(self, name: str, blocks: int, inputs: int, outputs: int, fan_in: int | None = None) -> None:
        super().__init__(name, blocks, inputs // blocks, outputs // blocks, fan_in=fan_in or inputs // blocks)
        self.size = outputs

    def __call__(self, ops: Ops, weights: Weights, x: Array) -> Array:
        return ops.block_dense(x, weights[self._kernel], weights[self._bias])


class Convolution(Linear):
    """Of shape `side, side, channels, filters`. It keeps the image's size."""

    def __call__(self, ops: Ops, weights: Weights, x: Array) -> Array:
        margin = (self._shape[0] // 2,) * 2
        return ops.conv2d(ops.pad(x, ((0, 0), margin, margin, (0, 0))), weights[self._kernel], weights[self._bias], 1)


class Norm:
    """The rest of a hidden layer."""

    def __init__(self, name: str, size: int, activation: str) -> None:
        self._scale, self._size, self._activation = f"{name}/scale", size, activation

    def initial_weights(self, rng: np.random.Generator) -> Weights:
        return {self._scale: np.ones(self._size, np.float32)}

    def __call__(self, ops: Ops, weights: Weights, x: Array) -> Array:
        return getattr(ops, self._activation)(ops.rms_norm(x, _NORM_EPSILON) * weights[self._scale])


class Stack(Network):
    """Hidden layers, and a linear one if there are `outputs`."""

    def __init__(
        self, name: str, inputs: int, hidden: Sequence[int], activation: str, outputs: int = 0, scale: float = 1.0
    ) -> None:
        sizes, parts = (inputs, *hidden), list[Any]()
        for index, pair in enumerate(itertools.pairwise(sizes)):
            parts += [Linear(f"{name}/{index}", *pair), Norm(f"{name}/{index}", pair[1], activation)]
        if outputs:
            parts.append(Linear(f"{name}/output", sizes[-1], outputs, scale=scale))
        self.parts, self.size = parts, outputs or sizes[-1]

    def __call__(self, ops: Ops, weights: Weights, x: Array) -> Array:
        for part in self.parts:
            x = part(ops, weights, x)
        return x
