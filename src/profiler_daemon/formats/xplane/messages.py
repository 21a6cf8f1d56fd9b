"""XProf's messages, declared here because no wheel but TensorFlow's ships them."""

import functools
from types import SimpleNamespace
from typing import Any

from profiler_daemon.errors import ProfilerError
from profiler_daemon.formats.varint import field_head

PLANES, LINES = 1, 3  # The numbers of XSpace.planes and XPlane.lines.

# A star marks a repeated field. A map is declared as what it is on the wire: repeated pairs.
_FIELDS = {
    "XSpace": "planes=1:*XPlane errors=2:*string warnings=3:*string hostnames=4:*string",
    "XPlane": "id=1:int64 name=2:string lines=3:*XLine event_metadata=4:*Entry stat_metadata=5:*Entry stats=6:*XStat",
    "XLine": "id=1:int64 name=2:string timestamp_ns=3:int64 events=4:*XEvent display_id=10:int64",
    "XEvent": "metadata_id=1:int64 offset_ps=2:int64 duration_ps=3:int64 stats=4:*XStat",
    "XStat": "metadata_id=1:int64 double_value=2:double uint64_value=3:uint64 int64_value=4:int64 str_value=5:string",
    "Entry": "key=1:int64 value=2:Metadata",
    "Metadata": "id=1:int64 name=2:string",  # What XEventMetadata and XStatMetadata share.
}


@functools.cache
def messages() -> Any:
    """The classes, as attributes. They carry fields that are not declared through unchanged."""
    try:
        from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory

        class_of = message_factory.GetMessageClass
    except (ImportError, AttributeError) as error:
        raise ProfilerError("XProf's format needs protobuf 4.22 or later. Run `pip install protobuf`.") from error
    # proto2 writes a zero that was set, as XProf's oneofs need.
    file = descriptor_pb2.FileDescriptorProto(name="xplane.proto", package="xplane", syntax="proto2")
    for name, fields in _FIELDS.items():
        declared = file.message_type.add(name=name)
        for text in fields.split():
            label, number, kind = text.replace("=", ":").split(":")
            field = declared.field.add(name=label, number=int(number))
            field.label = field.LABEL_REPEATED if kind.startswith("*") else field.LABEL_OPTIONAL
            if (kind := kind.lstrip("*")) in _FIELDS:
                field.type, field.type_name = field.TYPE_MESSAGE, f".xplane.{kind}"
            else:
                field.type = getattr(field, f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()  # The job may have loaded TensorFlow's into the default one.
    pool.Add(file)
    classes = {name: class_of(pool.FindMessageTypeByName(f"xplane.{name}")) for name in _FIELDS}
    return SimpleNamespace(**classes, DecodeError=message.DecodeError)


def framed(field: int, *parts: bytes | bytearray) -> list[bytes | bytearray]:
    """Serialized parts of one message, as a field of its parent, without a copy."""
    return [field_head(field, sum(map(len, parts))), *parts]


def stats_of(plane: Any, holder: Any) -> dict[str, Any]:
    """The stats of a plane, or of one of its events, by name."""
    names = {entry.key: entry.value.name for entry in plane.stat_metadata}
    return {
        names.get(stat.metadata_id, ""): value
        for stat in holder.stats
        for field, value in stat.ListFields()
        if field.name != "metadata_id"
    }
