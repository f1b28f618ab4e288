"""Reads tables, and sends priorities back.

Threads talk to a server, so that a role's loop never blocks on the network. Tables in memory are read by the caller,
at the moment that it asks, so that what it gets depends on no timing.
"""

import collections
import contextlib
import functools
import logging
import math
import queue
import threading
from collections.abc import Callable, Sequence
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
_RETRY_SECONDS = 0.1
_PROBE = b"probe"
_ALL = 1_000_000  # Messages to ask a mailbox for.
_REMEMBERED_KEYS = 20_000
_STRAY_ITEMS = 1000  # So many malformed ones never stop a learner.
_WAITING_UPDATES = 16
_PRIORITY_DECAY = 0.99  # Per batch, so that one early error does not favour new items for ever.

Message = TypeVar("Message")
log = logging.getLogger(__name__)


class _Reader:
    """Samples tables until it is closed, and counts the malformed items."""

    def __init__(self, table: str) -> None:
        self.table = table
        self.malformed = 0
        self._seen_keys: collections.OrderedDict[int, None] = collections.OrderedDict()
        self._closed = threading.Event()
        self._reads: list[Callable[[float], None]] = []  # One for each table in memory.

    def close(self) -> None:
        self._closed.set()

    def _start(
        self, server: Tables, table: str, wanted: Callable[[float], int], receive: Callable[[list[Sample]], None]
    ) -> None:
        """Keeps asking for as many items as are `wanted`, and passes them to `receive`. That may wait as it is told."""

        def read(patience: float) -> None:
            if count := wanted(patience):
                for samples in server.sample(table, count, wait=None if patience else 0):
                    receive(samples)

        def run() -> None:
            while not self._closed.is_set():
                try:
                    read(_WAIT_SECONDS)
                except (Unreachable, NoSuchTable):  # The role's heartbeat explains both.
                    self._closed.wait(_RETRY_SECONDS)

        if server.is_in_memory:
            self._reads.append(read)
        else:
            start_thread(f"read {table}", run)

    def _read_memory(self) -> None:
        """Reads the tables that are in memory. The first goes last, since it may complete a batch."""
        for read in reversed(self._reads):
            read(0)

    def _only_new(self, samples: list[Sample]) -> list[Sample]:
        """Drops the items that a queue has given out before. A writer whose connection broke sends items again."""
        new = []
        for sample in samples:
            if sample.key not in self._seen_keys:
                self._seen_keys[sample.key] = None
                new.append(sample)
        while len(self._seen_keys) > _REMEMBERED_KEYS:
            self._seen_keys.popitem(last=False)
        return new

    def _count_malformed(self, count: int, reason: str) -> None:
        """Warns each time that the total doubles, since a replay table gives out a bad item again and again."""
        before = self.malformed
        self.malformed += count
        if self.malformed.bit_length() > before.bit_length():
            log.warning(f"skipped a malformed item in {self.table} ({self.malformed} so far): {reason}.")


class Batch(NamedTuple):
    """A batch of items in the order of the spec's pools, with each one's shard, key and chance of being sampled."""

    items: Trajectory
    shards: np.ndarray
    keys: Sequence[int]
    chances: np.ndarray


class BatchReader(_Reader):
    """Samples the batches that the learner asks for from every shard.

    A server's replay table is sampled one batch ahead. A queue is not, since taking a batch early lets collectors start
    the next one with weights that are about to be replaced.

    Args:
        shards: The servers to sample from.
        names: The table of each of the spec's pools.
        spec: What a batch is made of.
        layout: How the items are stored.
        arrived: Is set when a batch is complete.
        share_of: Says how many of a pool's items in a batch are this reader's.
        prepare: Is applied to each batch, on the reader's threads.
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
        super().__init__(names[0])
        self._shards = shards
        self._is_queue = spec.is_queue
        self._layout = layout
        self._arrived = arrived
        self._share_of = share_of
        self._prepare = prepare
        self._quotas = [share_of(pool.batch) for pool in spec.pools]
        self._held: list[list[tuple[int, Sample]]] = [[] for _ in names]  # By pool, each with its shard.
        self._fresh_pool = len(names) - 1 if spec.pools[-1].kind == "fresh" else None
        self._batch: Batch | None = None
        self._is_asked = False
        self._received = 0
        self._changed = threading.Condition()
        for shard, server in enumerate(shards):
            for pool, table in enumerate(names):
                wanted = functools.partial(self._wanted, pool)
                self._start(server, table, wanted, functools.partial(self._receive, shard, pool))

    @property
    def held(self) -> int:
        """How many items of the first pool have been sampled towards the next batch."""
        return len(self._held[0])

    @property
    def is_idle(self) -> bool:
        """Whether its share is nothing, so that it never has a batch."""
        return not any(self._quotas)

    def resize(self, items: int) -> None:
        """Changes the size of a queue's batches, from the next one on."""
        with self._changed:
            self._quotas[0] = self._share_of(items)

    def poll(self) -> Batch | None:
        """Returns the next batch if it is complete, and otherwise asks for it. Never blocks."""
        with self._changed:
            if self._reads:
                self._is_asked = True
                self._read_memory()
            batch, self._batch = self._batch, None
            self._is_asked = batch is None or not self._is_queue
            self._assemble()
            self._changed.notify_all()
        return batch

    def _wanted(self, pool: int, patience: float) -> int:
        """Returns one shard's share of the items that are missing, so that a shard without any holds up nothing."""

        def missing() -> int:
            if pool == self._fresh_pool:  # No batch waits for these, so they are taken as they come.
                return max(0, self._quotas[0] - len(self._held[pool]))
            return max(0, self._quotas[pool] - len(self._held[pool])) if self._is_asked else 0

        with self._changed:
            shares = max(1, sum(shard.answers for shard in self._shards))
            return math.ceil(self._changed.wait_for(missing, patience) / shares)

    def _receive(self, shard: int, pool: int, samples: list[Sample]) -> None:
        """Holds the samples for a batch. Raises `ConfigError` once most items have been malformed."""
        size = self._layout.item_bytes
        with self._changed:
            if self._is_queue or pool == self._fresh_pool:
                samples = self._only_new(samples)
            if pool == self._fresh_pool:
                samples = [sample._replace(chance=1.0) for sample in samples]
            whole = [(shard, sample) for sample in samples if len(sample.data) == size]
            self._count_malformed(len(samples) - len(whole), f"it does not hold {size} bytes")
            self._held[pool] += whole
            self._assemble()
            self._received += len(samples)
            if self.malformed > max(_STRAY_ITEMS, self._received / 2):
                raise ConfigError(
                    f"{self.malformed:,} of the {self._received:,} items from {self.table} held NaN or infinity, or "
                    "had another size, so there is little to train on. Fix the program that writes them."
                )

    def _assemble(self) -> None:
        """Makes a batch, if one is asked for and every pool has its quota."""
        pools = list(zip(self._held, self._quotas, strict=True))
        if not self._is_asked or self.is_idle or any(len(held) < quota for held, quota in pools):
            return
        entries = [entry for held, quota in pools for entry in held[:quota]]
        self._held = [held[quota:] for held, quota in pools]
        if self._fresh_pool is not None:
            # Fresh items replace samples that the rate limiter has counted, so its ratio holds.
            fresh = self._held[self._fresh_pool][: self._quotas[0]]
            entries[: len(fresh)] = fresh
            del self._held[self._fresh_pool][: len(fresh)]
            self._changed.notify_all()
        shards, samples = zip(*entries, strict=True)
        keys, buffers, chances = zip(*samples, strict=True)
        items, bad = self._layout.unpack(buffers)
        self._count_malformed(bad, "it holds NaN, infinity or an unknown step type")
        if self._prepare:
            items = self._prepare(items)
        self._batch = Batch(items, np.array(shards), keys, np.array(chances))
        self._is_asked = False
        self._arrived.set()


class PriorityWriter:
    """Sends each item's new priority to the shard that it came from. Never blocks: a late priority is worth little."""

    def __init__(self, shards: Sequence[Tables], policy: str, spec: ReplaySpec) -> None:
        self.highest = 1.0  # Of the priorities given lately. New items get it.
        self._senders: list[Callable[[dict[int, float]], None]] = []  # One for each shard.
        if not spec.mixture.prioritized:
            return
        self._pool = [pool.kind for pool in spec.pools].index("prioritized")
        self._table = tables.pools(policy, spec)[self._pool]
        for shard in shards:
            if shard.is_in_memory:
                self._senders.append(functools.partial(shard.update_priorities, self._table))
            else:
                updates: queue.Queue[dict[int, float]] = queue.Queue(_WAITING_UPDATES)
                self._senders.append(updates.put_nowait)
                start_thread(f"prioritize {self._table}", self._send, shard, updates)

    def write(self, batch: Batch, priorities: np.ndarray | None) -> None:
        """Sends the `priorities [B]` of a batch's items, less those that are negative or not finite."""
        if priorities is None or not self._senders:
            return
        # One negative priority would block the table for good, and an infinite one would starve every other item.
        is_valid = np.isfinite(priorities) & (priorities >= 0)
        self.highest = max(_PRIORITY_DECAY * self.highest, float(priorities.max(initial=0, where=is_valid)))
        for shard, send in enumerate(self._senders):
            if chosen := np.flatnonzero(is_valid & (batch.shards == shard)).tolist():
                with contextlib.suppress(queue.Full):
                    send({key_in_table(batch.keys[i], self._pool): float(priorities[i]) for i in chosen})

    def _send(self, shard: Tables, updates: "queue.Queue[dict[int, float]]") -> None:
        while True:
            with contextlib.suppress(Unreachable, NoSuchTable):
                shard.update_priorities(self._table, updates.get())


class HeldOutReader:
    """Samples a batch from the held-out table when asked, so that it is never older than the eval that it follows."""

    def __init__(self, server: Tables, policy: str, spec: ReplaySpec, layout: Layout) -> None:
        self._server = server
        self._table = tables.held_out(policy)
        self._layout = layout
        self._size = spec.batch
        self._batches: queue.SimpleQueue[Trajectory] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None

    def ask(self) -> None:
        """Starts to sample a batch, unless one is under way or waits for `poll`."""
        if (self._thread and self._thread.is_alive()) or not self._batches.empty():
            return
        if self._server.is_in_memory:
            self._sample(wait=0)
        else:
            self._thread = start_thread(f"read {self._table}", self._sample)

    def poll(self) -> Trajectory | None:
        """Returns the batch once it has come. Never blocks."""
        return None if self._batches.empty() else self._batches.get()

    def _sample(self, wait: float = 10.0) -> None:
        try:
            parts = self._server.sample(self._table, self._size, wait, timeout=60.0)
            buffers = [sample.data for part in parts for sample in part if len(sample.data) == self._layout.item_bytes]
        except NoSuchTable as error:
            raise ConfigError(f"{error} Give every role the same Experiment.held_out_steps.") from None
        except Unreachable:  # The role's heartbeat explains it.
            return
        if len(buffers) == self._size:
            self._batches.put(self._layout.unpack(buffers)[0])


class Mailbox(_Reader, Generic[Message]):
    """Receives every message in a table, once. `decode` raises `ValueError` for a malformed one."""

    def __init__(self, server: Tables, table: str, decode: Callable[[Any], Message]) -> None:
        super().__init__(table)
        self._decode = decode
        # Not a SimpleQueue, whose timed get() can block for ever after a signal handler on Python 3.11.
        self._messages: collections.deque[Message] = collections.deque()
        self._arrived = threading.Event()
        self._probe_writer = server.writer(table)
        self._start(server, table, (lambda _: _ALL) if server.is_in_memory else self._send_probe, self._receive)

    def take(self, timeout: float = 0.0) -> list[Message]:
        """Returns all that has arrived, after waiting up to `timeout` seconds for the first message."""
        self._read_memory()
        if timeout and not self._messages:
            self._arrived.wait(timeout)
        self._arrived.clear()
        return [self._messages.popleft() for _ in range(len(self._messages))]

    def close(self) -> None:
        super().close()
        self._probe_writer.close()

    def _send_probe(self, patience: float) -> int:
        """Writes a message that nobody needs, and once it is in the table, returns how many to ask for.

        The request of a reader that has gone stays in the server, and swallows the next message. The probe is that one.
        """
        if not self._probe_writer.pending:
            self._probe_writer.write_bytes(_PROBE)
        return _ALL if self._probe_writer.flush(patience) else 0

    def _receive(self, samples: list[Sample]) -> None:
        for sample in self._only_new(samples):
            try:
                if bytes(sample.data) != _PROBE:
                    self._messages.append(self._decode(sample.data))
                    self._arrived.set()
            except ValueError as error:
                self._count_malformed(1, str(error))
