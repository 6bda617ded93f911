"""Zarr's `vlen-utf8` chunks with a CRC-32C, since TensorStore has no dtype for text."""

import struct
from collections.abc import Sequence

import google_crc32c

_SIZE = struct.Struct("<I")


def encode(labels: Sequence[str]) -> bytes:
    items = [label.encode() for label in labels]
    body = _SIZE.pack(len(items)) + b"".join(_SIZE.pack(len(item)) + item for item in items)
    return body + _SIZE.pack(google_crc32c.value(body))


def decode(chunk: bytes) -> list[str]:
    body = chunk[: -_SIZE.size]
    if not body or chunk[-_SIZE.size :] != _SIZE.pack(google_crc32c.value(body)):
        raise OSError("a chunk of text is missing or fails its checksum")
    labels, at = [], _SIZE.size
    for _ in range(_SIZE.unpack_from(body)[0]):
        start = at + _SIZE.size
        at = start + _SIZE.unpack_from(body, at)[0]
        labels.append(body[start:at].decode())
    return labels
