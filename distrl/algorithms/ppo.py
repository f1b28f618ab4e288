"""Proximal policy optimisation (Schulman et al., 2017).

Collectors act with weights that are an update or two old. So the clipping is centred on the weights at the start of
the update, and an importance weight corrects for the ones that acted (the decoupled objective of Hilton et al., 2021).
With no lag this is plain PPO.
"""

import dataclasses
import math
from typing import Literal

import numpy as np

from distrl.core import nests
from distrl.core.algorithm import Clock, Overflow, ReplaySpec, Update
from distrl.core.lazy import tf
from distrl.core.nests import Nest
from distrl.core.settings import Count, Fraction, Positive, Schedule, SettingError, Whole, scheduled
from distrl.core.specs import Spaces
from distrl.core.types import PLAYER, Array, PolicyStep, Trajectory, Weights, steps_of
from distrl.learning import returns, sizing
from distrl.learning.fused import averages
from distrl.learning.lag import usable_steps
from distrl.learning.neural import Neural, NeuralLearner, NeuralPolicy, as_sequences
from distrl.learning.training import Terms, Trainable, agent_losses, agents_of, flatten_time, gather, with_prefix
from distrl.learning.xla import suits_xla
from distrl.networks.actions import ActionHead, Distribution
from distrl.networks.compiled import Compiled
from distrl.networks.layers import MLP, Activation
from distrl.networks.ops import Ops
from distrl.networks.statistics import RunningMoments

_MAX_IMPORTANCE = 2.0


@dataclasses.dataclass(frozen=True)
class PPO(Neural):
    """On-policy, for every kind of action.

    Attributes:
        gamma: The discount per step.
        gae_lambda: How far advantages look ahead: 0 is one step, 1 is to the end of the item.
        learning_rate: Adam's step size.
        clip_range: How far an update may move the probability of an action, as a share of it.
        entropy_weight: The weight of the entropy bonus.
        anneal: Which of the last three fall in a straight line to 0 at `max_env_steps`.
        batch_size: Env steps in a batch of packed windows, from all collectors together.
        sequence_length: Env steps in a window.
        batch_episodes: If set, a batch is this many whole episodes, in place of windows.
        max_episode_steps: The longest whole episode. Shorter ones are padded to it.
        on_overflow: What happens to a longer episode.
        epochs: Passes over each batch.
        minibatches: Updates in each pass.
        max_grad_norm: The limit on the gradient.
        max_policy_lag: Steps taken with weights more than this many versions old are masked.
        normalize_returns: Have the critic predict in units of the returns' running mean and deviation.
        value_weight: The weight of the critic's loss, which matters where it shares encoders or an LSTM.
        lstm_size: If set, an LSTM of this size follows the encoders, and minibatches are whole items.
        initial_std: The first standard deviation of continuous actions, whose bounds lie at -1 and 1.
    """

    gamma: Fraction = 0.99
    gae_lambda: Fraction = 0.95
    learning_rate: Schedule = 5e-4
    clip_range: Schedule = 0.2
    entropy_weight: Schedule = 0.0
    anneal: tuple[Literal["learning_rate", "clip_range", "entropy_weight"], ...] = ()
    batch_size: Count = 2048
    sequence_length: Count = 64
    batch_episodes: Count | None = None
    max_episode_steps: Count = 1000
    on_overflow: Overflow = "error"
    epochs: Count = 10
    minibatches: Count = 16
    max_grad_norm: Positive | None = 0.5
    max_policy_lag: Whole = 8
    normalize_returns: bool = True
    value_weight: Positive = 0.5
    lstm_size: Count | None = None
    activation: Activation = "tanh"
    initial_std: Positive = 0.6

    def check(self) -> None:
        if self.batch_episodes is None and self.batch_size % self.sequence_length:
            problem = f"is {self.batch_size}, but must be a multiple of PPO.sequence_length, {self.sequence_length}."
            raise SettingError(self, "batch_size", problem)

    def replay(self, num_envs: int) -> ReplaySpec:
        batch = self.batch_episodes or self.batch_size // self.sequence_length
        capacity = sizing.queue_capacity(batch, num_envs)
        if self.batch_episodes:
            return ReplaySpec("episode", self.max_episode_steps, batch, capacity, on_overflow=self.on_overflow)
        return ReplaySpec("pack", self.sequence_length, batch, capacity)

    def policy(self, spaces: Spaces) -> "PPOPolicy":
        return PPOPolicy(self, spaces)

    def learner(self, policy: "PPOPolicy", seed: int) -> "PPOLearner":
        return PPOLearner(self, policy, seed)

    def hyperparameters(self, env_steps: int, max_env_steps: int | None) -> dict[str, float]:
        names = ("gamma", "gae_lambda", "learning_rate", "clip_range", "entropy_weight")
        return scheduled(self, names, self.anneal, env_steps, max_env_steps)


class PPOPolicy(NeuralPolicy):
    """The actor and the critic share the trunk, which for plain numbers has no weights."""

    def __init__(self, config: PPO, spaces: Spaces) -> None:
        super().__init__(config, spaces, "trunk", config.lstm_size)
        self._head = ActionHead("actor", spaces, config.initial_std)
        inputs, hidden = self.trunk.size, config.hidden_sizes
        self._actor = MLP("actor", inputs, hidden, self._head.size, config.activation, output_gain=0.01)
        self._critic = MLP("critic", inputs, hidden, 1, config.activation, output_gain=1.0)

    def initial_weights(self, rng: np.random.Generator) -> Weights:
        weights = self._actor.initial_weights(rng) | self._head.initial_weights() | self._critic.initial_weights(rng)
        weights |= self.trunk.initial_weights(rng) | self.normalizer.initial_weights()
        return weights | RunningMoments("critic_returns").weights()

    def act(self, ops: Ops, weights: Weights, observation: Nest, state: Nest, greedy: bool) -> PolicyStep:
        features, next_state = self._look(ops, weights, observation, state)
        distribution = self.distribution(ops, weights, features, observation)
        action = distribution.sample(greedy)
        return self._step(action, state, next_state, log_prob=distribution.log_prob(action))

    def value(self, ops: Ops, weights: Weights, observation: Nest, state: Nest) -> Array:
        unit_value = self.unit_value(ops, weights, self._look(ops, weights, observation, state)[0])
        return unit_value * weights["critic_returns/std"] + weights["critic_returns/mean"]

    def distribution(self, ops: Ops, weights: Weights, features: Array, observation: Nest) -> Distribution:
        return self._head(ops, weights, self._actor(ops, weights, features), observation)

    def unit_value(self, ops: Ops, weights: Weights, features: Array) -> Array:
        """The value in units of the returns' running statistics."""
        return ops.reshape(self._critic(ops, weights, features), (-1,))


class PPOLearner(NeuralLearner):
    """Minibatches are dealt from rows, or for a recurrent policy from whole items."""

    def __init__(self, config: PPO, policy: PPOPolicy, seed: int) -> None:
        super().__init__(config, policy, seed)
        self._config, self._policy = config, policy
        weights = with_prefix(policy.initial_weights(np.random.default_rng(seed)), ("actor/", "critic/", "trunk/"))
        self._network, self._returns = Trainable("ppo", weights, epsilon=1e-5), RunningMoments("critic_returns")
        self.parts = [self._network, self._returns, self._statistics]
        spec = config.replay(1)
        self._minibatch_size = math.ceil(spec.batch * (1 if policy.is_recurrent else spec.length) / config.minibatches)
        xla = suits_xla(policy, self._network.weights.size // 2, self._minibatch_size)
        self._assess = Compiled(self._assess_rows, xla)
        self._fuse(xla)

    def weights(self, clock: Clock, hyper: dict[str, float]) -> Weights:
        return self._network.weights.arrays() | self._returns.weights() | self._statistics.weights()

    def update(
        self, items: Trajectory, clock: Clock, hyper: dict[str, float], chances: np.ndarray | None = None
    ) -> Update:
        usable, metrics = usable_steps(items, clock, self._config.max_policy_lag)
        if not (normalized := self._normalized(items, usable)):
            return Update(np.zeros(0), metrics)
        rows, drift = self._rows_to_train_on(normalized, usable, hyper)
        dealable = np.flatnonzero(usable.any(1) if self._policy.is_recurrent else usable)
        order, mask = self._deal(dealable, self._rng(clock))
        count = int(mask.any(1).sum())
        if self._policy.is_recurrent:
            mask = mask[..., None] & usable[order]
        terms = self._train(rows, (order, mask), count, hyper)
        return Update(
            terms["loss/total"], metrics | {"policy/log_prob_drift": drift} | averages(terms), None, agent_losses(terms)
        )

    def _rows_to_train_on(self, items: Trajectory, usable: np.ndarray, hyper: dict[str, float]) -> tuple[Nest, float]:
        """Gives each step its advantage and its value target. Also returns the mean drift of the log-probs."""
        shape, recurrent = items.step_type.shape, self._policy.is_recurrent
        inputs = as_sequences(items) if recurrent else {"observation": items.observation, "action": items.action}
        unit_values, log_probs = self._assess(inputs if recurrent else nests.merge_axes(inputs))
        mean, std = self._returns.weights().values()
        values, log_probs = unit_values.reshape(shape) * std + mean, steps_of(items, log_probs.reshape(shape))
        rewards, discounts = steps_of(items, items.reward), steps_of(items, items.discount)
        advantages = returns.advantages(rewards, discounts, values, usable, hyper["gamma"], hyper["gae_lambda"])
        targets = advantages + steps_of(items, values)
        if self._config.normalize_returns:
            self._returns.update(targets[usable])
            mean, std = self._returns.weights().values()
        if usable.sum() > 1:
            advantages = (advantages - advantages[usable].mean()) / (advantages[usable].std() + np.float32(1e-8))
        drift = np.where(usable, log_probs - steps_of(items, items.policy_info["log_prob"]), 0)
        rows = {
            **{k: v if k == "state" else nests.map_leaves(lambda x: steps_of(items, x), v) for k, v in inputs.items()},
            "log_prob": log_probs,
            "advantage": advantages * np.exp(np.minimum(drift, np.float32(math.log(_MAX_IMPORTANCE)))),
            "target": (targets - mean) / std,
        }
        if agents := agents_of(items):
            rows[PLAYER] = agents[PLAYER] if recurrent else np.broadcast_to(agents[PLAYER], usable.shape)
        return rows if recurrent else nests.merge_axes(rows), float(np.abs(drift[usable]).mean())

    def _deal(self, rows: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Deals the usable rows out like cards, once per epoch. Returns indices and a mask, both `[updates, size]`.

        Spare places repeat a usable row, so nothing masked reaches the network. Empty minibatches come last.
        """
        epochs, hands, size = self._config.epochs, self._config.minibatches, self._minibatch_size
        order = np.stack([np.resize(rng.permutation(rows), size * hands) for _ in range(epochs)])
        mask = np.broadcast_to(np.arange(size * hands) < len(rows), order.shape)
        order, mask = (x.reshape(epochs, size, hands).swapaxes(1, 2).reshape(-1, size) for x in (order, mask))
        filled_first = np.argsort(~mask.any(1), kind="stable")
        return order[filled_first].astype(np.int32), mask[filled_first]

    def _outputs(self, weights: Weights, batch: Nest) -> tuple[Distribution, Array, Nest]:
        """The distribution and the unit value of each row, and the batch as rows."""
        features = self._policy.features(self._ops, weights, batch)
        if self._policy.is_recurrent:
            batch = flatten_time({name: value for name, value in batch.items() if name != "state"})
        distribution = self._policy.distribution(self._ops, weights, features, batch["observation"])
        return distribution, self._policy.unit_value(self._ops, weights, features), batch

    def _assess_rows(self, batch: Nest) -> tuple[Array, Array]:
        distribution, values, rows = self._outputs(self._network.weights.tensors(), batch)
        return values, distribution.log_prob(rows["action"])

    def _step(self, rows: Nest, draw: Nest, hyper: Terms) -> Terms:
        def loss(weights: Weights, batch: Nest) -> Terms:
            distribution, values, batch = self._outputs(weights, batch)
            log_ratio = distribution.log_prob(batch["action"]) - batch["log_prob"]
            # Far from the start of the update, the ratio would overflow.
            ratio = tf.exp(tf.minimum(log_ratio, 10.0))
            clipped = tf.clip_by_value(ratio, 1 - hyper["clip_range"], 1 + hyper["clip_range"])
            gain = tf.minimum(ratio * batch["advantage"], clipped * batch["advantage"])
            entropy = distribution.entropy() + tf.zeros_like(gain)
            value_loss = 0.5 * tf.square(values - batch["target"])
            return {
                "loss": self._config.value_weight * value_loss - gain - hyper["entropy_weight"] * entropy,
                "loss/policy": -gain,
                "loss/value": value_loss,
                "policy/entropy": entropy,
                "policy/kl": ratio - 1 - log_ratio,
                "policy/clipped_share": tf.cast(ratio != clipped, tf.float32),
            }

        order, mask = draw
        terms = self._network.minimize(
            loss, gather(rows, order), hyper["learning_rate"], mask, self._config.max_grad_norm
        )
        return {"loss/total": terms.pop("loss"), **terms}
