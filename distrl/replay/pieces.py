"""Writes the items that a large table has taken since it was last saved. Reverb itself can only write all of them."""

import collections
import shutil
import time
from collections.abc import Callable
from pathlib import Path

from distrl.core.files import sync
from distrl.replay import tables
from distrl.replay.client.connection import Connection
from distrl.replay.client.protocol import key_in_table
from distrl.replay.restore import record_writer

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
