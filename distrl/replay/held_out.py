"""Both ends of the held-out table. Neither ever waits."""

import dataclasses
import queue
import threading

from distrl.core import nests
from distrl.core.algorithm import ReplaySpec
from distrl.core.errors import ConfigError
from distrl.core.threads import start_thread
from distrl.core.types import Trajectory
from distrl.replay import tables
from distrl.replay.client.connection import Connection, NoSuchTable, Unreachable
from distrl.replay.layout import Layout
from distrl.replay.observers import TableObserver, observer_for
from distrl.replay.table_writer import TableWriter

_WAIT_SECONDS = 10.0
_TIMEOUT_SECONDS = 60.0


class HeldOutWriter(TableWriter):
    """Sends at once, and drops items while a table's worth of them has not reached the server."""

    def __init__(self, connection: Connection, policy: str, capacity: int) -> None:
        super().__init__([connection], tables.held_out(policy))
        self._capacity = capacity

    def add(self, items: Trajectory) -> None:
        self.flush(0)
        room = self._capacity - self.pending
        if room > 0:
            super().add(nests.take(items, slice(room)))
            self.send()


def held_out_observer(connection: Connection, policy: str, spec: ReplaySpec) -> TableObserver:
    # Eval's episodes may be longer than any that a collector sees, and that must not end the run.
    splitting = dataclasses.replace(spec, on_overflow="split")
    return observer_for(splitting, HeldOutWriter(connection, policy, spec.held_out))


class HeldOutReader:
    """Samples only when asked, so that a batch is never older than the eval that it follows."""

    def __init__(self, connection: Connection, policy: str, spec: ReplaySpec, layout: Layout) -> None:
        self._connection, self._table, self._layout = connection, tables.held_out(policy), layout
        self._batch = spec.batch
        self._batches: queue.SimpleQueue[Trajectory] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None

    def ask(self) -> None:
        if not (self._thread and self._thread.is_alive()) and self._batches.empty():
            self._thread = start_thread(f"read {self._table}", self._sample)

    def poll(self) -> Trajectory | None:
        return None if self._batches.empty() else self._batches.get()

    def _sample(self) -> None:
        try:
            parts = self._connection.sample(self._table, self._batch, _WAIT_SECONDS, _TIMEOUT_SECONDS)
            buffers = [sample.data for part in parts for sample in part if len(sample.data) == self._layout.item_bytes]
        except NoSuchTable as error:
            raise ConfigError(f"{error} Give every role the same Experiment.held_out_steps.") from None
        except Unreachable:  # The role's heartbeat explains it.
            pass
        else:
            if len(buffers) == self._batch:
                self._batches.put(self._layout.unpack(buffers)[0])
