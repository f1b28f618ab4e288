"""SAC's networks. In shapes, `A` counts the continuous amounts of an action, and `K` the constrained costs."""

import numpy as np

from distrl.algorithms.sac.actions import Actions, Choices
from distrl.algorithms.sac.critics import SCALE, Values
from distrl.algorithms.sac.settings import SACSettings
from distrl.learning import NeuralPolicy, PolicyStep, RewardUnit, with_prefix
from distrl.networks import MLP, ActionHead, Array, Nest, Ops, Spaces, TrainingOps, Trunk, Weights, nests

_BORROWED_LOG_STD = -1.0  # Of an actor that starts from BC's or IQL's.


class SACPolicy(NeuralPolicy):
    """An actor with a trunk of its own, and two critics that share another. Only the actor's state is stored."""

    def __init__(self, config: SACSettings, spaces: Spaces) -> None:
        super().__init__(config, spaces, "actor/trunk", config.core, config.critic_only)
        self._critic_trunk = Trunk("critic/trunk", spaces.observation, config.encoders, config.core)
        self.needs_tensorflow |= self._critic_trunk.needs_tensorflow
        self.actions = actions = Actions(spaces)
        self.values = Values(actions.width, config.bins)
        self._costs = Values(actions.width, per_choice=len(spaces.costs))
        self._actor = MLP("actor", self.trunk.size, config.hidden_sizes, actions.size, config.activation)

        def critic(name: str, outputs: int) -> MLP:
            inputs = self._critic_trunk.size + actions.amounts + actions.width
            hidden = config.hidden_sizes if config.critic_sizes is None else config.critic_sizes
            return MLP(
                f"critic/{name}", inputs, hidden, outputs, config.activation, normalized=config.normalize_critics
            )

        self._critics = [critic(twin, self.values.size) for twin in "ab"]
        self._cost_critic = critic("costs", self._costs.size)
        self._activation = config.activation
        self._has_bins = bool(config.bins)
        self.has_plain_critics = not (config.bins or config.normalize_critics or actions.width)
        self.layers = [self._actor, *self._critics, self._critic_trunk]
        self.layers += [self._cost_critic] if spaces.costs else []

    def initial_weights(self, rng: np.random.Generator) -> Weights:
        ones = {name: np.ones((), np.float32) for name in ("warming_up", *[SCALE] * self._has_bins)}
        return super().initial_weights(rng) | RewardUnit.initial_weights() | ones

    def act(self, ops: Ops, weights: Weights, observation: Nest, state: Nest, greedy: bool) -> PolicyStep:
        features, next_state = self.look(ops, weights, observation, state)
        actions, outputs = self.actions, self.actor(ops, weights, features)
        amounts, categorical = None, ()
        if actions.amounts:
            mean, log_std = actions.normal(ops, outputs)
            amounts = actions.squashed(ops, mean if greedy else mean + ops.normal_like(mean) * ops.exp(log_std))
            if not greedy:
                amounts = ops.where(weights["warming_up"] > 0, 2 * ops.uniform_like(mean) - 1, amounts)
        if actions.width:
            logits = outputs if greedy else outputs * (1 - weights["warming_up"])
            categorical = actions.distribution(ops, logits, actions.mask(ops, observation)).sample(greedy)
        return self.policy_step(actions.join(ops, amounts, categorical), state, next_state)

    def value(self, ops: Ops, weights: Weights, observation: Nest, state: Nest) -> Array:
        amounts, categorical = self.actions.split(ops, self.act(ops, weights, observation, state, greedy=True).action)
        choices = self.actions.choices(ops, categorical, ops.constant(self.actions.focuses[0])) if categorical else None
        blank = nests.map_leaves(lambda leaf: 0 * leaf, state)
        features = self._critic_trunk(ops, weights, self.normalizer(ops, weights, observation), blank)[0]
        value = ops.minimum(*self.q_values(ops, weights, features, amounts, choices))
        return RewardUnit.to_env(weights, value * weights[SCALE] if self._has_bins else value)

    def probabilities(self, ops: Ops, weights: Weights, observation: Nest, state: Nest) -> list[Array]:
        logits = self.actor(ops, weights, self.look(ops, weights, observation, state)[0]) * (1 - weights["warming_up"])
        return self.actions.distribution(ops, logits, self.actions.mask(ops, observation)).probabilities()

    def actor_from(self, offline: Weights) -> Weights:
        """Returns the weights that make its greedy actions those of the `BC` or `IQL` policy with weights `offline`."""
        locations = np.array(ActionHead("actor", self.spaces, std_range=(0, 1)).locations)
        is_logit = self.actions.are_logits()
        columns = np.concatenate([locations[~is_logit], locations[~is_logit], locations[is_logit]])
        output = {name: array[..., columns] for name, array in with_prefix(offline, "actor/output/").items()}
        deviations = slice(self.actions.amounts, 2 * self.actions.amounts)
        output["actor/output/kernel"][:, deviations] = 0
        output["actor/output/bias"][deviations] = _BORROWED_LOG_STD
        return offline | output

    def actor(self, ops: Ops, weights: Weights, features: Array) -> Array:
        """Returns the actor's outputs, which `actions` reads."""
        return self._actor(ops, weights, features)

    def critic_features(self, ops: TrainingOps, weights: Weights, batch: Nest) -> Array:
        """Returns the critics' features, as `features` does the actor's. A memory starts each window from zero."""
        if self.is_recurrent:
            blank = nests.map_leaves(ops.zeros_like, batch["state"])
            return self._critic_trunk.unroll(ops, weights, batch | {"state": blank})
        return self._critic_trunk(ops, weights, batch["observation"])[0]

    def sample(self, ops: Ops, weights: Weights, features: Array, noise: Array) -> tuple[Array, Array]:
        """Returns the amounts `[N, A]` that standard normal `noise` leads to, and their log-probability `[N]`."""
        return self.actions.sample(ops, self.actor(ops, weights, features), noise)

    def critic_outputs(
        self, ops: Ops, weights: Weights, features: Array, amounts: Array | None, choices: Choices | None
    ) -> list[Array]:
        """Returns both critics' outputs, which `values` reads."""
        inputs = self._critic_inputs(ops, features, amounts, choices)
        return [critic(ops, weights, inputs) for critic in self._critics]

    def q_values(
        self, ops: Ops, weights: Weights, features: Array, amounts: Array | None, choices: Choices | None = None
    ) -> list[Array]:
        """Returns both critics' values `[N]` of an action's `amounts [N, ...]` and `choices`, in their own unit."""
        means = [self.values.mean(ops, one) for one in self.critic_outputs(ops, weights, features, amounts, choices)]
        return [ops.reshape(one, (-1,)) if choices is None else ops.sum(one * choices.shares) for one in means]

    def cost_values(
        self, ops: Ops, weights: Weights, features: Array, amounts: Array | None, choices: Choices | None
    ) -> Array:
        """Returns the expected sum `[N, K]` of each constrained cost after an action, in the cost's unit."""
        outputs = self._cost_critic(ops, weights, self._critic_inputs(ops, features, amounts, choices))
        return self._costs.weighted(ops, outputs, choices)

    def lower_q(self, ops: TrainingOps, weights: Weights, features: Array, amounts: Array) -> Array:
        """Returns the lower of `q_values`, with a gradient by `amounts [N, A]` only, if it `has_plain_critics`.

        Each row goes back through its lower critic alone, which saves one of an update's sixteen large products. XLA
        cannot compile it.
        """
        inputs = ops.stop_gradient(ops.concat([features, amounts]))
        outputs = [critic.layer_outputs(ops, weights, inputs, as_float32=False) for critic in self._critics]
        kernels = [[weights[layer.kernel_name] for layer in critic.parts] for critic in self._critics]
        slope = ops.slope_of_lower(kernels, outputs, self._activation)[:, -self.actions.amounts :]
        lower = ops.minimum(*(ops.reshape(layers[-1], [-1]) for layers in outputs))
        return lower + ops.sum((amounts - ops.stop_gradient(amounts)) * ops.reshape(slope, amounts.shape))

    def _critic_inputs(self, ops: Ops, features: Array, amounts: Array | None, choices: Choices | None) -> Array:
        parts = [features] if amounts is None else [features, ops.reshape(amounts, (-1, self.actions.amounts))]
        return ops.concat(parts if choices is None else [*parts, choices.others])
