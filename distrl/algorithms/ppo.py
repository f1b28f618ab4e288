"""Proximal policy optimisation (Schulman et al., 2017).

Collectors act with weights that are an update or two old. So the clipping is centred on the weights at the start of
the update, and an importance weight corrects for the ones that acted (the decoupled objective of Hilton et al., 2021).
With no lag this is plain PPO.
"""

import dataclasses
import math
from typing import Literal

import numpy as np

from distrl.algorithms import returns
from distrl.algorithms.training import (
    Compiled,
    Composite,
    Fused,
    Terms,
    Trainable,
    averages,
    gather,
    suits_xla,
    with_prefix,
)
from distrl.core import nests
from distrl.core.algorithm import Algorithm, Clock, Overflow, ReplayPlan, Update
from distrl.core.lazy import tf
from distrl.core.nests import Nest
from distrl.core.settings import Count, Fraction, Positive, Schedule, SettingError, Whole, scheduled
from distrl.core.specs import Spaces
from distrl.core.types import Array, PolicyStep, Trajectory, Weights, steps_of
from distrl.networks.actions import ActionHead, Distribution
from distrl.networks.encoders import Encoder
from distrl.networks.layers import MLP, Activation
from distrl.networks.ops import Ops, TensorFlowOps
from distrl.networks.statistics import RunningMoments

_MAX_IMPORTANCE = 2.0


@dataclasses.dataclass(frozen=True)
class PPO(Algorithm):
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
        max_grad_norm: The limit on the actor's gradient, and on the critic's.
        max_policy_lag: Steps taken with weights more than this many versions old are masked.
        normalize_returns: Have the critic predict in units of the returns' running mean and deviation.
        hidden_sizes: The hidden layers of the actor, and of the critic.
        activation: What follows each hidden layer.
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
    hidden_sizes: tuple[Count, ...] = (64, 64)
    activation: Activation = "tanh"
    initial_std: Positive = 0.6

    def check(self) -> None:
        if self.batch_episodes is None and self.batch_size % self.sequence_length:
            problem = f"is {self.batch_size}, but must be a multiple of PPO.sequence_length, {self.sequence_length}."
            raise SettingError(self, "batch_size", problem)

    def replay(self, num_envs: int) -> ReplayPlan:
        batch = self.batch_episodes or self.batch_size // self.sequence_length
        # The round that completes a batch does not fit, so its collector waits for the learner to take the batch.
        # That keeps the lag at one version, while collecting and training still overlap.
        capacity = max(1, batch - num_envs)
        if self.batch_episodes:
            return ReplayPlan("episode", self.max_episode_steps, batch, capacity, on_overflow=self.on_overflow)
        return ReplayPlan("pack", self.sequence_length, batch, capacity)

    def policy(self, spaces: Spaces) -> "PPOPolicy":
        return PPOPolicy(self, spaces)

    def learner(self, policy: "PPOPolicy", seed: int) -> "PPOLearner":
        return PPOLearner(self, policy, seed)

    def hyperparameters(self, env_steps: int, max_env_steps: int | None) -> dict[str, float]:
        names = ("gamma", "gae_lambda", "learning_rate", "clip_range", "entropy_weight")
        return scheduled(self, names, self.anneal, env_steps, max_env_steps)


class PPOPolicy:
    needs_tensorflow = False

    def __init__(self, config: PPO, spaces: Spaces) -> None:
        self.spaces = spaces
        self._encoder = Encoder(spaces.observation)
        self._head = ActionHead("actor", spaces.action, config.initial_std)
        inputs, hidden = self._encoder.size, config.hidden_sizes
        self._actor = MLP("actor", inputs, hidden, self._head.size, config.activation, output_gain=0.01)
        self._critic = MLP("critic", inputs, hidden, 1, config.activation, output_gain=1.0)

    def initial_weights(self, rng: np.random.Generator) -> Weights:
        weights = self._actor.initial_weights(rng) | self._head.initial_weights() | self._critic.initial_weights(rng)
        return weights | RunningMoments("critic_returns").weights()

    def initial_state(self, batch: int) -> Nest:
        return ()

    def act(self, ops: Ops, weights: Weights, observation: Nest, state: Nest, greedy: bool) -> PolicyStep:
        distribution = self.distribution(ops, weights, observation)
        action = distribution.sample(greedy)
        return PolicyStep(action, state, {"log_prob": distribution.log_prob(action)})

    def value(self, ops: Ops, weights: Weights, observation: Nest, state: Nest) -> Array:
        unit_value = self.unit_value(ops, weights, observation)
        return unit_value * weights["critic_returns/std"] + weights["critic_returns/mean"]

    def distribution(self, ops: Ops, weights: Weights, observation: Nest) -> Distribution:
        return self._head(ops, weights, self._actor(ops, weights, self._encoder(ops, observation)))

    def unit_value(self, ops: Ops, weights: Weights, observation: Nest) -> Array:
        """The value in units of the returns' running statistics."""
        return ops.reshape(self._critic(ops, weights, self._encoder(ops, observation)), (-1,))


class PPOLearner(Composite):
    def __init__(self, config: PPO, policy: PPOPolicy, seed: int) -> None:
        self._config, self._policy, self._seed, self._ops = config, policy, seed, TensorFlowOps()
        weights = policy.initial_weights(np.random.default_rng(seed))
        self._actor = Trainable("actor", with_prefix(weights, "actor/"), epsilon=1e-5)
        self._critic = Trainable("critic", with_prefix(weights, "critic/"), epsilon=1e-5)
        self._returns = RunningMoments("critic_returns")
        self.parts = [self._actor, self._critic, self._returns]
        plan = config.replay(1)
        self._minibatch_size = math.ceil(plan.batch * plan.length / config.minibatches)
        xla = suits_xla(self._actor.weights.size, self._minibatch_size)
        self._assess, self._train = Compiled(self._assess_rows, xla), Fused(self._step, xla)

    def weights(self, clock: Clock, hyper: dict[str, float]) -> Weights:
        return self._actor.weights.arrays() | self._critic.weights.arrays() | self._returns.weights()

    def update(
        self, items: Trajectory, clock: Clock, hyper: dict[str, float], chances: np.ndarray | None = None
    ) -> Update:
        usable, metrics = self._usable_steps(items, clock)
        if not usable.any():
            return Update(np.zeros(0), metrics)
        rows = self._rows_to_train_on(items, usable, hyper)
        order, mask = self._deal(np.flatnonzero(usable), np.random.default_rng((self._seed, clock.train_steps)))
        terms = self._train(rows, (order, mask), int(mask.any(1).sum()), hyper)
        losses = terms["loss/policy"] + terms["loss/value"]
        return Update(losses, metrics | averages(terms))

    def _usable_steps(self, items: Trajectory, clock: Clock) -> tuple[np.ndarray, dict[str, float]]:
        valid = steps_of(items)
        current = valid & (steps_of(items, items.policy_info["generation"]) == clock.generation)
        lag = clock.version - steps_of(items, items.policy_info["version"])
        usable = current & (lag <= self._config.max_policy_lag)
        metrics = {"policy/masked_share": float((valid & ~usable).sum() / max(valid.sum(), 1))}
        if current.any():
            metrics["policy/lag"] = float(lag[current].mean())
        return usable, metrics

    def _rows_to_train_on(self, items: Trajectory, usable: np.ndarray, hyper: dict[str, float]) -> dict[str, Nest]:
        """Flattens `[B, L+1]` items into `[B * L]` rows, each with its advantage and its value target."""
        shape = items.step_type.shape
        unit_values, log_probs = self._assess(nests.merge_axes((items.observation, items.action)))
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
            "observation": nests.map_leaves(lambda leaf: steps_of(items, leaf), items.observation),
            "action": nests.map_leaves(lambda leaf: steps_of(items, leaf), items.action),
            "log_prob": log_probs,
            "advantage": advantages * np.exp(np.minimum(drift, np.float32(math.log(_MAX_IMPORTANCE)))),
            "target": (targets - mean) / std,
        }
        return nests.merge_axes(rows)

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

    def _assess_rows(self, rows: tuple[Nest, Nest]) -> tuple[Array, Array]:
        observation, action = rows
        distribution = self._policy.distribution(self._ops, self._actor.weights.tensors(), observation)
        values = self._policy.unit_value(self._ops, self._critic.weights.tensors(), observation)
        return values, distribution.log_prob(action)

    def _step(self, rows: Nest, dealt: tuple[Array, Array], hyper: Terms) -> Terms:
        def policy_loss(weights: Weights, batch: Nest) -> Terms:
            distribution = self._policy.distribution(self._ops, weights, batch["observation"])
            log_ratio = distribution.log_prob(batch["action"]) - batch["log_prob"]
            # Far from the start of the update, the ratio would overflow.
            ratio = tf.exp(tf.minimum(log_ratio, 10.0))
            clipped = tf.clip_by_value(ratio, 1 - hyper["clip_range"], 1 + hyper["clip_range"])
            gain = tf.minimum(ratio * batch["advantage"], clipped * batch["advantage"])
            entropy = distribution.entropy() + tf.zeros_like(gain)
            return {
                "loss": -gain - hyper["entropy_weight"] * entropy,
                "policy/entropy": entropy,
                "policy/kl": ratio - 1 - log_ratio,
                "policy/clipped_share": tf.cast(ratio != clipped, tf.float32),
            }

        def value_loss(weights: Weights, batch: Nest) -> Terms:
            values = self._policy.unit_value(self._ops, weights, batch["observation"])
            return {"loss": 0.5 * tf.square(values - batch["target"])}

        order, mask = dealt
        batch = gather(rows, order)
        terms = self._actor.minimize(policy_loss, batch, hyper["learning_rate"], mask, self._config.max_grad_norm)
        critic = self._critic.minimize(value_loss, batch, hyper["learning_rate"], mask, self._config.max_grad_norm)
        return {"loss/policy": terms.pop("loss"), "loss/value": critic["loss"], **terms}
