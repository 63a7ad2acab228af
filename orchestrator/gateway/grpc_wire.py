"""Counts what a gRPC message holds without parsing it.

A field can take two bytes on the wire and a hundred in memory, and protobuf's parser has no limit
on their number and holds up all threads.
"""

from google.protobuf.descriptor import Descriptor, FieldDescriptor
from google.protobuf.message import DecodeError

from orchestrator.gateway import limits
from orchestrator.gateway.refusals import invalid

_VARINT, _DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}  # By wire type.
_CONTINUING = bytes(range(0x80, 0x100))  # A number ends at its first byte that is none of these.


def check_size(data: bytes, kind: Descriptor) -> None:
    """Raises `SlicewayError` for too many fields or numbers, or `DecodeError`."""
    fields = numbers = 0
    messages = [(kind, 0, len(data))]
    while messages:
        kind, at, end = messages.pop()
        while at < end:
            if (fields := fields + 1) > limits.MESSAGE_FIELDS:
                raise invalid(f"the message has over {limits.MESSAGE_FIELDS} fields, the limit")
            tag, at = _varint(data, at)
            if tag & 7 == _VARINT:
                _, at = _varint(data, at)
            elif tag & 7 in _FIXED_BYTES:
                at += _FIXED_BYTES[tag & 7]
            elif tag & 7 == _DELIMITED:
                length, start = _varint(data, at)
                at = start + length
                field = kind.fields_by_number.get(tag >> 3) if tag < 1 << 32 else None
                if field is not None and field.message_type is not None:
                    messages.append((field.message_type, start, at))
                elif field is not None and field.cpp_type != FieldDescriptor.CPPTYPE_STRING:
                    numbers += len(data[start:at].translate(None, _CONTINUING))
                    limits.check("the number of values in the message", numbers, limits.BODY_ITEMS)
            else:
                raise DecodeError("the protocol has no groups")
        if at > end:
            raise DecodeError("a field runs past the end of its message")


def _varint(data: bytes, at: int) -> tuple[int, int]:
    """The number there, and where it ends."""
    if at < len(data) and data[at] < 0x80:
        return data[at], at + 1
    value = 0
    for count, byte in enumerate(data[at : at + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, at + count + 1
    raise DecodeError("a number has no end")
