"""`Tables` in this process's memory, which behave as Reverb's do, but whose samples follow from a seed.

An item is kept as the bytes that a writer would send to Reverb, so it takes as much room, and snapshots are the same.
"""

import array
import bisect
import collections
import itertools
import secrets
import shutil
import threading
import time
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from distrl.replay.registration import TableSpec
from distrl.replay.reverb.checkpoints import RestorePoint, checkpoint_writer, chunk_keys, read_chunks, restored_items
from distrl.replay.reverb.wire import MESSAGES, decode_bytes, encode_items
from distrl.replay.tables import (
    KEY_BITS,
    NoSuchTable,
    Sample,
    ServerInfo,
    TableInfo,
    Tables,
    Unreachable,
    Writer,
    key_in_table,
)

_Request = MESSAGES["InsertRequest"]


class _Row(NamedTuple):
    """One item of a table."""

    key: int
    priority: float
    request: bytes  # An `InsertRequest` with the item's data. Tables that share the item share this.


class _Table:
    """The items of one table, oldest first and so in the order of their keys, and its counters.

    Removing an item and sampling by priority take time in proportion to the size. An item is a whole window, so a
    million steps are some 30,000, and either takes less than a millisecond.
    """

    def __init__(self, spec: TableSpec, seed: int) -> None:
        self.spec = spec
        self.inserts = 0
        self.samples = 0
        self.waiting: collections.deque[tuple[MemoryWriter, bytes, float]] = collections.deque()  # For the limiter.
        self._keys = array.array("Q")
        self._priorities = array.array("d")
        self._weights = array.array("d")  # The priorities, raised to the table's exponent.
        self._requests: list[bytes] = []
        self._rng = np.random.default_rng([seed, zlib.crc32(spec.name.encode())])

    def __len__(self) -> int:
        return len(self._keys)

    def info(self) -> TableInfo:
        spec, limits = self.spec, self.spec.limits
        settings = (spec.capacity, limits.min_size_to_sample, limits.samples_per_insert)
        return TableInfo(len(self), *settings, self.inserts, self.samples, spec.signature or b"")

    def rows(self) -> list[_Row]:
        return list(map(_Row, self._keys, self._priorities, self._requests))

    @property
    def can_insert(self) -> bool:
        limits = self.spec.limits
        is_warming_up = len(self) < limits.min_size_to_sample
        return is_warming_up or (self.inserts + 1) * limits.samples_per_insert - self.samples <= limits.max_diff

    def insert(self, row: _Row) -> None:
        self._keys.append(row.key)
        self._priorities.append(row.priority)
        self._weights.append(row.priority**self.spec.priority_exponent)
        self._requests.append(row.request)
        self.inserts += 1
        if len(self) > self.spec.capacity:
            self.remove(0)

    def remove(self, index: int) -> None:
        del self._keys[index], self._priorities[index], self._weights[index], self._requests[index]

    def index_of(self, key: int) -> int | None:
        index = bisect.bisect_left(self._keys, key)
        return index if index < len(self) and self._keys[index] == key else None

    def set_priority(self, index: int, priority: float) -> None:
        self._priorities[index] = priority
        self._weights[index] = priority**self.spec.priority_exponent

    def sample(self, most: int) -> list[tuple[_Row, float]]:
        """Returns as many samples as the limiter allows, each with its chance relative to uniform sampling."""
        limits = self.spec.limits
        earned = self.inserts * limits.samples_per_insert - self.samples - limits.min_diff
        count = int(min(most, earned))
        samples: list[tuple[_Row, float]] = []
        while len(samples) < count and len(self) >= limits.min_size_to_sample:
            for index, chance in self._choose(1 if self.spec.serves_once else count):
                samples.append((_Row(self._keys[index], self._priorities[index], self._requests[index]), chance))
                if self.spec.serves_once:
                    self.remove(index)
        self.samples += len(samples)
        return samples

    def _choose(self, count: int) -> list[tuple[int, float]]:
        """Returns the indices of `count` samples, with their chances."""
        if self.spec.sampler in ("fifo", "lifo"):
            return [(0 if self.spec.sampler == "fifo" else len(self) - 1, 1.0)] * count
        if self.spec.sampler == "prioritized":
            weights = np.array(self._weights)
            sums = weights.cumsum()
            if total := sums[-1]:
                chosen = np.searchsorted(sums, self._rng.random(count) * total, side="right")
                return list(zip(chosen.tolist(), (weights[chosen] * len(self) / total).tolist(), strict=True))
        return [(index, 1.0) for index in self._rng.integers(len(self), size=count).tolist()]


class MemoryTables(Tables):
    """Tables that start with the experience in `snapshot`. Their snapshots go to `scratch`."""

    address = "this process"
    is_in_memory = True
    answers = True

    def __init__(
        self, specs: Sequence[TableSpec], scratch: Path, snapshot: RestorePoint | None = None, seed: int = 0
    ) -> None:
        self.changed = threading.Condition()  # It guards everything here, and in the writers.
        self._tables = {spec.name: _Table(spec, seed) for spec in specs}
        self._scratch = scratch
        self._id = secrets.randbits(63)
        self._is_closed = False
        self._keys = itertools.count(time.time_ns())  # A key is also the item's time, which orders a snapshot.
        if snapshot:
            self._restore(snapshot, specs)

    def info(self, timeout: float = 2.0) -> ServerInfo:
        with self.changed:
            return ServerInfo(self._id, {name: self._table(name).info() for name in self._tables})

    def table(self, name: str) -> TableInfo:
        with self.changed:
            return self._table(name).info()

    def writer(self, table: str, other_tables: Sequence[str] = ()) -> "MemoryWriter":
        return MemoryWriter(self, table, other_tables)

    def sample(
        self, table: str, count: int, wait: float | None, timeout: float | None = None
    ) -> Iterator[list[Sample]]:
        while count and (samples := self._take(table, count, wait)):
            count -= len(samples)
            yield [Sample(row.key, decode_bytes(_Request.FromString(row.request)), chance) for row, chance in samples]

    def entries(self, table: str, count: int, timeout: float) -> Iterator[Any]:
        for row, _ in self._take(table, count, wait=0):
            item, chunk = _as_messages(table, row)
            entry = MESSAGES["Entry"](chunks=[chunk])
            entry.info.item.ParseFromString(item.SerializeToString())
            yield entry

    def export(self, table: str, count: int) -> list[bytes]:
        """Returns up to `count` of a table's newest items, for `MemoryWriter.write_encoded`. A queue gives them up."""
        with self.changed:
            found = self._table(table)
            rows = [row for row, _ in found.sample(count)] if found.spec.serves_once else found.rows()[-count:]
        return [row.request for row in rows]

    def update_priorities(self, table: str, priorities: dict[int, float]) -> None:
        with self.changed:
            found = self._table(table)
            for key, priority in priorities.items():
                if (index := found.index_of(key)) is not None:
                    found.set_priority(index, priority)

    def delete(self, table: str, keys: Sequence[int]) -> None:
        with self.changed:
            found = self._table(table)
            for key in keys:
                if (index := found.index_of(key)) is not None:
                    found.remove(index)

    def snapshot(self) -> Path:
        with self.changed:
            rows = {name: table.rows() for name, table in self._tables.items() if table.spec.restored_from}
        folder = self._scratch / "whole"
        shutil.rmtree(folder, ignore_errors=True)
        written: set[int] = set()
        with checkpoint_writer(folder) as (_, write_item, write_chunk):
            for name, of_table in rows.items():
                for row in of_table:
                    item, chunk = _as_messages(name, row)
                    write_item(item)
                    if chunk.key not in written:
                        written.add(chunk.key)
                        write_chunk(chunk)
        return folder

    def reconnect(self) -> None:
        self._is_closed = False

    def close(self) -> None:
        with self.changed:
            self._is_closed = True
            self.changed.notify_all()

    def insert(self, writer: "MemoryWriter", requests: Sequence[bytes], priority: float) -> None:
        """Inserts a writer's items, now or once the limiter lets them in."""
        with self.changed:
            table = self._table(writer.table)
            writer.waiting += len(requests)
            table.waiting.extend((writer, request, priority) for request in requests)
            self._admit(table)

    def _table(self, name: str) -> _Table:
        if self._is_closed:
            raise Unreachable("the tables were closed")
        if name not in self._tables:
            raise NoSuchTable(self.address, name)
        return self._tables[name]

    def _admit(self, table: _Table) -> None:
        """Inserts those of a table's waiting items that its limiter allows."""
        while table.waiting and table.can_insert:
            writer, request, priority = table.waiting.popleft()
            writer.waiting -= 1
            key = next(self._keys)
            for index, name in enumerate((writer.table, *writer.other_tables)):
                self._tables[name].insert(_Row(key_in_table(key, index), priority, request))
        self.changed.notify_all()

    def _take(self, name: str, most: int, wait: float | None) -> list[tuple[_Row, float]]:
        """Returns up to `most` samples, after waiting up to `wait` seconds for the first."""
        with self.changed:
            samples = self.changed.wait_for(lambda: self._table(name).sample(most), wait)
            self._admit(self._table(name))
        return samples

    def _restore(self, snapshot: RestorePoint, specs: Sequence[TableSpec]) -> None:
        """Fills the tables. An item of several chunks is left out, as a learner would skip it."""
        restored = restored_items(snapshot, specs)
        unique = {key_in_table(item.key, 0): item for items in restored.values() for item in items}
        by_chunk = {min(keys): item for item in unique.values() if len(keys := chunk_keys(item)) == 1}
        requests = {
            key_in_table(item.key, 0): _Request(chunks=[chunk], items=[item]).SerializeToString()
            for chunk in read_chunks(snapshot, restored)
            if (item := by_chunk.get(chunk.key))
        }
        new_keys = dict(zip(unique, self._keys, strict=False))
        for name, items in restored.items():
            table = self._tables[name]
            for item in items:
                if request := requests.get(first_key := key_in_table(item.key, 0)):
                    table.insert(_Row(key_in_table(new_keys[first_key], item.key >> KEY_BITS), item.priority, request))
            table.samples = table.spec.limits.samples_of_restored(table.inserts)


def _as_messages(table: str, row: _Row) -> tuple[Any, Any]:
    """Returns a row's `Item` and its `Chunk`, as Reverb's checkpoints hold them."""
    request = _Request.FromString(row.request)
    seconds, nanos = divmod(key_in_table(row.key, 0), 10**9)
    fields = {"key": row.key, "table": table, "priority": row.priority, "trajectory": request.items[0].trajectory}
    return MESSAGES["Item"](**fields, inserted_at={"seconds": seconds, "nanos": nanos}), request.chunks[0]


class MemoryWriter(Writer):
    """Writes to one table of `MemoryTables`. An item that the limiter allows is in the table when `write` returns."""

    streams = 1

    def __init__(self, tables: MemoryTables, table: str, other_tables: Sequence[str]) -> None:
        self.table = table
        self.other_tables = other_tables
        self.waiting = 0
        self._tables = tables
        self._next_chunk = secrets.randbits(KEY_BITS - 1) + 1
        self._missing: NoSuchTable | None = None

    @property
    def pending(self) -> int:
        return self.waiting

    def write(self, columns: Sequence[np.ndarray], priority: float = 1.0) -> None:
        requests = list(map(b"".join, encode_items(self.table, self._next_chunk, columns)))
        self._next_chunk += len(requests)
        self.write_encoded(requests, priority)

    def write_encoded(self, requests: Sequence[bytes], priority: float = 1.0) -> None:
        """Writes items that other tables have exported."""
        try:
            self._tables.insert(self, requests, priority)
        except NoSuchTable as error:  # A server's writer, too, learns of it only by the next flush.
            self._missing = error

    def flush(self, timeout: float, leave: int = 0) -> bool:
        if self._missing:
            raise self._missing
        with self._tables.changed:
            return self._tables.changed.wait_for(lambda: self.waiting <= leave, timeout)

    def close(self) -> None:
        pass
