"""Fits a Reverb checkpoint to today's tables.

Loaded as it is, a checkpoint would bring back stale weights and messages, and silently override each table's capacity
and rate limiter.
"""

import collections
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from distrl.core.lazy import tf
from distrl.replay.client.protocol import key_in_table


def _records(path: Path) -> Iterator[bytes]:
    options = tf.io.TFRecordOptions("ZLIB")
    yield from tf.compat.v1.io.tf_record_iterator(str(path), options)


def fit_checkpoint(source: Path, target: Path, groups: Sequence[Sequence[Any]]) -> int:
    """Writes to `target` a checkpoint of only the given tables, with their settings, and returns how many items it has.

    The tables of a group share their items. Each gets as many of the newest of the group's first table as fit.
    """
    from reverb.cc import schema_pb2
    from reverb.cc.checkpointing import checkpoint_pb2

    infos = {t.name: schema_pb2.TableInfo.FromString(t.internal_table.info()) for group in groups for t in group}
    stored = collections.defaultdict(list)
    for record in _records(source / "items.tfrecord"):  # Oldest first.
        item = schema_pb2.PrioritizedItem.FromString(record)
        stored[item.table].append(item)

    target.mkdir(parents=True)
    counts = {}
    with tf.io.TFRecordWriter(str(target / "items.tfrecord"), "ZLIB") as writer:
        for group in groups:
            for index, table in enumerate(group):
                priorities = {key_in_table(item.key, 0): item.priority for item in stored[table.name]}
                kept = stored[group[0].name][-infos[table.name].max_size :]
                counts[table.name] = len(kept)
                for item in kept:
                    key, priority = key_in_table(item.key, index), priorities.get(item.key, item.priority)
                    copy = schema_pb2.PrioritizedItem(key=key, table=table.name, priority=priority)
                    copy.flat_trajectory.CopyFrom(item.flat_trajectory)
                    copy.inserted_at.CopyFrom(item.inserted_at)
                    writer.write(copy.SerializeToString())
    with tf.io.TFRecordWriter(str(target / "tables.tfrecord"), "ZLIB") as writer:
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
            writer.write(table.SerializeToString())
    (target / "chunks.tfrecord").symlink_to((source / "chunks.tfrecord").resolve())
    (target / "DONE").touch()
    return sum(counts[group[0].name] for group in groups)
