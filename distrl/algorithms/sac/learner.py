"""SAC's learner. Continuous and discrete parts of an action each have a temperature (Delalleau et al., 2019)."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from distrl.algorithms.sac.actions import Choices
from distrl.algorithms.sac.critics import LEAST_DISCOUNTING, SCALE, ReturnScale
from distrl.algorithms.sac.policy import SACPolicy
from distrl.algorithms.sac.settings import SACSettings
from distrl.learning import (
    Clock,
    Costs,
    ReplayLearner,
    RewardUnit,
    SettingError,
    Terms,
    Trainable,
    Trajectory,
    Variables,
    steps_of,
    suits_xla,
    with_prefix,
)
from distrl.networks import Array, Nest, RunningMoments, Spaces, Weights

_REWARD_SIZE = 5.0  # For rewards that need a unit. At 1, the first temperature would outweigh them for long.
_UNROLL = 2  # A tenth faster than 1 with the default networks. Each further step is traced, which delays the start.
_TEMPERATURE, _CHOICE_TEMPERATURE = "log_temperature", "log_temperature/choices"


@dataclasses.dataclass(frozen=True)
class SAC(SACSettings):
    """Off-policy, for every kind of action."""

    def policy(self, spaces: Spaces) -> SACPolicy:
        policy = SACPolicy(self, spaces)
        if self.target_entropy is not None and not policy.actions.amounts:
            raise SettingError(self, "target_entropy", "is for continuous actions. Set SAC.discrete_entropy instead.")
        if policy.actions.amounts and self.entropy_for(policy.actions.amounts) >= policy.actions.most_entropy:
            field = "entropy_per_dimension" if self.target_entropy is None else "target_entropy"
            problem = "asks for more entropy than uniform actions have, which is 0.69 for each dimension. Lower it."
            raise SettingError(self, field, problem)
        return policy

    def learner(self, policy: SACPolicy, seed: int) -> "SACLearner":
        return SACLearner(self, policy, seed)


class Fixed(NamedTuple):
    """The weights and the temperature at the start of a step, which a loss reads without training them."""

    actor: Weights
    critics: Weights
    targets: Weights
    temperature: Array


class _Drawn(NamedTuple):
    """An action from the actor for each step. Without amounts, or without choices, their fields are None."""

    amounts: Array | None = None
    log_prob: Array | None = None  # Of the amounts.
    choices: Choices | None = None
    entropy: Array | None = None  # Of all categorical entries.
    most_entropy: Array | None = None  # That their legal choices allow.


class SACLearner(ReplayLearner):
    """Trains a `SACPolicy`. A variation overrides `training_rewards`, `critic_loss` or `actor_loss`."""

    config: SACSettings
    policy: SACPolicy
    loss_name = "loss/critic"
    _is_pure = True

    def __init__(self, config: SACSettings, policy: SACPolicy, seed: int) -> None:
        super().__init__(config, policy, seed)
        self.data = config.cutter()
        self.reward_unit = RewardUnit(self._rescale, goal=_REWARD_SIZE)
        weights = policy.network_weights(np.random.default_rng(seed))
        names = [_TEMPERATURE] * bool(policy.actions.amounts) + [_CHOICE_TEMPERATURE] * bool(policy.actions.width)
        # Rewards shrink by about this factor to fit the bins.
        temperature = config.initial_temperature * (max(1 - config.gamma, LEAST_DISCOUNTING) if config.bins else 1)
        self._temperatures = dict.fromkeys(names, np.array(math.log(temperature)))
        self._actor = Trainable("actor", with_prefix(weights, "actor/") | self._temperatures, config.optimizer)
        self._critics = Trainable("critic", with_prefix(weights, "critic/"), config.optimizer)
        self._targets = Variables("target", with_prefix(weights, "critic/"))
        self._xla = xla = suits_xla(policy, self._critics.weights.size, self.data.size)
        # Overlapping steps gains nothing under XLA, which runs on one thread, nor if one step keeps all threads busy.
        unroll = 1 if xla or policy.is_heavy or policy.is_recurrent else min(_UNROLL, config.fused_updates)
        self._scale = ReturnScale()
        self._costs = Costs(policy.spaces.costs)
        self._rewards = RunningMoments("costs/rewards")  # Their spread is what a cost of unit size is weighed against.
        parts: Nest = [self._actor, self._critics, self._targets, self.data, self.reward_unit]
        parts += [self._scale] if config.bins else []
        parts += [self._costs, self._rewards] if self._costs.names else []
        self.assemble(*parts, xla=xla, unroll=unroll)

    def weights(self, clock: Clock, hyper: dict[str, float]) -> Weights:
        numbers: dict[str, float] = {"warming_up": not clock.train_steps and not self.config.actor_delay}
        numbers |= {SCALE: self._scale.get()} if self.config.bins else {}
        weights = {name: x for name, x in super().weights(clock, hyper).items() if name not in self._temperatures}
        return weights | {name: np.array(number, np.float32) for name, number in numbers.items()}

    def scaled(self, items: Trajectory, valid: np.ndarray, hyper: dict[str, float]) -> Trajectory:
        items = super().scaled(items, valid, hyper)
        if self._costs.names:
            self._rewards.update(steps_of(items, items.reward)[valid])
            items = self._costs.scaled(items)
        if self.config.bins:
            self._scale.add(items, hyper["gamma"])
            items = items._replace(reward=items.reward / np.float32(self._scale.get()))
        return items

    def train(
        self, rows: Nest, draws: Nest, count: int, clock: Clock, hyper: dict[str, float], rng: np.random.Generator
    ) -> Terms:
        """Adds the noise of each step's actions, and the actor's own learning rate."""
        noise = self.policy.actions.noise(rng, draws["mask" if self.policy.is_recurrent else "row"].shape)
        hyper = hyper | {"actor_rate": hyper["learning_rate"] if clock.env_steps >= self.config.actor_delay else 0.0}
        if self._costs.names:
            hyper["reward_spread"] = (math.sqrt(self._rewards.variance) or 1.0) / self._scale.get()
        terms = self.run_steps(rows, hyper, (draws, noise), count)
        if self.config.bins:
            terms["policy/value"] = terms["policy/value"] * self._scale.get()
        return terms

    def step(self, rows: Nest, draw: Nest, hyper: Terms) -> Terms:
        actor = self._actor.weights.tensors()
        critics = self._critics.weights.tensors()
        # At the start, the move towards the previous update's critics runs beside the actor's forward pass.
        self._targets.move_towards(critics, hyper["tau"])
        # Both losses read the same weights, which lets the backend compute them side by side.
        fixed = Fixed(actor, critics, self._targets.tensors(), self.ops.exp(actor[next(iter(self._temperatures))]))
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
        drawn = self._draw(fixed.actor, batch, data.at_next, "next_")
        next_features = data.at_next(functools.partial(policy.critic_features, ops, fixed.targets), batch)
        following = (ops, fixed.targets, next_features, drawn.amounts, drawn.choices)
        soft_value = ops.minimum(*policy.q_values(*following)) - self._entropy_loss(drawn, fixed)
        target = steps["reward"] + steps["discount"] * soft_value

        features = data.at_steps(functools.partial(policy.critic_features, ops, weights), batch)
        amounts, categorical = policy.actions.split(ops, steps["action"])
        choices = policy.actions.choices(ops, categorical, batch["focus"]) if categorical else None
        taken = (ops, weights, features, amounts, choices)
        loss, values = policy.values.losses(ops, policy.critic_outputs(*taken), choices, target)
        error = ops.sqrt(0.5 * ops.add_n([ops.square(value - target) for value in values]))
        if self._costs.names:
            cost_targets = steps["costs"] + steps["discount"][:, None] * policy.cost_values(*following)
            loss = loss + 0.5 * steps["has_costs"] * ops.sum(ops.square(policy.cost_values(*taken) - cost_targets))
        return {"loss": steps["weight"] * loss, "policy/value": values[0], **data.errors(error)}

    def actor_loss(self, weights: Weights, batch: Nest, hyper: Terms, fixed: Fixed) -> Terms:
        """Returns the `loss` of the actor's `weights` and the temperatures, and their metrics, each `[N]`."""
        ops, policy, data = self.ops, self.policy, self.data
        drawn = self._draw(weights, batch, data.at_steps)
        features = data.at_steps(functools.partial(policy.critic_features, ops, fixed.critics), batch)
        inputs = (ops, fixed.critics, features, drawn.amounts, drawn.choices)
        if policy.has_plain_critics and not self._xla and hasattr(ops, "slope_of_lower"):
            q_value = policy.lower_q(ops, fixed.critics, features, drawn.amounts)
        else:
            q_value = ops.minimum(*policy.q_values(*inputs))
        if self._costs.names:
            costs = policy.cost_values(*inputs)
            penalties = [weight * costs[:, index] for index, weight in enumerate(self._costs.multipliers(hyper))]
            q_value = q_value - hyper["reward_spread"] * ops.add_n(penalties)
        # An entry is in focus for only this share of the steps, and so gets this share of its gradient.
        share = 1 / max(1, len(policy.actions.focuses))
        soft_loss = self._entropy_loss(drawn, fixed, share) - q_value

        # Adam treats each weight apart, so the temperatures can share the actor's step.
        loss, entropies = soft_loss, []
        if drawn.log_prob is not None:
            wanted = self.config.entropy_for(policy.actions.amounts)
            loss = loss - weights[_TEMPERATURE] * ops.stop_gradient(drawn.log_prob + wanted)
            entropies.append(-drawn.log_prob)
        if drawn.entropy is not None and drawn.most_entropy is not None:
            surplus = drawn.entropy - self.config.discrete_entropy * drawn.most_entropy
            loss = loss + weights[_CHOICE_TEMPERATURE] * ops.stop_gradient(surplus)
            entropies.append(drawn.entropy)
        return {"loss": loss, "loss/actor": soft_loss, "policy/entropy": ops.add_n(entropies)}

    def _draw(self, weights: Weights, batch: Nest, at: Callable[..., Array], prefix: str = "") -> _Drawn:
        """Samples the actor at the rows that `at` picks, with the noise in `batch` whose names start with `prefix`."""
        ops, policy, actions = self.ops, self.policy, self.policy.actions
        outputs = policy.actor(ops, weights, at(functools.partial(policy.features, ops, weights), batch))
        drawn = _Drawn(*actions.sample(ops, outputs, batch[f"{prefix}noise"])) if actions.amounts else _Drawn()
        if not actions.width:
            return drawn
        mask = at(lambda rows: actions.mask(ops, rows["observation"]), batch) if actions.has_mask else None
        distribution = actions.distribution(ops, outputs, mask)
        categorical = distribution.sample(False, batch[f"{prefix}gumbel"])
        choices = actions.choices(ops, categorical, batch["focus"], actions.flat(ops, distribution.probabilities()))
        uniform = actions.distribution(ops, ops.zeros_like(outputs), mask)
        return drawn._replace(choices=choices, entropy=distribution.entropy(), most_entropy=uniform.entropy())

    def _entropy_loss(self, drawn: _Drawn, fixed: Fixed, choices_weight: float = 1.0) -> Array:
        """Returns minus the entropy bonus `[N]`."""
        parts = [] if drawn.log_prob is None else [fixed.temperature * drawn.log_prob]
        if drawn.entropy is not None:
            parts.append(-choices_weight * self.ops.exp(fixed.actor[_CHOICE_TEMPERATURE]) * drawn.entropy)
        return self.ops.add_n(parts)

    def _rescale(self, factor: float, shift: float) -> None:
        self._rewards.rescale(factor, 0.0)
        if self.config.bins:  # Logits cannot be rescaled, so the critics have to learn their values again.
            self._scale.load(ReturnScale().state())
            return
        for critics in (self._critics.weights, self._targets):
            for twin in "ab":
                critics.rescale(f"critic/{twin}/output", factor, shift)
