"""Reads and writes the files of Reverb's checkpoints, to do what Reverb cannot.

`fit_checkpoint` restores items into tables with other settings, and `write_piece` saves only the items that are new.
"""

import collections
import contextlib
import math
import shutil
import time
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from distrl.core.lazy import tf
from distrl.core.protos import as_record
from distrl.replay import tables
from distrl.replay.registration import RateLimits
from distrl.replay.reverb.client import Connection
from distrl.replay.tables import FRESH, key_in_table
from distrl.system.files import sync

PARTS = ("tables.tfrecord", "items.tfrecord", "chunks.tfrecord")  # The files of a checkpoint.
_TABLES, _ITEMS, _CHUNKS = PARTS
_TURN_BYTES = 64 << 20  # That a piece takes from one table, before it looks at its deadline again.
_TURN_SECONDS = 60.0
_MANIFEST_BYTES = 1 << 20
_ITEM_RECORD_BYTES = 512


class RestorePoint(NamedTuple):
    """The saved experience that a server starts with."""

    parts: Sequence[Path]  # Oldest first: a whole checkpoint, pieces that each add some items, or both.
    sizes: Mapping[str, int] = {}  # By table, how many of their items it still had.


def fit_checkpoint(source: RestorePoint, target: Path, groups: Sequence[Sequence[Any]]) -> int:
    """Writes to `target` a checkpoint of only the given tables, with their settings. Returns how many items it has.

    Loaded as it is, a checkpoint would bring back stale weights and messages, and silently override each table's
    capacity and rate limiter.

    The tables of a group share their items. Each gets as many of the newest of the group's first table as fit, but
    that of fresh items gets none, since they may have been served already.
    """
    tf.nest  # noqa: B018 - Reverb would import it the slow way.
    from reverb.cc import schema_pb2

    stored = _items_by_table(source.parts)
    counts: dict[str, int] = {}
    chunk_keys: set[int] = set()
    target.mkdir(parents=True)
    with _record_writer(target / _ITEMS) as write_item, _record_writer(target / _TABLES) as write_table:
        for group in groups:
            first = group[0].name()
            items = sorted(stored[first].values(), key=lambda item: item.inserted_at.ToNanoseconds())
            for index, table in enumerate(group):
                name = table.name()
                info = schema_pb2.TableInfo.FromString(table.info())
                room = min(info.max_size, source.sizes.get(first) or info.max_size)
                kept = [] if name.endswith(FRESH) else items[-room:]
                priorities = {key_in_table(key, 0): item.priority for key, item in stored[name].items()}
                for item in kept:
                    priority = priorities.get(item.key, item.priority)
                    copy = schema_pb2.PrioritizedItem(key=key_in_table(item.key, index), table=name, priority=priority)
                    copy.flat_trajectory.CopyFrom(item.flat_trajectory)
                    copy.inserted_at.CopyFrom(item.inserted_at)
                    write_item(copy.SerializeToString())
                    for column in item.flat_trajectory.columns:
                        chunk_keys.update(part.chunk_key for part in column.chunk_slices)
                write_table(_table_record(name, info, len(kept)))
                counts[name] = len(kept)
    _gather_chunks(source.parts, chunk_keys, target / _CHUNKS)
    (target / "DONE").touch()
    return sum(counts[group[0].name()] for group in groups)


def _items_by_table(parts: Sequence[Path]) -> dict[str, dict[int, Any]]:
    """Returns the items in the checkpoints, by table and key."""
    from reverb.cc import schema_pb2

    stored: dict[str, dict[int, Any]] = collections.defaultdict(dict)
    for record in _records(parts, _ITEMS):
        item = schema_pb2.PrioritizedItem.FromString(record)
        stored[item.table].setdefault(item.key, item)
    return stored


def _table_record(name: str, info: Any, count: int) -> bytes:
    """Returns the record of a table whose `count` restored items neither earn samples nor owe any."""
    from reverb.cc.checkpointing import checkpoint_pb2

    limiter = info.rate_limiter_info
    limits = {field: getattr(limiter, field) for field in RateLimits._fields}
    samples = max(0, math.floor(count * limiter.samples_per_insert - max(0, limiter.min_diff)))
    table = checkpoint_pb2.PriorityTableCheckpoint(
        table_name=name,
        max_size=info.max_size,
        max_times_sampled=info.max_times_sampled,
        sampler=info.sampler_options,
        remover=info.remover_options,
        signature=info.signature,
        rate_limiter=limits | {"insert_count": count, "sample_count": samples},
    )
    return bytes(table.SerializeToString())


def _gather_chunks(parts: Sequence[Path], wanted: set[int], target: Path) -> None:
    """Makes `target` a file that has the chunks with the `wanted` keys."""
    from reverb.cc import schema_pb2

    if len(parts) == 1:
        target.symlink_to((parts[0] / _CHUNKS).resolve())
        return
    with _record_writer(target) as write:
        for record in _records(parts, _CHUNKS):
            key = schema_pb2.ChunkData.FromString(record).chunk_key
            if key in wanted:
                wanted.remove(key)
                write(record)


def write_piece(
    connection: Connection, item_bytes: dict[str, int], folder: Path, deadline: Callable[[], float]
) -> dict[str, int]:
    """Moves the items of each policy's `unsaved` table into a checkpoint in `folder`. Returns the count by table.

    It takes the newest first, until the tables are empty, the deadline has passed, or the disk has no room.
    """
    counts: dict[str, int] = collections.Counter()
    folder.mkdir(parents=True)
    with (
        _record_writer(folder / _TABLES),
        _record_writer(folder / _ITEMS) as write_item,
        _record_writer(folder / _CHUNKS) as write_chunk,
    ):
        has_more = True
        while has_more and time.monotonic() < deadline():
            has_more = False
            info = connection.info(_TURN_SECONDS).tables
            for policy, size in item_bytes.items():
                waiting = info[tables.unsaved(policy)].size
                # Reading takes an item out of that table, so one that the disk refused would be in no snapshot.
                room = max(0, shutil.disk_usage(folder).free - _MANIFEST_BYTES) // (2 * size + _ITEM_RECORD_BYTES)
                count = min(waiting, _TURN_BYTES // size + 1, room)
                has_more |= 0 < count < waiting
                for entry in connection.entries(tables.unsaved(policy), count, _TURN_SECONDS):
                    item = entry.info.item
                    item.key = key_in_table(item.key, 0)
                    item.table = tables.episodes(policy)
                    write_item(item.SerializeToString())
                    write_chunk(entry.chunks[0].SerializeToString())
                    counts[item.table] += 1
            sync(folder / _CHUNKS)  # As it goes, or a slow disk would take its time after the deadline.
    return dict(counts)


def _records(parts: Sequence[Path], name: str) -> Iterator[bytes]:
    """Yields the records of the file `name` in each checkpoint."""
    for part in parts:
        yield from tf.compat.v1.io.tf_record_iterator(str(part / name), tf.io.TFRecordOptions("ZLIB"))


@contextlib.contextmanager
def _record_writer(path: Path) -> Iterator[Callable[[bytes], object]]:
    """Yields a function that appends a record to a new ZLIB file, which is the only kind that Reverb reads.

    It compresses nothing: chunks are compressed already, and a second pass runs at 27 MB/s on noise.
    """
    stream = zlib.compressobj(level=0)
    with path.open("wb") as file:
        yield lambda record: file.write(stream.compress(as_record(record)))
        file.write(stream.flush())
