"""An array that lies in files which are neither open nor mapped."""

from __future__ import annotations

import io
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from episodic.primitives.arrays import INT, Array, Index, offsets_of, row_bytes
from episodic.primitives.mapped import mapped_file_of
from episodic.primitives.pieces import Pieces
from episodic.storage.frames.errors import FrameError
from episodic.storage.frames.known_file import KnownFile


class FileRanges:
    """An array of `shape` and `dtype` whose bytes are ranges of files, one range after another.

    `table` [R, 3] gives each range's file, as a number in `files`, its offset there, and its size.
    No row, and nothing else that is read as one, lies in two ranges. A *position* counts the
    array's own bytes, and an *offset* a file's.
    """

    def __init__(
        self, files: Sequence[KnownFile], table: Index, shape: tuple[int, ...], dtype: np.dtype[Any]
    ) -> None:
        self.files, self.table, self.shape, self.dtype = files, table, shape, dtype
        self.ndim, self.itemsize = len(shape), dtype.itemsize
        self.row_bytes: int = math.prod(shape[1:]) * dtype.itemsize
        self._positions: Index | None = None

    def __len__(self) -> int:
        return self.shape[0]

    def used_files(self) -> dict[int, KnownFile]:
        """By number, those of `files` that a range lies in."""
        return {number: self.files[number] for number in np.unique(self.table[:, 0]).tolist()}

    def first_outside(self) -> int | None:
        """The first range that its file is too short to hold, if there is one."""
        numbers, offsets, sizes = self.table.T
        room = np.array([file.size for file in self.files], INT)[numbers] - offsets
        outside = (offsets < 0) | (sizes < 0) | (sizes > room)
        return int(outside.argmax()) if outside.any() else None

    def places(self, positions: Index) -> tuple[Index, Index]:
        """The number of the file that holds each position, and its offset there."""
        if self._positions is None:
            self._positions = offsets_of(self.table[:, 2])[:-1]
        found = self._positions.searchsorted(positions, "right") - 1
        return self.table[found, 0], self.table[found, 1] + positions - self._positions[found]

    def chosen(self, positions: Index, sizes: Index | int) -> FileRanges:
        """The whole rows in these bytes, in as few ranges as hold them."""
        table = _merged(*self.places(positions), np.broadcast_to(sizes, positions.shape))
        shape = (int(table[:, 2].sum()) // self.row_bytes, *self.shape[1:])
        return FileRanges(self.files, table, shape, self.dtype)

    def read(self, positions: Index, sizes: Index, keys: Index) -> list[bytes]:
        """The bytes at each position. If they cannot be read, their key is blamed."""
        blobs = []
        for file, size, key in self._seeking(*self.places(positions), sizes, keys):
            blobs.append(file.read(size))
            if len(blobs[-1]) < size:
                raise FrameError(key, f"{file.name} is cut short")
        return blobs

    def take(self, rows: Index, axis: int = 0) -> Array:
        """Rows that follow each other are read together. A FrameError's key is a row plus 1."""
        out = np.empty((len(rows), *self.shape[1:]), self.dtype)
        numbers, offsets, sizes = self.chosen(rows * self.row_bytes, self.row_bytes).table.T
        keys = rows[(sizes.cumsum() - sizes) // self.row_bytes] + 1
        target, filled = out.reshape(-1).view(np.uint8).data, 0
        for file, size, key in self._seeking(numbers, offsets, sizes, keys):
            stop = filled + size
            while filled < stop:
                count = file.readinto(target[filled:stop])
                if not count:
                    raise FrameError(key, f"{file.name} is cut short")
                filled += count
        return out

    def _seeking(
        self, numbers: Index, offsets: Index, sizes: Index, keys: Index
    ) -> Iterator[tuple[io.FileIO, int, int]]:
        """For each place: its file, open and at that offset, then its size and its key."""
        file, open_number = None, -1
        try:
            for number, offset, size, key in zip(
                numbers.tolist(), offsets.tolist(), sizes.tolist(), keys.tolist()
            ):
                if file is None or number != open_number:
                    if file is not None:
                        file.close()
                    file, open_number = self.files[number].open(key), number
                file.seek(offset)
                yield file, size, key
        finally:
            if file is not None:
                file.close()

    def verify(self, positions: Index) -> None:
        """Compare any checksums that cover these positions."""
        numbers, offsets = self.places(positions)
        starts = np.flatnonzero(np.diff(numbers, prepend=-1)).tolist()
        for start, stop in zip(starts, [*starts[1:], len(numbers)]):
            self.files[numbers[start]].verify(offsets[start:stop])


class PiecesOf(Pieces):
    """Pieces that say which column or blobs they come from, so that a save can link to those."""

    def __init__(
        self,
        source: Any,
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        produce: Callable[[], Iterable[Array]],
    ) -> None:
        super().__init__(shape, dtype, produce)
        self.source = source


def joined_ranges(parts: Sequence[FileRanges]) -> FileRanges:
    """Arrays with rows of one shape and dtype, one after another."""
    if len(parts) == 1:
        return parts[0]
    numbers: dict[KnownFile, int] = {}
    new_numbers = [numbers.setdefault(file, len(numbers)) for part in parts for file in part.files]
    firsts = offsets_of(np.array([len(part.files) for part in parts]))[:-1]
    table = np.concatenate([part.table for part in parts])
    old_numbers = table[:, 0] + firsts.repeat([len(part.table) for part in parts])
    table[:, 0] = np.array(new_numbers, INT)[old_numbers]
    shape = (sum(map(len, parts)), *parts[0].shape[1:])
    return FileRanges(list(numbers), table, shape, parts[0].dtype)


def ranges_of(array: Any) -> FileRanges | None:
    """Where an array lies, if it is FileRanges already or a contiguous part of a mapped file."""
    if isinstance(array, FileRanges):
        return array
    mapped = mapped_file_of(array) if isinstance(array, np.ndarray) else None
    if mapped is None or not (array.flags.c_contiguous and array.ndim and row_bytes(array)):
        return None
    file = KnownFile(str(mapped.filename), mapped.status, is_mapped=True)
    table = np.array([[0, array.ctypes.data - mapped.ctypes.data, array.nbytes]], INT)
    return FileRanges([file], table, array.shape, array.dtype)


def _merged(numbers: Index, offsets: Index, sizes: Index) -> Index:
    """A table of these ranges, in which those that follow each other in a file are one.

    >>> _merged(np.array([0, 0, 1]), np.array([8, 12, 16]), np.array([4, 4, 4])).tolist()
    [[0, 8, 8], [1, 16, 4]]
    """
    is_first = np.ones(len(numbers), bool)
    is_first[1:] = (numbers[1:] != numbers[:-1]) | (offsets[1:] != offsets[:-1] + sizes[:-1])
    firsts = np.flatnonzero(is_first)
    return np.stack([numbers[firsts], offsets[firsts], np.add.reduceat(sizes, firsts)], 1)
