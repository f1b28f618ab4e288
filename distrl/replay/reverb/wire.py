"""Encodes and decodes the messages of Reverb's gRPC service, reduced to the fields that distrl uses.

Reverb's generated classes import TensorFlow and leave out the service's own messages. The field numbers are those of
`reverb/cc/schema.proto` and `reverb/cc/reverb_service.proto` in Reverb 0.14.
"""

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


def encode_items(
    table: str, first_key: int, columns: Sequence[np.ndarray], priority: float = 1.0, other_tables: Sequence[str] = ()
) -> list[bytes]:
    """Turns `columns`, each `[items, ...]`, into one serialised `InsertRequest` per item, with consecutive keys.

    Serialised requests merge when they are joined. An item is one step of one chunk, which is the cheapest layout for
    the server, and Reverb's own clients read it as they read any other. `other_tables` share the chunk.
    """
    request = MESSAGES["InsertRequest"]()
    chunk = request.chunks.add(num_tensors=len(columns))
    item = request.items.add(table=table, priority=priority)
    tensors = []
    slices = []
    for index, column in enumerate(columns):
        if column.dtype.name not in DTYPES:
            raise TypeError(f"Replay holds numbers and booleans, but a field has dtype {column.dtype}.")
        shape = {"dims": [{"size": size} for size in (1, *column.shape[1:])]}
        tensors.append(chunk.data.tensors.add(dtype=DTYPES[column.dtype.name], shape=shape))
        slices.append(item.trajectory.columns.add(squeeze=True).slices.add(length=1, index=index))

    encoded = []
    for row in range(len(columns[0])):
        item.key = chunk.key = chunk.range.episode = key = first_key + row
        for column, tensor, chunk_slice in zip(columns, tensors, slices, strict=True):
            tensor.content = bytes(cramjam.snappy.compress_raw(column[row].tobytes()))
            chunk_slice.chunk = key
        del request.items[1:]
        for index, other in enumerate(other_tables, 1):
            request.items.add(key=key_in_table(key, index), table=other, priority=priority, trajectory=item.trajectory)
        encoded.append(request.SerializeToString())
    return encoded


def decode_bytes(entry: Any) -> Any:
    """Returns the columns of an `Entry` or an `InsertRequest` as one buffer, which is empty unless it is one chunk."""
    try:
        (chunk,) = entry.chunks
        columns = [cramjam.snappy.decompress_raw(tensor.content) for tensor in chunk.data.tensors]
    except (ValueError, cramjam.DecompressionError):
        return b""
    return columns[0] if len(columns) == 1 else b"".join(map(bytes, columns))
