"""Distributions over actions, and the way from a sampled action to the env's own.

A sampled choice counts from 0. A sampled number spans the space's bounds from -1 to 1, and may lie outside them.
"""

import math
from typing import Protocol

import numpy as np

from distrl.core import nests
from distrl.core.nests import Nest
from distrl.core.specs import Spec
from distrl.core.types import Array, Weights
from distrl.networks.ops import Ops

IMPOSSIBLE = np.float32(-1e9)  # A logit. Minus infinity would turn the entropy and the gradients into NaN.
_LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)


def to_env(ops: Ops, action_spec: Nest, action: Nest) -> Nest:
    def convert(spec: Spec, leaf: Array) -> Array:
        if spec.categorical:
            return ops.cast(leaf, spec.dtype) + spec.low
        low, high = np.where(spec.bounded, spec.low, -1.0), np.where(spec.bounded, spec.high, 1.0)
        scaled = leaf * np.float32(high / 2 - low / 2) + np.float32(high / 2 + low / 2)
        if spec.dtype.kind != "f":
            scaled = ops.where(scaled < 0, scaled - 0.5, scaled + 0.5)  # The cast then rounds to nearest.
            scaled = ops.minimum(ops.maximum(scaled, np.float32(spec.low)), np.float32(spec.high))
            return ops.cast(scaled, spec.dtype)
        return ops.minimum(ops.maximum(ops.cast(scaled, spec.dtype), spec.low), spec.high)

    return nests.map_leaves(convert, action_spec, action)


def pick(ops: Ops, values: Array, index: Array) -> Array:
    """`values [..., N]` at `index [...]`."""
    return ops.sum(values * ops.one_hot(index, values.shape[-1]))


def normal_log_prob(ops: Ops, noise: Array, log_std: Array) -> Array:
    """The log density of `mean + noise * exp(log_std)`, summed over the last axis."""
    return ops.sum(-0.5 * noise * noise - log_std - _LOG_SQRT_2PI)


class _Part(Protocol):
    def sample(self, greedy: bool) -> Array: ...

    def log_prob(self, action: Array) -> Array: ...

    def entropy(self) -> Array: ...


class _Categorical:
    """Independent choices, padded to the size of the largest."""

    def __init__(self, ops: Ops, spec: Spec, outputs: Array) -> None:
        depth = outputs.shape[-1] // spec.size
        logits = ops.reshape(outputs, (-1, spec.size, depth))
        if spec.size > 1:
            logits = ops.where(np.arange(depth) < spec.choices[:, None], logits, IMPOSSIBLE)
        self._ops, self._spec, self._log_probs = ops, spec, ops.log_softmax(logits)

    def sample(self, greedy: bool) -> Array:
        ops, scores = self._ops, self._log_probs
        if not greedy:
            scores = scores - ops.log(-ops.log(ops.uniform_like(scores) + np.float32(1e-20)))  # The Gumbel-max trick.
        return ops.reshape(ops.argmax(scores), (-1, *self._spec.shape))

    def log_prob(self, action: Array) -> Array:
        return self._ops.sum(pick(self._ops, self._log_probs, self._ops.reshape(action, (-1, self._spec.size))))

    def entropy(self) -> Array:
        return -self._ops.sum(self._ops.sum(self._ops.exp(self._log_probs) * self._log_probs))


class _Normal:
    def __init__(self, ops: Ops, spec: Spec, mean: Array, log_std: Array) -> None:
        self._ops, self._spec, self._mean, self._log_std = ops, spec, mean, log_std

    def sample(self, greedy: bool) -> Array:
        ops = self._ops
        action = self._mean if greedy else self._mean + ops.normal_like(self._mean) * ops.exp(self._log_std)
        return ops.reshape(action, (-1, *self._spec.shape))

    def log_prob(self, action: Array) -> Array:
        noise = (self._ops.reshape(action, (-1, self._spec.size)) - self._mean) * self._ops.exp(-self._log_std)
        return normal_log_prob(self._ops, noise, self._log_std)

    def entropy(self) -> Array:
        return self._ops.sum(self._log_std + (0.5 + _LOG_SQRT_2PI))


class Distribution:
    """The product of one distribution for each leaf of the action."""

    def __init__(self, action_spec: Nest, parts: list[_Part]) -> None:
        self._spec, self._parts = action_spec, parts

    def sample(self, greedy: bool) -> Nest:
        return nests.unflatten(self._spec, [part.sample(greedy) for part in self._parts])

    def log_prob(self, action: Nest) -> Array:
        first, *rest = (part.log_prob(leaf) for part, leaf in zip(self._parts, nests.leaves(action), strict=True))
        return sum(rest, first)

    def entropy(self) -> Array:
        first, *rest = (part.entropy() for part in self._parts)
        return sum(rest, first)


class ActionHead:
    """Reads `size` network outputs as a distribution over any action space. Standard deviations are plain weights."""

    def __init__(self, name: str, action_spec: Nest, initial_std: float) -> None:
        self._spec, self._initial_std = action_spec, initial_std
        self._parts: list[tuple[str, Spec, slice]] = []
        self.size = 0
        for path, spec in nests.named_leaves(action_spec, f"{name}/log_std"):
            width = spec.size * (int(spec.choices.max()) if spec.categorical else 1)
            self._parts.append((path, spec, slice(self.size, self.size + width)))
            self.size += width

    def initial_weights(self) -> Weights:
        log_std = math.log(self._initial_std)
        return {path: np.full(spec.size, log_std, np.float32) for path, spec, _ in self._parts if not spec.categorical}

    def __call__(self, ops: Ops, weights: Weights, outputs: Array) -> Distribution:
        parts: list[_Part] = []
        for path, spec, columns in self._parts:
            own = outputs if len(self._parts) == 1 else outputs[:, columns]
            if spec.categorical:
                parts.append(_Categorical(ops, spec, own))
            else:
                parts.append(_Normal(ops, spec, own, weights[path]))
        return Distribution(self._spec, parts)
