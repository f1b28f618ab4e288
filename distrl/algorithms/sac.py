"""Soft actor-critic with twin critics and a learned temperature (Haarnoja et al., 2018)."""

import dataclasses
import functools
import math
from typing import NamedTuple

import numpy as np

from distrl import ConfigError
from distrl.learning import (
    Clock,
    Costs,
    Count,
    Fraction,
    NeuralPolicy,
    PolicyStep,
    Positive,
    QLearning,
    ReplayLearner,
    RewardUnit,
    Terms,
    Trainable,
    Trajectory,
    Update,
    Variables,
    Whole,
    suits_xla,
    with_prefix,
)
from distrl.networks import (
    MLP,
    Array,
    Nest,
    Ops,
    RunningMoments,
    Spaces,
    Spec,
    TrainingOps,
    Trunk,
    Weights,
    nests,
    normal_log_prob,
)

_LOG_STD_RANGE = (-20.0, 2.0)
_BORROWED_LOG_STD = -1.0  # Of an actor that starts from BC's or IQL's.
_REWARD_SIZE = 5.0  # For rewards that need a unit. At 1, the first temperature would outweigh them for long.
_UNROLL = 2  # A tenth faster than 1 with the default networks. Each further step is traced, which delays the start.


@dataclasses.dataclass(frozen=True)
class SAC(QLearning):
    """Off-policy, for one Box action with finite bounds.

    Attributes:
        tau: How far the target critics move towards the trained ones in each update.
        initial_temperature: The first weight of the entropy bonus, in the unit that the learner counts rewards in.
        target_entropy: The entropy that the temperature steers for. None takes minus the action's size.
        critic_only: Fields that the critics get and the actor does not, such as `['observation/goal']`.
        actor_delay: Env steps in which only the critics learn, so that they do not spoil an actor from `start_from`.
            The warm-up then follows that actor, in place of random actions.
    """

    more_hyperparameters = ("tau",)
    keeps_constraints = True

    fused_updates: Count = 16
    tau: Fraction = 0.005
    initial_temperature: Positive = 1.0
    target_entropy: float | None = None
    hidden_sizes: tuple[Count, ...] = (256, 256)
    critic_only: tuple[str, ...] = ()
    actor_delay: Whole = 0

    def policy(self, spaces: Spaces) -> "SACPolicy":
        if not isinstance(spaces.action, Spec) or spaces.action.categorical:
            raise ConfigError("SAC needs one Box action, and this env's is something else. Use PPO (ppo.gin).")
        if not spaces.action.bounded.all():
            raise ConfigError(
                f"SAC needs finite action bounds, but this env's run from {spaces.action.low} to {spaces.action.high}. "
                "Give the env finite ones, or use PPO (ppo.gin)."
            )
        return SACPolicy(self, spaces)

    def learner(self, policy: "SACPolicy", seed: int) -> "SACLearner":
        return SACLearner(self, policy, seed)


class SACPolicy(NeuralPolicy):
    """An actor with a trunk of its own, and two critics that share another. Only the actor's state is stored."""

    def __init__(self, config: SAC, spaces: Spaces) -> None:
        super().__init__(config, spaces, "actor/trunk", config.core, config.critic_only)
        self._critic_trunk = Trunk("critic/trunk", spaces.observation, config.encoders, config.core)
        self.needs_tensorflow |= self._critic_trunk.needs_tensorflow
        self._action_size = size = spaces.action.size
        inputs = self._critic_trunk.size + size
        hidden = config.hidden_sizes
        self._actor = MLP("actor", self.trunk.size, hidden, 2 * size, config.activation)
        self._critics = [MLP(f"critic/{twin}", inputs, hidden, 1, config.activation) for twin in "ab"]
        self._activation = config.activation
        self._cost_critic = MLP("critic/costs", inputs, hidden, len(spaces.costs), config.activation)
        self.layers = [self._actor, *self._critics, self._critic_trunk]
        self.layers += [self._cost_critic] if spaces.costs else []

    def initial_weights(self, rng: np.random.Generator) -> Weights:
        return super().initial_weights(rng) | RewardUnit.initial_weights() | {"warming_up": np.ones((), np.float32)}

    def act(self, ops: Ops, weights: Weights, observation: Nest, state: Nest, greedy: bool) -> PolicyStep:
        features, next_state = self.look(ops, weights, observation, state)
        mean, log_std = self._normal(ops, weights, features)
        if greedy:
            action = ops.tanh(mean)
        else:
            action = ops.tanh(mean + ops.normal_like(mean) * ops.exp(log_std))
            action = ops.where(weights["warming_up"] > 0, 2 * ops.uniform_like(mean) - 1, action)
        return self.policy_step(ops.reshape(action, (-1, *self.spaces.action.shape)), state, next_state)

    def value(self, ops: Ops, weights: Weights, observation: Nest, state: Nest) -> Array:
        action = self.act(ops, weights, observation, state, greedy=True).action
        blank = nests.map_leaves(lambda leaf: 0 * leaf, state)
        features = self._critic_trunk(ops, weights, self.normalizer(ops, weights, observation), blank)[0]
        return RewardUnit.to_env(weights, ops.minimum(*self.q_values(ops, weights, features, action)))

    def actor_from(self, offline: Weights) -> Weights:
        """Returns the weights that make its greedy actions those of the `BC` or `IQL` policy with weights `offline`."""
        kernel = offline["actor/output/kernel"].copy()
        kernel[:, self._action_size :] = 0
        bias = offline["actor/output/bias"].copy()
        bias[self._action_size :] = _BORROWED_LOG_STD
        return offline | {"actor/output/kernel": kernel, "actor/output/bias": bias}

    def critic_features(self, ops: TrainingOps, weights: Weights, batch: Nest) -> Array:
        """Returns the critics' features, as `features` does the actor's. A memory starts each window from zero."""
        if self.is_recurrent:
            blank = nests.map_leaves(ops.zeros_like, batch["state"])
            return self._critic_trunk.unroll(ops, weights, batch | {"state": blank})
        return self._critic_trunk(ops, weights, batch["observation"])[0]

    def sample(self, ops: Ops, weights: Weights, features: Array, noise: Array) -> tuple[Array, Array]:
        """Returns the action `[N, size]` that standard normal `noise` leads to, and its log-probability `[N]`."""
        mean, log_std = self._normal(ops, weights, features)
        noise = ops.reshape(noise, (-1, self._action_size))
        raw = mean + noise * ops.exp(log_std)
        log_slope = 2 * (math.log(2) - raw - ops.softplus(-2 * raw))  # log(1 - tanh(raw)^2), without the cancellation.
        return ops.tanh(raw), normal_log_prob(ops, noise, log_std) - ops.sum(log_slope)

    def q_values(self, ops: Ops, weights: Weights, features: Array, action: Array) -> list[Array]:
        """Returns both critics' values `[N]` of `action [N, ...]`, in the learner's unit of rewards."""
        inputs = ops.concat([features, ops.reshape(action, (-1, self._action_size))])
        return [ops.reshape(critic(ops, weights, inputs), (-1,)) for critic in self._critics]

    def cost_values(self, ops: Ops, weights: Weights, features: Array, action: Array) -> Array:
        """Returns the expected sum `[N, K]` of each constrained cost after `action [N, ...]`, in the cost's unit."""
        return self._cost_critic(ops, weights, ops.concat([features, ops.reshape(action, (-1, self._action_size))]))

    def lower_q(self, ops: TrainingOps, weights: Weights, features: Array, action: Array) -> Array:
        """Returns the lower of `q_values`, with a gradient by `action [N, size]` only. XLA cannot compile it.

        Each row goes back through its lower critic alone, which saves one of an update's sixteen large products.
        """
        inputs = ops.stop_gradient(ops.concat([features, action]))
        outputs = [critic.layer_outputs(ops, weights, inputs, as_float32=False) for critic in self._critics]
        kernels = [[weights[layer.kernel_name] for layer in critic.parts] for critic in self._critics]
        slope = ops.slope_of_lower(kernels, outputs, self._activation)[:, -self._action_size :]
        lower = ops.minimum(*(ops.reshape(layers[-1], [-1]) for layers in outputs))
        return lower + ops.sum((action - ops.stop_gradient(action)) * ops.reshape(slope, action.shape))

    def _normal(self, ops: Ops, weights: Weights, features: Array) -> tuple[Array, Array]:
        """Returns the mean and the log-deviation `[N, size]` of the action before its tanh."""
        mean, log_std = ops.split(self._actor(ops, weights, features), 2)
        low, high = _LOG_STD_RANGE
        return mean, ops.minimum(ops.maximum(log_std, low), high)


class Fixed(NamedTuple):
    """The weights and the temperature at the start of a step, which a loss reads without training them."""

    actor: Weights
    critics: Weights
    targets: Weights
    temperature: Array


class SACLearner(ReplayLearner):
    """Trains a `SACPolicy`. A variation overrides `training_rewards`, `critic_loss` or `actor_loss`."""

    config: SAC
    policy: SACPolicy
    loss_name = "loss/critic"
    _is_pure = True

    def __init__(self, config: SAC, policy: SACPolicy, seed: int) -> None:
        super().__init__(config, policy, seed)
        self.data = config.cutter()
        self.reward_unit = RewardUnit(self._rescale, goal=_REWARD_SIZE)
        weights = policy.network_weights(np.random.default_rng(seed))
        log_temperature = {"log_temperature": np.array(math.log(config.initial_temperature))}
        self._actor = Trainable("actor", with_prefix(weights, "actor/") | log_temperature, config.optimizer)
        self._critics = Trainable("critic", with_prefix(weights, "critic/"), config.optimizer)
        self._targets = Variables("target", with_prefix(weights, "critic/"))
        self._xla = xla = suits_xla(policy, self._critics.weights.size, self.data.size)
        # Overlapping steps gains nothing under XLA, which runs on one thread, nor if one step keeps all threads busy.
        unroll = 1 if xla or policy.is_heavy or policy.is_recurrent else min(_UNROLL, config.fused_updates)
        self._costs = Costs(policy.spaces.costs)
        self._rewards = RunningMoments("costs/rewards")  # Their spread is what a cost of unit size is weighed against.
        parts: Nest = [self._actor, self._critics, self._targets, self.data, self.reward_unit]
        parts += [self._costs, self._rewards] if self._costs.names else []
        self.assemble(*parts, xla=xla, unroll=unroll)

    def update(
        self, items: Trajectory, clock: Clock, hyper: dict[str, float], chances: np.ndarray | None = None
    ) -> Update:
        return super().update(self._costs.scaled(items) if self._costs.names else items, clock, hyper, chances)

    def weights(self, clock: Clock, hyper: dict[str, float]) -> Weights:
        is_random = not clock.train_steps and not self.config.actor_delay
        weights = super().weights(clock, hyper) | {"warming_up": np.array(is_random, np.float32)}
        del weights["log_temperature"]
        return weights

    def train(
        self, rows: Nest, draws: Nest, count: int, clock: Clock, hyper: dict[str, float], rng: np.random.Generator
    ) -> Terms:
        """Adds the noise of each step's actions, and the actor's own learning rate."""
        steps_shape = draws["mask" if self.policy.is_recurrent else "row"].shape
        noise, next_noise = rng.standard_normal((2, *steps_shape, self.policy.spaces.action.size), np.float32)
        actor_rate = hyper["learning_rate"] if clock.env_steps >= self.config.actor_delay else 0.0
        if self._costs.names:
            self._rewards.update((rows if self.policy.is_recurrent else draws)["reward"].ravel())
            hyper = hyper | {"reward_spread": math.sqrt(self._rewards.variance) or 1.0}
        noises = {"noise": noise, "next_noise": next_noise}
        return self.run_steps(rows, hyper | {"actor_rate": actor_rate}, (draws, noises), count)

    def step(self, rows: Nest, draw: Nest, hyper: Terms) -> Terms:
        actor = self._actor.weights.tensors()
        critics = self._critics.weights.tensors()
        # At the start, the move towards the previous update's critics runs beside the actor's forward pass.
        self._targets.move_towards(critics, hyper["tau"])
        # Both losses read the same weights, which lets the backend compute them side by side.
        fixed = Fixed(actor, critics, self._targets.tensors(), self.ops.exp(actor["log_temperature"]))
        chosen, noises = draw
        batch = self.data.minibatch(rows, chosen) | noises
        mask = chosen.get("mask")
        critic_loss = functools.partial(self.critic_loss, hyper=hyper, fixed=fixed)
        critic_terms = self._critics.minimize(critic_loss, batch, hyper["learning_rate"], mask)
        actor_loss = functools.partial(self.actor_loss, hyper=hyper, fixed=fixed)
        actor_terms = self._actor.minimize(actor_loss, batch, hyper["actor_rate"], mask)
        del actor_terms["loss"]
        terms = {"loss/critic": critic_terms.pop("loss"), **actor_terms, **critic_terms}
        return terms | {"policy/temperature": fixed.temperature}

    def critic_loss(self, weights: Weights, batch: Nest, hyper: Terms, fixed: Fixed) -> Terms:
        """Returns the `loss` of the critics' `weights`, and their metrics, each `[N]` for a minibatch's `N` steps."""
        ops, policy, data = self.ops, self.policy, self.data
        steps = data.steps(batch)
        actor_features = data.at_next(functools.partial(policy.features, ops, fixed.actor), batch)
        next_action, log_prob = policy.sample(ops, fixed.actor, actor_features, batch["next_noise"])
        next_features = data.at_next(functools.partial(policy.critic_features, ops, fixed.targets), batch)
        next_q = ops.minimum(*policy.q_values(ops, fixed.targets, next_features, next_action))
        target = steps["reward"] + steps["discount"] * (next_q - fixed.temperature * log_prob)

        features = data.at_steps(functools.partial(policy.critic_features, ops, weights), batch)
        first_q, second_q = policy.q_values(ops, weights, features, steps["action"])
        squared = 0.5 * (ops.square(first_q - target) + ops.square(second_q - target))
        terms = {"policy/value": first_q, **data.errors(ops.sqrt(squared))}
        if self._costs.names:
            next_costs = policy.cost_values(ops, fixed.targets, next_features, next_action)
            cost_targets = steps["costs"] + steps["discount"][:, None] * next_costs
            errors = policy.cost_values(ops, weights, features, steps["action"]) - cost_targets
            squared += 0.5 * steps["has_costs"] * ops.sum(ops.square(errors))
        return {"loss": steps["weight"] * squared, **terms}

    def actor_loss(self, weights: Weights, batch: Nest, hyper: Terms, fixed: Fixed) -> Terms:
        """Returns the `loss` of the actor's `weights` and the temperature, and their metrics, each `[N]`."""
        ops, policy, data = self.ops, self.policy, self.data
        features = data.at_steps(functools.partial(policy.features, ops, weights), batch)
        action, log_prob = policy.sample(ops, weights, features, batch["noise"])
        critic_features = data.at_steps(functools.partial(policy.critic_features, ops, fixed.critics), batch)
        if self._xla or not hasattr(ops, "slope_of_lower"):
            q_value = ops.minimum(*policy.q_values(ops, fixed.critics, critic_features, action))
        else:
            q_value = policy.lower_q(ops, fixed.critics, critic_features, action)
        if self._costs.names:
            costs = policy.cost_values(ops, fixed.critics, critic_features, action)
            multipliers = self._costs.multipliers(hyper)
            penalty = ops.add_n([multiplier * costs[:, index] for index, multiplier in enumerate(multipliers)])
            q_value = q_value - hyper["reward_spread"] * penalty
        soft_loss = fixed.temperature * log_prob - q_value

        target_entropy = self.config.target_entropy
        if target_entropy is None:
            target_entropy = -policy.spaces.action.size
        # Adam treats each weight apart, so the temperature can share the actor's step.
        temperature_loss = -weights["log_temperature"] * ops.stop_gradient(log_prob + target_entropy)
        return {"loss": soft_loss + temperature_loss, "loss/actor": soft_loss, "policy/entropy": -log_prob}

    def _rescale(self, factor: float, shift: float) -> None:
        for critics in (self._critics.weights, self._targets):
            for twin in "ab":
                critics.rescale(f"critic/{twin}/output", factor, shift)
        self._rewards.rescale(factor, 0.0)
