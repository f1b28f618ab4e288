"""Implicit Q-learning (Kostrikov et al., 2022). It never values an action that is not in the dataset."""

import dataclasses
import math

import numpy as np

from distrl.algorithms.bc import BCPolicy
from distrl.learning import (
    Clock,
    Fraction,
    NeuralLearner,
    Offline,
    Positive,
    RewardUnit,
    Terms,
    Trainable,
    Trajectory,
    Transitions,
    Update,
    Variables,
    steps_of,
    suits_xla,
    with_prefix,
)
from distrl.networks import MLP, Array, Nest, Ops, Spaces, Spec, Trunk, Weights, nests, tf

_MOST_WEIGHT = 100.0
_HEADS = ("critic/a", "critic/b", "critic/value")


@dataclasses.dataclass(frozen=True)
class IQL(Offline):
    """Learns from the rewards in a dataset which of its actions to copy. For any kind of action, and mixed data.

    Attributes:
        gamma: The discount per step.
        expectile: How far a state's value leans towards its best actions in the data: 0.5 is their mean, 1 the best.
        greed: How strongly the better actions are preferred, per standard deviation of the advantages.
        tau: How far the target critics move towards the trained ones in each update.
    """

    more_hyperparameters = ("gamma", "expectile", "greed", "tau")

    gamma: Fraction = 0.99
    expectile: Fraction = 0.7
    greed: Positive = 3.0
    tau: Fraction = 0.02

    def policy(self, spaces: Spaces) -> "IQLPolicy":
        return IQLPolicy(self, spaces)

    def learner(self, policy: "IQLPolicy", seed: int) -> "IQLLearner":
        return IQLLearner(self, policy, seed)


def expectile_loss(error: Array, expectile: Array) -> Array:
    """error [N] -> [N]. Errors above 0 count by `expectile`, and the others by the rest of 1."""
    return tf.where(error > 0, expectile, 1 - expectile) * tf.square(error)


def advantage_weights(advantage: Array, greed: Array) -> Array:
    """advantage [N] -> [N], with a mean of 1. Dividing by their deviation frees `greed` from the rewards' size."""
    scores = greed * (advantage - tf.reduce_mean(advantage)) / (tf.math.reduce_std(advantage) + 1e-12)
    weights = tf.exp(tf.minimum(scores, math.log(_MOST_WEIGHT)))
    return weights / tf.reduce_mean(weights)


class IQLPolicy(BCPolicy):
    """Two critics of actions and one of states share a trunk."""

    def __init__(self, config: IQL, spaces: Spaces) -> None:
        super().__init__(config, spaces)
        self.critic_trunk = trunk = Trunk("critic/trunk", spaces.observation, config.encoders)
        self._actions: list[Spec] = nests.leaves(spaces.action)
        inputs = [trunk.size + sum(map(_width, self._actions))] * 2 + [trunk.size]
        heads = [
            MLP(name, size, config.hidden_sizes, 1, config.activation)
            for name, size in zip(_HEADS, inputs, strict=True)
        ]
        *self._critics, self._value = heads
        self.layers = [*self.layers, *heads, trunk]

    def initial_weights(self, rng: np.random.Generator) -> Weights:
        return super().initial_weights(rng) | RewardUnit.initial_weights()

    def value(self, ops: Ops, weights: Weights, observation: Nest, state: Nest) -> Array:
        features = self.critic_trunk(ops, weights, self.normalizer(ops, weights, observation))[0]
        return RewardUnit.to_env(weights, self.unit_value(ops, weights, features))

    def unit_value(self, ops: Ops, weights: Weights, features: Array) -> Array:
        return ops.reshape(self._value(ops, weights, features), (-1,))

    def q_values(self, ops: Ops, weights: Weights, features: Array, action: Nest) -> list[Array]:
        def encoded(spec: Spec, leaf: Array) -> Array:
            return ops.reshape(
                ops.one_hot(leaf, int(spec.choices.max())) if spec.categorical else leaf, (-1, _width(spec))
            )

        inputs = ops.concat([features, *map(encoded, self._actions, nests.leaves(action))])
        return [ops.reshape(critic(ops, weights, inputs), (-1,)) for critic in self._critics]


def _width(action: Spec) -> int:
    return action.size * (int(action.choices.max()) if action.categorical else 1)


class IQLLearner(NeuralLearner):
    def __init__(self, config: IQL, policy: IQLPolicy, seed: int) -> None:
        super().__init__(config, policy, seed)
        self._policy, self._data, self._rewards = policy, Transitions(config), RewardUnit(self._rescale)
        weights = policy.network_weights(np.random.default_rng(seed))
        self._actor = Trainable("actor", with_prefix(weights, "actor/"), config.optimizer)
        self._critics = Trainable("critic", with_prefix(weights, "critic/"), config.optimizer)
        self._targets = Variables("target", with_prefix(weights, "critic/"))
        xla = suits_xla(policy, self._critics.weights.size, config.batch_size)
        self.assemble(self._actor, self._critics, self._targets, self._data, self._rewards, xla=xla)

    def weights(self, clock: Clock, hyper: dict[str, float]) -> Weights:
        return super().weights(clock, hyper) | self._rewards.weights()

    def update(
        self, items: Trajectory, clock: Clock, hyper: dict[str, float], chances: np.ndarray | None = None
    ) -> Update:
        """Its losses are the actor's, since the critics' grow as their values do."""
        normalized = self.normalized(items, steps_of(items))
        if not normalized:
            return Update(np.zeros(0), {})
        scaled = self._rewards.scaled(normalized, steps_of(items), hyper["gamma"])
        rows, draws, count = self._data.cut(scaled, hyper, None, self.rng(clock))
        if not count:
            return Update(np.zeros(0), {})
        update = self._data.outcome(items, draws, self.run_steps(rows, hyper, draws, count), "loss/actor")
        return update._replace(metrics=self._rewards.reported(update.metrics))

    def _rescale(self, factor: float, shift: float) -> None:
        for critics in (self._critics.weights, self._targets):
            for head in _HEADS:
                critics.rescale(f"{head}/output", factor, shift)

    def step(self, rows: Nest, draw: Nest, hyper: Terms) -> Terms:
        ops, policy, batch = self.ops, self._policy, self._data.minibatch(rows, draw)
        critics = self._critics.weights.tensors()
        self._targets.move_towards(critics, hyper["tau"])
        targets = self._targets.tensors()

        def features(weights: Weights, observation: Nest) -> Array:
            return policy.critic_trunk(ops, weights, observation)[0]

        def critic_loss(weights: Weights, batch: Nest) -> Terms:
            worth = tf.minimum(*policy.q_values(ops, targets, features(targets, batch["observation"]), batch["action"]))
            ahead = tf.stop_gradient(policy.unit_value(ops, critics, features(critics, batch["next_observation"])))
            target, seen = batch["reward"] + batch["discount"] * ahead, features(weights, batch["observation"])
            (a, b), value = policy.q_values(ops, weights, seen, batch["action"]), policy.unit_value(ops, weights, seen)
            q_loss = 0.5 * (tf.square(a - target) + tf.square(b - target))
            value_loss = expectile_loss(worth - value, hyper["expectile"])
            terms = {"loss/critic": q_loss, "loss/value": value_loss, "policy/value": value}
            return terms | {"loss": q_loss + value_loss, "each/advantage": worth - value}

        def actor_loss(weights: Weights, batch: Nest) -> Terms:
            distribution = policy.distribution(ops, weights, batch["observation"])
            return {
                "loss": -batch["weight"] * distribution.log_prob(batch["action"]),
                "policy/entropy": distribution.entropy(),
            }

        critic_terms = self._critics.minimize(critic_loss, batch, hyper["learning_rate"])
        del critic_terms["loss"]
        batch["weight"] = advantage_weights(critic_terms.pop("each/advantage"), hyper["greed"])
        actor_terms = self._actor.minimize(actor_loss, batch, hyper["learning_rate"])
        return {"loss/actor": actor_terms.pop("loss"), **critic_terms, **actor_terms}
