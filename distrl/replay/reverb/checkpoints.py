"""Reads and writes the files of Reverb's checkpoints, to do what Reverb cannot.

`fit_checkpoint` restores items into tables with other settings, and `write_piece` saves only the items that are new.
Tables in memory use the same files, so that either kind restores what the other has saved.
"""

import collections
import contextlib
import io
import logging
import shutil
import time
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

from distrl.core.lazy import tf
from distrl.core.protos import as_record, read_record
from distrl.replay import tables
from distrl.replay.registration import TableSpec
from distrl.replay.reverb.wire import MESSAGES
from distrl.replay.tables import FRESH, Tables, key_in_table
from distrl.system.files import sync

PARTS = ("tables.tfrecord", "items.tfrecord", "chunks.tfrecord")  # The files of a checkpoint.
_TABLES, _ITEMS, _CHUNKS = PARTS
_TURN_BYTES = 64 << 20  # That a piece takes from one table, before it looks at its deadline again.
_TURN_SECONDS = 60.0
_MANIFEST_BYTES = 1 << 20
_ITEM_RECORD_BYTES = 512
_READ_BYTES = 1 << 20

log = logging.getLogger(__name__)


class RestorePoint(NamedTuple):
    """The saved experience that a server starts with."""

    parts: Sequence[Path]  # Oldest first: a whole checkpoint, pieces that each add some items, or both.
    sizes: Mapping[str, int] = {}  # By table, how many of their items it still had.


def restored_items(source: RestorePoint, specs: Sequence[TableSpec]) -> dict[str, list[Any]]:
    """Returns the `Item` messages that each table starts with, oldest first.

    A table gets as many of the newest items of its `restored_from` as fit, with the priorities that it gave them
    itself. That of fresh items gets none, since they may have been served already.
    """
    stored: dict[str, dict[int, Any]] = collections.defaultdict(dict)  # By table, and by the key in the first table.
    for record in _records(source.parts, _ITEMS):
        item = MESSAGES["Item"].FromString(record)
        stored[item.table].setdefault(key_in_table(item.key, 0), item)
    restored: dict[str, list[Any]] = {}
    sharing: collections.Counter[str] = collections.Counter()  # How many tables have had each one's items so far.
    for spec in specs:
        if not (first := spec.restored_from):
            continue
        items = sorted(stored[first].values(), key=lambda item: (item.inserted_at.seconds, item.inserted_at.nanos))
        room = min(spec.capacity, source.sizes.get(first) or spec.capacity)
        restored[spec.name] = [
            MESSAGES["Item"](
                key=key_in_table(item.key, sharing[first]),
                table=spec.name,
                priority=stored[spec.name].get(item.key, item).priority,
                inserted_at=item.inserted_at,
                trajectory=item.trajectory,
            )
            for item in ([] if spec.name.endswith(FRESH) else items[-room:])
        ]
        sharing[first] += 1
    log.info(f"restoring {sum(len(restored.get(first, ())) for first in sharing):,} items from {source.parts[-1]}.")
    return restored


def chunk_keys(item: Any) -> set[int]:
    """Returns the keys of the chunks that hold an item's data."""
    return {part.chunk for column in item.trajectory.columns for part in column.slices}


def read_chunks(source: RestorePoint, items: Mapping[str, Collection[Any]]) -> Iterator[Any]:
    """Yields each `Chunk` message that the `restored_items` need, once."""
    wanted = {key for of_table in items.values() for item in of_table for key in chunk_keys(item)}
    for record in _records(source.parts, _CHUNKS):
        chunk = MESSAGES["Chunk"].FromString(record)
        if chunk.key in wanted:
            wanted.remove(chunk.key)
            yield chunk


def fit_checkpoint(source: RestorePoint, target: Path, specs: Sequence[TableSpec], made: Sequence[Any]) -> None:
    """Writes to `target` a checkpoint of only the `restored_items`, with the settings of Reverb's tables in `made`.

    Loaded as it is, a checkpoint would bring back stale weights and messages, and silently override each table's
    capacity and rate limiter.
    """
    items = restored_items(source, specs)
    with checkpoint_writer(target) as (write_table, write_item, write_chunk):
        for spec, table in zip(specs, made, strict=True):
            if spec.name in items:
                write_table(_table_record(spec, table, len(items[spec.name])))
                for item in items[spec.name]:
                    write_item(item)
        for chunk in read_chunks(source, items) if len(source.parts) > 1 else ():
            write_chunk(chunk)
    if len(source.parts) == 1:
        (target / _CHUNKS).unlink()
        (target / _CHUNKS).symlink_to((source.parts[0] / _CHUNKS).resolve())
    (target / "DONE").touch()


def _table_record(spec: TableSpec, table: Any, count: int) -> Any:
    """Returns the record of one of Reverb's tables, with `count` restored items."""
    tf.nest  # noqa: B018 - Reverb would import it the slow way.
    from reverb.cc import schema_pb2
    from reverb.cc.checkpointing import checkpoint_pb2

    info = schema_pb2.TableInfo.FromString(table.info())
    counts = {"insert_count": count, "sample_count": spec.limits.samples_of_restored(count)}
    return checkpoint_pb2.PriorityTableCheckpoint(
        table_name=spec.name,
        max_size=info.max_size,
        max_times_sampled=info.max_times_sampled,
        sampler=info.sampler_options,
        remover=info.remover_options,
        signature=info.signature,
        rate_limiter=spec.limits._asdict() | counts,
    )


def write_piece(
    connection: Tables, item_bytes: dict[str, int], folder: Path, deadline: Callable[[], float]
) -> dict[str, int]:
    """Moves the items of each policy's `unsaved` table into a checkpoint in `folder`. Returns the count by table.

    It takes the newest first, until the tables are empty, the deadline has passed, or the disk has no room.
    """
    counts: dict[str, int] = collections.Counter()
    with checkpoint_writer(folder) as (_, write_item, write_chunk):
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
                    write_item(item)
                    write_chunk(entry.chunks[0])
                    counts[item.table] += 1
            sync(folder / _CHUNKS)  # As it goes, or a slow disk would take its time after the deadline.
    return dict(counts)


@contextlib.contextmanager
def checkpoint_writer(folder: Path) -> Iterator[list[Callable[[Any], object]]]:
    """Makes a checkpoint's folder, and yields a function for each of its `PARTS` that appends a message to that."""
    folder.mkdir(parents=True)
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(_record_writer(folder / part)) for part in PARTS]


@contextlib.contextmanager
def _record_writer(path: Path) -> Iterator[Callable[[Any], object]]:
    """Yields a function that appends a message to a new ZLIB file, which is the only kind that Reverb reads.

    It compresses nothing: chunks are compressed already, and a second pass runs at 27 MB/s on noise.
    """
    stream = zlib.compressobj(level=0)
    with path.open("wb") as file:
        yield lambda message: file.write(stream.compress(as_record(message.SerializeToString())))
        file.write(stream.flush())


def _records(parts: Sequence[Path], name: str) -> Iterator[bytes]:
    """Yields the records of the file `name` in each checkpoint."""
    for part in parts:
        with (part / name).open("rb") as file:
            plain = io.BufferedReader(_Decompressed(file))
            while plain.peek(1):
                yield read_record(plain)


class _Decompressed(io.RawIOBase):
    """Reads a ZLIB file piece by piece, since it may be as large as the memory."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._stream = zlib.decompressobj()
        self._ready = io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not (count := self._ready.readinto(buffer)) and (compressed := self._file.read(_READ_BYTES)):
            self._ready = io.BytesIO(self._stream.decompress(compressed))
        return count
