"""SAC's view of any action: one vector of continuous values, called amounts, and some categorical entries.

The critics take the amounts and all entries but one as inputs, and give a value for each choice of that one, which is
called the focus. Each row of a minibatch has a random focus. So the actor's gradient is exact over its choices, entries
can depend on each other, and one pass serves any number of them.

In shapes, `A` counts the amounts, and `W` the choices of all entries.
"""

import math
from typing import NamedTuple

import numpy as np

from distrl.networks import ActionHead, Array, Distribution, Nest, Ops, Spaces, Spec, nests, normal_log_prob
from distrl.networks.actions import MASK_KEY, action_width

_LOG_STD_RANGE = (-20.0, 2.0)


class Choices(NamedTuple):
    """The categorical entries of some actions, as the critics take them. Each field is `[N, W]`."""

    others: Array  # One-hot, but with zeros for the entry in focus.
    shares: Array  # The weight of each choice of the entry in focus, and zeros for the others.


class Actions:
    """Splits and joins the actions of `spaces`, and reads the actor's `size` outputs: means, log-deviations, logits."""

    def __init__(self, spaces: Spaces) -> None:
        self._spec = spaces.action
        self._leaves: list[Spec] = nests.leaves(spaces.action)
        continuous = [leaf for leaf in self._leaves if not leaf.categorical]
        self._categorical = tuple(leaf for leaf in self._leaves if leaf.categorical)
        self._is_bounded = np.array([flag for leaf in continuous for flag in leaf.bounded.ravel()], bool)
        self.amounts = len(self._is_bounded)
        self.most_entropy = self.amounts * math.log(2) if self._is_bounded.all() else math.inf  # Uniform on -1 to 1.
        self.width = sum(map(action_width, self._categorical))
        self.size = 2 * self.amounts + self.width
        depths = [int(leaf.choices.max()) for leaf in self._categorical for _ in range(leaf.size)]
        self.focuses = np.eye(len(depths), dtype=np.float32).repeat(depths, 1)  # `[entries, W]`

        has_mask = self.width and isinstance(spaces.observation, dict)
        self._masks: list[Spec] = nests.leaves(spaces.observation.get(MASK_KEY, ())) if has_mask else []
        # The head is for the categorical leaves alone, and gets their masks as one array, which `mask` joins.
        flags = np.zeros(sum(mask.size for mask in self._masks))
        joined = {MASK_KEY: Spec(True, flags.dtype, flags, flags + 1)} if self._masks else ()
        self._head = ActionHead("actor", Spaces(joined, self._categorical))

    @property
    def has_mask(self) -> bool:
        return bool(self._masks)

    def are_logits(self) -> np.ndarray:
        """Returns, for the means and the logits of all leaves in their order, which are logits."""
        return np.array([leaf.categorical for leaf in self._leaves for _ in range(action_width(leaf))])

    def mask(self, ops: Ops, observation: Nest) -> Array | None:
        """Returns the action mask of `observation` as one array `[N, size]`, or None if it has none."""
        if not self._masks:
            return None
        leaves = zip(self._masks, nests.leaves(observation[MASK_KEY]), strict=True)
        return ops.concat([ops.reshape(ops.cast(leaf, np.float32), (-1, spec.size)) for spec, leaf in leaves])

    def split(self, ops: Ops, action: Nest) -> tuple[Array | None, Nest]:
        """Returns the amounts `[N, A]` of `action`, or None if it has none, and its categorical leaves."""
        pairs = list(zip(self._leaves, nests.leaves(action), strict=True))
        amounts = [ops.reshape(leaf, (-1, spec.size)) for spec, leaf in pairs if not spec.categorical]
        return ops.concat(amounts) if amounts else None, [leaf for spec, leaf in pairs if spec.categorical]

    def join(self, ops: Ops, amounts: Array | None, categorical: Nest) -> Nest:
        """Undoes `split`."""
        leaves, chosen, start = [], iter(categorical), 0
        for spec in self._leaves:
            if spec.categorical:
                leaves.append(next(chosen))
                continue
            assert amounts is not None
            own = amounts if spec.size == self.amounts else amounts[:, start : start + spec.size]
            leaves.append(ops.reshape(own, (-1, *spec.shape)))
            start += spec.size
        return nests.unflatten(self._spec, leaves)

    def normal(self, ops: Ops, outputs: Array) -> tuple[Array, Array]:
        """Returns the mean and the log-deviation `[N, A]` of the amounts, before they are `squashed`."""
        mean, log_std = ops.split(outputs[:, : 2 * self.amounts] if self.width else outputs, 2)
        low, high = _LOG_STD_RANGE
        return mean, ops.minimum(ops.maximum(log_std, low), high)

    def squashed(self, ops: Ops, raw: Array) -> Array:
        """Returns the amounts `raw [N, A]` with tanh applied to those that have bounds."""
        return ops.tanh(raw) if self._is_bounded.all() else ops.where(self._is_bounded, ops.tanh(raw), raw)

    def sample(self, ops: Ops, outputs: Array, noise: Array) -> tuple[Array, Array]:
        """Returns the amounts `[N, A]` that standard normal `noise` leads to, and their log-probability `[N]`."""
        mean, log_std = self.normal(ops, outputs)
        noise = ops.reshape(noise, (-1, self.amounts))
        raw = mean + noise * ops.exp(log_std)
        log_slope = 2 * (math.log(2) - raw - ops.softplus(-2 * raw))  # log(1 - tanh(raw)^2), without the cancellation.
        if not self._is_bounded.all():
            log_slope = ops.where(self._is_bounded, log_slope, 0.0)
        return self.squashed(ops, raw), normal_log_prob(ops, noise, log_std) - ops.sum(log_slope)

    def distribution(self, ops: Ops, outputs: Array, mask: Array | None) -> Distribution:
        """Returns the distribution of the categorical leaves, under what the method `mask` has returned."""
        return self._head(ops, {}, outputs[:, 2 * self.amounts :], {MASK_KEY: mask})

    def flat(self, ops: Ops, by_leaf: list[Array]) -> Array:
        """Joins an array `[N, entries, choices]` for each categorical leaf into `[N, W]`."""
        pairs = zip(self._categorical, by_leaf, strict=True)
        return ops.concat([ops.reshape(leaf, (-1, action_width(spec))) for spec, leaf in pairs])

    def choices(self, ops: Ops, categorical: Nest, focus: Array, chances: Array | None = None) -> Choices:
        """Returns the `categorical` leaves for the critics. With `chances [N, W]`, those count for the `focus`."""
        pairs = zip(self._categorical, categorical, strict=True)
        one_hot = self.flat(ops, [ops.one_hot(leaf, int(spec.choices.max())) for spec, leaf in pairs])
        focus = ops.reshape(focus, (-1, self.width))
        return Choices(one_hot * (1 - focus), (one_hot if chances is None else chances) * focus)

    def noise(self, rng: np.random.Generator, shape: tuple[int, ...]) -> dict[str, Nest]:
        """Draws all that is random about the actions of steps of `shape`, and about those that follow them."""
        noise = {}
        if self.amounts:
            noise["noise"], noise["next_noise"] = rng.standard_normal((2, *shape, self.amounts), np.float32)
        if self.width:
            noise["focus"] = self.focuses[rng.integers(len(self.focuses), size=shape)]
            noise |= {name: self._head.noise(rng, *shape) for name in ("gumbel", "next_gumbel")}
        return noise
