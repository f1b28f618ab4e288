"""The unit that a learner counts rewards in, so that what it learns does not depend on the env's."""

import math
from collections.abc import Callable

import numpy as np

from distrl.core.types import Array, Trajectory, Weights, steps_of
from distrl.learning.wild_rewards import WildRewards

UNIT, OFFSET = "critic_rewards/unit", "critic_rewards/offset"
PATIENCE = "rewards/patience"  # In the state. It is 0 until the unit has been measured.
UNIT_METRIC = "policy/reward_unit"
FIRST_PATIENCE = 20  # Batches running with far smaller rewards, after which the unit is measured again.

_LONG_PATIENCE = 1000  # Once rewards have outgrown a unit, large ones are known to be rare.
_ORDINARY = (3e-3, 300.0)
_LARGEST = 1e30  # Returns of larger rewards would not fit float32.
_HARMLESS_OFFSET = 20.0
_OFFSET_GAIN = 30.0  # How many times smaller an offset must make the rewards.
# How far rewards may drift from the unit. Runs that began with ordinary rewards are left alone for longer.
_ORDINARY_DRIFT = (1e-4, 1e4)
_DRIFT = (1e-3, 1e2)


class RewardUnit:
    """Networks predict `(value - offset) / unit`. For rewards of ordinary size, the two are exactly 1 and 0.

    They are measured on the first batch that has a reward, and again only if rewards drift far from them. When the unit
    grows, `on_growth(factor, shift)` must turn each prediction `x` into `x * factor + shift`, as in PopArt (van Hasselt
    et al., 2016). `outliers` is the share of the largest rewards to overlook, for a loss that they cannot upset.
    Rewards that are not of ordinary size are brought to the size `goal`. Wild ones are clipped by `WildRewards`.
    `copes_with` is for a loss that suits large rewards: up to that many units, they get no offset and no larger unit.
    """

    def __init__(
        self,
        on_growth: Callable[[float, float], None],
        outliers: float = 0.0,
        goal: float = 1.0,
        copes_with: float = 0.0,
    ) -> None:
        self._on_growth, self._outliers, self._goal, self._copes_with = on_growth, outliers, goal, copes_with
        self._unit, self._offset = 1.0, 0.0
        self._patience, self._small_batches = 0, 0
        self._wild = WildRewards()

    @staticmethod
    def initial_weights() -> Weights:
        return {UNIT: np.ones((), np.float32), OFFSET: np.zeros((), np.float32)}

    @staticmethod
    def to_env(weights: Weights, value: Array) -> Array:
        """A prediction in the env's own units."""
        return value * weights[UNIT] + weights[OFFSET]

    @property
    def largest(self) -> float:
        """The size, in the unit, that three different steps' rewards have reached. 0 until there have been three."""
        return self._wild.recurring / self._unit

    def scaled(self, items: Trajectory, valid: np.ndarray, gamma: float) -> Trajectory:
        """Measures the `valid [B, L]` steps, and returns the items with rewards in the unit."""
        given, items = items, self._wild.clipped(items, valid, self._unit)
        rewards = steps_of(items, items.reward)[valid].astype(np.float64)
        discounts = steps_of(items, items.discount)[valid].astype(np.float64)
        # Values that are all lower by the offset stay consistent if each reward gives up this share of it.
        shares = 1 - gamma * discounts
        is_tame = slice(None) if items is given else rewards == steps_of(given, given.reward)[valid]
        self._follow(rewards[is_tame], shares[is_tame])
        if self._unit == 1 and not self._offset:
            return items
        reward = np.zeros_like(items.reward)
        steps_of(items, reward)[valid] = (rewards - self._offset * shares) / self._unit
        return items._replace(reward=reward)

    def reported(self, metrics: dict[str, float]) -> dict[str, float]:
        """The metrics with `policy/value` in the env's units, and with the unit unless that is 1."""
        metrics = dict(metrics)
        if "policy/value" in metrics:
            metrics["policy/value"] = metrics["policy/value"] * self._unit + self._offset
        if self._unit != 1:
            metrics[UNIT_METRIC] = self._unit
        return metrics

    def weights(self) -> Weights:
        return {UNIT: np.array(self._unit, np.float32), OFFSET: np.array(self._offset, np.float32)}

    def state(self) -> Weights:
        return {
            "rewards/unit": np.array(self._unit),
            "rewards/offset": np.array(self._offset),
            "rewards/small_batches": np.array(self._small_batches),
            PATIENCE: np.array(self._patience),
        } | self._wild.state()

    def load(self, state: Weights) -> None:
        self._unit, self._offset = float(state["rewards/unit"]), float(state["rewards/offset"])
        self._patience, self._small_batches = int(state[PATIENCE]), int(state["rewards/small_batches"])
        self._wild.load(state)

    def _follow(self, rewards: np.ndarray, shares: np.ndarray) -> None:
        if not self._patience:
            self._measure(rewards, shares, FIRST_PATIENCE)
            return
        expected = 1.0 if self._unit == 1 else self._unit * self._goal
        peak = self._peak(rewards - self._offset * shares) / expected
        if not peak:
            return
        least, most = _ORDINARY_DRIFT if self._unit == 1 else _DRIFT
        self._small_batches = self._small_batches + 1 if peak < least else 0
        if peak > max(most, self._copes_with):
            unit, offset = self._unit, self._offset
            self._measure(rewards, shares, _LONG_PATIENCE)
            if self._unit > unit:
                self._on_growth(unit / self._unit, (offset - self._offset) / self._unit)
        elif self._small_batches >= self._patience:
            # Most likely the env's rewards were scaled before a resume, so the predictions are right as they are.
            self._measure(rewards, shares, self._patience)
            self._wild = WildRewards()

    def _measure(self, rewards: np.ndarray, shares: np.ndarray, patience: int) -> None:
        size = self._size(rewards)
        if not 0 < size < _LARGEST:
            return
        offset = 0.0
        if not _ORDINARY[0] <= size <= max(_HARMLESS_OFFSET, self._copes_with) and shares.any():
            best = float(rewards.sum() / shares.sum())
            rest = rewards - best * shares
            if not np.ptp(rewards) and not np.ptp(shares):
                offset, patience = best, 0  # What tells actions apart has yet to show.
            elif 0 < rest.std() * _OFFSET_GAIN < abs(rewards.mean()):
                offset, size = best, self._size(rest)
        self._unit = 1.0 if _ORDINARY[0] <= size <= max(_ORDINARY[1], self._copes_with) else size / self._goal
        self._offset, self._patience, self._small_batches = offset, patience, 0

    def _peak(self, rewards: np.ndarray) -> float:
        sizes = np.abs(rewards[rewards != 0])
        if not len(sizes):
            return 0.0
        place = len(sizes) - 1 - int(self._outliers * len(sizes))
        return float(np.partition(sizes, place)[place])

    def _size(self, rewards: np.ndarray) -> float:
        """The root mean square of those that are not 0, so that sparse ones count in full. At least peak / 10."""
        peak = self._peak(rewards)
        if not peak:
            return 0.0
        sizes = np.minimum(np.abs(rewards[rewards != 0]), peak)
        return max(math.sqrt(np.square(sizes).mean()), peak / 10)
