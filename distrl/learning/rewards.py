"""Makes learning independent of the rewards' size: it measures a unit to count them in, and clips wild ones."""

import logging
import math
import zlib
from collections.abc import Callable

import numpy as np

from distrl.core import nests
from distrl.core.types import Array, Trajectory, Weights, steps_of

UNIT = "critic_rewards/unit"
OFFSET = "critic_rewards/offset"
LARGEST_STEPS = "rewards/largest"  # In the state.
PATIENCE = "rewards/patience"  # In the state. It is 0 until the unit has been measured.
UNIT_METRIC = "policy/reward_unit"
FIRST_PATIENCE = 20  # Batches running with far smaller rewards, after which the unit is measured again.

_LONG_PATIENCE = 1000  # Once rewards have outgrown a unit, large ones are known to be rare.
_ORDINARY = (3e-3, 300.0)  # The sizes of rewards that get a unit of 1.
_LARGEST = 1e30  # Returns of larger rewards would not fit float32.
_HARMLESS_OFFSET = 20.0  # Ordinary rewards up to this size get no offset.
_OFFSET_GAIN = 30.0  # How many times smaller an offset must make the rewards.
# How far rewards may drift from the unit. Runs that began with ordinary rewards are left alone for longer.
_ORDINARY_DRIFT = (1e-4, 1e4)
_DRIFT = (1e-3, 1e2)

_WILD = 100.0  # How many times larger than the others a reward may be before it must recur.
_RECURRENCES = 3  # In how many different steps it must occur.
_IMPLAUSIBLE = 1e10  # No number of steps is enough for a reward this many times larger than most.
_COMMON = 0.9  # The quantile of a batch that stands for most of its rewards.
_LIMIT_WHEN_ALONE = 300.0  # The limit while there is no other reward to compare with.

log = logging.getLogger(__name__)


class WildRewards:
    """Clips a reward to 100 times the size of all others, until three different steps have had one like it.

    That tells a glitch, which comes once, from a rare large reward. It can be a learner's part. A `RewardUnit` has one.
    """

    def __init__(self) -> None:
        self._largest = np.zeros((_RECURRENCES, 2))  # The size and the checksum of each of the largest steps so far.
        self._has_clipped = False

    @property
    def recurring(self) -> float:
        """The largest size that is no longer wild."""
        return float(self._largest[-1, 0])

    def clipped(self, items: Trajectory, valid: np.ndarray, unit: float = 1.0, awaited: float = 0.0) -> Trajectory:
        """Takes in the `valid [B, L]` steps of `items`, and returns `items` with any wild reward clipped. Without one,
        it returns `items` itself. `unit` is the rewards' usual size. One of the size `awaited` is never wild.
        """
        sizes = np.abs(steps_of(items, items.reward)[valid])
        peak = float(sizes.max(initial=0))
        if not peak > _WILD * self._largest[-1, 0]:
            return items
        self._remember(items, np.argwhere(valid), sizes)
        known = self._largest[self._largest[:, 0] > 0, 0]
        limit = _WILD * known[-1] if len(known) > 1 else _LIMIT_WHEN_ALONE * unit
        limit = max(limit, _WILD * float(np.quantile(sizes, _COMMON)), _WILD * awaited)
        if peak <= limit:
            return items
        if not self._has_clipped:
            self._has_clipped = True
            log.info(f"a reward of size {peak:.3g} is far beyond all others, so it counts as {limit:.3g} for now.")
        return items._replace(reward=items.reward.clip(-np.float32(limit), np.float32(limit)))

    def state(self) -> Weights:
        """Returns the largest steps so far, for a checkpoint."""
        return {LARGEST_STEPS: self._largest.copy()}

    def load(self, state: Weights) -> None:
        """Restores the largest steps from a `state` that has those of `state()`."""
        self._largest = np.array(state[LARGEST_STEPS])

    def _remember(self, items: Trajectory, places: np.ndarray, sizes: np.ndarray) -> None:
        """Keeps the largest of the steps at `places [N, 2]`, whose rewards have `sizes [N]`, and of those known."""
        plausible = _IMPLAUSIBLE * max(1.0, float(np.quantile(sizes[sizes > 0], _COMMON, method="lower")))
        candidates = np.flatnonzero((sizes > 0) & (sizes.astype(np.float64) <= plausible))
        found: dict[float, float] = {}
        for index in candidates[np.argsort(-sizes[candidates])]:
            found[_checksum(items, *places[index])] = float(sizes[index])
            if len(found) == _RECURRENCES:
                break
        found |= {checksum: size for size, checksum in self._largest if size}
        largest = sorted(((size, checksum) for checksum, size in found.items()), reverse=True)[:_RECURRENCES]
        self._largest[: len(largest)] = largest


def _checksum(items: Trajectory, item: int, row: int) -> int:
    """Identifies a step, which replay samples many times. It leaves out observations, which may be normalised."""
    window = [leaf[item] for leaf in nests.leaves((items.step_type, items.action, items.policy_info))]
    return zlib.crc32(b"".join(array.tobytes() for array in (*window, items.reward[item, row])), int(row))


class RewardUnit:
    """Counts a learner's rewards in a unit of their size, so that networks predict `(value - offset) / unit`. When the
    unit grows, `on_growth(factor, shift)` must turn each prediction `x` into `x * factor + shift`. `outliers` is the
    share of the largest rewards to overlook. `goal` is the size that unusual rewards are brought to. Rewards of up to
    `copes_with` units get no offset and no larger unit. With `awaited`, the size of a reward that has yet to be
    found, smaller rewards are not scaled up, and one of about that size is not clipped.

    For rewards of ordinary size, the unit and the offset are exactly 1 and 0. They are measured on the first batch that
    has a reward, and again only if rewards drift far from them, as in PopArt (van Hasselt et al., 2016). Wild rewards
    are clipped by `WildRewards`.
    """

    def __init__(
        self,
        on_growth: Callable[[float, float], None],
        outliers: float = 0.0,
        goal: float = 1.0,
        copes_with: float = 0.0,
        awaited: float = 0.0,
    ) -> None:
        self._on_growth = on_growth
        self._outliers = outliers
        self._goal = goal
        self._copes_with = copes_with
        self._awaited = awaited
        self._unit = 1.0
        self._offset = 0.0
        self._patience = 0  # How many small batches running make it measure again. 0 until it has measured.
        self._small_batches = 0
        self._wild = WildRewards()

    @staticmethod
    def initial_weights() -> Weights:
        """Returns a unit of 1 and an offset of 0, for a policy's `initial_weights`."""
        return {UNIT: np.ones((), np.float32), OFFSET: np.zeros((), np.float32)}

    @staticmethod
    def to_env(weights: Weights, value: Array) -> Array:
        """Returns the prediction `value [...]` in the env's units, by the unit and offset in a policy's `weights`."""
        return value * weights[UNIT] + weights[OFFSET]

    @property
    def largest(self) -> float:
        """The size, in the unit, that three different steps' rewards have reached. 0 until there have been three."""
        return self._wild.recurring / self._unit

    def scaled(self, items: Trajectory, valid: np.ndarray, gamma: float) -> Trajectory:
        """Measures the `valid [B, L]` steps, and returns `items` with rewards in the unit, for the discount `gamma`."""
        given = items
        items = self._wild.clipped(given, valid, self._unit, self._awaited)
        rewards = steps_of(items, items.reward)[valid].astype(np.float64)
        discounts = steps_of(items, items.discount)[valid].astype(np.float64)
        # Values that are all lower by the offset stay consistent if each reward gives up this share of it.
        shares = 1 - gamma * discounts
        unclipped = slice(None) if items is given else rewards == steps_of(given, given.reward)[valid]
        self._track(rewards[unclipped], shares[unclipped])
        if self._unit == 1 and not self._offset:
            return items
        reward = np.zeros_like(items.reward)
        steps_of(items, reward)[valid] = (rewards - self._offset * shares) / self._unit
        return items._replace(reward=reward)

    def reported(self, metrics: dict[str, float]) -> dict[str, float]:
        """Returns `metrics` with `policy/value` in the env's units, and with the unit unless that is 1."""
        metrics = dict(metrics)
        if "policy/value" in metrics:
            metrics["policy/value"] = metrics["policy/value"] * self._unit + self._offset
        if self._unit != 1:
            metrics[UNIT_METRIC] = self._unit
        return metrics

    def weights(self) -> Weights:
        """Returns the unit and the offset, for a learner's `weights`."""
        return {UNIT: np.array(self._unit, np.float32), OFFSET: np.array(self._offset, np.float32)}

    def state(self) -> Weights:
        """Returns all that it has measured, for a checkpoint."""
        return {
            "rewards/unit": np.array(self._unit),
            "rewards/offset": np.array(self._offset),
            "rewards/small_batches": np.array(self._small_batches),
            PATIENCE: np.array(self._patience),
        } | self._wild.state()

    def load(self, state: Weights) -> None:
        """Restores what it had measured from a `state` that has that of `state()`."""
        self._unit = float(state["rewards/unit"])
        self._offset = float(state["rewards/offset"])
        self._patience = int(state[PATIENCE])
        self._small_batches = int(state["rewards/small_batches"])
        self._wild.load(state)

    def _track(self, rewards: np.ndarray, shares: np.ndarray) -> None:
        """Measures `rewards [N]` if they are the first, or have drifted far from the unit."""
        if not self._patience:
            self._measure(rewards, shares, FIRST_PATIENCE)
            return
        expected = 1.0 if self._unit == 1 else self._unit * self._goal
        peak = self._peak(rewards - self._offset * shares) / expected
        if not peak:
            return
        peak = max(peak, self._awaited / expected)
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
        """Sets the unit and the offset. Each of `rewards [N]` would give up its one of `shares [N]` of the offset."""
        size = max(self._size(rewards), self._awaited)
        if not 0 < size < _LARGEST:
            return
        offset = 0.0
        if not _ORDINARY[0] <= size <= max(_HARMLESS_OFFSET, self._copes_with) and shares.any():
            best = float(rewards.sum() / shares.sum())
            rest = rewards - best * shares
            if not np.ptp(rewards) and not np.ptp(shares):
                offset = best
                patience = 0  # All rewards are alike so far, so the next batch is measured too.
            elif 0 < rest.std() * _OFFSET_GAIN < abs(rewards.mean()):
                offset = best
                size = max(self._size(rest), self._awaited)
        self._unit = 1.0 if _ORDINARY[0] <= size <= max(_ORDINARY[1], self._copes_with) else size / self._goal
        self._offset = offset
        self._patience = patience
        self._small_batches = 0

    def _peak(self, rewards: np.ndarray) -> float:
        """Returns the largest size among `rewards`, apart from the outliers."""
        sizes = np.abs(rewards[rewards != 0])
        if not len(sizes):
            return 0.0
        place = len(sizes) - 1 - int(self._outliers * len(sizes))
        return float(np.partition(sizes, place)[place])

    def _size(self, rewards: np.ndarray) -> float:
        """Returns the root mean square of the nonzero `rewards`, so that sparse ones count, or a tenth of the peak."""
        peak = self._peak(rewards)
        if not peak:
            return 0.0
        sizes = np.minimum(np.abs(rewards[rewards != 0]), peak)
        return max(math.sqrt(np.square(sizes).mean()), peak / 10)
