"""Runs Keras layers, which own their variables, as functions of given weights. Keras 2 has no call for that."""

import contextlib
import itertools
import math
import random
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import numpy as np

from distrl.backends.protocol import TrainingWeights
from distrl.core.errors import ConfigError
from distrl.core.lazy import tf
from distrl.core.types import NON_TRAINABLE, Array, Weights


class KerasFunction:
    """The layer that `make` returns, as a function of named weights and float32 inputs `[B, *shape]`.

    Only the layer's graph is used, except in eager mode. The policy's weights stand in for its variables.
    """

    def __init__(self, name: str, shape: tuple[int, ...], make: Callable[[], Any]) -> None:
        self._name = name
        self._shape = shape
        self._make = make
        self._subject = f"The Keras layer for {name}"  # Of an error.
        self._layer, self.size = self._build(seed=0)
        self._variables = self._float_variables(self._layer)
        # Such as the count of a Normalization layer. Weights are floats, and nothing trains these.
        self._constants = [(x, x.numpy()) for x in self._layer.weights if not x.dtype.is_floating]
        self._refuse_hidden_variables()

    def initial_weights(self, rng: np.random.Generator) -> Weights:
        layer, _ = self._build(int(rng.integers(2**31)))
        return {name: np.asarray(x.numpy(), np.float32) for name, x in self._float_variables(layer).items()}

    def __call__(self, weights: Weights, inputs: Array) -> Array:
        """Returns the outputs `[B, size]`. The layer is in training mode only with `TrainingWeights`."""
        if tf.executing_eagerly() and tf.config.functions_run_eagerly():
            return self._call_eagerly(weights, inputs)
        if tf.executing_eagerly():  # Then TensorFlow would go straight to the layer's own variables.
            return tf.function(lambda: self(weights, inputs), autograph=False).get_concrete_function()()
        pairs = [(variable, weights[name]) for name, variable in self._variables.items()]
        with reading_as([*pairs, *self._constants]) as assigned:
            if isinstance(weights, TrainingWeights):
                outputs = self._train(weights, inputs)
                self._note_changes(weights, assigned)
            else:
                outputs = self._layer(inputs, training=False)
        return tf.reshape(tf.cast(outputs, tf.float32), (-1, self.size))

    def _call_eagerly(self, weights: Weights, inputs: Array) -> Array:
        """Calls the layer on real values, for a debugger. That takes the weights into its own variables."""
        values = [weights[name] for name in self._variables]
        variables = list(self._variables.values())
        for variable, value in zip(variables, values, strict=True):
            variable.assign(value)
        with tf.GradientTape(persistent=True) as tape:
            tape.watch(inputs)
            if isinstance(weights, TrainingWeights):
                outputs = self._train(weights, inputs)
                pairs = zip(variables, values, strict=True)
                self._note_changes(weights, {x.ref(): x.value() for x, old in pairs if not np.array_equal(x, old)})
            else:
                outputs = self._layer(inputs, training=False)

        def from_weights(result: Array) -> Array:
            """Returns `result`, with the gradient by each variable as that by the weight that it stands for."""

            def backward(slope: Array) -> list[Array]:
                return list(tape.gradient(result, [inputs, *variables], slope, unconnected_gradients="zero"))

            return tf.custom_gradient(lambda *_: (tf.stop_gradient(result), backward))(inputs, *values)

        if isinstance(weights, TrainingWeights) and self._name in weights.penalties:
            weights.penalties[self._name] = from_weights(weights.penalties[self._name])
        return tf.reshape(tf.cast(from_weights(outputs), tf.float32), (-1, self.size))

    def _train(self, weights: Weights, inputs: Array) -> Array:
        """Calls the layer in training mode."""
        # Dropout's masks follow from the batch and the weights, so a run that resumes draws what it would have drawn.
        inputs_sum = tf.reduce_sum(inputs)
        weights_sum = tf.add_n([0.0, *(tf.reduce_sum(weights[name]) for name in self._variables)])
        with _drawing_from(self._layer, tf.bitcast(tf.stack([inputs_sum, weights_sum]), tf.int32)):
            try:
                return self._layer(inputs, training=True)
            except tf.errors.OperatorNotAllowedInGraphError as error:
                raise ConfigError(
                    f"{self._subject} branches on a tensor in Python while it trains, as SpectralNormalization does. "
                    "Use tf.where there, or another layer."
                ) from error

    def _note_changes(self, weights: TrainingWeights, assigned: dict[Any, Array]) -> None:
        """Notes in `weights` what the training pass has `assigned`, and the layer's constraints and penalties."""
        for name, variable in self._variables.items():
            if variable.ref() in assigned:
                weights.assigned[name] = tf.cast(assigned[variable.ref()], tf.float32)
            if variable.constraint and not name.endswith(NON_TRAINABLE):
                weights.constraints[name] = variable.constraint
        for variable, _ in self._constants:
            if variable.ref() in assigned:
                raise ConfigError(
                    f"{self._subject} changes {variable.name} in training, but only variables of floats are kept from "
                    f"step to step, and that one is {variable.dtype.name}. Make it float32."
                )
        if self._layer.losses:
            weights.penalties[self._name] = tf.add_n([tf.reduce_mean(loss) for loss in self._layer.losses])

    def _build(self, seed: int) -> tuple[Any, int]:
        """Returns a new layer, and the size of its output."""
        shape = (2, *self._shape)
        with tf.init_scope(), seeded_initializers(seed):
            try:
                layer = self._make()
                is_layer = isinstance(layer, tf.keras.layers.Layer)
                outputs = layer(tf.zeros(shape), training=False) if is_layer else None
            except Exception as error:
                problem = f"failed on a batch of shape {shape}: {type(error).__name__}: {error}"
                raise ConfigError(f"{self._subject} {problem}") from error
        if not is_layer:
            raise ConfigError(f"KerasEncoder.layer returned {type(layer).__name__}, but must return a tf.keras layer.")
        if not tf.is_tensor(outputs) or tuple(outputs.shape[:1]) != (2,):
            raise ConfigError(f"{self._subject} must return one tensor, with a row for each observation.")
        return layer, math.prod(outputs.shape[1:])

    def _float_variables(self, layer: Any) -> dict[str, Any]:
        """Returns the layer's variables of floats, by the names of the weights that stand in for them."""
        trainable = {variable.ref() for variable in layer.trainable_weights}
        floats = [variable for variable in layer.weights if variable.dtype.is_floating]
        return {f"{self._name}/{i}{'' if x.ref() in trainable else NON_TRAINABLE}": x for i, x in enumerate(floats)}

    def _refuse_hidden_variables(self) -> None:
        """Raises if the layer reads a variable that Keras does not list. It would never train, and differ by role."""

        def call() -> Array:
            weights = {name: tf.zeros(variable.shape) for name, variable in self._variables.items()}
            return self(weights, tf.zeros((2, *self._shape)))

        frozen = {variable.ref() for variable in self._layer.non_trainable_weights}
        for variable in tf.function(call, autograph=False).get_concrete_function().graph.variables:
            if variable.ref() not in frozen:
                raise ConfigError(
                    f"{self._subject} reads {variable.name} in a way that distrl cannot train. Keep each variable in "
                    "an attribute of a layer. Freeze a model that was loaded without its Python classes, with "
                    "model.trainable = False."
                )


@contextlib.contextmanager
def seeded_initializers(seed: int) -> Iterator[None]:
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
def reading_as(pairs: Sequence[tuple[Any, Array]]) -> Iterator[dict[Any, Array]]:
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
    """Returns a subclass of the variable's own, which reads as `tensor` and assigns to `assigned`."""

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
def _drawing_from(layer: Any, seed: Array) -> Iterator[None]:
    """Makes the random numbers of Keras' own layers, such as Dropout, a function of `seed [2]`."""
    draws = itertools.count()
    with contextlib.ExitStack() as stack:
        for part in layer._flatten_layers():
            if hasattr(part, "_random_generator"):
                stateless: dict[str, Any] = {"_rng_type": "stateless", "_built": True}
                stateless["make_seed_for_stateless_op"] = lambda: seed + next(draws)
                stack.enter_context(mock.patch.multiple(part._random_generator, **stateless))
        yield
