"""Sends the priorities that a learner has worked out back to the servers."""

import contextlib
import queue
from collections.abc import Sequence

import numpy as np

from distrl.core.algorithm import ReplaySpec
from distrl.core.threads import start_thread
from distrl.replay import tables
from distrl.replay.client.connection import Connection, NoSuchTable, Unreachable
from distrl.replay.client.protocol import key_in_table
from distrl.replay.readers import Batch

_WAITING_UPDATES = 16
_PRIORITY_DECAY = 0.99  # Per batch, so that one early error does not favour new items for ever.


class PriorityWriter:
    """Sends each item's new priority to the shard that it came from. Never blocks: a late priority is worth little."""

    def __init__(self, shards: Sequence[Connection], policy: str, spec: ReplaySpec) -> None:
        self.highest = 1.0  # Of the priorities given lately. New items get it.
        self._queues: list[queue.Queue[dict[int, float]]] = []
        if not spec.prioritized:
            return
        self._pool = [pool.kind for pool in spec.pools].index("prioritized")
        self._table = tables.pools(policy, spec)[self._pool]
        self._queues = [queue.Queue(_WAITING_UPDATES) for _ in shards]
        for arguments in zip(shards, self._queues, strict=True):
            start_thread(f"prioritize {self._table}", self._run, *arguments)

    def write(self, batch: Batch, priorities: np.ndarray | None) -> None:
        if priorities is None or not self._queues:
            return
        # One negative priority would wedge the table for good, and an infinite one would starve every other item.
        sound = np.isfinite(priorities) & (priorities >= 0)
        self.highest = max(_PRIORITY_DECAY * self.highest, float(priorities.max(initial=0, where=sound)))
        for shard, updates in enumerate(self._queues):
            chosen = np.flatnonzero(sound & (batch.shards == shard)).tolist()
            with contextlib.suppress(queue.Full):
                if chosen:
                    updates.put_nowait({key_in_table(batch.keys[i], self._pool): float(priorities[i]) for i in chosen})

    def _run(self, shard: Connection, updates: "queue.Queue[dict[int, float]]") -> None:
        while True:
            with contextlib.suppress(Unreachable, NoSuchTable):
                shard.prioritize(self._table, updates.get())
