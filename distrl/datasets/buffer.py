"""Holds a dataset's items in memory. A dataset that does not fit streams through, again and again."""

import time
from collections.abc import Iterator

import numpy as np

from distrl.core import nests
from distrl.core.algorithm import ReplaySpec
from distrl.core.errors import ConfigError
from distrl.core.specs import Spaces
from distrl.core.types import Trajectory
from distrl.datasets.dataset import Dataset
from distrl.system.machine import memory

_SHARE_OF_MEMORY = 0.25
_USES = 8  # How often an item that passes through is sampled, on average. Reading costs more than a small update.
_ITEMS_AT_ONCE = 16


class DatasetBuffer:
    """Holds up to `capacity` items from the pieces at `indices`, which it reads in a random order."""

    def __init__(
        self,
        dataset: Dataset,
        indices: np.ndarray,
        spaces: Spaces,
        spec: ReplaySpec,
        capacity: int,
        rng: np.random.Generator,
        is_deterministic: bool = False,
    ) -> None:
        self.is_whole = False
        self._most_bytes = int(_SHARE_OF_MEMORY * memory().to_plan_with(is_deterministic))
        self._read = lambda: dataset.items(rng.permutation(indices).tolist(), spaces, spec)
        self._capacity, self._written, self._items_due = capacity, 0, 0.0
        self._unread = self._one_pass()
        self._items: Trajectory

    @property
    def size(self) -> int:
        return min(self._written, self._capacity)

    def fill(self, seconds: float) -> bool:
        """Reads for about `seconds` at most, and returns whether it is ready to be sampled."""
        deadline = time.monotonic() + seconds
        while not self.is_whole and self._written <= self._capacity:
            if time.monotonic() > deadline:
                return False
            self.is_whole = not self._read_some()
        if not self.size:
            raise ConfigError("Experiment.dataset holds no steps. Name another.")
        return True

    def take(self, places: np.ndarray) -> Trajectory:
        return nests.take(self._items, places)

    def sample(self, count: int, rng: np.random.Generator) -> Trajectory:
        """Returns `count` random items. If the dataset does not fit, it first reads some more."""
        self._items_due += 0 if self.is_whole else count / _USES
        while self._items_due > 0:
            read = self._read_some()
            self._items_due -= read
            if not read:
                self._unread = self._one_pass()
        return self.take(rng.integers(self.size, size=count))

    def _one_pass(self) -> Iterator[Trajectory]:
        for items in self._read():
            most = min(_ITEMS_AT_ONCE, self._capacity)
            yield from (nests.take(items, slice(at, at + most)) for at in range(0, len(items.step_type), most))

    def _read_some(self) -> int:
        """Replaces the oldest items with new ones, and returns how many. 0 means that this pass is over."""
        items = next(self._unread, None)
        if items is None:
            return 0
        if not self._written:
            room = self._most_bytes // sum(leaf[0].nbytes for leaf in nests.leaves(items))
            self._capacity = min(self._capacity, max(room, _ITEMS_AT_ONCE))
            self._items = nests.zeros_like_rows(items, self._capacity)
        count = len(items.step_type)
        nests.put(self._items, (self._written + np.arange(count)) % self._capacity, items)
        self._written += count
        return count
