"""Threads that sample tables, so that a role's main loop never blocks on the network."""

import collections
import logging
import queue
import threading
from collections.abc import Callable, Iterable
from typing import Any, Generic, TypeVar

from distrl.core.algorithm import ReplayPlan
from distrl.core.types import Trajectory
from distrl.replay.connection import Connection, NoSuchTable, Sample, Unreachable
from distrl.replay.layout import Layout

# A request outlives a reader that is killed, and swallows what it is given, so none may wait for long. But when one
# expires, Reverb drops the replies that it has not yet sent, so large items need time to cross a slow link.
_WAIT_SECONDS = 0.5
_BATCH_WAIT_SECONDS = 10.0
_RETRY_SECONDS = 0.1
_REMEMBERED_KEYS = 20_000

Message = TypeVar("Message")
log = logging.getLogger(__name__)


class _SeenKeys:
    """A writer whose connection broke sends items again, and a queue may have given them out already."""

    def __init__(self) -> None:
        self._keys: collections.OrderedDict[int, None] = collections.OrderedDict()

    def only_new(self, samples: Iterable[Sample]) -> list[Sample]:
        new = []
        for sample in samples:
            if sample.key not in self._keys:
                self._keys[sample.key] = None
                new.append(sample)
        while len(self._keys) > _REMEMBERED_KEYS:
            self._keys.popitem(last=False)
        return new


class _Sampler:
    _wait = _WAIT_SECONDS

    def __init__(self, connection: Connection, table: str) -> None:
        self.table = table
        self.malformed = 0
        self._seen = _SeenKeys()
        self._closed = threading.Event()
        threading.Thread(target=self._run, args=(connection,), name=f"read {table}", daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def _run(self, connection: Connection) -> None:
        while not self._closed.is_set():
            try:
                if count := self._wanted():
                    for samples in connection.sample(self.table, count, self._wait):
                        self._receive(samples)
            except (Unreachable, NoSuchTable):  # The role's heartbeat explains both.
                self._closed.wait(_RETRY_SECONDS)

    def _skipped(self, count: int, reason: str) -> None:
        before, self.malformed = self.malformed, self.malformed + count
        # A replay table gives out the same bad item again and again, so this speaks each time that the count doubles.
        if self.malformed.bit_length() > before.bit_length():
            log.warning(f"skipped a malformed item in {self.table} ({self.malformed} so far): {reason}.")

    def _wanted(self) -> int:
        raise NotImplementedError

    def _receive(self, samples: list[Sample]) -> None:
        raise NotImplementedError


class Mailbox(_Sampler, Generic[Message]):
    """Receives every message in a table, once. `decode` raises ValueError for a malformed one."""

    def __init__(self, connection: Connection, table: str, decode: Callable[[Any], Message]) -> None:
        self._decode = decode
        self._messages: queue.SimpleQueue[Message] = queue.SimpleQueue()
        super().__init__(connection, table)

    def take(self, timeout: float = 0.0) -> list[Message]:
        """All that has arrived, after waiting up to `timeout` s for the first."""
        try:
            first = self._messages.get(timeout=timeout)
        except queue.Empty:
            return []
        return [first, *(self._messages.get() for _ in range(self._messages.qsize()))]

    def _wanted(self) -> int:
        return 1_000_000

    def _receive(self, samples: list[Sample]) -> None:
        for sample in self._seen.only_new(samples):
            try:
                self._messages.put(self._decode(sample.data))
            except ValueError as error:
                self._skipped(1, str(error))


class BatchReader(_Sampler):
    """Samples exactly the batches that the learner asks for, and sets `arrived` when one is complete.

    A replay table is sampled one batch ahead. A queue is not, since taking a batch early lets collectors start the next
    one with weights that are about to be replaced.
    """

    _wait = _BATCH_WAIT_SECONDS

    def __init__(
        self, connection: Connection, table: str, plan: ReplayPlan, layout: Layout, arrived: threading.Event
    ) -> None:
        self._plan, self._layout, self._arrived = plan, layout, arrived
        self._buffers: list[Any] = []
        self._batch: Trajectory | None = None
        self._asked = False
        self._changed = threading.Condition()
        super().__init__(connection, table)

    @property
    def held(self) -> int:
        """Items sampled so far towards the next batch."""
        return len(self._buffers)

    def poll(self) -> Trajectory | None:
        with self._changed:
            batch, self._batch = self._batch, None
            self._asked = batch is None or not self._plan.is_queue
            self._changed.notify_all()
        return batch

    def _wanted(self) -> int:
        with self._changed:
            if not self._changed.wait_for(lambda: self._asked, _WAIT_SECONDS):
                return 0
            return self._plan.batch - len(self._buffers)

    def _receive(self, samples: list[Sample]) -> None:
        if self._plan.is_queue:
            samples = self._seen.only_new(samples)
        size = self._layout.item_bytes
        buffers = [sample.data for sample in samples if len(sample.data) == size]
        self._skipped(len(samples) - len(buffers), f"it is not one column of {size} bytes")
        self._buffers += buffers
        if len(self._buffers) == self._plan.batch:
            batch, bad = self._layout.unpack(self._buffers)
            self._skipped(bad, "it holds NaN, infinity or an unknown step type")
            with self._changed:
                self._buffers, self._batch, self._asked = [], batch, False
            self._arrived.set()
