"""Proximal policy optimisation (Schulman et al., 2017).

Collectors act with weights that are an update or two old. So the clipping is centred on the weights at the start of
the update, and an importance weight corrects for the ones that acted (the decoupled objective of Hilton et al., 2021).
With no lag this is plain PPO.
"""

import dataclasses
import functools
import math
from typing import Literal

import numpy as np

from distrl.learning import (
    Adam,
    Clock,
    Costs,
    Count,
    Fraction,
    Neural,
    NeuralLearner,
    NeuralPolicy,
    Overflow,
    PolicyStep,
    Positive,
    ReplaySpec,
    RewardUnit,
    Schedule,
    SettingError,
    Terms,
    Trainable,
    Trajectory,
    Update,
    Whole,
    advantages,
    agent_losses,
    agents_of,
    as_sequences,
    averages,
    flatten_time,
    gather,
    overridden_steps,
    scheduled,
    steps_of,
    suits_xla,
    usable_steps,
    with_prefix,
)
from distrl.learning.novelty import Novelty
from distrl.networks import (
    LSTM,
    MLP,
    ActionHead,
    Activation,
    Array,
    Compiled,
    Distribution,
    Nest,
    Ops,
    RecurrentCore,
    RunningMoments,
    Spaces,
    TrainingOps,
    Trunk,
    Weights,
    nests,
)

_MAX_IMPORTANCE = 2.0
_USUAL_BATCH = 2048
_LEAST_HIDDEN_SCALE = 0.25


@dataclasses.dataclass(frozen=True)
class PPO(Neural):
    """On-policy, for every kind of action.

    Attributes:
        gamma: The discount per step, or a schedule of it.
        gae_lambda: How far advantages look ahead: 0 is one step, 1 is to the end of the item.
        learning_rate: The optimizer's step size.
        clip_range: How far an update may move the probability of an action, as a share of it.
        entropy_weight: The weight of the entropy bonus.
        anneal: Which of the last three fall in a straight line to 0 at `max_env_steps`.
        batch_size: Env steps in a batch of packed windows, from all collectors together. None starts from about 2,048,
            and keeps the lag near one version: with many collectors each uses fewer envs, and then batches double.
        sequence_length: Env steps in a window.
        batch_episodes: If set, a batch is this many whole episodes, in place of windows.
        max_episode_steps: The longest whole episode. Shorter ones are padded to it.
        on_overflow: What happens to a longer episode.
        epochs: Passes over each batch.
        minibatches: Updates in each pass.
        max_grad_norm: The limit on the gradient.
        max_policy_lag: Steps taken with weights more than this many versions old are masked.
        normalize_returns: Have the critic predict in units of the returns' running mean and deviation.
        value_weight: The weight of the critic's loss, which matters where it shares encoders or a recurrent core.
        recurrent_core: A memory after the encoders, such as `@GRU()`. Minibatches are then whole items.
        lstm_size: Short for an `LSTM` of this size as the `recurrent_core`.
        initial_std: The first standard deviation of continuous actions, whose bounds lie at -1 and 1.
        critic_only: Fields that the critic gets and the actor does not, such as `['observation/goal']`.
        bounded_mean: Keep the means of continuous actions within their bounds, with tanh, as `BC` does.
        actor_delay: Env steps in which only the critic learns, so that it does not spoil an actor from `start_from`.
        novelty: The weight of a bonus for reaching new observations, in the env's rewards. Reported returns omit it.
    """

    keeps_constraints = True

    gamma: Fraction | tuple[tuple[Whole, Fraction], ...] = 0.99
    gae_lambda: Fraction = 0.95
    learning_rate: Schedule = 5e-4
    clip_range: Schedule = 0.2
    entropy_weight: Schedule = 0.0
    anneal: tuple[Literal["learning_rate", "clip_range", "entropy_weight"], ...] = ("learning_rate",)
    batch_size: Count | None = None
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
    recurrent_core: RecurrentCore | None = None
    lstm_size: Count | None = None
    activation: Activation = "tanh"
    normalize_observations: Literal["off", "running", "warmup"] | bool = "running"
    initial_std: Positive = 0.6
    critic_only: tuple[str, ...] = ()
    bounded_mean: bool = False
    actor_delay: Whole = 0
    novelty: Positive | Literal[0] = 0

    def check(self) -> None:
        if self.batch_episodes is None and (self.batch_size or 0) % self.sequence_length:
            problem = f"is {self.batch_size}, but must be a multiple of PPO.sequence_length, {self.sequence_length}."
            raise SettingError(self, "batch_size", problem, "sequence_length")
        if self.lstm_size and self.recurrent_core:
            raise SettingError(self, "recurrent_core", "is set, and so is PPO.lstm_size. Set that to None.")

    def replay(self, num_envs: int) -> ReplaySpec:
        if self.batch_episodes:
            return ReplaySpec.queue(self.max_episode_steps, self.batch_episodes, num_envs, "episode", self.on_overflow)
        items = max(1, round((self.batch_size or _USUAL_BATCH) / self.sequence_length))
        spec = ReplaySpec.queue(self.sequence_length, items, num_envs)
        return spec.with_limiter(is_elastic=self.batch_size is None)

    def policy(self, spaces: Spaces) -> "PPOPolicy":
        return PPOPolicy(self, spaces)

    def learner(self, policy: "PPOPolicy", seed: int) -> "PPOLearner":
        return PPOLearner(self, policy, seed)

    def hyperparameters(self, env_steps: int, max_env_steps: int | None) -> dict[str, float]:
        names = ("gamma", "gae_lambda", "learning_rate", "clip_range", "entropy_weight")
        return scheduled(self, names, self.anneal, env_steps, max_env_steps)


class PPOPolicy(NeuralPolicy):
    """An actor and a critic that share the trunk, which for plain numbers has no weights.

    The fields that only the critic gets have another. Where those are many, they would drown the actor's own, and the
    critic would learn more slowly than without them. So they are scaled down, and their weights start at 0.
    """

    def __init__(self, config: PPO, spaces: Spaces) -> None:
        core = LSTM(config.lstm_size) if config.lstm_size else config.recurrent_core
        super().__init__(config, spaces, core=core, critic_only=config.critic_only)
        self._head = ActionHead("actor", spaces, config.initial_std, bounded_mean=config.bounded_mean)
        self._critic_trunk = Trunk("critic/trunk", spaces.observation, config.encoders, only=self.hidden)
        self.needs_tensorflow |= self._critic_trunk.needs_tensorflow
        inputs = self.trunk.size
        hidden = config.hidden_sizes
        self._actor = MLP("actor", inputs, hidden, self._head.size, config.activation, output_gain=0.01)
        seen = inputs + self._critic_trunk.size
        self._critic = MLP("critic", seen, hidden, 1, config.activation, output_gain=1.0)
        self._cost_critic = MLP("critic/costs", seen, hidden, len(spaces.costs), config.activation, output_gain=1.0)
        self.layers = [self._actor, self._head, self._critic, self._critic_trunk]
        self.layers += [self._cost_critic] if spaces.costs else []
        self._hidden_scale = max(_LEAST_HIDDEN_SCALE, inputs / max(inputs, self._critic_trunk.size, 1))

    def network_weights(self, rng: np.random.Generator) -> Weights:
        weights = super().network_weights(rng)
        first_kernel = weights[self._critic.parts[0].kernel_name]
        first_kernel[self.trunk.size :] = 0
        return weights

    def initial_weights(self, rng: np.random.Generator) -> Weights:
        return super().initial_weights(rng) | RunningMoments("critic_returns").weights() | RewardUnit.initial_weights()

    def act(self, ops: Ops, weights: Weights, observation: Nest, state: Nest, greedy: bool) -> PolicyStep:
        features, next_state = self.look(ops, weights, observation, state)
        distribution = self.distribution(ops, weights, features, observation)
        action = distribution.sample(greedy)
        return self.policy_step(action, state, next_state, log_prob=distribution.log_prob(action))

    def value(self, ops: Ops, weights: Weights, observation: Nest, state: Nest) -> Array:
        observation = self.normalizer(ops, weights, observation)
        features, _ = self.trunk(ops, weights, observation, state)
        unit_value = self.unit_value(ops, weights, features, observation)
        return RewardUnit.to_env(weights, unit_value * weights["critic_returns/std"] + weights["critic_returns/mean"])

    def probabilities(self, ops: Ops, weights: Weights, observation: Nest, state: Nest) -> list[Array]:
        features, _ = self.look(ops, weights, observation, state)
        return self.distribution(ops, weights, features, observation).probabilities()

    def actor_from(self, offline: Weights) -> Weights:
        """Returns the weights that make its greedy actions those of the `BC` or `IQL` policy with weights `offline`."""
        weights = {name.replace("actor/trunk/", "trunk/", 1): array for name, array in offline.items()}
        columns = ActionHead("actor", self.spaces, std_range=(0, 1)).locations
        return weights | {name: array[..., columns] for name, array in with_prefix(weights, "actor/output/").items()}

    def distribution(self, ops: Ops, weights: Weights, features: Array, observation: Nest) -> Distribution:
        """Returns the distribution of actions for `features [N, size]`, under the mask of `observation`."""
        return self._head(ops, weights, self._actor(ops, weights, features), observation)

    def unit_value(self, ops: Ops, weights: Weights, features: Array, observation: Nest) -> Array:
        """Returns the values `[N]`, in units of the returns' running statistics."""
        return ops.reshape(self._critic(ops, weights, self._for_critics(ops, weights, features, observation)), (-1,))

    def unit_cost_values(self, ops: Ops, weights: Weights, features: Array, observation: Nest) -> Array:
        """Returns the expected sum `[N, K]` of each constrained cost, in units of its running statistics."""
        return self._cost_critic(ops, weights, self._for_critics(ops, weights, features, observation))

    def _for_critics(self, ops: Ops, weights: Weights, features: Array, observation: Nest) -> Array:
        if not self.hidden:
            return features
        return ops.concat([features, self._hidden_scale * self._critic_trunk(ops, weights, observation)[0]])


def importance_weight(log_prob: np.ndarray, acted_log_prob: np.ndarray) -> np.ndarray:
    """Returns how much likelier each action is at the start of the update than for the collector, up to a limit."""
    return np.exp(np.minimum(log_prob - acted_log_prob, np.float32(math.log(_MAX_IMPORTANCE))))


def clipped_gain(ops: TrainingOps, ratio: Array, advantage: Array, clip_range: Array) -> Array:
    """Returns `ratio * advantage [N]`, except that nothing is gained by moving a ratio further than `clip_range`."""
    return ops.minimum(ratio * advantage, ops.clip(ratio, 1 - clip_range, 1 + clip_range) * advantage)


def _standardized(values: np.ndarray, valid: np.ndarray) -> np.ndarray:
    if valid.sum() == 1:
        return values
    return np.asarray((values - values[valid].mean()) / (values[valid].std() + np.float32(1e-8)))


class PPOLearner(NeuralLearner):
    """Trains a `PPOPolicy`. A variation overrides `training_rewards`, `estimates`, `scaled_advantage` or `loss`."""

    config: PPO
    policy: PPOPolicy
    _is_pure = True

    def __init__(self, config: PPO, policy: PPOPolicy, seed: int) -> None:
        super().__init__(config, policy, seed)
        weights = policy.network_weights(np.random.default_rng(seed))
        self._network = Trainable("ppo", weights, config.optimizer or Adam(epsilon=1e-5))
        self._returns = RunningMoments("critic_returns")
        self.reward_unit = RewardUnit(self._rescale)
        self._costs = Costs(policy.spaces.costs)
        self._cost_returns = RunningMoments("cost_returns", (len(policy.spaces.costs),))
        self._novelty = Novelty(policy.spaces.observation, config.encoders, seed) if config.novelty else None
        self._assemble_for(config.replay(1).batch)

    def weights(self, clock: Clock, hyper: dict[str, float]) -> Weights:
        return super().weights(clock, hyper) | self._returns.weights() | self.reward_unit.weights()

    def update(
        self, items: Trajectory, clock: Clock, hyper: dict[str, float], chances: np.ndarray | None = None
    ) -> Update:
        usable, metrics = usable_steps(items, clock, self.config.max_policy_lag, with_overridden=True)
        if len(usable) != self._batch_items:
            self._assemble_for(len(usable))
        normalized = self.normalized(items, usable, self._statistics_pace(hyper))
        if not normalized:
            return Update(np.zeros(0), metrics)
        if self._novelty:
            bonus = self.config.novelty * self._novelty.bonus(items, usable)
            steps_of(items, normalized.reward)[:] += bonus
            metrics["policy/novelty"] = float(np.abs(bonus[usable]).mean())
        items = self.reward_unit.scaled(normalized, usable, hyper["gamma"])

        # The critic learns from overridden steps too, since others bootstrap from them. The actor does not.
        chosen = usable & ~overridden_steps(items)
        inputs, values, log_prob, cost_values = self._evaluate(items)
        acted_log_prob = np.where(chosen, steps_of(items, items.policy_info["log_prob"]), log_prob)
        advantage, target, weight = self.estimates(items, usable, values, log_prob, acted_log_prob, hyper)
        if self.config.normalize_returns:
            self._returns.update(target[usable])
        return_mean, return_std = self._returns.weights().values()
        columns = {"log_prob": log_prob, "target": (target - return_mean) / return_std}
        if chosen.any():
            advantage = self.scaled_advantage(advantage, chosen, return_std)
        if self._costs.names:
            advantage, columns["cost_targets"] = self._with_costs(items, usable, cost_values, advantage, hyper)
        columns["trains_actor"] = (chosen & (clock.env_steps >= self.config.actor_delay)).astype(np.float32)
        columns["advantage"] = columns["trains_actor"] * weight * advantage

        draws, count = self._minibatch_indices(usable, self.rng(clock))
        terms = self.run_steps(self._rows(items, inputs, columns), hyper, draws, count)
        metrics["policy/value"] = float(steps_of(items, values)[usable].mean())
        metrics["policy/log_prob_drift"] = float(np.abs(log_prob - acted_log_prob)[usable].mean())
        if (overridden := usable & ~chosen).any():
            metrics["policy/overridden_share"] = float(overridden.sum() / usable.sum())
        metrics = self.reward_unit.reported(metrics | averages(terms))
        return Update(terms["loss/total"], metrics, None, agent_losses(terms))

    def estimates(
        self,
        items: Trajectory,
        usable: np.ndarray,
        values: np.ndarray,
        log_prob: np.ndarray,
        acted_log_prob: np.ndarray,
        hyper: dict[str, float],
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns each step's advantage, its target for the critic, and its importance weight, all `[B, L]`.

        `values [B, L+1]` and `log_prob [B, L]` are from the start of the update, and `acted_log_prob` the collector's.
        """
        rewards = steps_of(items, items.reward)
        discounts = steps_of(items, items.discount)
        advantage = advantages(rewards, discounts, values, usable, hyper["gamma"], hyper["gae_lambda"])
        return advantage, advantage + steps_of(items, values), importance_weight(log_prob, acted_log_prob)

    def scaled_advantage(self, advantage: np.ndarray, usable: np.ndarray, return_std: np.ndarray) -> np.ndarray:
        """Returns `advantage [B, L]` as the loss takes it: standardised over the `usable` steps."""
        return _standardized(advantage, usable)

    def step(self, rows: Nest, draw: Nest, hyper: Terms) -> Terms:
        loss = functools.partial(self.loss, hyper=hyper)
        batch = gather(rows, draw["order"])
        terms = self._network.minimize(loss, batch, hyper["learning_rate"], draw["mask"], self.config.max_grad_norm)
        return {"loss/total": terms.pop("loss"), **terms}

    def loss(self, weights: Weights, batch: Nest, hyper: Terms) -> Terms:
        """Returns the `loss` and the metrics, each `[N]` for a minibatch's `N` steps.

        `batch` has the normalised `observation`, the `action`, its `log_prob` at the start of the update, its
        `advantage`, the critic's `target`, and `trains_actor`, which is 0 for an overridden step and during
        `actor_delay`. Each is `[N, ...]`, or with a memory `[B, L, ...]`.
        """
        ops = self.ops
        distribution, values, steps = self.outputs(weights, batch)
        log_ratio = distribution.log_prob(steps["action"]) - steps["log_prob"]
        ratio = ops.exp(ops.minimum(log_ratio, 10.0))  # Far from the start of the update, it would overflow.
        gain = clipped_gain(ops, ratio, steps["advantage"], hyper["clip_range"])
        entropy = distribution.entropy() + ops.zeros_like(gain)
        value_loss = 0.5 * ops.square(values - steps["target"])
        if self._costs.names:
            value_loss += 0.5 * ops.sum(ops.square(steps["cost_values"] - steps["cost_targets"]))
        bonus = hyper["entropy_weight"] * steps["trains_actor"] * entropy
        return {
            "loss": self.config.value_weight * value_loss - gain - bonus,
            "loss/policy": -gain,
            "loss/value": value_loss,
            "policy/entropy": entropy,
            "policy/kl": ratio - 1 - log_ratio,
            "policy/clipped_share": ops.cast(ops.abs(ratio - 1) > hyper["clip_range"], np.float32),
        }

    def outputs(self, weights: Weights, batch: Nest) -> tuple[Distribution, Array, Nest]:
        """Returns the distribution of actions and the critic's value `[N]` at each step, and `batch` as `[N, ...]`."""
        features = self.policy.features(self.ops, weights, batch)
        if self.policy.is_recurrent:
            batch = flatten_time({name: value for name, value in batch.items() if name != "state"})
        distribution = self.policy.distribution(self.ops, weights, features, batch["observation"])
        inputs = (self.ops, weights, features, batch["observation"])
        if self._costs.names:
            batch = batch | {"cost_values": self.policy.unit_cost_values(*inputs)}
        return distribution, self.policy.unit_value(*inputs), batch

    def _with_costs(
        self, items: Trajectory, usable: np.ndarray, values: np.ndarray, advantage: np.ndarray, hyper: dict[str, float]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns `advantage [B, L]` less those of the costs, and the cost critic's targets `[B, L, K]`.

        `values [B, L+1, K]` are that critic's outputs.
        """
        mean, std = self._cost_returns.weights().values()
        values = values * std + mean
        discounts = steps_of(items, items.discount)
        each = [
            advantages(costs, discounts, values[..., index], usable, hyper["gamma"], hyper["gae_lambda"])
            for index, costs in enumerate(Costs.of_steps(self._costs.scaled(items)))
        ]
        targets = np.stack(each, -1) + steps_of(items, values)
        self._cost_returns.update(targets[usable])
        mean, std = self._cost_returns.weights().values()
        multipliers = self._costs.multipliers(hyper)
        for multiplier, cost_advantage in zip(multipliers, each, strict=True):
            advantage = advantage - multiplier * _standardized(cost_advantage, usable)
        return advantage / (1 + sum(multipliers)), (targets - mean) / std

    def _assemble_for(self, batch_items: int) -> None:
        """Prepares for batches of that many items. Each size needs graphs of its own."""

        def values_and_log_probs(batch: Nest) -> tuple[Array, Array, Nest]:
            distribution, values, steps = self.outputs(self._network.weights.tensors(), batch)
            return values, distribution.log_prob(steps["action"]), steps.get("cost_values", ())

        rows = batch_items * (1 if self.policy.is_recurrent else self.config.replay(1).length)
        self._batch_items = batch_items
        self._minibatch_size = math.ceil(rows / self.config.minibatches)
        xla = suits_xla(self.policy, self._network.weights.size // 2, self._minibatch_size)
        self._values_and_log_probs = Compiled(values_and_log_probs, xla)
        of_costs: Nest = (self._costs, self._cost_returns) if self._costs.names else ()
        of_novelty = [self._novelty] if self._novelty else []
        self.assemble(self._network, self._returns, self.reward_unit, *of_costs, *of_novelty, xla=xla)

    def _statistics_pace(self, hyper: dict[str, float]) -> float:
        """Returns how much a new observation counts in the statistics: less as the learning rate falls.

        New statistics change what the policy does, and a small learning rate cannot make up for that.
        """
        rate = self.config.learning_rate
        highest = max(level for _, level in rate) if isinstance(rate, tuple) else rate
        return min(1.0, hyper["learning_rate"] / highest) ** 2 if highest else 1.0

    def _evaluate(self, items: Trajectory) -> tuple[dict[str, Nest], np.ndarray, np.ndarray, Nest]:
        """Returns the network's inputs, its values `[B, L+1]` and log-probabilities `[B, L]`, and any cost values."""
        if self.policy.is_recurrent:
            inputs = as_sequences(items)
            unit_values, log_prob, cost_values = self._values_and_log_probs(inputs)
        else:
            inputs = {"observation": items.observation, "action": items.action}
            unit_values, log_prob, cost_values = self._values_and_log_probs(nests.merge_axes(inputs))
        mean, std = self._returns.weights().values()
        shape = items.step_type.shape
        cost_values = nests.map_leaves(lambda leaf: leaf.reshape(*shape, -1), cost_values)
        return inputs, unit_values.reshape(shape) * std + mean, steps_of(items, log_prob.reshape(shape)), cost_values

    def _rows(self, items: Trajectory, inputs: dict[str, Nest], columns: dict[str, np.ndarray]) -> dict[str, Nest]:
        """Returns the rows that minibatches are drawn from: steps, or for a recurrent policy whole items."""
        rows = {name: nest if name == "state" else nests.take(nest, np.s_[:, :-1]) for name, nest in inputs.items()}
        if self.policy.is_recurrent:
            return rows | columns | agents_of(items)
        agents = {name: np.broadcast_to(agent, columns["target"].shape) for name, agent in agents_of(items).items()}
        return dict(nests.merge_axes(rows | columns | agents))

    def _minibatch_indices(self, usable: np.ndarray, rng: np.random.Generator) -> tuple[dict[str, np.ndarray], int]:
        """Shuffles the usable rows into minibatches, once for each epoch. Also returns how many are not empty.

        Spare places repeat a usable row under a mask, so nothing unusable reaches the network. Empty ones come last.
        """
        rows = np.flatnonzero(usable.any(1) if self.policy.is_recurrent else usable)
        epochs, minibatches = self.config.epochs, self.config.minibatches
        size = self._minibatch_size
        order = np.stack([np.resize(rng.permutation(rows), size * minibatches) for _ in range(epochs)])
        mask = np.broadcast_to(np.arange(size * minibatches) < len(rows), order.shape)
        # Neighbours go to different minibatches, which spreads the spare places evenly.
        order, mask = (x.reshape(epochs, size, minibatches).swapaxes(1, 2).reshape(-1, size) for x in (order, mask))
        is_filled = mask.any(1)
        filled_first = np.argsort(~is_filled, kind="stable")
        order = order[filled_first].astype(np.int32)
        mask = mask[filled_first]
        if self.policy.is_recurrent:
            mask = mask[..., None] & usable[order]
        return {"order": order, "mask": mask}, int(is_filled.sum())

    def _rescale(self, factor: float, shift: float) -> None:
        if self.config.normalize_returns:
            self._returns.rescale(factor, shift)
        else:
            self._network.weights.rescale("critic/output", factor, shift)
