"""Layers that hold no weights: they name the ones they need, and look them up on each call."""

import itertools
import math
from collections.abc import Sequence
from typing import Literal

import numpy as np

from distrl.core.lazy import tf
from distrl.core.types import Array, Weights
from distrl.networks.ops import Ops, TensorFlowOps

Activation = Literal["relu", "tanh"]  # The name of a hidden layer's activation.


def initial_kernel(rng: np.random.Generator, inputs: int, outputs: int, gain: float | None) -> np.ndarray:
    """Orthogonal with the given gain; with none, uniform within 1/sqrt(inputs)."""
    if gain is None:
        return (rng.uniform(-1, 1, (inputs, outputs)) / math.sqrt(inputs)).astype(np.float32)
    q, r = np.linalg.qr(rng.standard_normal((max(inputs, outputs), min(inputs, outputs))))
    q *= np.sign(np.diag(r)) * gain
    return np.ascontiguousarray(q if inputs >= outputs else q.T, np.float32)


class Dense:
    """`x @ kernel + bias`. A `gain` makes the kernel orthogonal, and the bias zero."""

    def __init__(self, name: str, inputs: int, outputs: int, gain: float | None = None) -> None:
        self._kernel, self._bias = f"{name}/kernel", f"{name}/bias"
        self._inputs, self._outputs, self._gain = inputs, outputs, gain

    def initial_weights(self, rng: np.random.Generator) -> Weights:
        kernel = initial_kernel(rng, self._inputs, self._outputs, self._gain)
        bound = 1 / math.sqrt(self._inputs) if self._gain is None else 0.0
        return {self._kernel: kernel, self._bias: rng.uniform(-bound, bound, self._outputs).astype(np.float32)}

    def __call__(self, ops: Ops, weights: Weights, x: Array) -> Array:
        return ops.dense(x, weights[self._kernel], weights[self._bias])

    def backward(self, weights: Weights, gradient: Array, ops: TensorFlowOps | None = None) -> Array:
        return (ops or TensorFlowOps()).dense_backward(gradient, weights[self._kernel])


class MLP:
    """Hidden layers and a linear output. An `output_gain` makes every kernel orthogonal."""

    def __init__(
        self,
        name: str,
        inputs: int,
        hidden: Sequence[int],
        outputs: int,
        activation: Activation,
        output_gain: float | None = None,
    ) -> None:
        sizes, gain = (inputs, *hidden), None if output_gain is None else math.sqrt(2)
        self._hidden = [Dense(f"{name}/{i}", *pair, gain) for i, pair in enumerate(itertools.pairwise(sizes))]
        self._output = Dense(f"{name}/output", sizes[-1], outputs, output_gain)
        self._activation = activation

    def initial_weights(self, rng: np.random.Generator) -> Weights:
        return {k: v for layer in (*self._hidden, self._output) for k, v in layer.initial_weights(rng).items()}

    def __call__(self, ops: Ops, weights: Weights, x: Array) -> Array:
        return self.layer_outputs(ops, weights, x)[-1]

    def layer_outputs(self, ops: Ops, weights: Weights, x: Array) -> list[Array]:
        activation, hidden = getattr(ops, self._activation), []
        for layer in self._hidden:
            x = activation(layer(ops, weights, x))
            hidden.append(x)
        return [*hidden, self._output(ops, weights, x)]

    def slope(
        self, weights: Weights, layer_outputs: list[Array], rows: Array, ops: TensorFlowOps | None = None
    ) -> Array:
        """The gradient of a single output by the inputs, for `rows [R]` alone: `[R, inputs]`. TensorFlow only."""
        slope = self._output.backward(weights, tf.ones((tf.size(rows), 1)))
        for layer, output in reversed(list(zip(self._hidden, layer_outputs, strict=False))):
            output = tf.gather(output, rows)
            if self._activation == "relu":
                slope = layer.backward(weights, tf.raw_ops.ReluGrad(gradients=slope, features=output), ops)
            else:
                slope = layer.backward(weights, tf.raw_ops.TanhGrad(dy=slope, y=output), ops)
        return slope
