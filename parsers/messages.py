"""Protobuf message classes from a compact description, so that neither TensorFlow nor Caffe is needed."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_FIELD = descriptor_pb2.FieldDescriptorProto


def message_class(root: str, messages: Mapping[str, str], enums: Mapping[str, Mapping[str, int]]) -> Any:
    """The class of the message `root`.

    A message is described by its fields, each as `name=number:type`, with a `*` after a repeated one.
    """
    file = descriptor_pb2.FileDescriptorProto(name=f"{root}.proto", syntax="proto2")
    for name, values in enums.items():
        # Each enum has a message to itself, because the names of its values belong to the scope around it.
        enum = file.message_type.add(name=name).enum_type.add(name="Value")
        for label, number in values.items():
            enum.value.add(name=label, number=number)
    for name, fields in messages.items():
        message = file.message_type.add(name=name)
        for description in fields.split():
            field_name, tag, kind = description.replace("=", ":").rstrip("*").split(":")
            label_kind = _FIELD.LABEL_REPEATED if description.endswith("*") else _FIELD.LABEL_OPTIONAL
            field = message.field.add(name=field_name, number=int(tag), label=label_kind)
            if kind in enums:
                field.type, field.type_name = _FIELD.TYPE_ENUM, f".{kind}.Value"
            elif kind in messages:
                field.type, field.type_name = _FIELD.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = getattr(_FIELD, f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(root))
