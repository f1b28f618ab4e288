"""A policy together with its current weights, ready to be called on every env step."""

from typing import Any

import numpy as np

from distrl.core.algorithm import Policy
from distrl.core.nests import Nest
from distrl.core.types import PolicyStep, Weights
from distrl.networks.actions import to_env
from distrl.networks.ops import NumpyOps


def acting_weights(weights: Weights) -> Weights:
    return {name: array for name, array in weights.items() if not name.startswith("critic")}


class Actor:
    """Stamps each step with the version and generation of the weights that chose it."""

    def __init__(self, policy: Policy, greedy: bool, seed: Any = None) -> None:
        self.policy = policy
        self._greedy = greedy
        self._ops = NumpyOps(seed)
        self._weights: Weights = {}
        self._stamp = {"generation": 0, "version": 0}

    def load(self, weights: Weights, version: int = 0, generation: int = 0) -> None:
        self._weights = weights
        self._stamp = {"generation": generation, "version": version}

    def act(self, observation: Nest, state: Nest, batch: int) -> PolicyStep:
        step = self.policy.act(self._ops, self._weights, observation, state, self._greedy)
        step.info.update({name: np.full(batch, value, np.int32) for name, value in self._stamp.items()})
        return step

    def value(self, observation: Nest, state: Nest) -> np.ndarray:
        return np.asarray(self.policy.value(self._ops, self._weights, observation, state))

    def to_env(self, action: Nest) -> Nest:
        return to_env(self._ops, self.policy.spaces.action, action)
