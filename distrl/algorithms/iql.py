"""Implicit Q-learning (Kostrikov et al., 2022). It never values an action that is not in the dataset."""

import dataclasses
import functools
import math
from typing import NamedTuple

import numpy as np

from distrl.algorithms.bc import BCPolicy
from distrl.learning import (
    Fraction,
    Offline,
    Positive,
    ReplayLearner,
    RewardUnit,
    Terms,
    Trainable,
    Transitions,
    Variables,
    suits_xla,
    with_prefix,
)
from distrl.networks import MLP, Array, Nest, Ops, Spaces, Spec, TrainingOps, Trunk, Weights, nests
from distrl.networks.actions import action_width

_MAX_WEIGHT = 100.0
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


def expectile_loss(ops: TrainingOps, error: Array, expectile: Array) -> Array:
    """Returns the squares of `error [N]`. Those above 0 count by `expectile`, and the others by the rest of 1."""
    return ops.where(error > 0, expectile, 1 - expectile) * ops.square(error)


def advantage_weights(ops: TrainingOps, advantage: Array, greed: Array) -> Array:
    """Returns weights with a mean of 1 for `advantage [N]`. Standardising frees `greed` from the rewards' size."""
    scores = greed * (advantage - ops.mean(advantage)) / (ops.std(advantage) + 1e-12)
    weights = ops.exp(ops.minimum(scores, math.log(_MAX_WEIGHT)))
    return weights / ops.mean(weights)


class IQLPolicy(BCPolicy):
    """BC's actor, with two critics of actions and one of states, which share another trunk."""

    def __init__(self, config: IQL, spaces: Spaces) -> None:
        super().__init__(config, spaces)
        self._critic_trunk = trunk = Trunk("critic/trunk", spaces.observation, config.encoders)
        self._actions: list[Spec] = nests.leaves(spaces.action)
        q_inputs = trunk.size + sum(map(action_width, self._actions))
        self._critics = [MLP(name, q_inputs, config.hidden_sizes, 1, config.activation) for name in _HEADS[:2]]
        self._value = MLP(_HEADS[2], trunk.size, config.hidden_sizes, 1, config.activation)
        self.layers = [*self.layers, *self._critics, self._value, trunk]

    def initial_weights(self, rng: np.random.Generator) -> Weights:
        return super().initial_weights(rng) | RewardUnit.initial_weights()

    def value(self, ops: Ops, weights: Weights, observation: Nest, state: Nest) -> Array:
        features = self.critic_features(ops, weights, self.normalizer(ops, weights, observation))
        return RewardUnit.to_env(weights, self.unit_value(ops, weights, features))

    def critic_features(self, ops: Ops, weights: Weights, observation: Nest) -> Array:
        """Returns the critics' features `[N, size]` of a normalised `observation [N, ...]`."""
        return self._critic_trunk(ops, weights, observation)[0]

    def unit_value(self, ops: Ops, weights: Weights, features: Array) -> Array:
        """Returns the states' values `[N]`, in the learner's unit of rewards."""
        return ops.reshape(self._value(ops, weights, features), (-1,))

    def q_values(self, ops: Ops, weights: Weights, features: Array, action: Nest) -> list[Array]:
        """Returns both critics' values `[N]` of `action [N, ...]`."""

        def encoded(spec: Spec, leaf: Array) -> Array:
            if spec.categorical:
                leaf = ops.one_hot(leaf, int(spec.choices.max()))
            return ops.reshape(leaf, (-1, action_width(spec)))

        inputs = ops.concat([features, *map(encoded, self._actions, nests.leaves(action))])
        return [ops.reshape(critic(ops, weights, inputs), (-1,)) for critic in self._critics]


class Fixed(NamedTuple):
    """The weights at the start of a step, which a loss reads without training them."""

    critics: Weights
    targets: Weights


class IQLLearner(ReplayLearner):
    """Trains an `IQLPolicy`. A variation overrides `training_rewards`, `critic_loss` or `actor_loss`."""

    policy: IQLPolicy
    loss_name = "loss/actor"  # The critics' losses grow as their values do.
    _is_pure = True

    def __init__(self, config: IQL, policy: IQLPolicy, seed: int) -> None:
        super().__init__(config, policy, seed)
        self.data = Transitions(config)
        self.reward_unit = RewardUnit(self._rescale)
        weights = policy.network_weights(np.random.default_rng(seed))
        self._actor = Trainable("actor", with_prefix(weights, "actor/"), config.optimizer)
        self._critics = Trainable("critic", with_prefix(weights, "critic/"), config.optimizer)
        self._targets = Variables("target", with_prefix(weights, "critic/"))
        xla = suits_xla(policy, self._critics.weights.size, config.batch_size)
        self.assemble(self._actor, self._critics, self._targets, self.data, self.reward_unit, xla=xla)

    def step(self, rows: Nest, draw: Nest, hyper: Terms) -> Terms:
        batch = self.data.minibatch(rows, draw)
        critics = self._critics.weights.tensors()
        self._targets.move_towards(critics, hyper["tau"])
        critic_loss = functools.partial(self.critic_loss, hyper=hyper, fixed=Fixed(critics, self._targets.tensors()))
        critic_terms = self._critics.minimize(critic_loss, batch, hyper["learning_rate"])
        del critic_terms["loss"]
        batch["weight"] = advantage_weights(self.ops, critic_terms.pop("each/advantage"), hyper["greed"])
        actor_loss = functools.partial(self.actor_loss, hyper=hyper)
        actor_terms = self._actor.minimize(actor_loss, batch, hyper["learning_rate"])
        return {"loss/actor": actor_terms.pop("loss"), **critic_terms, **actor_terms}

    def critic_loss(self, weights: Weights, batch: Nest, hyper: Terms, fixed: Fixed) -> Terms:
        """Returns the `loss` of the critics' `weights`, their metrics and `each/advantage`, each `[N]`."""
        ops, policy = self.ops, self.policy
        target_features = policy.critic_features(ops, fixed.targets, batch["observation"])
        target_q = ops.minimum(*policy.q_values(ops, fixed.targets, target_features, batch["action"]))
        next_features = policy.critic_features(ops, fixed.critics, batch["next_observation"])
        next_value = ops.stop_gradient(policy.unit_value(ops, fixed.critics, next_features))
        target = batch["reward"] + batch["discount"] * next_value

        features = policy.critic_features(ops, weights, batch["observation"])
        first_q, second_q = policy.q_values(ops, weights, features, batch["action"])
        value = policy.unit_value(ops, weights, features)
        q_loss = 0.5 * (ops.square(first_q - target) + ops.square(second_q - target))
        advantage = target_q - value
        value_loss = expectile_loss(ops, advantage, hyper["expectile"])
        metrics = {"loss/critic": q_loss, "loss/value": value_loss, "policy/value": value}
        return metrics | {"loss": q_loss + value_loss, "each/advantage": advantage}

    def actor_loss(self, weights: Weights, batch: Nest, hyper: Terms) -> Terms:
        """Returns the `loss` of the actor's `weights` and its metrics, each `[N]`. It copies by `batch["weight"]`."""
        distribution = self.policy.distribution(self.ops, weights, batch["observation"])
        loss = -batch["weight"] * distribution.log_prob(batch["action"])
        return {"loss": loss, "policy/entropy": distribution.entropy()}

    def _rescale(self, factor: float, shift: float) -> None:
        for critics in (self._critics.weights, self._targets):
            for head in _HEADS:
                critics.rescale(f"{head}/output", factor, shift)
