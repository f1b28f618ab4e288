"""Dreamer and its learner. One summed loss trains the model, the actor and the critic.

In shapes, `N` is the windows of a minibatch times the rows that are trained on in each.
"""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np

from distrl import ConfigError
from distrl.algorithms.dreamer.maths import kl_losses, lambda_returns, sample_latents
from distrl.algorithms.dreamer.policy import CRITIC, DreamerPolicy
from distrl.algorithms.dreamer.rollouts import Rollouts
from distrl.algorithms.dreamer.settings import DreamerSettings
from distrl.backends import current_backend
from distrl.learning import (
    Clock,
    LaProp,
    ReplayLearner,
    RewardUnit,
    Terms,
    Trainable,
    Trajectory,
    Variables,
    Windows,
    flatten_time,
    scan,
    suits_xla,
    with_prefix,
)
from distrl.networks import Array, Nest, Spaces, Weights, nests

_PERCENTILES = (5, 95)
_PERCENTILE_RATE = 0.01
_LARGEST_REWARD = 1e6  # In the unit. At the default gamma, returns of larger ones could pass the outermost bin.
_THREADS = 2  # As many as run side by side in a learner.


@dataclasses.dataclass(frozen=True)
class Dreamer(DreamerSettings):
    """Learns a model of the env, and trains in that. For any spaces. It needs few env steps, and much time for each."""

    def policy(self, spaces: Spaces) -> DreamerPolicy:
        if any(leaf.marks_padding for leaf in nests.leaves(spaces.observation)):
            raise ConfigError("Dreamer cannot predict a Sequence or a Graph. Use PPO, DQN or SAC.")
        return DreamerPolicy(self, spaces)

    def learner(self, policy: DreamerPolicy, seed: int) -> "DreamerLearner":
        return DreamerLearner(self, policy, seed)


class ReturnScale:
    """Tracks the spread of the imagined returns, which advantages are divided by."""

    def __init__(self) -> None:
        self._percentiles = np.zeros(2)

    def get(self) -> float:
        """Returns the spread, but at least 1, since a smaller one would only magnify noise."""
        return max(1.0, float(self._percentiles[1] - self._percentiles[0]))

    def add(self, returns: np.ndarray) -> None:
        self._percentiles = self._percentiles + _PERCENTILE_RATE * (
            np.percentile(returns, _PERCENTILES) - self._percentiles
        )

    def state(self) -> Weights:
        return {"return_percentiles": self._percentiles}

    def load(self, state: Weights) -> None:
        self._percentiles = np.array(state["return_percentiles"])


class Imagined(NamedTuple):
    """Imagined steps `[horizon, N, ...]`, each from the `features` that it starts at."""

    features: Array
    legal: Nest
    action: Nest
    reward: Array
    discount: Array  # With gamma in it.
    slow_value: Array


class DreamerLearner(ReplayLearner):
    """Trains a `DreamerPolicy`. A variation overrides `training_rewards`, `loss`, or a method that `loss` calls."""

    config: Dreamer
    policy: DreamerPolicy
    loss_name = "loss/total"
    _is_pure = True

    def __init__(self, config: Dreamer, policy: DreamerPolicy, seed: int) -> None:
        super().__init__(config, policy, seed)
        self.data = Windows(config, config.burn_in)
        # Logits cannot be rescaled, so after a new unit the heads have to learn their values again.
        self.reward_unit = RewardUnit(lambda factor, shift: None, copes_with=_LARGEST_REWARD)
        weights = policy.network_weights(np.random.default_rng(seed))
        self._network = Trainable("dreamer", weights, config.optimizer or LaProp())
        self._slow_critic = Variables("target", with_prefix(weights, CRITIC))
        self._scale = ReturnScale()
        self._rollouts = Rollouts(config, policy, current_backend().ops)
        xla = suits_xla(policy, 0, 0)  # With a share for each thread, XLA suits any size.
        self.assemble(self._network, self._slow_critic, self._scale, self.reward_unit, xla=xla, threads=_THREADS)

    def rollouts(self, items: Trajectory) -> dict[str, np.ndarray]:
        return self._rollouts(self.weights(Clock(), {}), items)

    def train(
        self, rows: Nest, draws: Nest, count: int, clock: Clock, hyper: dict[str, float], rng: np.random.Generator
    ) -> Terms:
        """Adds each step's noise and its share of the learning rate, and tracks the scale of the returns."""
        rate_share = np.minimum(1, (clock.train_steps + 1 + np.arange(count)) / max(1, self.config.warmup_updates))
        draws = draws | {"noise": self._noise(rng, *draws["item"].shape), "rate_share": rate_share.astype(np.float32)}
        # The scale is that of the updates before, so no share of a minibatch has to wait for the others' returns.
        terms = self.run_steps(rows, hyper | {"return_scale": self._scale.get()}, draws, count)
        for returns, mask in zip(terms["each/return"], draws["mask"], strict=True):
            self._scale.add(returns[mask.ravel()])
        terms["policy/return_scale"] = np.array([self._scale.get()])
        is_step = ~rows["last"][draws["item"]].ravel()  # The critic never learns the value of a terminal state.
        if is_step.any():
            terms["policy/value"] = terms["each/value"].ravel()[is_step]
        return terms

    def step(self, rows: Nest, draw: Nest, hyper: Terms) -> Terms:
        loss = functools.partial(self.loss, hyper=hyper, slow_critic=self._slow_critic.tensors())
        batch = self.data.minibatch(rows, draw) | draw["noise"]
        terms = self._network.minimize(loss, batch, hyper["learning_rate"] * draw["rate_share"], draw["mask"])
        self._slow_critic.move_towards(self._network.weights.tensors(), hyper["tau"])
        return {"loss/total": terms.pop("loss"), **terms}

    def loss(self, weights: Weights, batch: Nest, hyper: Terms, slow_critic: Weights) -> Terms:
        """Returns the summed `loss` and its parts, each `[N]`, for a minibatch of `Windows`."""
        ops, policy, config = self.ops, self.policy, self.config
        embedding = policy.embedding(ops, weights, flatten_time(batch["observation"]))
        all_rows = (*policy.rssm.observe(ops, weights, embedding, batch), batch["observation"])
        trained_rows = nests.map_leaves(lambda x: x[:, -config.stride :], all_rows)
        memory, latent, posterior, observation = flatten_time(trained_rows)
        features = ops.concat([memory, latent])

        prior = ops.concat(policy.rssm.prior(ops, weights, memory))
        dynamics, representation = kl_losses(ops, posterior, prior, config.free_nats)
        continues = policy.continues(ops, weights, features)[:, 0]
        reward, discount = flatten_time((batch["reward"], hyper["gamma"] * batch["discount"]))
        model = {
            "loss/observation": policy.decoder.loss(ops, weights, memory, latent, observation),
            "loss/reward": policy.two_hot.loss(ops, policy.reward(ops, weights, features), reward),
            "loss/continue": ops.sigmoid_cross_entropy(discount, continues),
            "loss/dynamics": dynamics,
            **policy.mask.losses(ops, weights, features, observation),
        }
        model_loss = ops.add_n(list(model.values())) + config.representation_weight * representation

        imagined, final_value = self.imagine(weights, slow_critic, memory, latent, batch["imagined_noise"])
        alive = ops.stop_gradient(ops.sigmoid(continues))
        returns, behaviour = self.behaviour_losses(weights, imagined, final_value, alive, hyper)
        replay_value = self.replay_value_loss(weights, features, returns[0], imagined.slow_value[0], batch, hyper)
        total = model_loss + behaviour["loss/actor"] + behaviour["loss/critic"]
        total += config.replay_value_weight * replay_value
        terms = {"loss": ops.repeat(batch["weight"], config.stride) * total, "loss/replay_value": replay_value}
        return terms | model | behaviour | {"each/return": self._swap_axes(returns)} | self.data.errors(model_loss)

    def imagine(
        self, weights: Weights, slow_critic: Weights, memory: Array, latent: Array, noise: Nest
    ) -> tuple[Imagined, Array]:
        """Returns the steps that it imagines from `N` real states, and the value `[N]` where they end, as constants."""
        ops, policy = self.ops, self.policy
        memory_size = memory.shape[-1]
        weights = {name: ops.stop_gradient(array) for name, array in weights.items()}

        def step(features: Array, noise: Nest) -> tuple[Array, Imagined]:
            legal = policy.mask(ops, weights, features)
            action = policy.actor(ops, weights, features, legal).sample(False, noise["action"])
            encoded = policy.rssm.encode_action(ops, action)
            memory = policy.rssm.advance(ops, weights, features[:, :memory_size], features[:, memory_size:], encoded)
            latent = sample_latents(ops, policy.rssm.prior(ops, weights, memory), noise["latent"])
            after = ops.concat([memory, latent])
            reward = policy.mean(ops, weights, policy.reward, after)
            discount = ops.sigmoid(policy.continues(ops, weights, after)[:, 0])
            slow_value = policy.mean(ops, slow_critic, policy.critic, features)
            return after, Imagined(features, legal, action, reward, discount, slow_value)

        noise = nests.map_leaves(lambda x: ops.transpose(x, (1, 0, 2)), flatten_time(noise))
        final, imagined = scan(step, ops.stop_gradient(ops.concat([memory, latent])), noise)
        final_value = policy.mean(ops, weights, policy.critic, final)
        return nests.map_leaves(ops.stop_gradient, imagined), ops.stop_gradient(final_value)

    def behaviour_losses(
        self, weights: Weights, imagined: Imagined, final_value: Array, alive: Array, hyper: Terms
    ) -> tuple[Array, Terms]:
        """Returns the imagined returns `[horizon, N]`, and the actor's and the critic's losses `[N]` on them.

        `alive [N]` is the chance that the episode goes on from each real state.
        """
        ops, policy = self.ops, self.policy
        shape = imagined.reward.shape
        steps = flatten_time(imagined)
        logits = policy.critic(ops, weights, steps.features)
        values = ops.stop_gradient(ops.reshape(policy.two_hot.mean(ops, logits), shape))
        next_values = ops.concat_along([values[1:], final_value[None]], 0)
        traces = ops.fill(shape, hyper["trace_lambda"])
        returns = lambda_returns(ops, imagined.reward, imagined.discount, next_values, traces)
        advantage = ops.reshape(returns - values, [-1]) / hyper["return_scale"]
        step_weight = alive * ops.cumprod_before(imagined.discount)

        def over_horizon(x: Array, weight: Array = step_weight) -> Array:
            return ops.mean(weight * ops.reshape(x, shape), 0)

        actor = policy.actor(ops, weights, steps.features, steps.legal)
        entropy = actor.entropy()
        return returns, {
            "loss/actor": over_horizon(-actor.log_prob(steps.action) * advantage - hyper["entropy_weight"] * entropy),
            "loss/critic": over_horizon(policy.two_hot.loss(ops, logits, ops.reshape(returns, [-1]), steps.slow_value)),
            "policy/entropy": over_horizon(entropy, 1.0),
            "each/value": values[0],
        }

    def replay_value_loss(
        self, weights: Weights, features: Array, imagined_return: Array, slow_value: Array, batch: Nest, hyper: Terms
    ) -> Array:
        """Returns the critic's loss `[N]` on real rewards. Each step bootstraps from the return imagined after it."""
        ops, policy = self.ops, self.policy

        def as_rows(x: Array) -> Array:
            # The step of a window's last row is in the next window.
            return ops.reshape(self._swap_axes(ops.pad(x, [[0, 1], [0, 0]])), [-1])

        last = self._swap_axes(ops.cast(batch["last"], np.float32))
        reward = self._swap_axes(batch["reward"])[1:]
        discount = self._swap_axes(hyper["gamma"] * batch["discount"])[1:]
        next_value = self._swap_axes(ops.reshape(imagined_return, batch["last"].shape))[1:]
        returns = as_rows(lambda_returns(ops, reward, discount, next_value, hyper["trace_lambda"] * (1 - last[1:])))
        is_step = as_rows(1 - last[:-1])
        return is_step * policy.two_hot.loss(ops, policy.critic(ops, weights, features), returns, slow_value)

    def _swap_axes(self, matrix: Array) -> Array:
        return self.ops.transpose(matrix, (1, 0))

    def _noise(self, rng: np.random.Generator, *batch: int) -> Nest:
        """Draws the noise for the latents of the real rows, and for the latents and actions of the imagined steps."""
        config = self.config
        imagined_shape = (*batch, config.stride, config.horizon)
        latent = rng.random((*imagined_shape, config.latents), np.float32)
        action = self.policy.head.noise(rng, *imagined_shape)
        uniform = rng.random((*batch, config.sequence_length + 1, config.latents), np.float32)
        return {"uniform": uniform, "imagined_noise": {"latent": latent, "action": action}}
