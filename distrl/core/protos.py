"""Declares protobuf messages in a few words, for formats whose own classes come only with TensorFlow."""

from collections.abc import Mapping, Sequence
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_Field = descriptor_pb2.FieldDescriptorProto


def build_messages(messages: Mapping[str, Sequence[str]], keeps_zeros: bool = False) -> dict[str, Any]:
    """The classes by name. Each field is "type name number"; a type that ends in [] is repeated.

    A field that is one of several choices needs `keeps_zeros`, or its zero would read as no choice at all.
    """
    file = descriptor_pb2.FileDescriptorProto(name="ours.proto", syntax="proto2" if keeps_zeros else "proto3")
    for name, fields in messages.items():
        message = file.message_type.add(name=name)
        for kind, field_name, number in map(str.split, fields):
            is_repeated, kind = kind.endswith("[]"), kind.removesuffix("[]")
            label = _Field.LABEL_REPEATED if is_repeated else _Field.LABEL_OPTIONAL
            field = message.field.add(name=field_name, number=int(number), label=label)
            if kind in messages:
                field.type, field.type_name = _Field.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = getattr(_Field, f"TYPE_{kind.upper()}")
                field.options.packed = is_repeated and kind not in ("bytes", "string")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return {name: message_factory.GetMessageClass(pool.FindMessageTypeByName(name)) for name in messages}
