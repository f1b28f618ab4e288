"""Fits a Reverb checkpoint to today's tables.

Loaded as it is, a checkpoint would bring back stale weights and messages, and silently override each table's capacity
and rate limiter.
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
from distrl.replay.reverb.client import Connection
from distrl.replay.tables import FRESH, key_in_table
from distrl.system.files import sync


class Start(NamedTuple):
    parts: Sequence[Path]  # Oldest first: a whole checkpoint, pieces that each add some items, or both.
    sizes: Mapping[str, int] = {}  # By table, how many of their items it still had.


def _records(path: Path) -> Iterator[bytes]:
    options = tf.io.TFRecordOptions("ZLIB")
    yield from tf.compat.v1.io.tf_record_iterator(str(path), options)


def fit_checkpoint(source: Start, target: Path, groups: Sequence[Sequence[Any]]) -> int:
    """Writes to `target` a checkpoint of only the given tables, with their settings, and returns how many items it has.

    The tables of a group share their items. Each gets as many of the newest of the group's first table as fit, but
    that of fresh items gets none, since they may have been served already.
    """
    tf.nest  # noqa: B018 - Reverb would import it the slow way.
    from reverb.cc import schema_pb2
    from reverb.cc.checkpointing import checkpoint_pb2

    infos = {t.name(): schema_pb2.TableInfo.FromString(t.info()) for group in groups for t in group}
    by_key: dict[str, dict[int, Any]] = collections.defaultdict(dict)
    for record in (record for part in source.parts for record in _records(part / "items.tfrecord")):
        item = schema_pb2.PrioritizedItem.FromString(record)
        by_key[item.table].setdefault(item.key, item)
    stored = {name: sorted(by_key[name].values(), key=lambda item: item.inserted_at.ToNanoseconds()) for name in infos}

    target.mkdir(parents=True)
    counts: dict[str, int] = {}
    chunks: set[int] = set()
    with record_writer(target / "items.tfrecord") as write:
        for group in groups:
            for index, table in enumerate(group):
                priorities = {key_in_table(item.key, 0): item.priority for item in stored[table.name()]}
                room = min(infos[table.name()].max_size, source.sizes.get(group[0].name()) or math.inf)
                kept = [] if table.name().endswith(FRESH) else stored[group[0].name()][-int(room) :]
                counts[table.name()] = len(kept)
                for item in kept:
                    key, priority = key_in_table(item.key, index), priorities.get(item.key, item.priority)
                    copy = schema_pb2.PrioritizedItem(key=key, table=table.name(), priority=priority)
                    copy.flat_trajectory.CopyFrom(item.flat_trajectory)
                    copy.inserted_at.CopyFrom(item.inserted_at)
                    write(copy.SerializeToString())
                    chunks.update(
                        part.chunk_key for column in item.flat_trajectory.columns for part in column.chunk_slices
                    )
    with record_writer(target / "tables.tfrecord") as write:
        for name, info in infos.items():
            limiter, count = info.rate_limiter_info, counts[name]
            settings = ("samples_per_insert", "min_diff", "max_diff", "min_size_to_sample")
            # As if the learner were exactly up to date: restored items neither earn samples nor owe any.
            samples = max(0, math.floor(count * limiter.samples_per_insert - max(0, limiter.min_diff)))
            table = checkpoint_pb2.PriorityTableCheckpoint(
                table_name=name,
                max_size=info.max_size,
                max_times_sampled=info.max_times_sampled,
                sampler=info.sampler_options,
                remover=info.remover_options,
                signature=info.signature,
                rate_limiter={key: getattr(limiter, key) for key in settings}
                | {"insert_count": count, "sample_count": samples},
            )
            write(table.SerializeToString())
    _gather_chunks(source.parts, chunks, target / "chunks.tfrecord")
    (target / "DONE").touch()
    return sum(counts[group[0].name()] for group in groups)


@contextlib.contextmanager
def record_writer(path: Path) -> Iterator[Callable[[bytes], object]]:
    """Reverb reads only ZLIB files. Chunks are compressed already, and a second time runs at 27 MB/s on noise."""
    stream = zlib.compressobj(level=0)
    with path.open("wb") as file:
        yield lambda record: file.write(stream.compress(as_record(record)))
        file.write(stream.flush())


def _gather_chunks(parts: Sequence[Path], wanted: set[int], target: Path) -> None:
    from reverb.cc import schema_pb2

    if len(parts) == 1:
        target.symlink_to((parts[0] / target.name).resolve())
        return
    with record_writer(target) as write:
        for record in (record for part in parts for record in _records(part / target.name)):
            key = schema_pb2.ChunkData.FromString(record).chunk_key
            if key in wanted:
                wanted.remove(key)
                write(record)


_TURN_BYTES = 64 << 20
_TURN_SECONDS = 60.0
_SPARE_BYTES, _ITEM_BYTES = 1 << 20, 512  # For the manifest, and for what describes an item.


def write_piece(
    connection: Connection, item_bytes: dict[str, int], folder: Path, deadline: Callable[[], float]
) -> dict[str, int]:
    """Newest first, until the `unsaved` tables are empty or time or room is up. Returns the count by episode table."""
    counts: dict[str, int] = collections.Counter()
    folder.mkdir(parents=True)
    paths = [folder / f"{name}.tfrecord" for name in ("tables", "items", "chunks")]
    with record_writer(paths[0]), record_writer(paths[1]) as write_item, record_writer(paths[2]) as write_chunk:
        has_more = True
        while has_more and time.monotonic() < deadline():
            info, has_more = connection.info(_TURN_SECONDS).tables, False
            for policy, size in item_bytes.items():
                waiting = info[tables.unsaved(policy)].size
                # Reading takes an item out of that table, so one that the disk refused would be in no snapshot.
                room = max(0, shutil.disk_usage(folder).free - _SPARE_BYTES) // (2 * size + _ITEM_BYTES)
                count = min(waiting, _TURN_BYTES // size + 1, room)
                has_more |= 0 < count < waiting
                for entry in connection.entries(tables.unsaved(policy), count, _TURN_SECONDS):
                    item = entry.info.item
                    item.key, item.table = key_in_table(item.key, 0), tables.episodes(policy)
                    write_item(item.SerializeToString())
                    write_chunk(entry.chunks[0].SerializeToString())
                    counts[item.table] += 1
            sync(paths[2])  # As it goes, or a slow disk would take its time after the deadline.
    return dict(counts)
