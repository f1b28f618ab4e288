"""Distributions over actions, and action masks.

A sampled choice counts from 0. A sampled number spans the space's bounds from -1 to 1, and may lie outside them.
"""

import math
from typing import NamedTuple

import numpy as np

from distrl.backends.protocol import Ops
from distrl.core import nests
from distrl.core.errors import ConfigError
from distrl.core.nests import Nest
from distrl.core.specs import Spaces, Spec
from distrl.core.types import MASK_KEY, Array, Weights

IMPOSSIBLE = np.float32(-1e9)  # A logit. Minus infinity would turn the entropy and the gradients into NaN.
_LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)


def is_mask(path: str) -> bool:
    """Returns whether the observation's field at `path` is the action mask, or a part of it."""
    return path.split("/")[1:2] == [MASK_KEY]


def action_width(spec: Spec) -> int:
    """Returns the numbers in one leaf of an action, if each choice is one-hot and padded to the largest."""
    return spec.size * (int(spec.choices.max()) if spec.categorical else 1)


def normal_log_prob(ops: Ops, noise: Array, log_std: Array) -> Array:
    """Returns a normal's log density `[B]` at `mean + noise * exp(log_std)`, for `noise` and `log_std` `[B, N]`."""
    return ops.sum(-0.5 * noise * noise - log_std - _LOG_SQRT_2PI)


class _Choices(NamedTuple):
    """The choices of one categorical leaf of the action."""

    start: int  # In the mask.
    exists: np.ndarray  # `[entries, depth]`: False where an entry has fewer choices than the largest.
    all_exist: bool


class Legality:
    """Applies the action mask of an agent with these `spaces` to scores, such as logits or Q-values.

    A choice is legal if it exists, and the observation's `action_mask`, if there is one, allows it. A mask has an entry
    for each choice of each categorical action, in order, in one array or several.
    """

    def __init__(self, spaces: Spaces) -> None:
        mask = spaces.observation.get(MASK_KEY, ()) if isinstance(spaces.observation, dict) else ()
        self._mask_specs: list[Spec] = nests.leaves(mask)
        self._choices: dict[str, _Choices] = {}
        total = 0
        for path, spec in nests.named_leaves(spaces.action):
            if spec.categorical:
                exists = np.arange(spec.choices.max()) < spec.choices[:, None]
                self._choices[path] = _Choices(total, exists, bool(exists.all()))
                total += int(spec.choices.sum())
        size = sum(spec.size for spec in self._mask_specs)
        if self._mask_specs and size != total:
            raise ConfigError(
                f"The env's observation/{MASK_KEY} has {size} entries, but its actions have {total} choices."
            )

    def restrict(self, ops: Ops, scores: Array, observation: Nest, path: str = "") -> Array:
        """Returns `scores [B, entries * depth]` with -1e9 or less for each choice that `observation` makes illegal.
        `path` says which leaf of a nested action they are for. `depth` is the most choices that an entry of it has.
        """
        start, exists, all_exist = self._choices[path]
        if not self._mask_specs:
            return scores if all_exist else ops.where(exists.ravel(), scores, IMPOSSIBLE)
        leaves = zip(self._mask_specs, nests.leaves(observation[MASK_KEY]), strict=True)
        mask = ops.concat([ops.reshape(ops.cast(leaf, np.float32), (-1, spec.size)) for spec, leaf in leaves])
        mask = mask[:, start : start + int(exists.sum())]
        if not all_exist:
            mask = mask @ ops.constant(np.eye(exists.size, dtype=np.float32)[exists.ravel()])
        # With nothing allowed, as in a final observation, the choices that exist still beat those that do not.
        illegal_scores = np.where(exists.ravel(), IMPOSSIBLE, 2 * IMPOSSIBLE).astype(np.float32)
        return ops.where(mask > 0, scores, illegal_scores)


class _Categorical:
    """Independent choices, padded to the size of the largest."""

    def __init__(self, ops: Ops, spec: Spec, logits: Array) -> None:
        self._ops = ops
        self._spec = spec
        depth = logits.shape[-1] // spec.size
        self._log_probs = ops.log_softmax(ops.reshape(logits, (-1, spec.size, depth)))

    def sample(self, greedy: bool, noise: Array | None) -> Array:
        ops = self._ops
        scores = self._log_probs
        if not greedy:  # The Gumbel-max trick.
            scores = scores + (ops.gumbel_like(scores) if noise is None else ops.reshape(noise, scores.shape))
        return ops.reshape(ops.argmax(scores), (-1, *self._spec.shape))

    def log_prob(self, action: Array) -> Array:
        ops = self._ops
        return ops.sum(ops.pick(self._log_probs, ops.reshape(action, (-1, self._spec.size))))

    def entropy(self) -> Array:
        ops = self._ops
        return -ops.sum(ops.sum(ops.exp(self._log_probs) * self._log_probs))

    def probabilities(self) -> Array:
        return self._ops.softmax(self._log_probs)  # Unlike `exp`, it sums to 1 where a mask allows nothing.


class _Normal:
    """Independent normal distributions."""

    def __init__(self, ops: Ops, spec: Spec, mean: Array, log_std: Array) -> None:
        self._ops = ops
        self._spec = spec
        self._mean = mean
        self._log_std = log_std

    def sample(self, greedy: bool, noise: Array | None) -> Array:
        ops = self._ops
        action = self._mean
        if not greedy:
            action = action + (ops.normal_like(action) if noise is None else noise) * ops.exp(self._log_std)
        return ops.reshape(action, (-1, *self._spec.shape))

    def log_prob(self, action: Array) -> Array:
        ops = self._ops
        noise = (ops.reshape(action, (-1, self._spec.size)) - self._mean) * ops.exp(-self._log_std)
        return normal_log_prob(ops, noise, self._log_std)

    def entropy(self) -> Array:
        return self._ops.sum(self._log_std + (0.5 + _LOG_SQRT_2PI))


class Distribution:
    """A batch of `B` distributions over actions, as an `ActionHead` returns it. The action's leaves are independent."""

    def __init__(self, action_spec: Nest, parts: list[_Categorical | _Normal]) -> None:
        self._spec = action_spec
        self._parts = parts

    def sample(self, greedy: bool, noise: Nest = None) -> Nest:
        """Returns actions `[B, ...]`: the likeliest if `greedy`. It uses any `noise` from `ActionHead.noise`."""
        noises = [None] * len(self._parts) if noise is None else noise
        leaves = [part.sample(greedy, x) for part, x in zip(self._parts, noises, strict=True)]
        return nests.unflatten(self._spec, leaves)

    def log_prob(self, action: Nest) -> Array:
        """Returns the log-probability `[B]` of each sampled `action [B, ...]`."""
        first, *rest = (part.log_prob(leaf) for part, leaf in zip(self._parts, nests.leaves(action), strict=True))
        return sum(rest, first)

    def entropy(self) -> Array:
        """Returns the entropy `[B]`. It is a single number if it is the same in every state."""
        first, *rest = (part.entropy() for part in self._parts)
        return sum(rest, first)

    def probabilities(self) -> list[Array]:
        """Returns the chances `[B, entries, choices]` of each categorical leaf of the action."""
        return [part.probabilities() for part in self._parts if isinstance(part, _Categorical)]


class ActionHead:
    """Reads `size` network outputs as a masked `Distribution` over the actions of `spaces`, of any kind. The deviations
    of continuous actions are plain weights under `name`, which start at `initial_std`. With a `std_range`,
    `(least, most)`, they are outputs too. With that or `bounded_mean`, means keep within the bounds.
    """

    def __init__(
        self,
        name: str,
        spaces: Spaces,
        initial_std: float = 1.0,
        std_range: tuple[float, float] | None = None,
        bounded_mean: bool = False,
    ) -> None:
        self._name = name
        self._spec = spaces.action
        self._legality = Legality(spaces)
        self._initial_std = initial_std
        self._std_range = std_range
        self._bounded_mean = bounded_mean or bool(std_range)
        self._leaves: list[tuple[str, Spec, slice]] = []  # The path, spec and outputs of each leaf of the action.
        self.size = 0
        for path, spec in nests.named_leaves(spaces.action):
            width = action_width(spec) * (2 if std_range and not spec.categorical else 1)
            self._leaves.append((path, spec, slice(self.size, self.size + width)))
            self.size += width

    def initial_weights(self, rng: np.random.Generator) -> Weights:
        """Returns the first log-deviations, if those are plain weights. It draws nothing from `rng`."""
        return {
            self._log_std_name(path): np.full(spec.size, math.log(self._initial_std), np.float32)
            for path, spec, _ in self._leaves
            if not (spec.categorical or self._std_range)
        }

    @property
    def locations(self) -> list[int]:
        """The places of the outputs that are logits or means, and not deviations."""
        return [columns.start + i for _, spec, columns in self._leaves for i in range(action_width(spec))]

    def noise(self, rng: np.random.Generator, *batch: int) -> Nest:
        """Draws noise `[*batch, ...]` from `rng` for `Distribution.sample`, so a resumed learner draws the same."""
        return tuple(
            rng.gumbel(size=(*batch, action_width(spec))).astype(np.float32)
            if spec.categorical
            else rng.standard_normal((*batch, spec.size), np.float32)
            for _, spec, _ in self._leaves
        )

    def __call__(self, ops: Ops, weights: Weights, outputs: Array, observation: Nest) -> Distribution:
        """Returns the distribution that `outputs [B, size]` stand for. Of `observation`, it reads only the mask."""
        parts: list[_Categorical | _Normal] = []
        for path, spec, columns in self._leaves:
            own = outputs if len(self._leaves) == 1 else outputs[:, columns]
            if spec.categorical:
                parts.append(_Categorical(ops, spec, self._legality.restrict(ops, own, observation, path)))
            elif self._std_range:
                mean, spread = ops.split(own, 2)
                least, most = self._std_range
                std = least + (most - least) * ops.sigmoid(spread + 2)  # It starts near the top.
                parts.append(_Normal(ops, spec, self._mean(ops, spec, mean), ops.log(std)))
            else:
                parts.append(_Normal(ops, spec, self._mean(ops, spec, own), weights[self._log_std_name(path)]))
        return Distribution(self._spec, parts)

    def _mean(self, ops: Ops, spec: Spec, outputs: Array) -> Array:
        return ops.where(spec.bounded.ravel(), ops.tanh(outputs), outputs) if self._bounded_mean else outputs

    def _log_std_name(self, path: str) -> str:
        return f"{self._name}/log_std/{path}".rstrip("/")
