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


class ItemRing:
    """Holds the newest items: `capacity` of them, or as many as fit in a quarter of the memory."""

    def __init__(self, capacity: int, is_deterministic: bool) -> None:
        self.capacity = capacity
        self.written = 0
        self._most_bytes = int(_SHARE_OF_MEMORY * memory().to_plan_with(is_deterministic))
        self._items: Trajectory

    @property
    def size(self) -> int:
        return min(self.written, self.capacity)

    def take(self, places: np.ndarray) -> Trajectory:
        return nests.take(self._items, places)

    def sample(self, count: int, rng: np.random.Generator) -> Trajectory:
        return self.take(rng.integers(self.size, size=count))

    def add(self, items: Trajectory) -> None:
        """Stores `items`, in place of the oldest if it is full."""
        if not self.written:
            room = self._most_bytes // sum(leaf[0].nbytes for leaf in nests.leaves(items))
            self.capacity = min(self.capacity, max(room, _ITEMS_AT_ONCE))
            self._items = nests.zeros_like_rows(items, self.capacity)
        count = len(items.step_type)
        nests.put(self._items, (self.written + np.arange(count)) % self.capacity, items)
        self.written += count


class DatasetBuffer(ItemRing):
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
        super().__init__(capacity, is_deterministic)
        self.is_whole = False
        self._read = lambda: dataset.items(rng.permutation(indices).tolist(), spaces, spec)
        self._items_due = 0.0
        self._unread = self._one_pass()

    def fill(self, seconds: float) -> bool:
        """Reads for about `seconds` at most, and returns whether it is ready to be sampled."""
        deadline = time.monotonic() + seconds
        while not self.is_whole and self.written <= self.capacity:
            if time.monotonic() > deadline:
                return False
            self.is_whole = not self._read_some()
        if not self.size:
            raise ConfigError("Experiment.dataset holds no steps. Name another.")
        return True

    def sample(self, count: int, rng: np.random.Generator) -> Trajectory:
        """Returns `count` random items. If the dataset does not fit, it first reads some more."""
        self._items_due += 0 if self.is_whole else count / _USES
        while self._items_due > 0:
            read = self._read_some()
            self._items_due -= read
            if not read:
                self._unread = self._one_pass()
        return super().sample(count, rng)

    def _one_pass(self) -> Iterator[Trajectory]:
        for items in self._read():
            most = min(_ITEMS_AT_ONCE, self.capacity)
            yield from (nests.take(items, slice(at, at + most)) for at in range(0, len(items.step_type), most))

    def _read_some(self) -> int:
        """Replaces the oldest items with new ones, and returns how many. 0 means that this pass is over."""
        items = next(self._unread, None)
        if items is None:
            return 0
        self.add(items)
        return len(items.step_type)
