"""A policy that acts at random and learns nothing, to measure others against."""

import dataclasses

import numpy as np

from distrl.core import nests
from distrl.core.algorithm import Algorithm, Clock, ReplaySpec, Update
from distrl.core.nests import Nest
from distrl.core.specs import Spaces, Spec
from distrl.core.types import Array, PolicyStep, Trajectory, Weights
from distrl.learning.training import Composite
from distrl.networks.actions import ActionHead
from distrl.networks.ops import Ops


@dataclasses.dataclass(frozen=True)
class Random(Algorithm):
    """A baseline: uniform over the legal actions, and standard normal where they have no bounds; in eval too."""

    def replay(self, num_envs: int) -> ReplaySpec:
        return ReplaySpec("pack", length=32, batch=8, capacity=8)

    def policy(self, spaces: Spaces) -> "RandomPolicy":
        return RandomPolicy(spaces)

    def learner(self, policy: "RandomPolicy", seed: int) -> "IdleLearner":
        return IdleLearner(policy)

    def hyperparameters(self, env_steps: int, max_env_steps: int | None) -> dict[str, float]:
        return {}


class RandomPolicy:
    needs_tensorflow = False

    def __init__(self, spaces: Spaces) -> None:
        self.spaces = spaces
        self._head = ActionHead("actor", spaces, initial_std=1.0)

    def initial_weights(self, rng: np.random.Generator) -> Weights:
        return self._head.initial_weights()

    def initial_state(self, batch: int) -> Nest:
        return ()

    def act(self, ops: Ops, weights: Weights, observation: Nest, state: Nest, greedy: bool) -> PolicyStep:
        def evenly(spec: Spec, leaf: Array) -> Array:
            return leaf if spec.categorical else ops.where(spec.bounded, 2 * ops.uniform_like(leaf) - 1, leaf)

        outputs = ops.reshape(self.value(ops, weights, observation, state), (-1, 1)) + np.zeros(
            self._head.size, np.float32
        )
        action = self._head(ops, weights, outputs, observation).sample(greedy=False)
        return PolicyStep(nests.map_leaves(evenly, self.spaces.action, action), state, {})

    def value(self, ops: Ops, weights: Weights, observation: Nest, state: Nest) -> Array:
        spec, leaf = nests.leaves(self.spaces.observation)[0], nests.leaves(observation)[0]
        return 0 * ops.cast(ops.reshape(leaf, (-1, spec.size))[:, 0], np.float32)


class IdleLearner(Composite):
    parts = ()

    def __init__(self, policy: RandomPolicy) -> None:
        self._weights = policy.initial_weights(np.random.default_rng(0))

    def update(
        self, items: Trajectory, clock: Clock, hyper: dict[str, float], chances: np.ndarray | None = None
    ) -> Update:
        return Update(np.zeros(0), {})

    def weights(self, clock: Clock, hyper: dict[str, float]) -> Weights:
        return self._weights
