"""TFRecord files of `tf.train.Example`s, without TensorFlow."""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import google_crc32c
import numpy as np

from priming.world.episodes.source import Damaged, check_size

HEADER = struct.Struct("<QI")
FOOTER = 4
MAX_RECORD = 2**31
"""No protocol buffer is larger."""


def checksum(data: bytes) -> int:
    crc = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32


def records(file: Path) -> Iterator[tuple[int, int]]:
    """The offset and length of each payload, up to where the file is cut off or a length is damaged."""
    size = file.stat().st_size
    with file.open("rb", buffering=0) as stream:
        while len(header := stream.read(HEADER.size)) == HEADER.size:
            length, crc = HEADER.unpack(header)
            if crc != checksum(header[:8]) or stream.tell() + length + FOOTER > size:
                return
            yield stream.tell(), length
            stream.seek(length + FOOTER, 1)


def read_example(file: Path, offset: int, length: int) -> dict[str, memoryview]:
    """Each feature of a record, still encoded; see `values`."""
    check_size("its record", length, MAX_RECORD)
    with file.open("rb") as stream:
        stream.seek(offset)
        payload, crc = stream.read(length), int.from_bytes(stream.read(FOOTER), "little")
    if crc != checksum(payload):
        raise Damaged("its checksum does not match")
    entries = (dict(_fields(x)) for _, features in _fields(memoryview(payload)) for _, x in _fields(features))
    return {bytes(entry[1]).decode(): entry.get(2, memoryview(b"")) for entry in entries}


def values(feature: memoryview) -> Any:
    """A list of byte strings, or an array of floats or of integers."""
    kind, message = next(_fields(feature), (1, memoryview(b"")))
    items = [item for _, item in _fields(message)]
    if kind == 1:
        return items
    packed = memoryview(b"".join(items))  # Numbers that are not packed read the same once they are joined.
    if kind == 2:
        return np.frombuffer(packed, "<f4")
    numbers, at = [], 0
    while at < len(packed):
        number, at = _varint(packed, at)
        numbers.append(number)
    return np.array(numbers, np.uint64).view(np.int64)


def _fields(message: memoryview) -> Iterator[tuple[int, memoryview]]:
    """The number and the bytes of each field of a protocol buffer."""
    at = 0
    while at < len(message):
        tag, at = _varint(message, at)
        if tag & 7 == 2:
            length, at = _varint(message, at)
        else:
            length = _varint(message, at)[1] - at if tag & 7 == 0 else {1: 8, 5: 4}[tag & 7]
        yield tag >> 3, message[at : at + length]
        at += length


def _varint(data: memoryview, at: int) -> tuple[int, int]:
    value = 0
    for index, byte in enumerate(data[at : at + 10]):
        value |= (byte & 127) << 7 * index
        if byte < 128:
            return value, at + index + 1
    raise Damaged("it is not a tf.train.Example")
