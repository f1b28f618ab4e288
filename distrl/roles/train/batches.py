"""Where a trainer's batches come from: replay, a dataset, or both. It also keeps on-policy batches fresh."""

import logging
import threading
from collections.abc import Sequence
from typing import NamedTuple

from distrl.backends import current_backend
from distrl.core.settings import name_of
from distrl.learning.neural import NeuralLearner
from distrl.learning.returns import SLOW_METRIC
from distrl.monitoring import explain
from distrl.monitoring.status import Status
from distrl.replay import tables
from distrl.replay.readers import BatchReader, PriorityWriter
from distrl.replay.tables import Tables
from distrl.roles.train.demonstrations import DatasetReader, DemonstrationReader
from distrl.roles.train.policy_state import PolicyState
from distrl.roles.train.workers import SharedLearner, SharedReader
from distrl.system.machine import memory

_LARGE_LAG = 3.0
_COPIES_OF_A_BATCH = 32  # So much memory must be free for a batch to double.
_AVERAGED_BATCHES = 30  # Over which the share of stale steps is averaged.
_MOST_STALE = 0.3

log = logging.getLogger(__name__)


class BatchSource:
    """One policy's batches, and what goes back to their source.

    Attributes:
        reader: Gives the batches. It sets `arrived` whenever it has one.
        held_out: One batch of a dataset that is never trained on, in a run that has no env.
        priorities: Sends new priorities back to replay.
        staleness: Warns if steps keep arriving too old to train on.
        fit: The sizes of rounds and batches that keep an on-policy learner's lag near one version.
    """

    def __init__(self, state: PolicyState, shards: Sequence[Tables], arrived: threading.Event) -> None:
        spec = state.spec
        self.reader = _make_reader(state, shards, arrived)
        self.held_out = self.reader.held_out if isinstance(self.reader, DatasetReader) else None
        self.priorities = PriorityWriter(shards, spec.name, spec.replay)
        self.staleness = StalenessGuard(spec.name)
        self.fit = Fit(most_envs=0, batch=spec.replay.batch)
        self._spec = spec
        self._warned_of_lag = _LARGE_LAG / 2
        self._largest_batch = 0
        if spec.replay.limiter.is_elastic:
            at_hand = memory().to_plan_with(state.run_spec.runtime.is_deterministic)
            self._largest_batch = at_hand // (_COPIES_OF_A_BATCH * spec.layout.item_bytes)

    def fit_to_collectors(self, status: Status) -> bool:
        """Fits a blocking queue's rounds and batches to the run's collectors. Returns whether `fit` has changed."""
        spec = self._spec
        if not spec.replay.is_queue or spec.replay.limiter.drops:
            return False
        collectors = _collectors_of(spec.name, status)
        if not collectors:
            return False
        before = self.fit
        if spec.replay.limiter.is_elastic:
            self.fit = fit(collectors, spec.replay.batch, self._largest_batch)
        who = "1 collector" if len(collectors) == 1 else f"{len(collectors):,} collectors"
        steps = f"batches of {self.fit.batch * spec.replay.length:,} steps"
        if self.fit != before:
            assert isinstance(self.reader, BatchReader | SharedReader)
            self.reader.resize(self.fit.batch)
            envs = f"{self.fit.most_envs or 'all'} of each one's envs"
            log.warning(f"with {who}, {spec.name} uses {envs} and {steps}, to keep its lag near one version.")
        lag = sum(collector.windows(self.fit.most_envs) for collector in collectors) / self.fit.batch
        if lag >= 2 * self._warned_of_lag:
            self._warned_of_lag = lag
            or_unset = ", or set it to None" if getattr(type(spec.algorithm), "batch_size", 0) is None else ""
            log.warning(
                f"with {who} and {steps}, {spec.name} will train on steps that are about {lag:.0f} versions old. "
                f"Raise {name_of(spec.algorithm)}.batch_size{or_unset}, or use fewer envs or collectors."
            )
        return self.fit != before


def _make_reader(
    state: PolicyState, shards: Sequence[Tables], arrived: threading.Event
) -> "BatchReader | SharedReader | DatasetReader | DemonstrationReader":
    spec = state.spec
    learner = state.learner
    source = (shards, tables.pools(spec.name, spec.replay), spec.replay, spec.layout, arrived)
    dataset = DatasetReader(state, state.dataset, arrived) if state.dataset else None
    if dataset and spec.replay.is_offline:
        return dataset
    if spec.replay.from_dataset:
        return DemonstrationReader(state, BatchReader(*source), dataset)
    if isinstance(learner, SharedLearner):
        return SharedReader(learner, BatchReader(*source, learner.peers.place.share_of), arrived)
    # Copying the next batch to the GPU overlaps with an update. A queue is not sampled ahead, so it gains nothing.
    devices = current_backend().devices
    if devices.has_gpu and isinstance(learner, NeuralLearner) and not spec.replay.is_queue:
        return BatchReader(*source, prepare=current_backend().stage)
    return BatchReader(*source)


class CollectorSize(NamedTuple):
    """How much of one policy's experience a collector has in hand at a time."""

    envs: int
    agents: int  # That the policy plays in each env.
    can_idle: bool  # Whether it steps its envs in turn, so that fewer of them make as many steps.

    def windows(self, most_envs: int = 0) -> int:
        """Returns how many windows it fills side by side, if it is asked to use `most_envs`."""
        return self.agents * (min(self.envs, most_envs) if most_envs and self.can_idle else self.envs)


class Fit(NamedTuple):
    """The sizes of the collectors' rounds and of the learner's batches."""

    most_envs: int  # In each collector. 0 is all.
    batch: int  # Items.


def fit(collectors: Sequence[CollectorSize], batch: int, largest_batch: int) -> Fit:
    """Returns sizes with which all collectors' windows fit in one batch, so that none waits for several updates.

    Smaller rounds come first, since a larger batch makes fewer updates of the same steps.
    """

    def windows(most_envs: int) -> int:
        return sum(collector.windows(most_envs) for collector in collectors)

    most_envs = 0
    if windows(0) > batch and any(collector.can_idle for collector in collectors):
        # Half a batch, since a learner that is behind also has most of one in its queue.
        most_envs = max(1, round(batch / 2 / sum(collector.agents for collector in collectors)))
    while windows(most_envs) > batch and 2 * batch <= largest_batch:
        batch *= 2
    return Fit(most_envs, batch)


def _collectors_of(policy: str, status: Status) -> list[CollectorSize]:
    counters = [role["policies"].get(policy, {}) for role in explain.alive(status, "collect")]
    return [
        CollectorSize(int(one["envs"]), int(one["agents"]), bool(one["can_idle"])) for one in counters if "envs" in one
    ]


class StalenessGuard:
    """Warns once if steps keep arriving too old, or all overridden. A few stale batches are normal after a restart."""

    def __init__(self, policy: str) -> None:
        self.expects_stale = False  # Until the first batch that is not.
        self._policy = policy
        self._stale_share = 0.0  # A running mean.
        self._has_warned = False
        self._has_warned_of_slow_envs = False
        self._has_warned_of_overrides = False

    def check(self, metrics: dict[str, float]) -> None:
        """Takes the metrics of one update."""
        if metrics.get(SLOW_METRIC) and not self._has_warned_of_slow_envs:
            self._has_warned_of_slow_envs = True
            log.warning(
                f"some envs of {self._policy} are so slow that a window's first steps are older than max_policy_lag "
                "when it is full, and are not trained on. Lower sequence_length, or raise max_policy_lag or batch_size."
            )
        if metrics.get("policy/overridden_share") == 1 and not self._has_warned_of_overrides:
            self._has_warned_of_overrides = True
            log.warning(
                f"every step in a batch of {self._policy} was overridden, so its actor has learned nothing from it. "
                "Report an executed action only where it replaced the policy's. SAC and DQN learn from such steps."
            )
        share = metrics.get("policy/masked_share", 0.0)
        self.expects_stale &= share > _MOST_STALE
        if self.expects_stale:
            return
        self._stale_share += (share - self._stale_share) / _AVERAGED_BATCHES
        if self._stale_share > _MOST_STALE and not self._has_warned:
            self._has_warned = True
            log.warning(
                f"{self._stale_share:.0%} of the steps of {self._policy} are older than max_policy_lag, and not "
                "trained on. Raise the batch size, or use fewer envs or collectors."
            )
