"""Turns a dataset into a policy's items, for the replay role to start with."""

import dataclasses
import logging
from collections.abc import Iterator

from distrl.config.run_spec import PolicySpec
from distrl.core import nests
from distrl.core.algorithm import ReplaySpec
from distrl.core.stop import Stop
from distrl.core.types import Trajectory
from distrl.datasets.opening import open_dataset
from distrl.datasets.starts import Starts
from distrl.replay import tables
from distrl.replay.client.connection import Connection
from distrl.replay.table_writer import TableWriter

_ITEMS_AT_ONCE = 128
_POLL_SECONDS = 0.1
_GOLDEN_RATIO = 1.6180339887  # In the order of its multiples' fractions, the pieces that fit are an even sample.

log = logging.getLogger(__name__)


class Prefill:
    """Reads the dataset twice, to count and to write, since it may be as large as the table."""

    def __init__(self, name: str, policy_spec: PolicySpec, stop: Stop, starts: Starts | None = None) -> None:
        self._name, self._policy_spec, self._stop = name, policy_spec, stop
        self._dataset = open_dataset(
            name, policy_spec.name, policy_spec.policy.spaces, "Experiment.prefill", starts=starts
        )
        self._count = sum(len(items.step_type) for items in self._items())

    def with_room(self, replay: ReplaySpec) -> ReplaySpec:
        """The rate limiter lets a warm-up in at once and pays no samples for it, so the dataset counts as one."""
        return dataclasses.replace(replay, min_size=max(replay.min_size, self._count))

    def write(self, connection: Connection) -> None:
        writer = TableWriter([connection], tables.episodes(self._policy_spec.name))
        for items in self._items():
            writer.add(items)
            if writer.held >= _ITEMS_AT_ONCE:
                self._send(writer)
        self._send(writer)
        writer.close()
        log.info(f"prefilled {writer.table} with {self._count:,} items from {self._name}.")

    def _send(self, writer: TableWriter) -> None:
        writer.send()
        while not writer.flush(_POLL_SECONDS):
            self._stop.check()

    def _items(self) -> Iterator[Trajectory]:
        spec = self._policy_spec
        order = sorted(range(self._dataset.size), key=lambda i: i * _GOLDEN_RATIO % 1)
        room, blank = spec.replay.pools[0].capacity, nests.take(spec.layout.blank.policy_info, None)
        for items in self._dataset.items(order, spec.policy.spaces, spec.replay):
            self._stop.check()
            kept = nests.take(items, slice(room))
            yield kept._replace(policy_info=nests.take(blank, [0] * len(kept.step_type)))
            room -= len(items.step_type)
            if room <= 0:
                return
