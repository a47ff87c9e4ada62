"""Arrays that are still in their files."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from episodic.formats.errors import blaming
from episodic.primitives.arrays import Array, offsets_of

Run = tuple[int, int]  # the first row and the row after the last


class Stored:
    """An array in a file, of which only the header has been read."""

    def __init__(self, name: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self.name, self.shape, self.dtype = name, shape, dtype

    @property
    def nbytes(self) -> int:
        """The memory that reading it takes."""
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def working_bytes(self) -> int:
        """The memory that reading a few rows takes."""
        return self.nbytes

    def read_into(self, out: Array) -> None:
        """Fill a contiguous array of this shape and dtype."""
        raise NotImplementedError

    def read_runs_into(self, runs: Iterable[Run], out: Array) -> None:
        """Fill a contiguous array with these runs of rows, one after another.

        This reads the whole array. A container that can skip rows overrides it.
        """
        whole = np.empty(self.shape, self.dtype)
        self.read_into(whole)
        for (first, stop), target in targets_of(runs, out):
            target[...] = whole[first:stop]

    def read(self) -> Array:
        out = np.empty(self.shape, self.dtype)
        with blaming(self.name):
            self.read_into(out)
        return out

    def first_row(self) -> Array:
        """[1, ...]"""
        return Rows(self, [(0, 1)]).read()

    def last_row(self) -> Array:
        """[1, ...]"""
        return Rows(self, [(self.shape[0] - 1, self.shape[0])]).read()


class Rows(Stored):
    """Some runs of another array's rows, as one array."""

    def __init__(self, whole: Stored, runs: list[Run]) -> None:
        count = sum(stop - first for first, stop in runs)
        super().__init__(whole.name, (count, *whole.shape[1:]), whole.dtype)
        self._whole, self._runs = whole, runs

    @property
    def nbytes(self) -> int:
        return max(super().nbytes, self._whole.working_bytes)

    def read_into(self, out: Array) -> None:
        self._whole.read_runs_into(self._runs, out)


class Concatenated(Stored):
    """Arrays one after another. One that has no axis counts as a row."""

    def __init__(self, parts: Sequence[Stored]) -> None:
        self._parts = parts
        self.offsets = offsets_of(np.array([part.shape[:1] or (1,) for part in parts])[:, 0])
        shape = (int(self.offsets[-1]), *parts[0].shape[1:])
        super().__init__(parts[0].name, shape, np.result_type(*{part.dtype for part in parts}))

    @property
    def working_bytes(self) -> int:
        return max(part.nbytes for part in self._parts)

    def read_into(self, out: Array) -> None:
        self.read_runs_into([(0, self.shape[0])], out)

    def read_runs_into(self, runs: Iterable[Run], out: Array) -> None:
        copy_runs(runs, out, self._part_with)

    def _part_with(self, row: int) -> tuple[int, Array]:
        number = int(self.offsets.searchsorted(row, "right")) - 1
        part = self._parts[number]
        if part.shape[1:] != self.shape[1:]:
            raise ValueError(
                f"{part.name} has rows of shape {part.shape[1:]}, not {self.shape[1:]}"
            )
        return int(self.offsets[number]), np.atleast_1d(part.read())


def copy_runs(
    runs: Iterable[Run], out: Array, block_with: Callable[[int], tuple[int, Array]]
) -> None:
    """Fill `out` with runs that do not overlap, from blocks that are each read once, in order.

    `block_with(row)` gives the first row of a block that holds this row, and the block.
    """
    start, block = 0, out[:0]
    for (row, stop), target in sorted(targets_of(runs, out), key=lambda pair: pair[0]):
        while row < stop:
            if row >= start + len(block):
                start, block = block_with(row)
            part = block[row - start : stop - start]
            target[: len(part)] = part
            row, target = row + len(part), target[len(part) :]


def targets_of(runs: Iterable[Run], out: Array) -> Iterable[tuple[Run, Array]]:
    """Each run with the rows of `out` that it fills."""
    filled = 0
    for first, stop in runs:
        yield (first, stop), out[filled : filled + stop - first]
        filled += stop - first
