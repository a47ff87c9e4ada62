"""Bringing a file's arrays in: within a limit, into memory or onto disk, with progress."""

from __future__ import annotations

import math
import os
import tempfile
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from episodic.formats.errors import blaming
from episodic.primitives import nest
from episodic.primitives.arrays import Array, pieces
from episodic.primitives.memory import describe_bytes, memory_size
from episodic.primitives.nest import Path

Item = TypeVar("Item")
Progress = Callable[[int, int], None]  # (bytes done since the last call, bytes in all)


class Stored:
    """An array in a file, of which only the header has been read."""

    def __init__(self, name: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self.name, self.shape, self.dtype = name, shape, dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def read_into(self, out: Array) -> None:
        """Fill a contiguous array of this shape and dtype."""
        raise NotImplementedError

    def read(self) -> Array:
        out = np.empty(self.shape, self.dtype)
        with blaming(self.name):
            self.read_into(out)
        return out

    def last_row(self) -> Array:
        return self.read()[-1:].copy()


@dataclass
class Intake:
    """What one load wants, what it may use, and what it noticed."""

    fields: list[str] | None = None
    max_bytes: float = field(default_factory=memory_size)
    scratch: str | None = None  # a folder for large arrays to live in, instead of memory
    progress: Progress | None = None
    declared: int = 0
    format: str = ""
    unflagged_tail: int = 0  # the rows after a flat file's last flag

    def wanted(self, paths: Iterable[Path]) -> list[Path]:
        """The paths that `fields` asks for, and the flags."""
        paths = list(paths)
        if self.fields is None:
            return paths
        flags = [("terminated",), ("truncated",)]
        named = {path for name in self.fields for path in nest.matching([*paths, *flags], name)}
        return [path for path in paths if path in named or path in flags]

    def reserve(self, arrays: Iterable[Stored]) -> None:
        """Refuse, before anything is allocated, arrays that bring the total above the limit."""
        arrays = list(arrays)
        self.declared += sum(array.nbytes for array in arrays)
        if self.declared > self.max_bytes:
            most = max(arrays, key=lambda array: array.nbytes)
            raise ValueError(
                f"it declares {describe_bytes(self.declared)}, most of all in {most.name}, and "
                f"there is room for {describe_bytes(self.max_bytes)}; load fewer fields=, raise "
                "max_bytes=, or use `episodic convert` and mmap=True"
            )

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        size = math.prod(shape) * dtype.itemsize
        if self.scratch is None or size < 1 << 22:
            return np.zeros(shape, dtype)
        with tempfile.TemporaryFile(dir=self.scratch) as file:
            if hasattr(os, "posix_fallocate"):  # else a full disk would show as a bus error
                os.posix_fallocate(file.fileno(), 0, size)
            return np.asarray(np.memmap(file, dtype, "w+", shape=shape))

    def done(self, nbytes: int) -> None:
        if self.progress is not None:
            self.progress(nbytes, self.declared)

    def read(self, arrays: Mapping[Item, Stored]) -> dict[Item, Array]:
        self.reserve(arrays.values())
        columns = {}
        for key, array in arrays.items():
            columns[key] = self.empty(array.shape, array.dtype)
            with blaming(array.name):
                array.read_into(columns[key])
            self.done(array.nbytes)
        return columns


def in_threads(work: Callable[[Item], None], items: Iterable[Item]) -> None:
    """For work that releases the interpreter's lock, such as inflating."""
    pool = ThreadPoolExecutor(min(8, os.cpu_count() or 1))
    try:
        list(pool.map(work, items))
    finally:
        pool.shutdown(cancel_futures=True)


def compacted(column: Array, keep: Array) -> Array:
    """`column[keep]` for a mask, moved up in place so that nothing is held twice."""
    filled = 0
    for rows in pieces(column):
        kept = column[rows][keep[rows]]
        column[filled : filled + len(kept)] = kept
        filled += len(kept)
    return column[:filled]
