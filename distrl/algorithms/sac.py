"""Soft actor-critic with twin critics and a learned temperature (Haarnoja et al., 2018)."""

import dataclasses
import math

import numpy as np

from distrl.core.algorithm import Clock, Update
from distrl.core.errors import ConfigError
from distrl.core.lazy import tf
from distrl.core.nests import Nest
from distrl.core.settings import Count, Fraction, Positive
from distrl.core.specs import Spaces, Spec
from distrl.core.types import Array, PolicyStep, Trajectory, Weights, steps_of
from distrl.learning.neural import NeuralLearner, NeuralPolicy
from distrl.learning.off_policy import OffPolicy, Transitions
from distrl.learning.training import Terms, Trainable, Variables, with_prefix
from distrl.learning.xla import suits_xla
from distrl.networks.actions import normal_log_prob
from distrl.networks.layers import MLP
from distrl.networks.ops import Ops
from distrl.networks.trunk import Trunk

_LOG_STD_RANGE = (-20.0, 2.0)
_UNROLL = 4  # A tenth faster than 1 with the default networks. Each further step is traced, and gains little.


@dataclasses.dataclass(frozen=True)
class SAC(OffPolicy):
    """Off-policy, for one Box action with finite bounds.

    Attributes:
        tau: How far the target critics move towards the trained ones in each update.
        initial_temperature: The first weight of the entropy bonus.
        target_entropy: The entropy that the temperature steers for. None takes minus the action's size.
    """

    _own_hyperparameters = ("tau",)

    fused_updates: Count = 16
    tau: Fraction = 0.005
    initial_temperature: Positive = 1.0
    target_entropy: float | None = None
    hidden_sizes: tuple[Count, ...] = (256, 256)

    def policy(self, spaces: Spaces) -> "SACPolicy":
        if not isinstance(spaces.action, Spec) or spaces.action.categorical:
            raise ConfigError("SAC needs one Box action, and this env's is something else. Use ppo.gin.")
        if not spaces.action.bounded.all():
            raise ConfigError(
                f"SAC needs finite action bounds, but this env's run from {spaces.action.low} to {spaces.action.high}. "
                "Give the env finite ones, or use ppo.gin."
            )
        return SACPolicy(self, spaces)

    def learner(self, policy: "SACPolicy", seed: int) -> "SACLearner":
        return SACLearner(self, policy, seed)


class SACPolicy(NeuralPolicy):
    """The actor has a trunk of its own, and the critics share another."""

    def __init__(self, config: SAC, spaces: Spaces) -> None:
        super().__init__(config, spaces, "actor/trunk")
        self._critic_trunk = Trunk("critic/trunk", spaces.observation, config.encoders, None)
        self._size = size = spaces.action.size
        inputs, hidden = self.trunk.size, config.hidden_sizes
        self._actor = MLP("actor", inputs, hidden, 2 * size, config.activation)
        self._critics = [MLP(f"critic/{twin}", inputs + size, hidden, 1, config.activation) for twin in "ab"]

    def initial_weights(self, rng: np.random.Generator) -> Weights:
        weights = {"warming_up": np.ones((), np.float32)}
        for network in (self._actor, *self._critics):
            weights |= network.initial_weights(rng)
        weights |= self.trunk.initial_weights(rng) | self._critic_trunk.initial_weights(rng)
        return weights | self.normalizer.initial_weights()

    def act(self, ops: Ops, weights: Weights, observation: Nest, state: Nest, greedy: bool) -> PolicyStep:
        mean, log_std = self._normal(ops, weights, self.normalizer(ops, weights, observation))
        if greedy:
            action = ops.tanh(mean)
        else:
            action = ops.tanh(mean + ops.normal_like(mean) * ops.exp(log_std))
            action = ops.where(weights["warming_up"] > 0, 2 * ops.uniform_like(mean) - 1, action)
        return PolicyStep(ops.reshape(action, (-1, *self.spaces.action.shape)), state, {})

    def value(self, ops: Ops, weights: Weights, observation: Nest, state: Nest) -> Array:
        action = self.act(ops, weights, observation, state, greedy=True).action
        return ops.minimum(*self.q_values(ops, weights, self.normalizer(ops, weights, observation), action))

    def sample(self, ops: Ops, weights: Weights, observation: Nest, noise: Array) -> tuple[Array, Array]:
        """The action that standard normal `noise` leads to, and its log-probability."""
        mean, log_std = self._normal(ops, weights, observation)
        raw = mean + noise * ops.exp(log_std)
        log_slope = 2 * (math.log(2) - raw - ops.softplus(-2 * raw))  # log(1 - tanh(raw)^2), without the cancellation.
        return ops.tanh(raw), normal_log_prob(ops, noise, log_std) - ops.sum(log_slope)

    def q_values(self, ops: Ops, weights: Weights, observation: Nest, action: Array) -> list[Array]:
        inputs = self._critic_inputs(ops, weights, observation, action)
        return [ops.reshape(critic(ops, weights, inputs), (-1,)) for critic in self._critics]

    def lower_q(self, ops: Ops, weights: Weights, observation: Nest, action: Array) -> Array:
        """The minimum of `q_values`, with a gradient by `action [B, size]` only. Not for XLA, since its shapes vary.

        Each row goes back through its lower critic alone, which saves one of an update's sixteen large products.
        """
        inputs = tf.stop_gradient(self._critic_inputs(ops, weights, observation, action))
        layers = [critic.layer_outputs(ops, weights, inputs) for critic in self._critics]
        a, b = (tf.reshape(outputs[-1], [-1]) for outputs in layers)
        rows = tf.dynamic_partition(tf.range(a.shape[0]), tf.cast(b < a, tf.int32), 2)
        slopes = [critic.slope(weights, *own) for critic, *own in zip(self._critics, layers, rows, strict=True)]
        slope = tf.dynamic_stitch(rows, slopes)[:, -self._size :]
        return tf.minimum(a, b) + ops.sum((action - tf.stop_gradient(action)) * tf.reshape(slope, action.shape))

    def _critic_inputs(self, ops: Ops, weights: Weights, observation: Nest, action: Array) -> Array:
        return ops.concat([self._critic_trunk(ops, weights, observation)[0], ops.reshape(action, (-1, self._size))])

    def _normal(self, ops: Ops, weights: Weights, observation: Nest) -> tuple[Array, Array]:
        mean, log_std = ops.split(self._actor(ops, weights, self.trunk(ops, weights, observation)[0]), 2)
        low, high = _LOG_STD_RANGE
        return mean, ops.minimum(ops.maximum(log_std, low), high)


class SACLearner(NeuralLearner):
    def __init__(self, config: SAC, policy: SACPolicy, seed: int) -> None:
        super().__init__(config, policy, seed)
        self._config, self._policy = config, policy
        weights = policy.initial_weights(np.random.default_rng(seed))
        log_temperature = {"log_temperature": np.array(math.log(config.initial_temperature))}
        self._actor = Trainable("actor", with_prefix(weights, "actor/") | log_temperature)
        self._critics = Trainable("critic", with_prefix(weights, "critic/"))
        self._targets = Variables("target", with_prefix(weights, "critic/"))
        self._transitions = Transitions(config)
        self.parts = [self._actor, self._critics, self._targets, self._transitions, self._statistics]
        self._xla = xla = suits_xla(policy, self._critics.weights.size, config.batch_size)
        # XLA runs on one thread, and convolutions share out by themselves.
        self._fuse(xla, unroll=1 if xla or policy.needs_tensorflow else min(_UNROLL, config.fused_updates))

    def weights(self, clock: Clock, hyper: dict[str, float]) -> Weights:
        warming_up = {"warming_up": np.array(clock.train_steps == 0, np.float32)}
        actor = with_prefix(self._actor.weights.arrays(), "actor/")
        return actor | self._critics.weights.arrays() | self._statistics.weights() | warming_up

    def update(
        self, items: Trajectory, clock: Clock, hyper: dict[str, float], chances: np.ndarray | None = None
    ) -> Update:
        rng, normalized = self._rng(clock), self._normalized(items, steps_of(items))
        rows, draws, count = self._transitions.cut(normalized, hyper, chances, rng) if normalized else ((), {}, 0)
        if not count:
            return Update(np.zeros(0), {})
        shape = (2, *draws["row"].shape, self._policy.spaces.action.size)
        draws["noise"], draws["next_noise"] = rng.standard_normal(shape, np.float32)
        terms = self._train(rows, draws, count, hyper)
        return self._transitions.outcome(items, draws, terms, "loss/critic")

    def _step(self, rows: Nest, draw: Nest, hyper: Terms) -> Terms:
        ops, policy = self._ops, self._policy
        actor, critics = self._actor.weights.tensors(), self._critics.weights.tensors()
        # At the start, the move towards the previous update's critics runs beside the actor's forward pass.
        self._targets.move_towards(critics, hyper["tau"])
        targets = self._targets.tensors()
        temperature = tf.exp(actor["log_temperature"])
        target_entropy = self._config.target_entropy
        if target_entropy is None:
            target_entropy = -policy.spaces.action.size

        def critic_loss(weights: Weights, batch: Nest) -> Terms:
            action, log_prob = policy.sample(ops, actor, batch["next_observation"], batch["next_noise"])
            soft = (
                tf.minimum(*policy.q_values(ops, targets, batch["next_observation"], action)) - temperature * log_prob
            )
            target = batch["reward"] + batch["discount"] * soft
            a, b = policy.q_values(ops, weights, batch["observation"], batch["action"])
            squared = 0.5 * (tf.square(a - target) + tf.square(b - target))
            return {"loss": batch["weight"] * squared, "policy/value": a, **self._transitions.errors(tf.sqrt(squared))}

        def actor_loss(weights: Weights, batch: Nest) -> Terms:
            action, log_prob = policy.sample(ops, weights, batch["observation"], batch["noise"])
            judged = (ops, critics, batch["observation"], action)
            worth = tf.minimum(*policy.q_values(*judged)) if self._xla else policy.lower_q(*judged)
            own = temperature * log_prob - worth
            # Adam treats each weight apart, so the temperature can share the actor's step.
            steering = -weights["log_temperature"] * tf.stop_gradient(log_prob + target_entropy)
            return {"loss": own + steering, "loss/actor": own, "policy/entropy": -log_prob}

        # Both steps start from the same weights, which lets TensorFlow compute them side by side.
        batch = self._transitions.minibatch(rows, draw)
        critic_terms = self._critics.minimize(critic_loss, batch, hyper["learning_rate"])
        actor_terms = self._actor.minimize(actor_loss, batch, hyper["learning_rate"])
        del actor_terms["loss"]
        return {
            "loss/critic": critic_terms.pop("loss"),
            **actor_terms,
            **critic_terms,
            "policy/temperature": temperature,
        }
