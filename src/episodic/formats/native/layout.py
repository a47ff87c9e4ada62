"""The bytes of the format: its header, its table of arrays, and its checksums.

HDF5 leaves the first 512 bytes to the user. Ours say where everything lies, so a load checks
every byte of the file without handing any to the HDF5 library, which trusts what it reads.
"""

from __future__ import annotations

import struct
import zlib
from collections.abc import Iterator
from typing import IO, NamedTuple

import numpy as np

from episodic.primitives.arrays import Array

MAGIC = b"episodic"
VERSION = 1
USER_BLOCK = 512
TABLE_COLUMNS = 3  # each array's offset, bytes and checksum, as little-endian uint64

_PAGE = 4096
_PIECE = 512 * _PAGE  # small enough to be summed while it is still in the cache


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


HEADER = struct.Struct("<8sII5Q")
_CHECKED_FROM = 16


def byte_pieces(runs: list[Array]) -> Iterator[Array]:
    """Byte views that cover contiguous arrays."""
    for run in runs:
        flat = run.reshape(-1).view(np.uint8) if run.nbytes else np.zeros(0, np.uint8)
        yield from (flat[at : at + _PIECE] for at in range(0, len(flat), _PIECE))


def with_piece(checksum: int, piece: Array) -> int:
    """The CRC-32 of the 64-bit sums of whole 4 KiB pages, then of the bytes left over.

    NumPy adds ten times as fast as zlib's CRC runs, and any one changed word changes its sum.
    """
    whole = len(piece) - len(piece) % _PAGE
    sums = np.einsum("ij->i", piece[:whole].view("<u8").reshape(-1, _PAGE // 8))
    return zlib.crc32(piece[whole:].data, zlib.crc32(sums.astype("<u8", copy=False).data, checksum))


def structure_checksum(file: IO[bytes], table: Array, file_size: int) -> int:
    extents = sorted((offset, size) for offset, size, _ in table.tolist() if size)
    checksum, at = 0, _CHECKED_FROM
    for offset, size in [*extents, (file_size, 0)]:
        if not at <= offset <= file_size:
            raise ValueError("its table of arrays is damaged")
        file.seek(at)
        for start in range(at, offset, _PIECE):
            checksum = zlib.crc32(file.read(min(_PIECE, offset - start)), checksum)
        at = offset + size
    return checksum
