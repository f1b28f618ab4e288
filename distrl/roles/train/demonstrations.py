"""Batches of logged steps: all from a dataset, or demonstrations beside replay's. Overridden steps join those."""

import logging
import math
import threading

import numpy as np

from distrl.core import nests
from distrl.core.algorithm import ReplaySpec
from distrl.core.settings import name_of
from distrl.core.types import FIRST, STATE, Trajectory, overridden_steps
from distrl.datasets.buffer import DatasetBuffer, ItemRing
from distrl.datasets.dataset import Dataset
from distrl.replay import tables
from distrl.replay.readers import Batch, BatchReader
from distrl.replay.windows import Packer, with_boundary
from distrl.roles.train.policy_state import PolicyState, seed_of

_READING_SECONDS = 0.2  # That reading a dataset may hold up the learner's other duties.
_HELD_OUT_EVERY = 20  # One in so many pieces of a dataset is held out, if there is no env to score on.
_NO_SHARD = -1

log = logging.getLogger(__name__)


class DatasetReader:
    """Samples batches from `Experiment.dataset`."""

    held = 0

    def __init__(self, state: PolicyState, dataset: Dataset, arrived: threading.Event) -> None:
        spec = state.spec
        self.table = tables.episodes(spec.name)
        self.held_out: Trajectory | None = None  # One batch.
        self._state = state
        self._arrived = arrived
        self._is_filled = False
        # The `policy_info` of one item of zeros, in the form that replay gives it.
        self._blank_info = spec.layout.unpack([bytes(spec.layout.item_bytes)])[0].policy_info
        # The order is the same for every seed and after a resume, so that no held-out piece is ever trained on.
        order = np.random.default_rng(0).permutation(dataset.size)
        holds_out = not state.run_spec.experiment.has_envs and dataset.size > 1
        num_held_out = math.ceil(dataset.size / _HELD_OUT_EVERY) if holds_out else 0
        spaces = spec.policy.spaces
        self._seed = seed_of(state.run_spec, spec)
        rng = np.random.default_rng((self._seed, state.clock.train_steps))
        self._is_deterministic = state.run_spec.runtime.is_deterministic
        trained_on = order[num_held_out:]
        self._buffer = DatasetBuffer(
            dataset, trained_on, spaces, spec.replay, spec.replay.capacity, rng, self._is_deterministic
        )
        if holds_out:
            rng = np.random.default_rng(0)
            buffer = DatasetBuffer(dataset, order[:num_held_out], spaces, spec.replay, spec.replay.batch, rng)
            buffer.fill(math.inf)
            self.held_out = self._with_info(buffer.take(np.arange(spec.replay.batch) % buffer.size))

    @property
    def size(self) -> int:
        """How many items it holds."""
        return self._buffer.size

    def fill(self) -> bool:
        """Reads the dataset for a moment if it has to, and returns whether it can be sampled."""
        if self._is_filled:
            return True
        # In pieces, it would give the collectors a head start that varies.
        self._is_filled = self._buffer.fill(math.inf if self._is_deterministic else _READING_SECONDS)
        self._arrived.set()
        if self._is_filled:
            steps = self._buffer.size * self._state.spec.replay.steps_per_item
            how = "all of Experiment.dataset" if self._buffer.is_whole else "and the rest of Experiment.dataset streams"
            log.info(f"holding about {steps:,} steps, {how}.")
        return self._is_filled

    def poll(self) -> Batch | None:
        """Returns the next batch, or None while the dataset is being read."""
        return _as_batch(self.sample(self._state.spec.replay.batch)) if self.fill() else None

    def sample(self, count: int) -> Trajectory:
        rng = np.random.default_rng((self._seed, self._state.clock.train_steps, 1))
        return self._with_info(self._buffer.sample(count, rng))

    def close(self) -> None:
        """Does nothing, since it has no threads."""

    def _with_info(self, items: Trajectory) -> Trajectory:
        return items._replace(policy_info=nests.take(self._blank_info, np.zeros(len(items.step_type), int)))


class DemonstrationReader:
    """Adds demonstrations to each of `replay`'s batches, drawn evenly from the dataset and the overridden steps."""

    def __init__(self, state: PolicyState, replay: BatchReader, dataset: DatasetReader | None) -> None:
        self.table = replay.table
        self.close = replay.close
        self._state = state
        self._replay = replay
        self._dataset = dataset
        self._seed = seed_of(state.run_spec, state.spec)
        self._overridden = OverriddenSteps(state.spec.replay, state.run_spec.runtime.is_deterministic)
        if not dataset:
            setting = f"{name_of(state.spec.algorithm)}.demonstrations"
            log.warning(f"there is no Experiment.dataset, so only overridden steps will serve as {setting}.")

    @property
    def held(self) -> int:
        return self._replay.held

    def poll(self) -> Batch | None:
        """Returns the next batch, or None while the dataset is being read or replay has none."""
        replayed = self._replay.poll() if not self._dataset or self._dataset.fill() else None
        if not replayed:
            return None
        self._overridden.take_from(replayed)
        own = _as_batch(self._sample(replayed.items))
        items, shards, chances = nests.concatenate([(one.items, one.shards, one.chances) for one in (replayed, own)])
        return Batch(items, shards, [*replayed.keys, *own.keys], chances)

    def _sample(self, replayed: Trajectory) -> Trajectory:
        """Returns the demonstrations of one batch. Until there are any, `replayed` items stand in."""
        count = self._state.spec.replay.from_dataset
        rng = np.random.default_rng((self._seed, self._state.clock.train_steps, 2))
        ring = self._overridden.ring
        if not self._dataset:
            some = rng.integers(len(replayed.step_type), size=count)
            return ring.sample(count, rng) if ring.size else nests.take(replayed, some)
        from_ring = rng.binomial(count, ring.size / (ring.size + self._dataset.size))
        logged = self._dataset.sample(count - from_ring)
        return nests.concatenate([logged, ring.sample(from_ring, rng)]) if from_ring else logged


def _as_batch(items: Trajectory) -> Batch:
    count = len(items.step_type)
    return Batch(items, np.full(count, _NO_SHARD), [0] * count, np.ones(count))


class OverriddenSteps:
    """Gathers overridden steps as items in `ring`. It stores nothing on disk: a new learner finds them in replay again.

    Each stretch of them becomes a truncated episode, without the policy's own steps around it. A policy with a memory
    needs those, so it gets the whole window.
    """

    def __init__(self, spec: ReplaySpec, is_deterministic: bool) -> None:
        self.ring = ItemRing(spec.capacity, is_deterministic)
        self._packer = Packer(spec)
        self._seen: set[int] = set()  # The keys of the items that it has taken steps from.

    def take_from(self, batch: Batch) -> None:
        """Adds the overridden steps of the items that are new to it."""
        overridden = overridden_steps(batch.items)
        for index in np.flatnonzero(overridden.any(1)):
            key = tables.key_in_table(batch.keys[index], 0)
            if key not in self._seen:
                self._seen.add(key)
                for items in self._items_of(nests.take(batch.items, index), overridden[index]):
                    self.ring.add(items)

    def _items_of(self, rows: Trajectory, overridden: np.ndarray) -> list[Trajectory]:
        """Returns the items that one window's `rows [L+1]` complete."""
        if STATE in rows.policy_info:
            return [nests.take(rows, None)]
        items = []
        for start, end in np.flatnonzero(np.diff(overridden, prepend=False, append=False)).reshape(-1, 2):
            stretch = with_boundary(nests.take(rows, slice(start, end + 1)))
            stretch.step_type[0] = FIRST
            items += self._packer.add(stretch)
        return items
