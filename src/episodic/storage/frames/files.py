"""Blobs that stay in other people's files."""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO

import numpy as np

from episodic.primitives.arrays import INT, Index
from episodic.primitives.checks import as_integers, with_shape
from episodic.storage.frames.blobs import Blob, Blobs
from episodic.storage.frames.errors import FrameError
from episodic.storage.frames.joining import equal_runs


class KnownFiles:
    """Files as they were when this was made. Each is open only while it is read, so any number of
    them can be used from any thread or process."""

    def __init__(self, paths: Sequence[str | os.PathLike[str]]) -> None:
        self.paths = [os.path.abspath(path) for path in paths]
        found = [os.stat(path) for path in self.paths]
        self.sizes = np.array([status.st_size for status in found], INT)
        self._times = [status.st_mtime_ns for status in found]

    @contextlib.contextmanager
    def opened(self, number: int, key: int) -> Iterator[BinaryIO]:
        """One of the files, unbuffered. If it is gone or has changed, frame `key` is blamed."""
        path = self.paths[number]
        try:
            with open(path, "rb", buffering=0) as file:
                status = os.fstat(file.fileno())
                if (status.st_size, status.st_mtime_ns) != (
                    self.sizes[number],
                    self._times[number],
                ):
                    raise FrameError(key, f"{path} has changed since it was loaded; load it again")
                yield file
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE):
                raise
            raise FrameError(key, f"{path} cannot be read: {error.strerror}") from error


class FileBlobs(Blobs):
    """Blob k is the `sizes[k - 1]` bytes at `offsets[k - 1]` of the file `paths[files[k - 1]]`."""

    def __init__(
        self, paths: Sequence[str | os.PathLike[str]], files: Any, offsets: Any, sizes: Any
    ) -> None:
        self.files, self.count = KnownFiles(paths), len(files)
        self._numbers, self._offsets, self._sizes = (
            with_shape(name, as_integers(name, values), (self.count,))
            for name, values in (("files", files), ("offsets", offsets), ("sizes", sizes))
        )
        room = self.files.sizes[self._numbers] - self._offsets
        outside = (self._offsets < 0) | (self._sizes < 0) | (self._sizes > room)
        if outside.any():
            at = int(outside.argmax())
            raise FrameError(
                at + 1,
                f"{self.files.paths[self._numbers[at]]} is too short to hold "
                f"{self._sizes[at]:,} bytes at offset {self._offsets[at]:,}",
            )

    def read(self, keys: Index) -> list[Blob]:
        blobs: list[Blob] = []
        places = list(zip(self._offsets[keys - 1].tolist(), self._sizes[keys - 1].tolist()))
        for number, run in equal_runs(self._numbers[keys - 1]):
            with self.files.opened(number, keys[run.start]) as file:
                for offset, size in places[run]:
                    file.seek(offset)
                    blob = file.read(size)
                    if len(blob) < size:
                        raise FrameError(keys[len(blobs)], f"{file.name} is cut short")
                    blobs.append(blob)
        return blobs

    def sizes(self, keys: Index) -> Index:
        sizes: Index = self._sizes[keys - 1]
        return sizes
