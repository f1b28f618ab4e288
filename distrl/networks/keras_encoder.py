"""A Keras layer or model as an encoder."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from distrl.core.errors import ConfigError
from distrl.core.lazy import tf
from distrl.core.settings import SettingError
from distrl.core.specs import Spec
from distrl.core.types import Array, Weights
from distrl.networks.encoders import Encoder, Module, as_numbers
from distrl.networks.keras_layers import bound, drawing_from, seeded
from distrl.networks.ops import Ops, TensorFlowOps
from distrl.networks.training_pass import NON_TRAINABLE, TrainingWeights


@dataclasses.dataclass(frozen=True)
class KerasEncoder(Encoder):
    """An encoder of your own. It gets float32, with bounded whole numbers scaled as by `Flatten`.

    Attributes:
        layer: A function or class that, called with no arguments, returns a Keras layer or model.
    """

    layer: Callable

    def check(self) -> None:
        if hasattr(self.layer, "trainable_weights") and not isinstance(self.layer, type):
            fix = "such as lambda: keras.Sequential(...). In gin, leave the () off the reference."
            raise SettingError(self, "layer", f"is a layer, but each process builds its own. Give a function, {fix}")

    def build(self, name: str, spec: Spec) -> Module:
        return _KerasModule(name, spec, self.layer)


class _KerasModule(Module):
    """The layer lends its graph. Its variables are never read: the policy's weights stand in for them."""

    needs_tensorflow = True

    def __init__(self, name: str, spec: Spec, make: Callable) -> None:
        self._name, self._spec, self._make = name, spec, make
        self._layer, self.size = self._build(seed=0)
        self._variables = self._named(self._layer)
        # Such as the count of a Normalization layer. Weights are floats, and nothing trains these.
        self._constants = [(x, x.numpy()) for x in self._layer.weights if not x.dtype.is_floating]
        self._refuse_hidden_variables()

    def initial_weights(self, rng: np.random.Generator) -> Weights:
        layer, _ = self._build(int(rng.integers(2**31)))
        return {name: np.asarray(variable.numpy(), np.float32) for name, variable in self._named(layer).items()}

    def __call__(self, ops: Ops, weights: Weights, leaf: Array) -> Array:
        if tf.executing_eagerly():  # Then TensorFlow would go straight to the layer's own variables.
            return tf.function(lambda: self(ops, weights, leaf), autograph=False).get_concrete_function()()
        inputs = as_numbers(ops, self._spec, leaf)
        pairs = [(variable, weights[name]) for name, variable in self._variables.items()]
        with bound([*pairs, *self._constants]) as assigned:
            if isinstance(weights, TrainingWeights):
                outputs = self._train(weights, inputs, assigned)
            else:
                outputs = self._layer(inputs, training=False)
        return ops.reshape(ops.cast(outputs, np.float32), (-1, self.size))

    def _train(self, weights: TrainingWeights, inputs: Array, assigned: dict[Any, Array]) -> Array:
        # Dropout's masks follow from the batch and the weights, so a run that resumes draws what it would have drawn.
        sums = [tf.reduce_sum(inputs), tf.add_n([0.0, *(tf.reduce_sum(weights[name]) for name in self._variables)])]
        with drawing_from(self._layer, tf.bitcast(tf.stack(sums), tf.int32)):
            try:
                outputs = self._layer(inputs, training=True)
            except tf.errors.OperatorNotAllowedInGraphError as error:
                raise ConfigError(
                    f"The Keras layer for {self._name} branches on a tensor in Python while it trains, as "
                    "SpectralNormalization does. Use tf.where there, or another layer."
                ) from error
        for name, variable in self._variables.items():
            if variable.ref() in assigned:
                weights.moved[name] = tf.cast(assigned[variable.ref()], tf.float32)
            if variable.constraint and not name.endswith(NON_TRAINABLE):
                weights.constraints[name] = variable.constraint
        for variable, _ in self._constants:
            if variable.ref() in assigned:
                raise ConfigError(
                    f"The Keras layer for {self._name} changes {variable.name} in training, but only variables of "
                    f"floats are kept from step to step, and that one is {variable.dtype.name}. Make it float32."
                )
        if self._layer.losses:
            weights.penalties[self._name] = tf.add_n([tf.reduce_mean(loss) for loss in self._layer.losses])
        return outputs

    def _build(self, seed: int) -> tuple[Any, int]:
        """A new layer, and the size of its output."""
        user = f"The Keras layer for {self._name}"
        with tf.init_scope(), seeded(seed):
            try:
                layer = self._make()
                is_layer = isinstance(layer, tf.keras.layers.Layer)
                outputs = layer(tf.zeros((2, *self._spec.shape)), training=False) if is_layer else None
            except Exception as error:
                problem = f"failed on a batch of shape {(2, *self._spec.shape)}: {type(error).__name__}: {error}"
                raise ConfigError(f"{user} {problem}") from error
        if not is_layer:
            raise ConfigError(f"KerasEncoder.layer returned {type(layer).__name__}, but must return a tf.keras layer.")
        if not tf.is_tensor(outputs) or tuple(outputs.shape[:1]) != (2,):
            raise ConfigError(f"{user} must return one tensor, with a row for each observation.")
        return layer, math.prod(outputs.shape[1:])

    def _named(self, layer: Any) -> dict[str, Any]:
        trainable = {variable.ref() for variable in layer.trainable_weights}
        floats = [variable for variable in layer.weights if variable.dtype.is_floating]
        return {f"{self._name}/{i}{'' if x.ref() in trainable else NON_TRAINABLE}": x for i, x in enumerate(floats)}

    def _refuse_hidden_variables(self) -> None:
        """One that the layer reads unbeknown to distrl would never train, and would differ from process to process."""

        def call() -> Array:
            weights = {name: tf.zeros(variable.shape) for name, variable in self._variables.items()}
            return self(TensorFlowOps(), weights, tf.constant(self._spec.zeros(2)))

        frozen = {variable.ref() for variable in self._layer.non_trainable_weights}
        for variable in tf.function(call, autograph=False).get_concrete_function().graph.variables:
            if variable.ref() not in frozen:
                raise ConfigError(
                    f"The Keras layer for {self._name} reads {variable.name} in a way that distrl cannot train. Keep "
                    "each variable in an attribute of a layer. Freeze a model that was loaded without its Python "
                    "classes, with model.trainable = False."
                )
