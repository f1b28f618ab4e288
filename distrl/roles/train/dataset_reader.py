"""Batches from `Experiment.dataset`, which the learner reads itself."""

import logging
import math
import threading

import numpy as np

from distrl.config.run_spec import PolicySpec
from distrl.core import nests
from distrl.core.types import Trajectory
from distrl.datasets.dataset import Dataset
from distrl.datasets.pool import Pool
from distrl.replay import tables
from distrl.replay.readers import Batch, BatchReader
from distrl.roles.train.policy_state import PolicyState, seed_of

_READING_SECONDS = 0.2  # Between two rounds of the learner's other duties.
_HELD_OUT_EVERY = 20
_NO_SHARD = -1

log = logging.getLogger(__name__)


class DatasetReader:
    """With `sampled`, the dataset's items follow that reader's in each batch."""

    def __init__(
        self, state: PolicyState, dataset: Dataset, arrived: threading.Event, sampled: BatchReader | None
    ) -> None:
        spec, self._seed = state.spec, seed_of(state.run_spec, state.spec)
        self.table = tables.episodes(spec.name)
        self._state, self._arrived, self._sampled, self._is_ready = state, arrived, sampled, False
        self._blank_info = _blank_info(spec)
        # The same for every seed and after a resume, so that no held-out piece is ever trained on.
        order = np.random.default_rng(0).permutation(dataset.size)
        held = (
            0 if state.run_spec.experiment.has_envs or dataset.size < 2 else math.ceil(dataset.size / _HELD_OUT_EVERY)
        )
        source = spec.policy.spaces, spec.replay
        rng = np.random.default_rng((self._seed, state.clock.train_steps))
        self._pool = Pool(dataset, order[held:], *source, spec.replay.capacity, rng)
        self.held_out: Trajectory | None = None  # One batch.
        if held:
            pool = Pool(dataset, order[:held], *source, spec.replay.batch, np.random.default_rng(0))
            pool.fill(math.inf)
            self.held_out = self._with_info(pool.take(np.arange(spec.replay.batch) % pool.size))

    @property
    def held(self) -> int:
        return self._sampled.held if self._sampled else 0

    def poll(self) -> Batch | None:
        if not self._is_ready:
            self._fill()
            return None
        batch = self._sampled.poll() if self._sampled else None
        if self._sampled and not batch:
            return None
        count, rng = (
            self._state.spec.replay.from_dataset,
            np.random.default_rng((self._seed, self._state.clock.train_steps, 1)),
        )
        own = Batch(
            self._with_info(self._pool.sample(count, rng)), np.full(count, _NO_SHARD), [0] * count, np.ones(count)
        )
        if not batch:
            return own
        items, shards, chances = nests.concatenate([(one.items, one.shards, one.chances) for one in (batch, own)])
        return Batch(items, shards, [*batch.keys, *own.keys], chances)

    def _fill(self) -> None:
        self._is_ready = self._pool.fill(_READING_SECONDS)
        self._arrived.set()
        if self._is_ready:
            spec = self._state.spec.replay
            how = "all of Experiment.dataset" if self._pool.is_whole else "and the rest of Experiment.dataset streams"
            log.info(f"holding about {self._pool.size * spec.steps_per_item:,} steps, {how}.")

    def _with_info(self, items: Trajectory) -> Trajectory:
        return items._replace(policy_info=nests.take(self._blank_info, np.zeros(len(items.step_type), int)))


def _blank_info(spec: PolicySpec) -> dict[str, nests.Nest]:
    """Of one item, in the form that replay gives it."""
    return spec.layout.unpack([bytes(spec.layout.item_bytes)])[0].policy_info
