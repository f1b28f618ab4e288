"""One summed loss trains the model, the actor and the critic. Terms are `[N]`, for N = windows * trained rows."""

from typing import TYPE_CHECKING, NamedTuple

from distrl.algorithms.dreamer.maths import kl_losses, lambda_returns, sample_latents
from distrl.algorithms.dreamer.policy import DreamerPolicy
from distrl.learning import Terms, flatten_time, scan
from distrl.networks import Array, Nest, Ops, Weights, nests, tf

if TYPE_CHECKING:
    from distrl.algorithms.dreamer.settings import Dreamer


class Dream(NamedTuple):
    """`[horizon, N, ...]`: each imagined step, from the features that it starts at."""

    features: Array
    legal: Nest
    action: Nest
    reward: Array
    discount: Array  # With gamma in it.
    slow_value: Array


class Losses:
    """For one update. `slow` is the slow critic's weights. `hyper` has the `return_scale` besides the usual."""

    def __init__(self, config: "Dreamer", policy: DreamerPolicy, ops: Ops, slow: Weights, hyper: Terms) -> None:
        self._config, self._policy, self._ops, self._slow, self._hyper = config, policy, ops, slow, hyper

    def __call__(self, weights: Weights, batch: Nest) -> Terms:
        config, policy, ops = self._config, self._policy, self._ops
        embedding = policy.embedding(ops, weights, flatten_time(batch["observation"]))
        seen = (*policy.rssm.observe(ops, weights, embedding, batch), batch["observation"])
        memory, latent, posterior, observation = flatten_time(nests.map_leaves(lambda x: x[:, -config.stride :], seen))
        features = ops.concat([memory, latent])

        prior = ops.concat(policy.rssm.prior(ops, weights, memory))
        dynamics, representation = kl_losses(posterior, prior, config.free_nats)
        continues = policy.continues(ops, weights, features)[:, 0]
        reward, discount = flatten_time((batch["reward"], self._hyper["gamma"] * batch["discount"]))
        model = {
            "loss/observation": policy.decoder.loss(ops, weights, memory, latent, observation),
            "loss/reward": policy.two_hot.loss(policy.reward(ops, weights, features), reward),
            "loss/continue": tf.nn.sigmoid_cross_entropy_with_logits(discount, continues),
            "loss/dynamics": dynamics,
            **policy.mask.losses(ops, weights, features, observation),
        }
        model_loss = tf.add_n(list(model.values())) + config.representation_weight * representation

        dream, final_value = self._imagine(weights, memory, latent, batch)
        returns, behaviour = self._behaviour(weights, dream, final_value, tf.stop_gradient(tf.sigmoid(continues)))
        replay_value = self._replay_value(weights, features, returns[0], dream.slow_value[0], batch)
        total = model_loss + behaviour["loss/actor"] + behaviour["loss/critic"]
        total += config.replay_value_weight * replay_value
        terms = {"loss": tf.repeat(batch["weight"], config.stride) * total, "loss/replay_value": replay_value}
        each = {"each/return": tf.transpose(returns), **({"each/error": model_loss} if config.prioritized else {})}
        return terms | model | behaviour | each

    def _imagine(self, weights: Weights, memory: Array, latent: Array, batch: Nest) -> tuple[Dream, Array]:
        """From each real state, with no gradient. Also returns the value of where it ends."""
        policy, ops, split = self._policy, self._ops, memory.shape[-1]
        weights = {name: tf.stop_gradient(array) for name, array in weights.items()}

        def step(features: Array, noise: Nest) -> tuple[Array, Dream]:
            legal = policy.mask(ops, weights, features)
            action = policy.actor(ops, weights, features, legal).sample(False, noise["action"])
            encoded = policy.rssm.encode_action(ops, action)
            memory = policy.rssm.advance(ops, weights, features[:, :split], features[:, split:], encoded)
            after = ops.concat([memory, sample_latents(ops, policy.rssm.prior(ops, weights, memory), noise["latent"])])
            reward = policy.mean(ops, weights, policy.reward, after)
            discount = tf.sigmoid(policy.continues(ops, weights, after)[:, 0])
            slow_value = policy.mean(ops, self._slow, policy.critic, features)
            return after, Dream(features, legal, action, reward, discount, slow_value)

        noise = nests.map_leaves(lambda x: tf.transpose(x, (1, 0, 2)), flatten_time(batch["dream_noise"]))
        final, dream = scan(step, tf.stop_gradient(ops.concat([memory, latent])), noise)
        final_value = policy.mean(ops, weights, policy.critic, final)
        return nests.map_leaves(tf.stop_gradient, dream), tf.stop_gradient(final_value)

    def _behaviour(self, weights: Weights, dream: Dream, final_value: Array, alive: Array) -> tuple[Array, Terms]:
        """The imagined returns `[horizon, N]`, and the losses that they give."""
        policy, ops, hyper, shape = self._policy, self._ops, self._hyper, dream.reward.shape
        steps = flatten_time(dream)
        logits = policy.critic(ops, weights, steps.features)
        values = tf.stop_gradient(tf.reshape(policy.two_hot.mean(ops, logits), shape))
        later = tf.concat([values[1:], final_value[None]], 0)
        returns = lambda_returns(dream.reward, dream.discount, later, tf.fill(shape, hyper["trace_lambda"]))
        advantage = tf.reshape(returns - values, [-1]) / hyper["return_scale"]
        reach = alive * tf.math.cumprod(dream.discount, exclusive=True)

        def over_horizon(x: Array, weight: Array = reach) -> Array:
            return tf.reduce_mean(weight * tf.reshape(x, shape), 0)

        actor = policy.actor(ops, weights, steps.features, steps.legal)
        entropy = actor.entropy()
        return returns, {
            "loss/actor": over_horizon(-actor.log_prob(steps.action) * advantage - hyper["entropy_weight"] * entropy),
            "loss/critic": over_horizon(policy.two_hot.loss(logits, tf.reshape(returns, [-1]), steps.slow_value)),
            "policy/entropy": over_horizon(entropy, 1.0),
            "each/value": values[0],
        }

    def _replay_value(self, weights: Weights, features: Array, imagined: Array, slow: Array, batch: Nest) -> Array:
        """The critic's loss on real rewards. Each step bootstraps from the return that was `imagined` after it."""
        policy, last = self._policy, tf.transpose(tf.cast(batch["last"], tf.float32))
        arrivals = batch["reward"], self._hyper["gamma"] * batch["discount"], tf.reshape(imagined, batch["last"].shape)
        reward, discount, value = (tf.transpose(x)[1:] for x in arrivals)
        returns = lambda_returns(reward, discount, value, self._hyper["trace_lambda"] * (1 - last[1:]))
        # Boundary rows have no step, and that of a window's last row is in the next window.
        returns, counts = (
            tf.reshape(tf.transpose(tf.pad(x, [[0, 1], [0, 0]])), [-1]) for x in (returns, 1 - last[:-1])
        )
        return counts * policy.two_hot.loss(policy.critic(self._ops, weights, features), returns, slow)
