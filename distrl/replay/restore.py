"""Fits a Reverb checkpoint to today's tables.

Loaded as it is, a checkpoint would bring back stale weights and messages, and silently override each table's capacity
and rate limiter.
"""

import collections
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from distrl.core.lazy import tf


def _records(path: Path) -> Iterator[bytes]:
    options = tf.io.TFRecordOptions("ZLIB")
    yield from tf.compat.v1.io.tf_record_iterator(str(path), options)


def fit_checkpoint(source: Path, target: Path, tables: Mapping[str, Any]) -> dict[str, int]:
    """Writes to `target` a checkpoint of only `tables`, with their settings and as many of the newest items as fit.

    Returns the number of items of each.
    """
    from reverb.cc import schema_pb2
    from reverb.cc.checkpointing import checkpoint_pb2

    infos = {name: schema_pb2.TableInfo.FromString(table.internal_table.info()) for name, table in tables.items()}
    kept: dict[str, collections.deque[bytes]] = {n: collections.deque(maxlen=i.max_size) for n, i in infos.items()}
    for record in _records(source / "items.tfrecord"):  # Oldest first.
        if (name := schema_pb2.PrioritizedItem.FromString(record).table) in kept:
            kept[name].append(record)

    target.mkdir(parents=True)
    with tf.io.TFRecordWriter(str(target / "items.tfrecord"), "ZLIB") as writer:
        for records in kept.values():
            for record in records:
                writer.write(record)
    with tf.io.TFRecordWriter(str(target / "tables.tfrecord"), "ZLIB") as writer:
        for name, info in infos.items():
            limiter, count = info.rate_limiter_info, len(kept[name])
            settings = ("samples_per_insert", "min_diff", "max_diff", "min_size_to_sample")
            # As if the learner were exactly up to date: restored items neither earn samples nor owe any.
            samples = max(0, math.floor(count * limiter.samples_per_insert - limiter.min_diff))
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
            writer.write(table.SerializeToString())
    (target / "chunks.tfrecord").symlink_to((source / "chunks.tfrecord").resolve())
    (target / "DONE").touch()
    return {name: len(records) for name, records in kept.items()}
