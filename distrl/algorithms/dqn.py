"""Deep Q-learning (Mnih et al., 2015).

It has double targets (van Hasselt et al., 2016), a dueling head (Wang et al., 2016) and n-step returns. An action of
several entries is worth the mean of a value for each (Seyde et al., 2023).
"""

import dataclasses
import functools
from typing import Literal

import numpy as np

from distrl import ConfigError
from distrl.learning import (
    Clock,
    Count,
    Fraction,
    NeuralPolicy,
    PolicyStep,
    Positive,
    QLearning,
    ReplayLearner,
    RewardUnit,
    Schedule,
    SettingError,
    Terms,
    Trainable,
    Variables,
    flatten_time,
    suits_xla,
)
from distrl.networks import LSTM, MLP, Array, Legality, Nest, Ops, RecurrentCore, Spaces, Spec, Weights
from distrl.networks.ensemble import Ensemble

_OUTLIERS = 0.01  # The loss's gradient is bounded, so a few large rewards need not set the unit.


@dataclasses.dataclass(frozen=True)
class DQN(QLearning):
    """Off-policy, for a Discrete or a MultiDiscrete action.

    Attributes:
        epsilon: The chance that an action, or each of its entries, is random. It follows the whole run's env steps.
        double: Choose the next action with the trained network, and value it with the target network.
        dueling: Predict a state's value and each action's advantage separately.
        target_update_period: Env steps between copies to the target network.
        max_grad_norm: The limit on the gradient.
        collector_epsilons: If set, collector `task` uses entry `task` modulo their number, in place of `epsilon`, as in
            Ape-X (Horgan et al., 2018).
        lstm_size: Short for an `LSTM` of this size as the `recurrent_core`.
        ensemble: The number of Q networks. If there are several, each has a fixed random prior. Collectors act by the
            highest of their values, which leads to what is least known, and eval by the mean.
        prior_scale: The size of those priors, in the learner's unit of rewards. Larger ones explore for longer.
    """

    more_hyperparameters = ("epsilon",)

    learning_rate: Schedule = 5e-4
    anneal: tuple[Literal["learning_rate"], ...] = ("learning_rate",)
    batch_size: Count = 64
    updates_per_step: Positive = 0.25
    epsilon: Schedule = ((0, 1.0), (20_000, 0.05))
    double: bool = True
    dueling: bool = True
    target_update_period: Count = 500
    max_grad_norm: Positive | None = 10.0
    hidden_sizes: tuple[Count, ...] = (128, 128)
    collector_epsilons: tuple[Fraction, ...] = ()
    lstm_size: Count | None = None
    ensemble: Count = 1
    prior_scale: Positive = 2.0

    def check(self) -> None:
        if self.lstm_size and self.recurrent_core:
            raise SettingError(self, "recurrent_core", "is set, and so is DQN.lstm_size. Set that to None.")
        if max(dict(self.epsilon).values() if isinstance(self.epsilon, tuple) else [self.epsilon]) > 1:
            raise SettingError(self, "epsilon", f"is {self.epsilon!r}, but is a chance, so it must be from 0 to 1.")
        super().check()

    @property
    def core(self) -> RecurrentCore | None:
        return LSTM(self.lstm_size) if self.lstm_size else self.recurrent_core

    def for_collector(self, weights: Weights, task: int) -> Weights:
        if not self.collector_epsilons or weights["warming_up"]:
            return weights
        epsilon = self.collector_epsilons[task % len(self.collector_epsilons)]
        return weights | {"epsilon": np.array(epsilon, np.float32)}

    def policy(self, spaces: Spaces) -> "DQNPolicy":
        if not (isinstance(spaces.action, Spec) and spaces.action.categorical):
            raise ConfigError("DQN needs a Discrete or a MultiDiscrete action, and this env's is not. Use SAC or PPO.")
        return DQNPolicy(self, spaces)

    def learner(self, policy: "DQNPolicy", seed: int) -> "DQNLearner":
        return DQNLearner(self, policy, seed)


class DQNPolicy(NeuralPolicy):
    """One or more Q networks. It also explores by the `epsilon` among its weights.

    In shapes, `K` counts the networks, `E` the entries of an action, and `W` the choices of all entries.
    """

    def __init__(self, config: DQN, spaces: Spaces) -> None:
        super().__init__(config, spaces, "q/trunk", config.core)
        self._entries, self._depth = spaces.action.size, int(spaces.action.choices.max())
        actions = self._entries * self._depth
        self._legality = Legality(spaces)
        self.members = config.ensemble
        shape = ("q", self.trunk.size, config.hidden_sizes, actions + config.dueling, config.activation)
        self._network: MLP | Ensemble
        if self.members == 1:
            self._network = MLP(*shape, normalized=config.normalize_critics)
        else:
            self._network = Ensemble(*shape, self.members, config.prior_scale)
        self.layers = [self._network]
        # Q = value + advantage - mean(advantage), as one matrix product.
        centering = np.kron(np.eye(self._entries), np.eye(self._depth) - 1 / self._depth)
        dueling = np.vstack([centering, np.ones(actions)]).astype(np.float32)
        self._dueling = dueling if config.dueling else None

    def initial_weights(self, rng: np.random.Generator) -> Weights:
        exploration = {"epsilon": np.ones((), np.float32), "warming_up": np.ones((), np.float32)}
        return super().initial_weights(rng) | RewardUnit.initial_weights() | exploration

    def act(self, ops: Ops, weights: Weights, observation: Nest, state: Nest, greedy: bool) -> PolicyStep:
        features, next_state = self.look(ops, weights, observation, state)
        scores = self._scores(ops, weights, features, greedy)
        if not greedy:
            by_entry = ops.reshape(scores, (-1, self._depth))
            explore = ops.uniform_like(by_entry[:, :1]) < weights["epsilon"]
            scores = ops.reshape(ops.where(explore, ops.uniform_like(by_entry), by_entry), (-1, scores.shape[-1]))
        action = ops.reshape(self.best_action(ops, scores, observation), (-1, *self.spaces.action.shape))
        return self.policy_step(action, state, next_state)

    def value(self, ops: Ops, weights: Weights, observation: Nest, state: Nest) -> Array:
        values = self._scores(ops, weights, self.look(ops, weights, observation, state)[0], greedy=True)
        best = self.value_of(ops, values, self.best_action(ops, values, observation))
        return RewardUnit.to_env(weights, best)

    def probabilities(self, ops: Ops, weights: Weights, observation: Nest, state: Nest) -> list[Array]:
        values = self._scores(ops, weights, self.look(ops, weights, observation, state)[0], greedy=False)
        best = ops.one_hot(self.best_action(ops, values, observation), self._depth)
        uniform = ops.softmax(ops.reshape(self._legality.restrict(ops, 0 * values, observation), (-1, self._depth)))
        return [ops.reshape(best + weights["epsilon"] * (uniform - best), (-1, self._entries, self._depth))]

    def q_values(self, ops: Ops, weights: Weights, features: Array) -> Array:
        """Returns each network's value `[N, K * W]` of each choice of each entry, in the learner's unit of rewards."""
        outputs = self._network(ops, weights, features)
        if self._dueling is None:
            return outputs
        values = ops.reshape(outputs, (-1, len(self._dueling))) @ ops.constant(self._dueling)
        return ops.reshape(values, (-1, self.members * self._entries * self._depth))

    def best_action(self, ops: Ops, scores: Array, observation: Nest) -> Array:
        """Returns the legal choices `[N * K * E]` with the highest of `scores [N, K * W]`. `K` may be 1."""
        members = scores.shape[-1] // (self._entries * self._depth)
        legal = [self._legality.restrict(ops, one, observation) for one in _parts(ops, scores, members)]
        return ops.argmax(ops.reshape(ops.concat(legal), (-1, self._depth)))

    def value_of(self, ops: Ops, values: Array, action: Array) -> Array:
        """Returns the value `[N * K]` of each network's own `action`, given the `q_values`."""
        picked = ops.pick(ops.reshape(values, (-1, self._depth)), ops.reshape(action, (-1,)))
        return picked if self._entries == 1 else ops.sum(ops.reshape(picked, (-1, self._entries))) / self._entries

    def _scores(self, ops: Ops, weights: Weights, features: Array, greedy: bool) -> Array:
        """Returns the mean `[N, W]` of the networks' values if it is `greedy`, and else the highest."""
        each = _parts(ops, self.q_values(ops, weights, features), self.members)
        return sum(each[1:], each[0]) / self.members if greedy else functools.reduce(ops.maximum, each)


def _parts(ops: Ops, values: Array, count: int) -> list[Array]:
    return [values] if count == 1 else ops.split(values, count)


class DQNLearner(ReplayLearner):
    """Trains a `DQNPolicy`. A variation overrides `training_rewards` or `loss`."""

    config: DQN
    policy: DQNPolicy
    reward_unit: RewardUnit
    loss_name = "loss/q"
    _is_pure = True

    def __init__(self, config: DQN, policy: DQNPolicy, seed: int) -> None:
        super().__init__(config, policy, seed)
        self.data = config.cutter()
        self.reward_unit = RewardUnit(self._rescale, _OUTLIERS, awaited=float(config.ensemble > 1))
        weights = policy.network_weights(np.random.default_rng(seed))
        self._online = Trainable("q", weights, config.optimizer)
        self._target = Variables("target", weights)
        xla = suits_xla(policy, self._target.size, self.data.size)
        self.assemble(self._online, self._target, self.data, self.reward_unit, xla=xla)

    def weights(self, clock: Clock, hyper: dict[str, float]) -> Weights:
        exploration = {"epsilon": hyper["epsilon"] if clock.train_steps else 1.0, "warming_up": not clock.train_steps}
        return super().weights(clock, hyper) | {name: np.array(x, np.float32) for name, x in exploration.items()}

    def train(
        self, rows: Nest, draws: Nest, count: int, clock: Clock, hyper: dict[str, float], rng: np.random.Generator
    ) -> Terms:
        """Adds to each draw whether its step ends by copying the weights to the target network."""
        period = max(1, round(self.config.target_update_period * self.config.updates_per_step))
        copies = (clock.train_steps + 1 + np.arange(self.data.most_updates)) % period == 0
        # Huber's loss finds the mean only of errors below its threshold, so that must cover a rare large reward.
        hyper = hyper | {"huber_threshold": max(1.0, self.reward_unit.largest)}
        return self.run_steps(rows, hyper, (draws, copies.astype(np.float32)), count)

    def step(self, rows: Nest, draw: Nest, hyper: Terms) -> Terms:
        chosen, copy_rate = draw
        loss = functools.partial(self.loss, hyper=hyper, targets=self._target.tensors())
        batch = self.data.minibatch(rows, chosen)
        mask = chosen.get("mask")
        terms = self._online.minimize(loss, batch, hyper["learning_rate"], mask, self.config.max_grad_norm)
        self._target.move_towards(self._online.weights.tensors(), copy_rate)
        return {"loss/q": terms.pop("loss"), **terms}

    def loss(self, weights: Weights, batch: Nest, hyper: Terms, targets: Weights) -> Terms:
        """Returns Huber's `loss` of the TD errors, and the metrics, each `[N]`. `targets` is the target network."""
        ops = self.ops
        values = self._sequence_values if self.policy.is_recurrent else self._transition_values
        value, next_value = values(weights, targets, batch)
        target = batch["reward"][..., None] + batch["discount"][..., None] * next_value
        error = ops.abs(value - ops.stop_gradient(target))
        quadratic = ops.minimum(error, hyper["huber_threshold"])
        weight = batch["weight"][:, None] if self.policy.is_recurrent else batch["weight"]
        huber = weight * ops.mean(0.5 * quadratic * quadratic / hyper["huber_threshold"] + error - quadratic, -1)
        terms = {"loss": huber, "policy/value": ops.mean(value, -1), **self.data.errors(ops.mean(error, -1))}
        return {name: ops.reshape(term, [-1]) for name, term in terms.items()}

    def _transition_values(self, weights: Weights, targets: Weights, batch: Nest) -> tuple[Array, Array]:
        """Returns each network's value `[N, K]` of each action taken, and of the row to bootstrap from."""
        following = {"observation": batch["next_observation"]}
        # With a copy of the weights, the network runs as in inference.
        online = self._q_values(dict(weights), following) if self.config.double else None
        next_value = self._best_value(online, self._q_values(targets, following), batch["next_observation"])
        return self._taken_value(self._q_values(weights, batch), batch["action"]), next_value

    def _sequence_values(self, weights: Weights, targets: Weights, batch: Nest) -> tuple[Array, Array]:
        """Returns the same as `_transition_values`, as `[B, L, K]`, for a minibatch of windows."""
        ops = self.ops
        shape = (*batch["first"].shape, self.policy.members)
        online = self._q_values(weights, batch)
        observation = flatten_time(batch["observation"])
        best = self._best_value(online if self.config.double else None, self._q_values(targets, batch), observation)
        taken = ops.reshape(self._taken_value(online, batch["action"]), shape)
        return taken[:, :-1], ops.gather(ops.reshape(best, shape), batch["next_row"], batch_dims=1)

    def _q_values(self, weights: Weights, batch: Nest) -> Array:
        return self.policy.q_values(self.ops, weights, self.policy.features(self.ops, weights, batch))

    def _taken_value(self, values: Array, action: Array) -> Array:
        ops, policy = self.ops, self.policy
        repeated = ops.concat([ops.reshape(action, (-1, policy.spaces.action.size))] * policy.members)
        return ops.reshape(policy.value_of(ops, values, repeated), (-1, policy.members))

    def _best_value(self, online: Array | None, target: Array, observation: Nest) -> Array:
        """Returns the `target` value of the action that is best by the `online` values, or else by its own."""
        best = self.policy.best_action(self.ops, target if online is None else online, observation)
        return self.ops.reshape(self.policy.value_of(self.ops, target, best), (-1, self.policy.members))

    def _rescale(self, factor: float, shift: float) -> None:
        for network in (self._online.weights, self._target):
            network.rescale("q/output", factor, shift)
