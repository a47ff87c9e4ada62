"""Consecutive rows as one item, so that reading them is one `memcpy`."""

from __future__ import annotations

import numpy as np

from episodic.primitives.arrays import Array, Index, row_bytes
from episodic.primitives.helper_thread import WORTH_SHARING, take_rows


class Sliding:
    """A column seen as overlapping items of `length` rows.

    >>> Sliding(np.arange(5), 2).read(np.array([3, 0])).tolist()
    [[3, 4], [0, 1]]
    """

    def __init__(self, column: Array, length: int) -> None:
        step, self.column, self.length = row_bytes(column), column, length
        count = len(column) - length + 1
        self.items: Array = np.ndarray((count,), f"V{step * length}", column, 0, (step,))
        self.dtype = np.dtype((column.dtype, (length, *column.shape[1:])))
        self.many = WORTH_SHARING // (step * length)

    @staticmethod
    def suits(column: Array, length: int) -> bool:
        return length <= len(column) and 0 < row_bytes(column) * length < 2**31

    def read(self, starts: Index, wraps: tuple[Index, Index] | None = None) -> Array:
        """[B, length, ...]. `wraps` is the items [K] that go round a ring's end, and their rows."""
        if len(starts) > self.many:  # indexing holds the interpreter's lock, and `take` frees it
            rows = starts[:, None] + np.arange(self.length)
            if wraps is not None:
                rows[wraps[0]] = wraps[1][:, : self.length]
            return take_rows(self.column, rows)
        items = self.items[starts]
        if wraps is not None:
            values = self.column.take(wraps[1][:, : self.length], 0)
            items[wraps[0]] = np.frombuffer(values, items.dtype)
        return np.frombuffer(items, self.dtype)
