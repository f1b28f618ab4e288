"""Behaviour cloning: it makes the dataset's actions as likely as it can."""

import dataclasses

import numpy as np

from distrl.learning import (
    Clock,
    NeuralLearner,
    NeuralPolicy,
    Offline,
    PolicyStep,
    Terms,
    Trainable,
    Trajectory,
    Transitions,
    Update,
    steps_of,
    suits_xla,
)
from distrl.networks import MLP, ActionHead, Array, Distribution, Nest, Ops, Spaces, Weights

_STD_RANGE = (0.1, 1.0)  # Without a floor, the actions that are easiest to copy would outweigh the rest.


@dataclasses.dataclass(frozen=True)
class BC(Offline):
    """Copies the actions in a dataset, of any kind. It ignores rewards, so the data should be an expert's."""

    def policy(self, spaces: Spaces) -> "BCPolicy":
        return BCPolicy(self, spaces)

    def learner(self, policy: "BCPolicy", seed: int) -> "BCLearner":
        return BCLearner(self, policy, seed)


class BCPolicy(NeuralPolicy):
    def __init__(self, config: Offline, spaces: Spaces) -> None:
        super().__init__(config, spaces, "actor/trunk")
        self._head = ActionHead("actor", spaces, std_range=_STD_RANGE)
        self._actor = MLP("actor", self.trunk.size, config.hidden_sizes, self._head.size, config.activation)
        self.layers = [self._actor]

    def act(self, ops: Ops, weights: Weights, observation: Nest, state: Nest, greedy: bool) -> PolicyStep:
        distribution = self.distribution(ops, weights, self.normalizer(ops, weights, observation))
        return PolicyStep(distribution.sample(greedy), state, {})

    def value(self, ops: Ops, weights: Weights, observation: Nest, state: Nest) -> Array:
        """It has no critic, so this is 0."""
        return 0 * self.look(ops, weights, observation, state)[0][:, 0]

    def distribution(self, ops: Ops, weights: Weights, observation: Nest) -> Distribution:
        features = self.trunk(ops, weights, observation)[0]
        return self._head(ops, weights, self._actor(ops, weights, features), observation)


class BCLearner(NeuralLearner):
    def __init__(self, config: BC, policy: BCPolicy, seed: int) -> None:
        super().__init__(config, policy, seed)
        self._policy, self._data = policy, Transitions(config)
        self._actor = Trainable("actor", policy.network_weights(np.random.default_rng(seed)), config.optimizer)
        self.assemble(self._actor, self._data, xla=suits_xla(policy, self._actor.weights.size, config.batch_size))

    def update(
        self, items: Trajectory, clock: Clock, hyper: dict[str, float], chances: np.ndarray | None = None
    ) -> Update:
        normalized = self.normalized(items, steps_of(items))
        if not normalized:
            return Update(np.zeros(0), {})
        rows, draws, count = self._data.cut(normalized, {"gamma": 0.0}, None, self.rng(clock))
        if not count:
            return Update(np.zeros(0), {})
        return self._data.outcome(items, draws, self.run_steps(rows, hyper, draws, count), "loss/actor")

    def step(self, rows: Nest, draw: Nest, hyper: Terms) -> Terms:
        def loss(weights: Weights, batch: Nest) -> Terms:
            distribution = self._policy.distribution(self.ops, weights, batch["observation"])
            return {"loss": -distribution.log_prob(batch["action"]), "policy/entropy": distribution.entropy()}

        terms = self._actor.minimize(loss, self._data.minibatch(rows, draw), hyper["learning_rate"])
        return {"loss/actor": terms.pop("loss"), **terms}
