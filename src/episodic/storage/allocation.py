"""Where a ring's arrays come from: memory, or files in a scratch folder."""

from __future__ import annotations

import math
import mmap
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from episodic.primitives.arrays import Array
from episodic.primitives.journal import Journal, Write
from episodic.primitives.memory import TooLargeError, describe_bytes
from episodic.primitives.process import process_token


def zeros(shape: tuple[int, ...], dtype: Any, folder: str | None) -> Array:
    """In memory, or in a file that has no name and so goes when the array does."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if folder is None or not size:
        try:
            return np.zeros(shape, dtype)
        except MemoryError:  # the rest of the process counts against its limits too
            raise TooLargeError(
                f"there is no memory left for {describe_bytes(size)} more of the buffer's fields "
                "or final observations; lower the capacity, or pass frames= or folder="
            ) from None
    import tempfile

    os.makedirs(folder, exist_ok=True)
    with tempfile.TemporaryFile(dir=folder) as file:
        try:
            _reserve(file, size)
        except OSError as error:
            cause = f"{error.strerror}, while reserving {describe_bytes(size)}"
            raise OSError(error.errno, cause, folder) from None
        return np.ndarray(shape, dtype, mmap.mmap(file.fileno(), size))


def _reserve(file: Any, size: int) -> None:
    """Take the disk space now. Otherwise a full disk would be a crash at some later write."""
    if hasattr(os, "posix_fallocate"):
        os.posix_fallocate(file.fileno(), 0, size)
        return
    for written in range(0, size, 1 << 24):
        file.write(bytes(min(1 << 24, size - written)))
    file.flush()


class FolderJournal(Journal):
    """The journal of a ring whose arrays are in files, which a forked child shares.

    The child has its own copy of the cursor. So it must not write, and what it reads is right only
    until the parent writes again.
    """

    __slots__ = ("_own_count", "_owner", "_pending", "_shared_count")

    def __init__(self) -> None:
        super().__init__()
        self._owner = process_token()
        self._own_count = 0  # of changes; the shared count runs ahead of it in a child
        self._shared_count = memoryview(mmap.mmap(-1, 8)).cast("q")

    def before_writing(self) -> None:
        if process_token() != self._owner:
            raise ValueError(
                "a Buffer with folder= cannot be changed in a forked child, which would write into "
                "its parent's files; send the steps through an Inbox"
            )
        self._shared_count[0] = self._own_count = self._own_count + 1

    @property
    def pending(self) -> Sequence[Write]:
        """Every reader asks for this first."""
        if self._shared_count[0] != self._own_count and process_token() != self._owner:
            raise ValueError(
                "the parent process has changed this Buffer's files since the fork, so its copy "
                "here is out of date; give the child buffer.episodes() instead"
            )
        return self._pending

    @pending.setter
    def pending(self, writes: Sequence[Write]) -> None:
        self._pending = writes
