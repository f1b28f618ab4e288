"""A policy that acts at random and learns nothing, to measure others against."""

import dataclasses

import numpy as np

from distrl import Algorithm
from distrl.learning import Clock, PolicyStep, ReplaySpec, Trajectory, Update
from distrl.networks import ActionHead, Array, Distribution, Nest, Ops, Spaces, Spec, Weights, nests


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
    """Acts at random among the legal actions. Its value is 0."""

    needs_tensorflow = False

    def __init__(self, spaces: Spaces) -> None:
        self.spaces = spaces
        self._head = ActionHead("actor", spaces)

    def initial_weights(self, rng: np.random.Generator) -> Weights:
        return self._head.initial_weights(rng)

    def initial_state(self, batch: int) -> Nest:
        return ()

    def act(self, ops: Ops, weights: Weights, observation: Nest, state: Nest, greedy: bool) -> PolicyStep:
        def uniform_if_bounded(spec: Spec, leaf: Array) -> Array:
            return leaf if spec.categorical else ops.where(spec.bounded, 2 * ops.uniform_like(leaf) - 1, leaf)

        action = self._distribution(ops, weights, observation).sample(greedy=False)
        return PolicyStep(nests.map_leaves(uniform_if_bounded, self.spaces.action, action), state, {})

    def value(self, ops: Ops, weights: Weights, observation: Nest, state: Nest) -> Array:
        spec = nests.leaves(self.spaces.observation)[0]
        leaf = nests.leaves(observation)[0]
        return 0 * ops.cast(ops.reshape(leaf, (-1, spec.size))[:, 0], np.float32)

    def probabilities(self, ops: Ops, weights: Weights, observation: Nest, state: Nest) -> list[Array]:
        return self._distribution(ops, weights, observation).probabilities()

    def _distribution(self, ops: Ops, weights: Weights, observation: Nest) -> Distribution:
        zeros = ops.reshape(self.value(ops, weights, observation, ()), (-1, 1))
        return self._head(ops, weights, zeros + ops.constant(np.zeros(self._head.size, np.float32)), observation)


class IdleLearner:
    """Takes each batch, and learns nothing."""

    def __init__(self, policy: RandomPolicy) -> None:
        self._weights = policy.initial_weights(np.random.default_rng(0))

    def update(
        self, items: Trajectory, clock: Clock, hyper: dict[str, float], chances: np.ndarray | None = None
    ) -> Update:
        return Update(np.zeros(0), {})

    def weights(self, clock: Clock, hyper: dict[str, float]) -> Weights:
        return self._weights

    def state(self) -> Weights:
        return {}

    def load(self, state: Weights) -> None:
        pass
