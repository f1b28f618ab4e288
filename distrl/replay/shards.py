"""Writing experience and priorities when there may be several servers."""

import contextlib
import queue
import threading
from collections.abc import Sequence

import numpy as np

from distrl.core.algorithm import ReplayPlan
from distrl.replay import tables
from distrl.replay.connection import Connection, NoSuchTable, Unreachable
from distrl.replay.protocol import key_in_table
from distrl.replay.readers import Batch
from distrl.replay.writer import Writer

_WAITING_UPDATES = 16


class ExperienceWriter:
    """Sends each round to the next shard that answers. What a lost shard never confirmed waits for its return."""

    def __init__(self, shards: Sequence[Connection], policy: str, plan: ReplayPlan, first: int = 0) -> None:
        self.table, *others = tables.pools(policy, plan)
        self._shards = shards
        self._writers = [Writer(shard, self.table, others) for shard in shards]
        self._current = first % len(shards)

    def write(self, items: np.ndarray, priority: float) -> None:
        turns = [(self._current + step) % len(self._shards) for step in range(1, len(self._shards) + 1)]
        free = (index for index in turns if self._shards[index].answers and not self._writers[index].pending)
        self._current = next(free, 0)
        self._writers[self._current].write([items], priority)

    def flush(self, timeout: float) -> bool:
        """Whether the latest round is in its table, or went to a shard that the run can do without and has lost."""
        lost = self._current > 0 and not self._shards[self._current].answers
        return self._writers[0 if lost else self._current].flush(timeout)


class PriorityWriter:
    """Sends each item's new priority to the shard that it came from. Never blocks: a late priority is worth little."""

    def __init__(self, shards: Sequence[Connection], policy: str, plan: ReplayPlan) -> None:
        self._pool = [pool.kind for pool in plan.pools].index("prioritized")
        self._table = tables.pools(policy, plan)[self._pool]
        self._queues: list[queue.Queue[dict[int, float]]] = [queue.Queue(_WAITING_UPDATES) for _ in shards]
        for arguments in zip(shards, self._queues, strict=True):
            threading.Thread(target=self._run, args=arguments, name=f"prioritize {self._table}", daemon=True).start()

    def write(self, batch: Batch, priorities: np.ndarray) -> None:
        # One negative priority would wedge the table for good, and an infinite one would starve every other item.
        sound = np.isfinite(priorities) & (priorities >= 0)
        for shard, updates in enumerate(self._queues):
            chosen = np.flatnonzero(sound & (batch.shards == shard)).tolist()
            with contextlib.suppress(queue.Full):
                if chosen:
                    updates.put_nowait({key_in_table(batch.keys[i], self._pool): float(priorities[i]) for i in chosen})

    def _run(self, shard: Connection, updates: "queue.Queue[dict[int, float]]") -> None:
        while True:
            with contextlib.suppress(Unreachable, NoSuchTable):
                shard.prioritize(self._table, updates.get())
