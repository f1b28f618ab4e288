"""Layers. They hold no weights: they name the ones that they need, and look them up on each call."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import numpy as np

from distrl.backends.protocol import Ops
from distrl.core.types import Array, Weights

Activation = Literal["relu", "tanh"]  # The name of a hidden layer's activation.

_WIDE_SIDES = (64, 128)  # A kernel whose shorter and longer sides are at least these repays converting to bfloat16.
NORM_EPSILON = 1e-4
_TRUNCATED_STD = 0.8796  # Of a standard normal distribution that is cut at two deviations.


def weights_of(parts: Iterable[Any], rng: np.random.Generator) -> Weights:
    """Returns the `initial_weights(rng)` of all `parts`, drawn in their order."""
    return {name: array for part in parts for name, array in part.initial_weights(rng).items()}


def initial_kernel(rng: np.random.Generator, inputs: int, outputs: int, gain: float | None) -> np.ndarray:
    """Returns a kernel `[inputs, outputs]`: orthogonal with that `gain`, or with none uniform within 1/sqrt(inputs)."""
    if gain is None:
        return (rng.uniform(-1, 1, (inputs, outputs)) / math.sqrt(inputs)).astype(np.float32)
    q, r = np.linalg.qr(rng.standard_normal((max(inputs, outputs), min(inputs, outputs))))
    q *= np.sign(np.diag(r)) * gain
    return np.ascontiguousarray(q if inputs >= outputs else q.T, np.float32)


class Network:
    """A network whose weights are those of its `parts`."""

    parts: Sequence[Any] = ()

    def initial_weights(self, rng: np.random.Generator) -> Weights:
        """Returns the first value of each weight, by name, drawn from `rng`."""
        return weights_of(self.parts, rng)


class Dense:
    """A linear layer from `inputs` to `outputs` numbers, whose weights are `<name>/kernel` and `<name>/bias`. Both
    start uniform. With a `gain`, the kernel starts orthogonal with that gain, and the bias at zero.
    """

    def __init__(self, name: str, inputs: int, outputs: int, gain: float | None = None) -> None:
        self.size = outputs
        self.kernel_name = f"{name}/kernel"
        self._bias_name = f"{name}/bias"
        self._inputs = inputs
        self._gain = gain

    def initial_weights(self, rng: np.random.Generator) -> Weights:
        """Returns the first kernel `[inputs, outputs]` and bias `[outputs]`, drawn from `rng`."""
        kernel = initial_kernel(rng, self._inputs, self.size, self._gain)
        bound = 1 / math.sqrt(self._inputs) if self._gain is None else 0.0
        return {self.kernel_name: kernel, self._bias_name: rng.uniform(-bound, bound, self.size).astype(np.float32)}

    def __call__(self, ops: Ops, weights: Weights, x: Array) -> Array:
        """Returns `x [B, inputs] @ kernel + bias`, which is `[B, outputs]`."""
        return ops.dense(x, weights[self.kernel_name], weights[self._bias_name])


class HiddenDense(Dense):
    """A `Dense` that, if it is wide, computes and returns bfloat16 in mixed precision.

    That has three digits, which is enough for features, and too few for a value or a log-probability.
    """

    def __init__(self, name: str, inputs: int, outputs: int, gain: float | None = None) -> None:
        super().__init__(name, inputs, outputs, gain)
        self._is_wide = min(inputs, outputs) >= _WIDE_SIDES[0] and max(inputs, outputs) >= _WIDE_SIDES[1]

    def __call__(self, ops: Ops, weights: Weights, x: Array) -> Array:
        return super().__call__(ops, weights, ops.narrow(x) if self._is_wide else ops.cast(x, np.float32))


class MLP(Network):
    """Dense layers from `inputs` to `outputs` numbers: the sizes `hidden` with `activation`, and then a linear one.
    Their weights are under `<name>/0`, `<name>/1` and so on, and `<name>/output`. An `output_gain` makes every kernel
    orthogonal, and is the gain of the last. If it is `normalized`, each hidden layer has an RMS norm before its
    activation.
    """

    def __init__(
        self,
        name: str,
        inputs: int,
        hidden: Sequence[int],
        outputs: int,
        activation: Activation,
        output_gain: float | None = None,
        normalized: bool = False,
    ) -> None:
        self._is_normalized = normalized
        sizes = (inputs, *hidden)
        gain = None if output_gain is None else math.sqrt(2)
        self._hidden = [HiddenDense(f"{name}/{i}", *pair, gain) for i, pair in enumerate(itertools.pairwise(sizes))]
        self._output = Dense(f"{name}/output", sizes[-1], outputs, output_gain)
        self._activation = activation
        self.parts = [*self._hidden, self._output]

    def __call__(self, ops: Ops, weights: Weights, x: Array) -> Array:
        """Returns the outputs `[B, outputs]` for `x [B, inputs]`."""
        return self.layer_outputs(ops, weights, x, as_float32=False)[-1]

    def layer_outputs(self, ops: Ops, weights: Weights, x: Array, as_float32: bool = True) -> list[Array]:
        """Returns the activations `[B, size]` of each hidden layer for `x [B, inputs]`, and then the outputs. Without
        `as_float32`, those of a wide layer may be bfloat16.
        """
        activation = getattr(ops, self._activation)
        hidden = []
        for layer in self._hidden:
            x = layer(ops, weights, x)
            x = activation(ops.rms_norm(ops.cast(x, np.float32), NORM_EPSILON) if self._is_normalized else x)
            hidden.append(ops.cast(x, np.float32) if as_float32 else x)
        return [*hidden, self._output(ops, weights, ops.cast(x, np.float32))]


class NormalDense(Dense):
    """A dense layer whose kernel of `shape` starts truncated normal, with a variance of `scale ** 2 / fan_in`.

    A layer that is one term of a sum states the `fan_in` of the whole sum.
    """

    def __init__(self, name: str, *shape: int, scale: float = 1.0, fan_in: int | None = None) -> None:
        super().__init__(name, math.prod(shape[:-1]), shape[-1])
        self._shape = shape
        self._std = scale / math.sqrt(fan_in or self._inputs)

    def initial_weights(self, rng: np.random.Generator) -> Weights:
        kernel = rng.standard_normal(self._shape, np.float32)
        while (outside := np.abs(kernel) > 2).any():
            kernel[outside] = rng.standard_normal(outside.sum(), np.float32)
        kernel *= self._std / _TRUNCATED_STD
        return {self.kernel_name: kernel, self._bias_name: np.zeros(self.size, np.float32)}


class BlockDense(NormalDense):
    """A dense layer in which each of `blocks` parts of the input leads to its own part of the output."""

    def __init__(self, name: str, blocks: int, inputs: int, outputs: int, fan_in: int | None = None) -> None:
        super().__init__(name, blocks, inputs // blocks, outputs // blocks, fan_in=fan_in or inputs // blocks)
        self.size = outputs

    def __call__(self, ops: Ops, weights: Weights, x: Array) -> Array:
        return ops.block_dense(x, weights[self.kernel_name], weights[self._bias_name])


class PaddedConvolution(NormalDense):
    """A convolution that keeps the image's size. Its shape is `side, side, channels, filters`."""

    def __call__(self, ops: Ops, weights: Weights, x: Array) -> Array:
        margin = (self._shape[0] // 2,) * 2
        padded = ops.pad(x, ((0, 0), margin, margin, (0, 0)))
        return ops.conv2d(padded, weights[self.kernel_name], weights[self._bias_name], 1)


class NormActivation:
    """An RMS norm with a learned scale, followed by the `activation`."""

    def __init__(self, name: str, size: int, activation: str) -> None:
        self._scale_name = f"{name}/scale"
        self._size = size
        self._activation = activation

    def initial_weights(self, rng: np.random.Generator) -> Weights:
        return {self._scale_name: np.ones(self._size, np.float32)}

    def __call__(self, ops: Ops, weights: Weights, x: Array) -> Array:
        return getattr(ops, self._activation)(ops.rms_norm(x, NORM_EPSILON) * weights[self._scale_name])


class NormedMLP(Network):
    """Hidden layers that each end in a `NormActivation`, and a linear one of that `scale` if there are `outputs`."""

    def __init__(
        self, name: str, inputs: int, hidden: Sequence[int], activation: str, outputs: int = 0, scale: float = 1.0
    ) -> None:
        sizes = (inputs, *hidden)
        parts: list[Any] = []
        for index, pair in enumerate(itertools.pairwise(sizes)):
            parts += [NormalDense(f"{name}/{index}", *pair), NormActivation(f"{name}/{index}", pair[1], activation)]
        if outputs:
            parts.append(NormalDense(f"{name}/output", sizes[-1], outputs, scale=scale))
        self.parts = parts
        self.size = outputs or sizes[-1]

    def __call__(self, ops: Ops, weights: Weights, x: Array) -> Array:
        for part in self.parts:
            x = part(ops, weights, x)
        return x
