"""Tells a wild reward, as from a glitch, from a rare large one: the glitch comes once, and the real one comes again."""

import logging
import zlib

import numpy as np

from distrl.core import nests
from distrl.core.types import Trajectory, Weights, steps_of

LARGEST_STEPS = "rewards/largest"  # In the state.

_WILD = 100.0  # How many times larger than the others a reward may be before it must recur.
_WITNESSES = 3  # In how many different steps it must occur.
_ABSURD = 1e10  # No number of steps is enough for a reward this many times larger than most.
_COMMON = 0.9  # The quantile of a batch that stands for most of its rewards.
_LONE = 300.0  # The limit while there is no other reward to compare with.

log = logging.getLogger(__name__)


class WildRewards:
    """Clips a reward to 100 times the size of all others, until three different steps have had one like it."""

    def __init__(self) -> None:
        self._largest = np.zeros((_WITNESSES, 2))  # The size and the checksum of each of the largest steps so far.
        self._has_clipped = False

    @property
    def recurring(self) -> float:
        """The largest size that is no longer wild."""
        return float(self._largest[-1, 0])

    def clipped(self, items: Trajectory, valid: np.ndarray, unit: float = 1.0) -> Trajectory:
        """Takes in the `valid [B, L]` steps. Returns `items` itself unless one is wild. `unit` is the usual size."""
        sizes = np.abs(steps_of(items, items.reward)[valid])
        peak = float(sizes.max(initial=0))
        if not peak > _WILD * self._largest[-1, 0]:
            return items
        self._remember(items, np.argwhere(valid), sizes)
        known = self._largest[self._largest[:, 0] > 0, 0]
        limit = max(_WILD * known[-1] if len(known) > 1 else _LONE * unit, _WILD * float(np.quantile(sizes, _COMMON)))
        if peak <= limit:
            return items
        if not self._has_clipped:
            self._has_clipped = True
            log.info(f"a reward of size {peak:.3g} is far beyond all others, so it counts as {limit:.3g} for now.")
        return items._replace(reward=items.reward.clip(-np.float32(limit), np.float32(limit)))

    def state(self) -> Weights:
        return {LARGEST_STEPS: self._largest.copy()}

    def load(self, state: Weights) -> None:
        self._largest = np.array(state[LARGEST_STEPS])

    def _remember(self, items: Trajectory, places: np.ndarray, sizes: np.ndarray) -> None:
        """places [N, 2], sizes [N]"""
        plausible = _ABSURD * max(1.0, float(np.quantile(sizes[sizes > 0], _COMMON, method="lower")))
        candidates = np.flatnonzero((sizes > 0) & (sizes.astype(np.float64) <= plausible))
        found: dict[float, float] = {}
        for index in candidates[np.argsort(-sizes[candidates])]:
            found[_checksum(items, *places[index])] = float(sizes[index])
            if len(found) == _WITNESSES:
                break
        found |= {checksum: size for size, checksum in self._largest if size}
        largest = sorted(((size, checksum) for checksum, size in found.items()), reverse=True)[:_WITNESSES]
        self._largest[: len(largest)] = largest


def _checksum(items: Trajectory, item: int, row: int) -> int:
    """Identifies a step, which replay samples many times. It leaves out observations, which may be normalised."""
    window = [leaf[item] for leaf in nests.leaves((items.step_type, items.action, items.policy_info))]
    return zlib.crc32(b"".join(array.tobytes() for array in (*window, items.reward[item, row])), int(row))
