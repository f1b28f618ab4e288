"""Behaviour cloning, which makes the dataset's actions as likely as it can."""

import dataclasses
import functools

import numpy as np

from distrl.learning import (
    Clock,
    NeuralPolicy,
    Offline,
    PolicyStep,
    ReplayLearner,
    Terms,
    Trainable,
    Trajectory,
    Transitions,
    Update,
    suits_xla,
)
from distrl.networks import MLP, ActionHead, Array, Distribution, Nest, Ops, Spaces, Weights

_STD_RANGE = (0.1, 1.0)  # Without a floor, the actions that are easiest to copy would outweigh the rest.


@dataclasses.dataclass(frozen=True)
class BC(Offline):
    """Copies the actions in a dataset, of any kind. It ignores rewards, so the data should be an expert's."""

    needs_rewards = False

    def policy(self, spaces: Spaces) -> "BCPolicy":
        return BCPolicy(self, spaces)

    def learner(self, policy: "BCPolicy", seed: int) -> "BCLearner":
        return BCLearner(self, policy, seed)


class BCPolicy(NeuralPolicy):
    """An actor without a critic."""

    def __init__(self, config: Offline, spaces: Spaces) -> None:
        super().__init__(config, spaces, "actor/trunk")
        self._head = ActionHead("actor", spaces, std_range=_STD_RANGE)
        self._actor = MLP("actor", self.trunk.size, config.hidden_sizes, self._head.size, config.activation)
        self.layers = [self._actor]

    def act(self, ops: Ops, weights: Weights, observation: Nest, state: Nest, greedy: bool) -> PolicyStep:
        distribution = self.distribution(ops, weights, self.normalizer(ops, weights, observation))
        return PolicyStep(distribution.sample(greedy), state, {})

    def value(self, ops: Ops, weights: Weights, observation: Nest, state: Nest) -> Array:
        """Returns 0, since it has no critic."""
        return 0 * self.look(ops, weights, observation, state)[0][:, 0]

    def probabilities(self, ops: Ops, weights: Weights, observation: Nest, state: Nest) -> list[Array]:
        return self.distribution(ops, weights, self.normalizer(ops, weights, observation)).probabilities()

    def distribution(self, ops: Ops, weights: Weights, observation: Nest) -> Distribution:
        """Returns the distribution of actions for a normalised `observation [N, ...]`."""
        features = self.trunk(ops, weights, observation)[0]
        return self._head(ops, weights, self._actor(ops, weights, features), observation)


class BCLearner(ReplayLearner):
    """Trains a `BCPolicy`. A variation overrides `loss`."""

    policy: BCPolicy
    loss_name = "loss/actor"
    _is_pure = True

    def __init__(self, config: BC, policy: BCPolicy, seed: int) -> None:
        super().__init__(config, policy, seed)
        self.data = Transitions(config)
        self._actor = Trainable("actor", policy.network_weights(np.random.default_rng(seed)), config.optimizer)
        self.assemble(self._actor, self.data, xla=suits_xla(policy, self._actor.weights.size, config.batch_size))

    def update(
        self, items: Trajectory, clock: Clock, hyper: dict[str, float], chances: np.ndarray | None = None
    ) -> Update:
        return super().update(items, clock, {"gamma": 0.0} | hyper)  # Transitions need a discount, which goes unused.

    def step(self, rows: Nest, draw: Nest, hyper: Terms) -> Terms:
        loss = functools.partial(self.loss, hyper=hyper)
        terms = self._actor.minimize(loss, self.data.minibatch(rows, draw), hyper["learning_rate"])
        return {"loss/actor": terms.pop("loss"), **terms}

    def loss(self, weights: Weights, batch: Nest, hyper: Terms) -> Terms:
        """Returns the `loss` and the metrics, each `[N]`, of a minibatch of `Transitions`."""
        distribution = self.policy.distribution(self.ops, weights, batch["observation"])
        return {"loss": -distribution.log_prob(batch["action"]), "policy/entropy": distribution.entropy()}
