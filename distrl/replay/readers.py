"""Threads that sample tables, so that a role's main loop never blocks on the network."""

import collections
import contextlib
import functools
import itertools
import logging
import math
import queue
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from distrl.core.algorithm import ReplaySpec
from distrl.core.errors import ConfigError
from distrl.core.types import Trajectory
from distrl.replay import tables
from distrl.replay.items import Layout
from distrl.replay.tables import NoSuchTable, Sample, Tables, Unreachable, key_in_table
from distrl.system.stop import start_thread

_WAIT_SECONDS = 0.5
_KNOCK = b"knock"
_RETRY_SECONDS = 0.1
_REMEMBERED_KEYS = 20_000
_STRAY_ITEMS = 1000  # So many malformed ones never stop a learner.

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


class _Reader:
    def __init__(self, table: str) -> None:
        self.table = table
        self.malformed = 0
        self._seen = _SeenKeys()
        self._closed = threading.Event()

    def close(self) -> None:
        self._closed.set()

    def _start(
        self,
        connection: Tables,
        table: str,
        wanted: Callable[[], int],
        receive: Callable[[list[Sample]], None],
    ) -> None:
        def run() -> None:
            while not self._closed.is_set():
                try:
                    if count := wanted():
                        for samples in connection.sample(table, count, wait=None):
                            receive(samples)
                except (Unreachable, NoSuchTable):  # The role's heartbeat explains both.
                    self._closed.wait(_RETRY_SECONDS)

        start_thread(f"read {table}", run)

    def _skipped(self, count: int, reason: str) -> None:
        before, self.malformed = self.malformed, self.malformed + count
        # A replay table gives out the same bad item again and again, so this speaks each time that the count doubles.
        if self.malformed.bit_length() > before.bit_length():
            log.warning(f"skipped a malformed item in {self.table} ({self.malformed} so far): {reason}.")


class Mailbox(_Reader, Generic[Message]):
    """Receives every message in a table, once. `decode` raises ValueError for a malformed one."""

    def __init__(self, connection: Tables, table: str, decode: Callable[[Any], Message]) -> None:
        super().__init__(table)
        self._decode = decode
        # Not a SimpleQueue, whose timed get() can block for ever after a signal handler on Python 3.11.
        self._messages: collections.deque[Message] = collections.deque()
        self._arrived = threading.Event()
        self._knocker = connection.writer(table)
        self._start(connection, table, self._knock, self._receive)

    def take(self, timeout: float = 0.0) -> list[Message]:
        """All that has arrived, after waiting up to `timeout` s for the first."""
        if timeout and not self._messages:
            self._arrived.wait(timeout)
        self._arrived.clear()
        return [self._messages.popleft() for _ in range(len(self._messages))]

    def close(self) -> None:
        super().close()
        self._knocker.close()

    def _knock(self) -> int:
        """The request of a reader that has gone stays in the server, and swallows the next message. This is that."""
        if not self._knocker.pending:
            self._knocker.write_bytes(_KNOCK)
        return 1_000_000 if self._knocker.flush(_WAIT_SECONDS) else 0

    def _receive(self, samples: list[Sample]) -> None:
        for sample in self._seen.only_new(samples):
            try:
                if bytes(sample.data) != _KNOCK:
                    self._messages.append(self._decode(sample.data))
                    self._arrived.set()
            except ValueError as error:
                self._skipped(1, str(error))


class Batch(NamedTuple):
    """Items in the order of the spec's pools, and for each where it came from."""

    items: Trajectory
    shards: np.ndarray
    keys: Sequence[int]
    chances: np.ndarray


class BatchReader(_Reader):
    """Samples the batches that the learner asks for from every shard, and sets `arrived` when one is complete.

    A replay table is sampled one batch ahead. A queue is not, since taking a batch early lets collectors start the next
    one with weights that are about to be replaced. `names` has a table for each of the spec's pools.
    """

    def __init__(
        self,
        shards: Sequence[Tables],
        names: Sequence[str],
        spec: ReplaySpec,
        layout: Layout,
        arrived: threading.Event,
        share_of: Callable[[int], int] = int,
        prepare: Callable[[Trajectory], Trajectory] | None = None,
    ) -> None:
        """`share_of` says how many of a pool's items in a batch are this reader's. `prepare` runs in its threads."""
        super().__init__(names[0])
        self._spec, self._layout, self._arrived, self._shards = spec, layout, arrived, shards
        self._share_of, self._prepare = share_of, prepare
        self._quotas = [share_of(pool.batch) for pool in spec.pools]
        self._held: list[list[tuple[int, Sample]]] = [[] for _ in names]
        self._fresh = len(names) - 1 if spec.pools[-1].kind == "fresh" else None
        self._batch: Batch | None = None
        self._asked = False
        self._received = 0
        self._changed = threading.Condition()
        for (shard, connection), (pool, table) in itertools.product(enumerate(shards), enumerate(names)):
            wanted, receive = functools.partial(self._wanted, pool), functools.partial(self._receive, shard, pool)
            self._start(connection, table, wanted, receive)

    @property
    def held(self) -> int:
        """Items of the first pool sampled so far towards the next batch."""
        return len(self._held[0])

    @property
    def is_idle(self) -> bool:
        """Whether its share is nothing, so that it never has a batch."""
        return not any(self._quotas)

    def resize(self, items: int) -> None:
        """For a queue, from the next batch on."""
        with self._changed:
            self._quotas[0] = self._share_of(items)

    def poll(self) -> Batch | None:
        with self._changed:
            batch, self._batch = self._batch, None
            self._asked = batch is None or not self._spec.is_queue
            self._assemble()
            self._changed.notify_all()
        return batch

    def _wanted(self, pool: int) -> int:
        """Each shard is asked for its share of what is missing, so one that has nothing holds up nothing."""

        def missing() -> int:
            if pool == self._fresh:  # No batch waits for these, so they are taken as they come.
                return max(0, self._quotas[0] - len(self._held[pool]))
            return max(0, self._quotas[pool] - len(self._held[pool])) if self._asked else 0

        with self._changed:
            shares = max(1, sum(shard.answers for shard in self._shards))
            return math.ceil(self._changed.wait_for(missing, _WAIT_SECONDS) / shares)

    def _receive(self, shard: int, pool: int, samples: list[Sample]) -> None:
        size = self._layout.item_bytes
        with self._changed:
            if self._spec.is_queue or pool == self._fresh:
                samples = self._seen.only_new(samples)
            if pool == self._fresh:
                samples = [sample._replace(chance=1.0) for sample in samples]
            sound = [(shard, sample) for sample in samples if len(sample.data) == size]
            self._skipped(len(samples) - len(sound), f"it does not hold {size} bytes")
            self._held[pool] += sound
            self._assemble()
            self._received += len(samples)
            if self.malformed > max(_STRAY_ITEMS, self._received / 2):
                raise ConfigError(
                    f"{self.malformed:,} of the {self._received:,} items from {self.table} held NaN or infinity, or "
                    "had another size, so there is little to train on. Fix the program that writes them."
                )

    def _assemble(self) -> None:
        pools = list(zip(self._held, self._quotas, strict=True))
        if not self._asked or self.is_idle or any(len(held) < quota for held, quota in pools):
            return
        entries = [entry for held, quota in pools for entry in held[:quota]]
        self._held = [held[quota:] for held, quota in pools]
        if self._fresh is not None:
            # The samples that they push out have been paid for, so the rate limiter's ratio holds.
            fresh = self._held[self._fresh][: self._quotas[0]]
            entries[: len(fresh)] = fresh
            del self._held[self._fresh][: len(fresh)]
            self._changed.notify_all()
        shards, samples = zip(*entries, strict=True)
        keys, buffers, chances = zip(*samples, strict=True)
        items, bad = self._layout.unpack(buffers)
        self._skipped(bad, "it holds NaN, infinity or an unknown step type")
        items = self._prepare(items) if self._prepare else items
        self._batch, self._asked = Batch(items, np.array(shards), keys, np.array(chances)), False
        self._arrived.set()


_WAITING_UPDATES = 16
_PRIORITY_DECAY = 0.99  # Per batch, so that one early error does not favour new items for ever.


class PriorityWriter:
    """Sends each item's new priority to the shard that it came from. Never blocks: a late priority is worth little."""

    def __init__(self, shards: Sequence[Tables], policy: str, spec: ReplaySpec) -> None:
        self.highest = 1.0  # Of the priorities given lately. New items get it.
        self._queues: list[queue.Queue[dict[int, float]]] = []
        if not spec.mixture.prioritized:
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

    def _run(self, shard: Tables, updates: "queue.Queue[dict[int, float]]") -> None:
        while True:
            with contextlib.suppress(Unreachable, NoSuchTable):
                shard.update_priorities(self._table, updates.get())


class HeldOutReader:
    """Samples only when asked, so that a batch is never older than the eval that it follows."""

    def __init__(self, connection: Tables, policy: str, spec: ReplaySpec, layout: Layout) -> None:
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
            parts = self._connection.sample(self._table, self._batch, 10.0, 60.0)
            buffers = [sample.data for part in parts for sample in part if len(sample.data) == self._layout.item_bytes]
        except NoSuchTable as error:
            raise ConfigError(f"{error} Give every role the same Experiment.held_out_steps.") from None
        except Unreachable:  # The role's heartbeat explains it.
            pass
        else:
            if len(buffers) == self._batch:
                self._batches.put(self._layout.unpack(buffers)[0])
