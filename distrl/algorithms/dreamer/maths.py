"""The transforms, distributions and returns that let one set of settings fit rewards and inputs of any size."""

import functools
import itertools

import numpy as np

from distrl.networks import Array, Ops, TrainingOps

_UNIFORM_SHARE = 0.01  # Mixed into each latent, so that no KL is infinite.
_LOG_RANGE = 20.0
_LEVEL = 1e-3  # Two probabilities are level if they differ by less than this share.


def symlog(ops: Ops, x: Array) -> Array:
    """Returns `sign(x) * log(1 + |x|)`."""
    size = ops.log(1 + ops.maximum(x, -x))
    return ops.where(x < 0, -size, size)


def symexp(x: np.ndarray) -> np.ndarray:
    """Undoes `symlog`."""
    return np.asarray(np.sign(x) * np.expm1(np.abs(x)))


class TwoHot:
    """Represents a number as logits `[N, size]` over bins that lie evenly in symlog space. `size` is odd.

    The bins are in the order: positive ones outwards, their mirror images, zero.
    """

    def __init__(self, size: int) -> None:
        self._half = half = size // 2
        rising = symexp(np.arange(-half - 1, half + 2) * _LOG_RANGE / half)
        order = np.array([*range(1, half + 1), *range(-1, -half - 1, -1), 0]) + half + 1
        self.bins, self._below, self._above = (rising[order + step].astype(np.float32) for step in (0, -1, 1))

    def mean(self, ops: Ops, logits: Array) -> Array:
        """Returns the expected number `[N]` of `logits [N, size]`.

        Bins that no target has reached are as likely as their mirror images, except for rounding. The outer ones would
        multiply that by up to 5e8, so a pair that is nearly level counts as 0.
        """
        probs = ops.softmax(logits)
        half = self._half
        positive = probs[:, :half]
        surplus = positive - probs[:, half : 2 * half]
        is_level = ops.maximum(surplus, -surplus) < _LEVEL * positive
        return ops.sum(ops.where(is_level, 0.0, surplus) * ops.constant(self.bins[:half]))

    def encode(self, ops: TrainingOps, x: Array) -> Array:
        """Returns the weights `[N, size]` on the two nearest bins whose mean is `x [N]`."""
        most = self.bins.max()
        x = ops.clip(x, -most, most)[:, None]
        up = ops.constant(1 / (self.bins - self._below))
        down = ops.constant(1 / (self._above - self.bins))
        return ops.relu(ops.minimum((x - ops.constant(self._below)) * up, (ops.constant(self._above) - x) * down))

    def loss(self, ops: TrainingOps, logits: Array, *targets: Array) -> Array:
        """Returns the cross-entropy `[N]`, summed over the `targets [N]`. No gradient reaches those."""
        wanted = ops.stop_gradient(sum(self.encode(ops, target) for target in targets))
        return -ops.sum(wanted * ops.log_softmax(logits))


def latent_probs(ops: Ops, logits: Array, classes: int) -> list[Array]:
    """Returns each class's probabilities `[N, latents]`, given `logits [N, classes * latents]`.

    They are a list because a short last axis would get no vector code.
    """
    parts = ops.split(logits, classes)
    top = functools.reduce(ops.maximum, parts)
    weights = [ops.exp(part - top) for part in parts]
    factor = (1 - _UNIFORM_SHARE) / sum(weights[1:], weights[0])
    return [weight * factor + _UNIFORM_SHARE / classes for weight in weights]


def sample_latents(ops: Ops, probs: list[Array], uniform: Array) -> Array:
    """Returns one-hot latents `[N, classes * latents]`: the class into whose share of 0 to 1 `uniform` falls."""
    passed = [ops.cast(uniform >= edge, np.float32) for edge in itertools.accumulate(probs[:-1])]
    return ops.concat([1 - passed[0], *(a - b for a, b in itertools.pairwise(passed)), passed[-1]])


def kl_losses(ops: TrainingOps, posterior: Array, prior: Array, free_nats: float) -> tuple[Array, Array]:
    """Returns the KL `[N]` of probabilities `[N, classes * latents]` twice: to train the prior, and the posterior."""

    def floored(first: Array, second: Array) -> Array:
        return ops.maximum(ops.sum(first * (ops.log(first) - ops.log(second))), free_nats)

    return floored(ops.stop_gradient(posterior), prior), floored(posterior, ops.stop_gradient(prior))


def lambda_returns(ops: TrainingOps, rewards: Array, discounts: Array, values: Array, traces: Array) -> Array:
    """Returns the lambda-returns `R [T, N]`.

    Each argument is `[T, N]`, and is of the step from t to t+1: `values` are those at t+1, and gamma is in `discounts`.
    R[t] = rewards[t] + discounts[t] * ((1 - traces[t]) * values[t] + traces[t] * R[t+1]), and R[T] = values[T-1].
    """
    steps = rewards + discounts * (1 - traces) * values, discounts * traces
    return ops.accumulate(lambda later, step: step[0] + step[1] * later, values[-1], steps, reverse=True)
