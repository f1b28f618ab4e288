"""Protobuf formats without TensorFlow: a short way to declare messages, and TFRecord files, events, examples and specs.

The field numbers are those of `event.proto`, `summary.proto`, `example.proto` and `struct.proto` in TensorFlow 2.15.
"""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import google_crc32c
import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from distrl.core import nests
from distrl.core.nests import Nest

_Field = descriptor_pb2.FieldDescriptorProto


def build_messages(messages: Mapping[str, Sequence[str]], keeps_zeros: bool = False) -> dict[str, Any]:
    """Returns the messages' classes by name. Each field is "type name number"; a type that ends in [] is repeated.

    A field that is one of several choices needs `keeps_zeros`, or its zero would read as no choice at all.
    """
    file = descriptor_pb2.FileDescriptorProto(name="ours.proto", syntax="proto2" if keeps_zeros else "proto3")
    for name, fields in messages.items():
        message = file.message_type.add(name=name)
        for kind, field_name, number in map(str.split, fields):
            is_repeated = kind.endswith("[]")
            kind = kind.removesuffix("[]")
            label = _Field.LABEL_REPEATED if is_repeated else _Field.LABEL_OPTIONAL
            field = message.field.add(name=field_name, number=int(number), label=label)
            if kind in messages:
                field.type = _Field.TYPE_MESSAGE
                field.type_name = f".{kind}"
            else:
                field.type = getattr(_Field, f"TYPE_{kind.upper()}")
                field.options.packed = is_repeated and kind not in ("bytes", "string")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return {name: message_factory.GetMessageClass(pool.FindMessageTypeByName(name)) for name in messages}


# TensorFlow's DataType numbers.
DTYPES = {
    "float32": 1, "float64": 2, "int32": 3, "uint8": 4, "int16": 5, "int8": 6,
    "int64": 9, "bool": 10, "uint16": 17, "float16": 19, "uint32": 22, "uint64": 23,
}  # fmt: skip
STRING_DTYPE = 7
SESSION_START = 1
_HEADER_BYTES = 12  # Of an entry of a TFRecord file: its length, and the checksum of that.
_BLOCK_BYTES = 1024  # So many zeros are passed over at once.

_MESSAGES = build_messages(
    {
        "Dim": ["int64 size 1"],
        "Shape": ["Dim[] dim 2", "bool unknown_rank 3"],
        "Tensor": ["int32 dtype 1", "Shape tensor_shape 2", "double[] double_val 6", "bytes[] string_val 8"],
        "Plugin": ["string plugin_name 1"],
        "Metadata": ["Plugin plugin_data 1"],
        "Image": ["int32 height 1", "int32 width 2", "int32 colorspace 3", "bytes encoded_image_string 4"],
        "Value": ["string tag 1", "float simple_value 2", "Image image 4", "Tensor tensor 8", "Metadata metadata 9"],
        "Summary": ["Value[] value 1"],
        "Session": ["int32 status 1"],
        "Event": [
            "double wall_time 1", "int64 step 2", "string file_version 3", "Summary summary 5", "Session session_log 7",
        ],
        "Bytes": ["bytes[] value 1"],
        "Floats": ["float[] value 1"],
        "Ints": ["int64[] value 1"],
        "Feature": ["Bytes bytes_list 1", "Floats float_list 2", "Ints int64_list 3"],
        "NamedFeature": ["string key 1", "Feature value 2"],
        "Features": ["NamedFeature[] feature 1"],
        "Example": ["Features features 1"],
        "Spec": ["string name 1", "Shape shape 2", "int32 dtype 3"],
        "Sequence": ["Structure[] values 1"],
        "Pair": ["string key 1", "Structure value 2"],
        "Dict": ["Pair[] fields 1"],
        "NamedTuple": ["string name 1", "Pair[] values 2"],
        "Structure": [
            "Spec tensor_spec_value 33",
            "Spec bounded_tensor_spec_value 35",
            "Sequence list_value 51",
            "Sequence tuple_value 52",
            "Dict dict_value 53",
            "NamedTuple named_tuple_value 54",
        ],
    },
    keeps_zeros=True,
)  # fmt: skip
Event = _MESSAGES["Event"]
Structure = _MESSAGES["Structure"]


def as_record(data: bytes) -> bytes:
    """Returns `data` as one entry of a TFRecord file."""
    length = len(data).to_bytes(8, "little")
    return b"".join([length, _checksum(length), data, _checksum(data)])


def read_record(file: BinaryIO) -> bytes:
    """Reads the entry at the file's position. Raises `ValueError` if it is damaged."""
    length = file.read(8)
    data = file.read(int.from_bytes(length, "little")) if file.read(4) == _checksum(length) else None
    if data is None or file.read(4) != _checksum(data):
        raise ValueError("wrong checksum")
    return data


def scan_records(path: Path) -> Iterator[int | None]:
    """Yields the offset of each intact entry, and None for each damaged stretch. It passes over an unfinished end."""
    size = path.stat().st_size
    offset = 0
    is_in_damage = False
    with path.open("rb") as file:
        while offset + _HEADER_BYTES <= size:
            file.seek(offset)
            header = file.read(_HEADER_BYTES)
            length = int.from_bytes(header[:8], "little")
            if header[8:] != _checksum(header[:8]):  # Then the next entry may start at any byte.
                if not is_in_damage:
                    yield None
                is_zeros = not any(header) and file.read(_BLOCK_BYTES) == bytes(_BLOCK_BYTES)
                offset += _BLOCK_BYTES if is_zeros else 1
                is_in_damage = True
                continue
            end = offset + _HEADER_BYTES + length + 4
            if end > size:
                return
            is_intact = _checksum(file.read(length)) == file.read(4)
            yield offset if is_intact else None
            # If bytes are missing from a damaged entry, the next one starts before its stated end.
            offset = end if is_intact else offset + 1
            is_in_damage = not is_intact


def _checksum(data: bytes) -> bytes:
    """Returns the masked CRC-32C that TFRecord files use."""
    crc = google_crc32c.value(data)
    return int((((crc >> 15) | (crc << 17)) + 0xA282EAD8) % 2**32).to_bytes(4, "little")


def encode_example(arrays: Nest) -> bytes:
    """Returns a `tf.train.Example` in the form that TF-Agents' example decoder reads."""
    example = _MESSAGES["Example"]()
    for path, array in nests.named_leaves(arrays):
        feature = example.features.feature.add(key=path).value
        if array.dtype == np.float32:
            feature.float_list.value.extend(array.ravel().tolist())
        elif array.dtype == np.int64:
            feature.int64_list.value.extend(array.ravel().tolist())
        else:
            feature.bytes_list.value.append(array.tobytes())
    return bytes(example.SerializeToString())


def decode_example(data: bytes, dtypes: dict[str, np.dtype]) -> dict[str, np.ndarray]:
    """Returns the flat arrays of a `tf.train.Example`, for the paths in `dtypes`."""

    def decoded(feature: Any, dtype: np.dtype) -> np.ndarray:
        if feature.HasField("bytes_list"):
            return np.frombuffer(feature.bytes_list.value[0], dtype)
        return np.array(feature.float_list.value or feature.int64_list.value, dtype)

    features = {one.key: one.value for one in _MESSAGES["Example"].FromString(data).features.feature}
    return {path: decoded(features[path], dtype) for path, dtype in dtypes.items()}


def encode_spec(arrays: Nest) -> bytes:
    """Returns the serialised nest of the arrays' `TensorSpec`s."""
    return bytes(Structure(**_structure(arrays)).SerializeToString())


def _structure(nest: Nest) -> dict[str, Any]:
    if isinstance(nest, dict):
        return {"dict_value": {"fields": [{"key": key, "value": _structure(part)} for key, part in nest.items()]}}
    if hasattr(nest, "_fields"):
        pairs = _structure(nest._asdict())["dict_value"]["fields"]
        return {"named_tuple_value": {"name": type(nest).__name__, "values": pairs}}
    if isinstance(nest, tuple):
        return {"tuple_value": {"values": [_structure(part) for part in nest]}}
    shape = {"dim": [{"size": size} for size in nest.shape]}
    return {"tensor_spec_value": {"shape": shape, "dtype": DTYPES[nest.dtype.name]}}
