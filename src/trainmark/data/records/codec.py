"""One record: its checksummed frame, and the tf.train.Example inside.

A frame is the payload's length (8 bytes), the length's checksum (4), the payload, and the
payload's checksum (4).
"""

import os
import struct
from functools import lru_cache
from typing import Any

import google_crc32c
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format
from google.protobuf.message import DecodeError

from trainmark.data.dataset import MAX_ENCODED_BYTES
from trainmark.data.storage import open_fd

HEADER = struct.Struct("<QI")
_FOOTER = struct.Struct("<I")
FRAME_BYTES = HEADER.size + _FOOTER.size

_IMAGE, _LABEL = "image/encoded", "image/class/label"
# A map entry's key field, then the tag of its value field.
_LABEL_ENTRY = b"\x0a%c%s\x12" % (len(_LABEL), _LABEL.encode())

# Only the fields that we use; protobuf steps over the rest.
_SCHEMA = """
name: "example.proto" syntax: "proto3"
message_type { name: "Bytes"
  field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_BYTES } }
message_type { name: "Integers"
  field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_INT64 } }
message_type { name: "Feature"
  field { name: "bytes_list" number: 1 type: TYPE_MESSAGE type_name: ".Bytes" }
  field { name: "int64_list" number: 3 type: TYPE_MESSAGE type_name: ".Integers" } }
message_type { name: "Features"
  field { name: "feature" number: 1 label: LABEL_REPEATED type: TYPE_MESSAGE
          type_name: ".Features.FeatureEntry" }
  nested_type { name: "FeatureEntry" options { map_entry: true }
    field { name: "key" number: 1 type: TYPE_STRING }
    field { name: "value" number: 2 type: TYPE_MESSAGE type_name: ".Feature" } } }
message_type { name: "Example"
  field { name: "features" number: 1 type: TYPE_MESSAGE type_name: ".Features" } }
"""
_POOL = descriptor_pool.DescriptorPool()  # private, so that it cannot clash with TensorFlow's
_POOL.AddSerializedFile(
    text_format.Parse(_SCHEMA, descriptor_pb2.FileDescriptorProto()).SerializeToString()
)
_Example: Any = message_factory.GetMessageClass(_POOL.FindMessageTypeByName("Example"))
_Feature: Any = message_factory.GetMessageClass(_POOL.FindMessageTypeByName("Feature"))


def payload_length(header: bytes) -> int:
    if len(header) < HEADER.size:
        raise ValueError("the file is cut short")
    length, checksum = map(int, HEADER.unpack_from(header))
    if checksum != _checksum(header[:8]):
        hint = "; unpack gzipped shards first" if header.startswith(b"\x1f\x8b") else ""
        raise ValueError(f"the checksum of its length is wrong{hint}")
    if length > MAX_ENCODED_BYTES:
        raise ValueError(f"it claims {length:,} bytes; the limit is {MAX_ENCODED_BYTES:,}")
    return length


def read_example(path: str, offset: int, length: int) -> tuple[bytes, int]:
    """The encoded image and label of a record whose checksum is right."""
    # Opened each time: ImageNet has more shards than a process may usually keep open.
    with open_fd(path) as file:
        content = os.pread(file, length + _FOOTER.size, offset + HEADER.size)
    if len(content) < length + _FOOTER.size:
        raise ValueError("the file is cut short")
    payload = content[:length]
    if _checksum(payload) != _FOOTER.unpack_from(content, length)[0]:
        raise ValueError("its checksum is wrong")
    try:
        features = _Example.FromString(payload).features.feature
    except DecodeError as error:
        raise ValueError("it is not a tf.train.Example") from error
    images, labels = features[_IMAGE].bytes_list.value, features[_LABEL].int64_list.value
    if len(images) != 1 or len(labels) != 1:
        raise ValueError(f"it must have one {_IMAGE} and one {_LABEL}")
    return images[0], labels[0]


def peek_label(fragment: bytes) -> int | None:
    """The label, unverified, if it lies whole within this piece of a payload."""
    _, found, rest = fragment.partition(_LABEL_ENTRY)
    if not found or not rest or len(rest) <= rest[0]:
        return None
    return _parse_label(rest[1 : 1 + rest[0]])


def encode_example(image: bytes, label: int) -> bytes:
    """A whole framed record."""
    example = _Example()
    example.features.feature[_IMAGE].bytes_list.value.append(image)
    example.features.feature[_LABEL].int64_list.value.append(label)
    payload: bytes = example.SerializeToString(deterministic=True)
    header = HEADER.pack(len(payload), _checksum(len(payload).to_bytes(8, "little")))
    return header + payload + _FOOTER.pack(_checksum(payload))


@lru_cache(maxsize=2**15)
def _parse_label(feature: bytes) -> int | None:
    try:
        values = _Feature.FromString(feature).int64_list.value
    except DecodeError:
        return None
    return values[0] if len(values) == 1 else None


def _checksum(content: bytes) -> int:
    crc: int = google_crc32c.value(content)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF  # the format's "masked" CRC
