"""TFRecord files. A record is its length, a checksum of that, a payload, and a checksum of that."""

from __future__ import annotations

import functools
import os
import pathlib
import struct
from collections.abc import Callable, Iterable, Iterator
from typing import BinaryIO

from episodic.formats.containers.folders import opened
from episodic.primitives.extras import needing

_HEADER, _FOOTER = struct.Struct("<QI"), struct.Struct("<I")
SMALLEST_RECORD = _HEADER.size + _FOOTER.size
LARGEST_PAYLOAD = 1 << 31  # bytes, which is also the most that protobuf writes
_BUFFER = 1 << 16  # bytes, so that one read serves several records that have no pictures
_ADVICE = "download or copy the file again"


def payloads(
    path: pathlib.Path, numbers: Iterable[int], count: int
) -> Iterator[tuple[int, int, bytes]]:
    """The number, the place in the file and the verified bytes of the payloads with these
    increasing `numbers`, in a file of `count` records. Of the others, only lengths are read."""
    with opened(path, _BUFFER) as file:
        file_size, number, place = os.fstat(file.fileno()).st_size, 0, 0
        for wanted in numbers:
            while True:
                if place == file_size:
                    raise ValueError(f"it ends after {number} of its {count} records; {_ADVICE}")
                size = _payload_size(file, number, file_size - place)
                start, place = place + _HEADER.size, place + SMALLEST_RECORD + size
                number += 1
                if number > wanted:
                    break
                file.seek(place)
            payload = file.read(size)
            if _FOOTER.unpack(file.read(_FOOTER.size))[0] != checksum(payload):
                raise ValueError(f"record {wanted} does not match its checksum; {_ADVICE}")
            yield wanted, start, payload
        if number == count and place != file_size:
            raise ValueError(f"it goes on after the {count} records that its dataset declares")


def _payload_size(file: BinaryIO, number: int, bytes_left: int) -> int:
    if bytes_left < SMALLEST_RECORD:
        raise ValueError(f"it is cut short in record {number}; {_ADVICE}")
    header = file.read(_HEADER.size)
    size, expected = _HEADER.unpack(header)
    if checksum(header[:8]) != expected:
        raise ValueError(
            f"the length of record {number} does not match its checksum, so the file is damaged "
            f"or is no plain TFRecord file; {_ADVICE}"
        )
    if size > LARGEST_PAYLOAD:
        raise ValueError(f"record {number} declares {size:,} bytes, and the most is 2 GiB")
    if SMALLEST_RECORD + size > bytes_left:
        raise ValueError(f"it is cut short in record {number}; {_ADVICE}")
    return int(size)


def checksum(data: bytes) -> int:
    """CRC-32C, rotated and shifted as TensorFlow does."""
    crc = _crc32c()(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


@functools.cache
def _crc32c() -> Callable[[bytes], int]:
    with needing("rlds"):
        import google_crc32c
    value: Callable[[bytes], int] = google_crc32c.value
    return value
