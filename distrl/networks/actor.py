"""Calls networks with NumPy arrays: a policy with its current weights, or any function of tensors."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from distrl.backends import backend_named, current_backend
from distrl.backends.numpy_ops import NumpyOps
from distrl.backends.protocol import Ops
from distrl.core.algorithm import Policy, framework_of, to_env
from distrl.core.errors import ConfigError
from distrl.core.nests import Nest
from distrl.core.types import FROZEN, Array, PolicyStep, Weights


class Compiled:
    """Turns `function`, which takes and returns nests of tensors, into one of nests of NumPy arrays. It is traced on
    its first call, and later calls must bring the same shapes. With `any_batch`, their first axis may change. `xla`
    compiles it with XLA.
    """

    def __init__(self, function: Callable[..., Any], xla: bool = False, any_batch: bool = False) -> None:
        self._compiled = current_backend().compile(function, xla, any_batch)

    def __call__(self, *arguments: Nest) -> Any:
        """Returns the function's result for `arguments`, as NumPy arrays."""
        return self._compiled(*arguments)


class Actor:
    """Acts with a policy's current weights, and stamps each step with their version and generation.

    It computes on NumPy, unless the policy needs a backend, or `on_backend` asks for the current one, as a GPU does.
    Then the batch size must not change, unless `any_batch`.
    """

    def __init__(
        self,
        policy: Policy,
        greedy: bool,
        seed: int | None = None,
        any_batch: bool = False,
        on_backend: bool = False,
    ) -> None:
        self.policy = policy
        self._greedy = greedy
        self._backend = current_backend() if on_backend else None
        if framework := framework_of(policy):
            self._backend = backend_named(framework)
        self._ops = NumpyOps(seed)
        self._weights: Weights = {}  # Arrays, or the backend's variables.
        self._loaded: Weights = {}  # The frozen arrays that the variables hold.
        self._stamp = {"generation": 0, "version": 0}
        self._stamp_columns: dict[str, np.ndarray] = {}  # The stamp for each row of the latest batch.
        ops = self._backend.ops if self._backend else self._ops
        self._act: Callable[[Nest, Nest], PolicyStep] = functools.partial(self._act_on, ops)
        self._value: Callable[[Nest, Nest], Array] = functools.partial(self._value_on, ops)
        self._probabilities: Callable[[Nest, Nest], Nest] = functools.partial(self._probabilities_on, ops)
        if self._backend:
            if seed is not None:
                self._backend.seed(seed)
            self._act = self._backend.compile(self._act, any_batch=any_batch)
            self._value = self._backend.compile(self._value, any_batch=any_batch)
            self._probabilities = self._backend.compile(self._probabilities, any_batch=any_batch)

    def load(self, weights: Weights, version: int = 0, generation: int = 0) -> None:
        """Acts with these weights from now on."""
        self._stamp = {"generation": generation, "version": version}
        self._stamp_columns = {}
        if not self._backend:
            self._weights = weights
            return
        for name, array in weights.items():
            if name not in self._weights:
                self._weights[name] = self._backend.variable(array, trainable=False)
            elif array is not self._loaded.get(name):
                self._weights[name].assign(array)
        self._loaded = {name: array for name, array in weights.items() if name.endswith(FROZEN)}

    def act(self, observation: Nest, state: Nest, batch: int) -> PolicyStep:
        """Returns the policy's step for `batch` observations, with the stamp in its `info`."""
        step = self._act(observation, state)
        if not self._stamp_columns or len(self._stamp_columns["version"]) != batch:
            self._stamp_columns = {name: np.full(batch, value, np.int32) for name, value in self._stamp.items()}
        step.info.update(self._stamp_columns)
        return step

    def value(self, observation: Nest, state: Nest) -> np.ndarray:
        """Returns the expected return `[B]` of each observation."""
        return np.asarray(self._value(observation, state))

    def probabilities(self, observation: Nest, state: Nest) -> list[np.ndarray]:
        """Returns the chances `[B, entries, choices]` of each categorical leaf of the action."""
        return list(self._probabilities(observation, state))

    def after_action(self, state: Nest, action: Nest) -> Nest:
        """Returns the `state` that `act` returned, as it would be had the policy chosen the sampled `action`."""
        method = getattr(self.policy, "after_action", None)
        return method(self._ops, state, action) if method else state

    def to_env(self, action: Nest) -> Nest:
        """Returns a sampled action as the env takes it."""
        return to_env(self._ops, self.policy.spaces.action, action)

    def _act_on(self, ops: Ops, observation: Nest, state: Nest) -> PolicyStep:
        return self.policy.act(ops, self._current_weights(), observation, state, self._greedy)

    def _value_on(self, ops: Ops, observation: Nest, state: Nest) -> Array:
        return self.policy.value(ops, self._current_weights(), observation, state)

    def _probabilities_on(self, ops: Ops, observation: Nest, state: Nest) -> Nest:
        if not hasattr(self.policy, "probabilities"):
            raise ConfigError(f"{type(self.policy).__name__} has no method probabilities(), so it cannot give any.")
        return tuple(self.policy.probabilities(ops, self._current_weights(), observation, state))

    def _current_weights(self) -> Weights:
        if self._backend:
            return {name: variable.value() for name, variable in self._weights.items()}
        return self._weights
