"""A file that data stays in. It is open only while it is read, so there can be any number."""

from __future__ import annotations

import errno
import io
import mmap
import os
from collections.abc import Iterable

import numpy as np

from episodic.primitives.arrays import Array, Index
from episodic.primitives.mapped import MappedBytes, Unverified, map_open_file
from episodic.storage.frames.errors import FrameError


class KnownFile:
    """A file as it was at one moment. Any thread or process may read it.

    `unverified` holds the parts that have a checksum which is yet to be compared. `is_mapped` says
    that the data is read through a mapping, which outlives the file's name.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        status: os.stat_result | None = None,
        unverified: Iterable[Unverified] = (),
        is_mapped: bool = False,
    ) -> None:
        self.path = os.path.abspath(path)
        status = status or os.stat(path)
        self.size, self.time = status.st_size, status.st_mtime_ns
        self.unverified, self.is_mapped = list(unverified), is_mapped

    def matches(self, status: os.stat_result) -> bool:
        return status.st_size == self.size and status.st_mtime_ns == self.time

    def open(self, key: int = 0) -> io.FileIO:
        """If it is gone or has changed, frame `key` is blamed."""
        try:
            file = io.FileIO(self.path)
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE):
                raise
            raise FrameError(key, f"{self.path} cannot be read: {error.strerror}") from error
        if not self.matches(os.fstat(file.fileno())):
            file.close()
            raise FrameError(key, f"{self.path} has changed since it was loaded; load it again")
        return file

    def map(self) -> MappedBytes:
        with self.open() as file:
            mapped = map_open_file(file)
        mapped.unverified = self.unverified.copy()
        return mapped

    def verify(self, offsets: Index | None = None) -> None:
        """Compare the checksums of all parts, or of those that hold these offsets, only once."""
        for part in self.unverified:
            if offsets is None or ((part.start <= offsets) & (offsets < part.stop)).any():
                part.verify(self._bytes(part.start, part.stop))
                self.unverified = [other for other in self.unverified if other is not part]

    def _bytes(self, start: int, stop: int) -> Array:
        with self.open() as file:
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        return np.frombuffer(mapped, np.uint8, stop - start, start)
