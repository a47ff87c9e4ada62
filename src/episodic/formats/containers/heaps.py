"""Guards for HDF5's variable-length data, where the library trusts the file.

A damaged global heap makes it loop for ever, and a damaged variable-length type crashes it. A heap
is "GCOL", a version and its size; then objects, each a number, a size and data padded to 8 bytes.
"""

from __future__ import annotations

import io
import os
from typing import Any

from h5py import h5t

_SIGNATURE = b"GCOL\x01"


class HeapCheckingFile(io.FileIO):
    """A file for h5py to read through, which walks each global heap before HDF5 can."""

    def __init__(self, path: str, length_size: int) -> None:
        super().__init__(path)
        self._length_size = length_size

    def readinto(self, buffer: Any) -> int:
        start, count = self.tell(), super().readinto(buffer)
        if bytes(memoryview(buffer)[: len(_SIGNATURE)]) == _SIGNATURE:
            self._walk(start)
        return count or 0

    def _walk(self, start: int) -> None:
        header = _padded(8 + self._length_size)  # of the heap, and of each object in it
        end, at = start + self._head(start)[1], start + header
        if end > os.fstat(self.fileno()).st_size:
            raise ValueError("its variable-length data is damaged")
        while at + header <= end:
            number, size = self._head(at)
            size = header + _padded(size) if number else size  # object 0 is the free space
            at += size
            if size < header or at > end:
                raise ValueError("its variable-length data is damaged")

    def _head(self, at: int) -> tuple[int, int]:
        self.seek(at)
        head = self.read(8 + self._length_size)
        return int.from_bytes(head[:2], "little"), int.from_bytes(head[8:], "little")


def _padded(size: int) -> int:
    return -(-size // 8) * 8


def require_sound_type(kind: Any) -> None:
    """Of the types that point into a heap, allow only text and sequences of integers."""
    if not kind.dtype.hasobject or (kind.get_class() == h5t.STRING and kind.is_variable_str()):
        return
    is_sequence = kind.get_class() == h5t.VLEN and kind.encode()[3] & 0x0F == 0
    if not is_sequence or kind.get_super().get_class() != h5t.INTEGER:
        raise ValueError("it holds references or a damaged type, not data")
