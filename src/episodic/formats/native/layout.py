"""Where things lie in the file: the header, the arrays, the manifest and the table of arrays.

HDF5 leaves the first 512 bytes to the user. Ours say where everything lies, so a load checks
every byte of the file without handing any to the HDF5 library, which trusts what it reads.
"""

from __future__ import annotations

import struct
import zlib
from typing import IO, NamedTuple

from episodic.primitives.arrays import Array

MAGIC = b"episodic"
VERSION = 2
USER_BLOCK = 512
ALIGNMENT = 64  # of each array, so that a mapped one starts on a cache line
TABLE_COLUMNS = 3  # each array's offset, bytes and checksum, as little-endian uint64
ARRAY_KINDS = "biufcSU"
DAMAGED = "its checksum does not match: the file is damaged, or another program has changed it"

HEADER = struct.Struct("<8sII5Q")
_CHECKED_FROM = 16  # the first byte after the header's checksum
_READ_SIZE = 1 << 21


class Header(NamedTuple):
    magic: bytes
    version: int
    checksum: int  # the CRC-32 of every byte that follows it and is not in an array
    file_size: int
    manifest_offset: int
    manifest_size: int
    table_offset: int
    num_arrays: int

    def packed(self) -> bytes:
        return HEADER.pack(*self)


def structure_checksum(file: IO[bytes], table: Array, file_size: int) -> int:
    """What the header's checksum should be."""
    extents = sorted((offset, size) for offset, size, _ in table.tolist() if size)
    checksum, at = 0, _CHECKED_FROM
    for offset, size in [*extents, (file_size, 0)]:
        if not at <= offset <= file_size:
            raise ValueError("its table of arrays is damaged")
        file.seek(at)
        for start in range(at, offset, _READ_SIZE):
            checksum = zlib.crc32(file.read(min(_READ_SIZE, offset - start)), checksum)
        at = offset + size
    return checksum
