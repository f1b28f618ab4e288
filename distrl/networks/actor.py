"""A policy together with its current weights, ready to be called on every env step."""

import functools
from collections.abc import Callable

import numpy as np

from distrl.core.algorithm import Policy
from distrl.core.lazy import tf
from distrl.core.nests import Nest
from distrl.core.specs import Spaces
from distrl.core.types import Array, PolicyStep, Weights
from distrl.networks.actions import to_env
from distrl.networks.compiled import Compiled
from distrl.networks.ops import NumpyOps, Ops, TensorFlowOps


def acting_weights(weights: Weights) -> Weights:
    return {name: array for name, array in weights.items() if not name.startswith("critic")}


def acting_spaces(policy: Policy) -> Spaces:
    """Without the fields that only its critic gets."""
    return getattr(policy, "acting_spaces", policy.spaces)


class Actor:
    """Stamps each step with the version and generation of the weights that chose it."""

    def __init__(
        self,
        policy: Policy,
        greedy: bool,
        seed: int | None = None,
        any_batch: bool = False,
        in_tensorflow: bool = False,
    ) -> None:
        """The batch size must not change, unless `any_batch`. Only TensorFlow can use a GPU."""
        self.policy, self._in_tensorflow = policy, in_tensorflow or policy.needs_tensorflow
        self._greedy = greedy
        self._ops = NumpyOps(seed)
        self._weights: Weights = {}
        self._stamp = {"generation": 0, "version": 0}
        self._stamps: dict[str, np.ndarray] = {}
        self._act: Callable[[Nest, Nest], PolicyStep] = functools.partial(self._act_on, self._ops)
        self._value: Callable[[Nest, Nest], Array] = functools.partial(self._value_on, self._ops)
        if self._in_tensorflow:
            if seed is not None:
                tf.random.set_seed(seed)
            self._act = Compiled(functools.partial(self._act_on, TensorFlowOps()), any_batch=any_batch)
            self._value = Compiled(functools.partial(self._value_on, TensorFlowOps()), any_batch=any_batch)

    def load(self, weights: Weights, version: int = 0, generation: int = 0) -> None:
        self._stamp, self._stamps = {"generation": generation, "version": version}, {}
        if not self._in_tensorflow:
            self._weights = weights
            return
        for name, array in weights.items():
            if name in self._weights:
                self._weights[name].assign(array)
            else:
                self._weights[name] = tf.Variable(array, trainable=False)

    def act(self, observation: Nest, state: Nest, batch: int) -> PolicyStep:
        step = self._act(observation, state)
        if not self._stamps or len(self._stamps["version"]) != batch:
            self._stamps = {name: np.full(batch, value, np.int32) for name, value in self._stamp.items()}
        step.info.update(self._stamps)
        return step

    def value(self, observation: Nest, state: Nest) -> np.ndarray:
        return np.asarray(self._value(observation, state))

    def to_env(self, action: Nest) -> Nest:
        return to_env(self._ops, self.policy.spaces.action, action)

    def _act_on(self, ops: Ops, observation: Nest, state: Nest) -> PolicyStep:
        return self.policy.act(ops, self._values(), observation, state, self._greedy)

    def _value_on(self, ops: Ops, observation: Nest, state: Nest) -> Array:
        return self.policy.value(ops, self._values(), observation, state)

    def _values(self) -> Weights:
        if self._in_tensorflow:
            return {name: variable.value() for name, variable in self._weights.items()}
        return self._weights
