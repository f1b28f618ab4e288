"""Both ends of the held-out table. Neither ever waits."""

import dataclasses
import logging
import queue
import threading

from distrl.core.algorithm import ReplayPlan
from distrl.core.nests import Nest
from distrl.core.types import Trajectory
from distrl.replay import tables
from distrl.replay.connection import Connection, NoSuchTable, Unreachable
from distrl.replay.layout import Layout
from distrl.replay.windows import make_cutter
from distrl.replay.writer import Writer

_WAIT_SECONDS = 10.0
_TIMEOUT_SECONDS = 60.0

log = logging.getLogger(__name__)


class HeldOutWriter:
    """An observer. It drops items while a table's worth of them has not reached the server."""

    def __init__(self, connection: Connection, policy: str, plan: ReplayPlan, layout: Layout) -> None:
        self._layout, self._capacity = layout, plan.held_out
        # Eval's episodes may be longer than any that a collector sees, and that must not end the run.
        self._cutter = make_cutter(dataclasses.replace(plan, on_overflow="split"))
        self._writer = Writer(connection, tables.held_out(policy))

    def __call__(self, row: Trajectory) -> None:
        self._write(self._cutter.add(row))

    def finish(self, observation: Nest) -> None:
        self._write(self._cutter.finish(observation))

    def close(self) -> None:
        self._writer.close()

    def _write(self, items: Trajectory | None) -> None:
        if items is not None and (room := self._capacity - self._writer.pending) > 0:
            self._writer.write([self._layout.pack(items)[:room]])


class HeldOutReader:
    """Samples only when asked, so that a batch is never older than the eval that it follows."""

    def __init__(self, connection: Connection, policy: str, plan: ReplayPlan, layout: Layout) -> None:
        self._connection, self._table, self._layout = connection, tables.held_out(policy), layout
        self._batch = plan.batch
        self._batches: queue.SimpleQueue[Trajectory] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None

    def ask(self) -> None:
        if not (self._thread and self._thread.is_alive()) and self._batches.empty():
            self._thread = threading.Thread(target=self._sample, name=f"read {self._table}", daemon=True)
            self._thread.start()

    def poll(self) -> Trajectory | None:
        return None if self._batches.empty() else self._batches.get()

    def _sample(self) -> None:
        try:
            parts = self._connection.sample(self._table, self._batch, _WAIT_SECONDS, _TIMEOUT_SECONDS)
            buffers = [sample.data for part in parts for sample in part if len(sample.data) == self._layout.item_bytes]
        except NoSuchTable as error:
            log.warning(f"{error} Give every role the same Experiment.held_out_steps.")
        except Unreachable:  # The role's heartbeat explains it.
            pass
        else:
            if len(buffers) == self._batch:
                self._batches.put(self._layout.unpack(buffers)[0])
