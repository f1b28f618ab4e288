"""The transforms, distributions and returns that let one set of settings fit rewards and inputs of any size."""

import functools
import itertools

import numpy as np

from distrl.networks import Array, Ops, tf

_UNIFORM_SHARE = 0.01  # Mixed into each latent, so that no KL is infinite.
_LOG_RANGE = 20.0
_LEVEL = 1e-3  # Two probabilities are level if they differ by less than this share.


def symlog(ops: Ops, x: Array) -> Array:
    size = ops.log(1 + ops.maximum(x, -x))
    return ops.where(x < 0, -size, size)


def symexp(x: np.ndarray) -> np.ndarray:
    return np.asarray(np.sign(x) * np.expm1(np.abs(x)))


class TwoHot:
    """A number as logits `[N, size]` over bins that lie evenly in symlog space. `size` is odd.

    The bins are in the order: positive ones outwards, their mirror images, zero.
    """

    def __init__(self, size: int) -> None:
        self._half = half = size // 2
        rising = symexp(np.arange(-half - 1, half + 2) * _LOG_RANGE / half)
        order = np.array([*range(1, half + 1), *range(-1, -half - 1, -1), 0]) + half + 1
        self.bins, self._below, self._above = (rising[order + step].astype(np.float32) for step in (0, -1, 1))

    def mean(self, ops: Ops, logits: Array) -> Array:
        """The expected number: `[N, size]` -> `[N]`.

        Bins that no target has reached are as likely as their mirror images, except for rounding. The outer ones would
        multiply that by up to 5e8, so a pair that is nearly level counts as 0.
        """
        probs, half = ops.softmax(logits), self._half
        positive = probs[:, :half]
        surplus = positive - probs[:, half : 2 * half]
        is_level = ops.maximum(surplus, -surplus) < _LEVEL * positive
        return ops.sum(ops.where(is_level, 0.0, surplus) * self.bins[:half])

    def encode(self, x: Array) -> Array:
        """`[N]` -> `[N, size]`: the weights on the two nearest bins whose mean is `x`."""
        most = self.bins.max()
        x = tf.clip_by_value(x, -most, most)[:, None]
        up, down = 1 / (self.bins - self._below), 1 / (self._above - self.bins)
        return tf.nn.relu(tf.minimum((x - self._below) * up, (self._above - x) * down))

    def loss(self, logits: Array, *targets: Array) -> Array:
        """`[N]`: the cross-entropy, summed over the targets. No gradient reaches those."""
        wanted = tf.stop_gradient(sum(map(self.encode, targets)))
        return -tf.reduce_sum(wanted * tf.nn.log_softmax(logits), -1)


def latent_probs(ops: Ops, logits: Array, classes: int) -> list[Array]:
    """`[N, classes * latents]` -> `[N, latents]` for each class. A short last axis would get no vector code."""
    parts = ops.split(logits, classes)
    top = functools.reduce(ops.maximum, parts)
    weights = [ops.exp(part - top) for part in parts]
    factor = (1 - _UNIFORM_SHARE) / sum(weights[1:], weights[0])
    return [weight * factor + _UNIFORM_SHARE / classes for weight in weights]


def sample_latents(ops: Ops, probs: list[Array], uniform: Array) -> Array:
    """One-hot `[N, classes * latents]`: the class into whose share of the way from 0 to 1 `uniform` falls."""
    passed = [ops.cast(uniform >= edge, np.float32) for edge in itertools.accumulate(probs[:-1])]
    return ops.concat([1 - passed[0], *(a - b for a, b in itertools.pairwise(passed)), passed[-1]])


def kl_losses(posterior: Array, prior: Array, free_nats: float) -> tuple[Array, Array]:
    """Of probabilities `[N, classes * latents]`: the same KL twice, to train the prior, and to train the posterior."""

    def floored(first: Array, second: Array) -> Array:
        return tf.maximum(tf.reduce_sum(first * (tf.math.log(first) - tf.math.log(second)), -1), free_nats)

    return floored(tf.stop_gradient(posterior), prior), floored(posterior, tf.stop_gradient(prior))


def lambda_returns(rewards: Array, discounts: Array, values: Array, traces: Array) -> Array:
    """All `[T, N]`, and all of the step from t to t+1: `values` are those at t+1, and gamma is in `discounts`.

    R[t] = rewards[t] + discounts[t] * ((1 - traces[t]) * values[t] + traces[t] * R[t+1]), and R[T] = values[T-1].
    """
    steps = rewards + discounts * (1 - traces) * values, discounts * traces
    return tf.scan(lambda later, step: step[0] + step[1] * later, steps, values[-1], 1, reverse=True)
