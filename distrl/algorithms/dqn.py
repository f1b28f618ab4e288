"""Deep Q-learning (Mnih et al., 2015), with double targets (van Hasselt et al., 2016), a dueling head (Wang et al.,
2016) and n-step returns."""

import dataclasses
from typing import Literal

import numpy as np

from distrl import ConfigError
from distrl.learning import (
    Clock,
    Count,
    Fraction,
    NeuralLearner,
    NeuralPolicy,
    PolicyStep,
    Positive,
    QLearning,
    RewardUnit,
    Schedule,
    Sequences,
    SettingError,
    Terms,
    Trainable,
    Trajectory,
    Update,
    Variables,
    flatten_time,
    steps_of,
    suits_xla,
)
from distrl.networks import (
    LSTM,
    MLP,
    Array,
    Legality,
    Nest,
    Ops,
    RecurrentCore,
    Spaces,
    Spec,
    Weights,
    tf,
)

_OUTLIERS = 0.01  # The loss's gradient is bounded, so a few large rewards need not set the unit.


@dataclasses.dataclass(frozen=True)
class DQN(QLearning):
    """Off-policy, for one Discrete action.

    Attributes:
        epsilon: The share of random actions. It follows the run's env steps, whichever collectors took them.
        double: Choose the next action with the trained network, and value it with the target network.
        dueling: Predict a state's value and each action's advantage separately.
        target_update_period: Env steps between copies to the target network.
        max_grad_norm: The limit on the gradient.
        collector_epsilons: If set, collector `task` uses entry `task` modulo their number, in place of `epsilon`, as in
            Ape-X (Horgan et al., 2018).
        lstm_size: Short for an `LSTM` of this size as the `recurrent_core`.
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

    def check(self) -> None:
        if self.lstm_size and self.recurrent_core:
            raise SettingError(self, "recurrent_core", "is set, and so is DQN.lstm_size. Set that to None.")
        super().check()

    @property
    def core(self) -> RecurrentCore | None:
        return LSTM(self.lstm_size) if self.lstm_size else self.recurrent_core

    def for_collector(self, weights: Weights, task: int) -> Weights:
        if not self.collector_epsilons or weights["warming_up"]:
            return weights
        return weights | {"epsilon": np.array(self.collector_epsilons[task % len(self.collector_epsilons)], np.float32)}

    def policy(self, spaces: Spaces) -> "DQNPolicy":
        if not (isinstance(spaces.action, Spec) and spaces.action.categorical and spaces.action.size == 1):
            raise ConfigError("DQN needs one Discrete action, and this env's is something else. Use PPO (ppo.gin).")
        return DQNPolicy(self, spaces)

    def learner(self, policy: "DQNPolicy", seed: int) -> "DQNLearner":
        return DQNLearner(self, policy, seed)


class DQNPolicy(NeuralPolicy):
    def __init__(self, config: DQN, spaces: Spaces) -> None:
        super().__init__(config, spaces, "q/trunk", config.core)
        actions, self._legality = int(spaces.action.choices[0]), Legality(spaces)
        self._network = MLP("q", self.trunk.size, config.hidden_sizes, actions + config.dueling, config.activation)
        self.layers = [self._network]
        # Q = value + advantage - mean(advantage), as one matrix product.
        dueling = np.vstack([np.eye(actions) - 1 / actions, np.ones(actions)]).astype(np.float32)
        self._dueling = dueling if config.dueling else None

    def initial_weights(self, rng: np.random.Generator) -> Weights:
        exploration = {"epsilon": np.ones((), np.float32), "warming_up": np.ones((), np.float32)}
        return super().initial_weights(rng) | RewardUnit.initial_weights() | exploration

    def act(self, ops: Ops, weights: Weights, observation: Nest, state: Nest, greedy: bool) -> PolicyStep:
        features, next_state = self.look(ops, weights, observation, state)
        scores = self.q_values(ops, weights, features)
        if not greedy:
            explore = ops.uniform_like(scores[:, :1]) < weights["epsilon"]
            scores = ops.where(explore, ops.uniform_like(scores), scores)
        action = ops.reshape(self.best(ops, scores, observation), (-1, *self.spaces.action.shape))
        return self.policy_step(action, state, next_state)

    def value(self, ops: Ops, weights: Weights, observation: Nest, state: Nest) -> Array:
        values = self.q_values(ops, weights, self.look(ops, weights, observation, state)[0])
        return RewardUnit.to_env(weights, ops.pick(values, self.best(ops, values, observation)))

    def q_values(self, ops: Ops, weights: Weights, features: Array) -> Array:
        outputs = self._network(ops, weights, features)
        return outputs if self._dueling is None else outputs @ self._dueling

    def best(self, ops: Ops, scores: Array, observation: Nest) -> Array:
        return ops.argmax(self._legality.restrict(ops, scores, observation))


class DQNLearner(NeuralLearner):
    def __init__(self, config: DQN, policy: DQNPolicy, seed: int) -> None:
        super().__init__(config, policy, seed)
        self._config, self._policy = config, policy
        weights = policy.network_weights(np.random.default_rng(seed))
        self._online, self._target = Trainable("q", weights, config.optimizer), Variables("target", weights)
        self._data = config.cutter()
        side_by_side = self._data.size if isinstance(self._data, Sequences) else config.batch_size
        self._rewards = RewardUnit(self._rescale, _OUTLIERS)
        xla = suits_xla(policy, self._target.size, side_by_side)
        self.assemble(self._online, self._target, self._data, self._rewards, xla=xla)

    def weights(self, clock: Clock, hyper: dict[str, float]) -> Weights:
        exploration = {"epsilon": hyper["epsilon"] if clock.train_steps else 1.0, "warming_up": not clock.train_steps}
        arrays = {name: np.array(value, np.float32) for name, value in exploration.items()}
        return super().weights(clock, hyper) | self._rewards.weights() | arrays

    def update(
        self, items: Trajectory, clock: Clock, hyper: dict[str, float], chances: np.ndarray | None = None
    ) -> Update:
        rng = self.rng(clock)
        normalized = self.normalized(self._data.relabelled(items, rng), steps_of(items))
        if not normalized:
            return Update(np.zeros(0), {})
        scaled = self._rewards.scaled(normalized, steps_of(items), hyper["gamma"])
        self._data.keep_pace(clock)
        rows, draws, count = self._data.cut(scaled, hyper, chances, rng)
        if not count:
            return Update(np.zeros(0), {})
        period = max(1, round(self._config.target_update_period * self._config.updates_per_step))
        copies = (clock.train_steps + 1 + np.arange(self._data.most_updates)) % period == 0
        # Huber's loss finds the mean only of errors below its threshold, so that must cover a rare large reward.
        hyper = hyper | {"huber_threshold": max(1.0, self._rewards.largest)}
        terms = self.run_steps(rows, hyper, (draws, copies.astype(np.float32)), count)
        update = self._data.outcome(items, draws, terms, "loss/q")
        return update._replace(metrics=self._rewards.reported(update.metrics))

    def _rescale(self, factor: float, shift: float) -> None:
        for network in (self._online.weights, self._target):
            network.rescale("q/output", factor, shift)

    def _q(self, weights: Weights, batch: Nest) -> Array:
        return self._policy.q_values(self.ops, weights, self._policy.features(self.ops, weights, batch))

    def _worth(self, online: Array | None, target: Array, observation: Nest) -> Array:
        """The target network's value of the best action."""
        return self.ops.pick(target, self._policy.best(self.ops, target if online is None else online, observation))

    def _transition_values(self, weights: Weights, targets: Weights, batch: Nest) -> tuple[Array, Array]:
        """The value of each action taken, and of the row to bootstrap from."""
        following = {"observation": batch["next_observation"]}
        # With a copy of the weights, the network runs as in inference.
        online = self._q(dict(weights), following) if self._config.double else None
        worth = self._worth(online, self._q(targets, following), batch["next_observation"])
        return self.ops.pick(self._q(weights, batch), tf.reshape(batch["action"], [-1])), worth

    def _sequence_values(self, weights: Weights, targets: Weights, batch: Nest) -> tuple[Array, Array]:
        shape, online = batch["first"].shape, self._q(weights, batch)
        observation = flatten_time(batch["observation"])
        worth = self._worth(online if self._config.double else None, self._q(targets, batch), observation)
        taken = tf.reshape(self.ops.pick(online, tf.reshape(batch["action"], [-1])), shape)
        return taken[:, :-1], tf.gather(tf.reshape(worth, shape), batch["next_row"], batch_dims=1)

    def step(self, rows: Nest, draw: Nest, hyper: Terms) -> Terms:
        def loss(weights: Weights, batch: Nest) -> Terms:
            values = self._sequence_values if self._policy.is_recurrent else self._transition_values
            value, worth = values(weights, targets, batch)
            error = tf.abs(value - tf.stop_gradient(batch["reward"] + batch["discount"] * worth))
            near = tf.minimum(error, hyper["huber_threshold"])
            weight = batch["weight"][:, None] if self._policy.is_recurrent else batch["weight"]
            huber = weight * (0.5 * near * near / hyper["huber_threshold"] + error - near)
            terms = {"loss": huber, "policy/value": value, **self._data.errors(error)}
            return {name: tf.reshape(term, [-1]) for name, term in terms.items()}

        chosen, copy = draw
        targets, batch = self._target.tensors(), self._data.minibatch(rows, chosen)
        terms = self._online.minimize(
            loss, batch, hyper["learning_rate"], chosen.get("mask"), self._config.max_grad_norm
        )
        self._target.move_towards(self._online.weights.tensors(), copy)
        return {"loss/q": terms.pop("loss"), **terms}
