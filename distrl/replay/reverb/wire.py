"""Encodes and decodes the messages of Reverb's gRPC service, reduced to the fields that distrl uses.

Reverb's generated classes import TensorFlow and leave out the service's own messages. The field numbers are those of
`reverb/cc/schema.proto` and `reverb/cc/reverb_service.proto` in Reverb 0.14.
"""

import functools
import math
import re
from collections.abc import Sequence
from typing import Any

import cramjam
import numpy as np

from distrl.core.protos import DTYPES, build_messages
from distrl.replay.tables import key_in_table

SERVICE = "/deepmind.reverb.ReverbService/"

_MESSAGES = {
    "Empty": [],
    "Dim": ["int64 size 1"],
    "Shape": ["Dim[] dims 2"],
    "Tensor": ["int32 dtype 1", "Shape shape 2", "bytes content 4"],
    "Tensors": ["Tensor[] tensors 1"],
    "Range": ["uint64 episode 1"],
    "Chunk": ["uint64 key 1", "Range range 2", "Tensors data 5", "int32 num_tensors 6"],
    "Slice": ["uint64 chunk 1", "int32 length 3", "int32 index 4"],
    "Column": ["Slice[] slices 1", "bool squeeze 2"],
    "Columns": ["Column[] columns 1"],
    "Time": ["int64 seconds 1", "int32 nanos 2"],
    "Item": ["uint64 key 1", "string table 2", "double priority 5", "Time inserted_at 7", "Columns trajectory 8"],
    "InsertRequest": ["Chunk[] chunks 1", "Item[] items 2"],
    "InsertResponse": ["uint64[] keys 1"],
    "Timeout": ["int64 milliseconds 1"],
    "SampleRequest": ["string table 1", "int64 count 2", "Timeout timeout 3"],
    "SampledItem": ["uint64 key 1", "string table 2"],
    "SampleInfo": ["SampledItem item 1", "double probability 2", "int64 table_size 3"],
    "Entry": ["SampleInfo info 1", "Chunk[] chunks 2", "bool last 3"],
    "SampleResponse": ["Entry[] entries 1"],
    "Priority": ["uint64 key 1", "double priority 2"],
    "PriorityRequest": ["string table 1", "Priority[] updates 2", "uint64[] deletes 3"],
    "Calls": ["int64 completed 2"],
    "Limiter": ["double samples_per_insert 1", "int64 min_size 4", "Calls inserts 5", "Calls samples 6"],
    "TableInfo": ["int64 max_size 3", "Limiter limiter 5", "bytes signature 6", "int64 size 7", "string name 8"],
    "ServerId": ["uint64 low 2"],
    "ServerInfo": ["ServerId id 1", "TableInfo[] tables 2"],
    "CheckpointResponse": ["string path 1"],
}

MESSAGES = build_messages(_MESSAGES)

Parts = tuple[Any, ...]  # Buffers that, joined, are one serialised `InsertRequest`. Joined requests merge.

_PROBED_EVERY = 16  # One item in so many is compressed first, to see whether that pays.
_LEAST_SAVING = 1 / 8  # Floats save less, and pass 1.25 times as fast uncompressed.
_LITERAL_TAG = b"\xfc"  # In Snappy: bytes follow as they are, after their count less one, in 4 bytes.
_LITERAL_START = re.compile(rb"[\x80-\xff]*[\x00-\x7f]\xfc....", re.DOTALL)  # A varint, that tag and the count.
_CHUNKS, _DATA, _TENSORS, _CONTENT = 1, 5, 1, 4  # The fields that lead from a request to a column's bytes.


def encode_items(
    table: str, first_key: int, columns: Sequence[np.ndarray], priority: float = 1.0, other_tables: Sequence[str] = ()
) -> list[Parts]:
    """Turns `columns`, each `[items, ...]`, into one request per item, with consecutive keys.

    An item is one step of one chunk, which is the cheapest layout for the server, and Reverb's own clients read it as
    they read any other. `other_tables` share the chunk. The result may share memory with `columns`.
    """
    request = MESSAGES["InsertRequest"]()
    item = request.items.add(table=table, priority=priority)
    slices = [item.trajectory.columns.add(squeeze=True).slices.add(length=1, index=i) for i in range(len(columns))]
    chunk = MESSAGES["Chunk"](num_tensors=len(columns))
    contents = zip(*map(_encode_column, columns), strict=True)
    encoded = []
    for key, tensors in enumerate(contents, first_key):
        item.key = chunk.key = chunk.range.episode = key
        for chunk_slice in slices:
            chunk_slice.chunk = key
        del request.items[1:]
        for index, other in enumerate(other_tables, 1):
            request.items.add(key=key_in_table(key, index), table=other, priority=priority, trajectory=item.trajectory)
        data = sum(tensors, ())
        size = sum(map(len, data))
        head = chunk.SerializeToString() + _field_start(_DATA, size)
        encoded.append((request.SerializeToString(), _field_start(_CHUNKS, len(head) + size), head, *data))
    return encoded


def _encode_column(column: np.ndarray) -> list[Parts]:
    """Returns each item's entry in a chunk's `tensors`. Protobuf's own encoder would copy the content three times."""
    if column.dtype.name not in DTYPES:
        raise TypeError(f"Replay holds numbers and booleans, but a field has dtype {column.dtype}.")
    shape = {"dims": [{"size": size} for size in (1, *column.shape[1:])]}
    description = MESSAGES["Tensor"](dtype=DTYPES[column.dtype.name], shape=shape).SerializeToString()
    row_bytes = math.prod(column.shape[1:]) * column.itemsize
    rows = np.ascontiguousarray(column).reshape(-1).view(np.uint8).reshape(len(column), row_bytes)

    def head(content_bytes: int) -> bytes:
        start = description + _field_start(_CONTENT, content_bytes)
        return _field_start(_TENSORS, len(start) + content_bytes) + start

    probes = {index: _compress(rows[index]) for index in range(0, len(rows), _PROBED_EVERY)}
    if row_bytes and sum(map(len, probes.values())) > (1 - _LEAST_SAVING) * len(probes) * row_bytes:
        literal = _literal_start(row_bytes)
        start = head(len(literal) + row_bytes) + literal
        return [(start, row) for row in rows]
    contents = (probes.get(index) or _compress(row) for index, row in enumerate(rows))
    return [(head(len(content)), content) for content in contents]


def _compress(row: np.ndarray) -> bytes:
    return bytes(cramjam.snappy.compress_raw(row))


@functools.lru_cache(64)
def _literal_start(size: int) -> bytes:
    """Returns what makes valid Snappy of `size` bytes that follow it. Reverb's clients decompress every column."""
    return _varint(size) + _LITERAL_TAG + (size - 1).to_bytes(4, "little")


@functools.lru_cache(1024)
def _field_start(number: int, size: int) -> bytes:
    """Returns what comes before the `size` bytes of a message's field."""
    return _varint(number << 3 | 2) + _varint(size)


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)


def decode_bytes(entry: Any) -> Any:
    """Returns the columns of an `Entry` or an `InsertRequest` as one buffer, which is empty unless it is one chunk."""
    try:
        (chunk,) = entry.chunks
        columns = [_decompress(tensor.content) for tensor in chunk.data.tensors]
    except (ValueError, cramjam.DecompressionError):
        return b""
    return columns[0] if len(columns) == 1 else b"".join(map(bytes, columns))


def _decompress(content: bytes) -> Any:
    """Returns the bytes in a Snappy block, without a copy if they were not compressed."""
    if match := _LITERAL_START.match(content):
        rest = memoryview(content)[match.end() :]
        if rest and match[0] == _literal_start(len(rest)):
            return rest
    return cramjam.snappy.decompress_raw(content)
