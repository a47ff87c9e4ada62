"""Arrays that are still in their files."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from episodic.formats.errors import blaming
from episodic.primitives.arrays import Array

Run = tuple[int, int]  # the first row and the row after the last


class Stored:
    """An array in a file, of which only the header has been read."""

    def __init__(self, name: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self.name, self.shape, self.dtype = name, shape, dtype

    @property
    def nbytes(self) -> int:
        """The memory that reading it takes."""
        return math.prod(self.shape) * self.dtype.itemsize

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

    def read_into(self, out: Array) -> None:
        self._whole.read_runs_into(self._runs, out)


def targets_of(runs: Iterable[Run], out: Array) -> Iterable[tuple[Run, Array]]:
    """Each run with the rows of `out` that it fills."""
    filled = 0
    for first, stop in runs:
        yield (first, stop), out[filled : filled + stop - first]
        filled += stop - first
