"""Bytes that are kept in unlinked files instead of in memory."""

from __future__ import annotations

import mmap
import os
import pathlib
import tempfile
import weakref

_SMALLEST_FILE = 1 << 20
_FILES_WHEN_FULL = 16


class ScratchFile:
    """Written once, from its start on. No byte is ever reused, so a forked child and a snapshot
    can go on reading it. Its space is given back when nothing refers to it."""

    def __init__(self, folder: pathlib.Path, size: int) -> None:
        self._file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close).atexit = False
        self._file.truncate(size)
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(self._file.fileno(), 0, size)
        # The mapping is only read. Writing through it would be a SIGBUS on a full disk.
        self._mapped = memoryview(mmap.mmap(self._file.fileno(), size, access=mmap.ACCESS_READ))
        self.size, self.filled = size, 0

    def append(self, data: bytes) -> memoryview:
        start, written = self.filled, 0
        self.filled = start + len(data)
        self._file.seek(start)
        while written < len(data):
            written += self._file.write(data[written:])
        return self._mapped[start : start + len(data)]


class Scratch:
    """Scratch files in a folder, of which the first `reserved` bytes are claimed at once."""

    def __init__(self, folder: pathlib.Path, reserved: int) -> None:
        self._folder = folder
        self._reserved_size = max(_SMALLEST_FILE, reserved // _FILES_WHEN_FULL)
        self._spare: list[ScratchFile] = []
        self._in_use: weakref.WeakSet[ScratchFile] = weakref.WeakSet()
        self.current: ScratchFile | None = None
        try:
            count = 2 + reserved // self._reserved_size if reserved else 1
            self._spare = [ScratchFile(folder, self._reserved_size) for _ in range(count)]
        except OSError as error:
            message = f"{error.strerror}: frames need at least {reserved:,} bytes in this folder"
            raise OSError(error.errno, message, str(folder)) from None

    def append(self, data: bytes) -> tuple[ScratchFile, memoryview]:
        """The file that now holds `data`, and a view of it there."""
        file = self.current
        if file is None or file.filled + len(data) > file.size:
            file = self._next_file(len(data))
            self._in_use.add(file)
            self.current = file
        return file, file.append(data)

    def _next_file(self, least: int) -> ScratchFile:
        if self._spare and self._spare[-1].size >= least:
            return self._spare.pop()
        # Files grow with the data, so that few of them are open however much there is.
        size = sum(file.size for file in self._in_use) // (_FILES_WHEN_FULL // 2)
        return ScratchFile(self._folder, max(size, self._reserved_size, 4 * least))
