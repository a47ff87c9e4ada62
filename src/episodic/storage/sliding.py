"""Consecutive rows as one item, so that reading them is one `memcpy`."""

from __future__ import annotations

import numpy as np

from episodic.primitives.arrays import INT, Array, Index, row_bytes
from episodic.primitives.helper_thread import WORTH_SHARING, take_rows


class Sliding:
    """An array seen as overlapping items of `length` rows.

    >>> Sliding(np.arange(5), 2).read(np.array([3, 0])).tolist()
    [[3, 4], [0, 1]]
    """

    def __init__(self, array: Array, length: int) -> None:
        step, self.array, self.length = row_bytes(array), array, length
        self.most_runs = -1  # more runs than this are read row by row
        if length <= len(array) and 0 < step * length < 2**31:
            count = len(array) - length + 1
            self.items: Array = np.ndarray((count,), f"V{step * length}", array, 0, (step,))
            self.dtype = np.dtype((array.dtype, (length, *array.shape[1:])))
            self.most_runs = WORTH_SHARING // (step * length)

    def read(self, first: Index, wraps: tuple[Index, Index] | None = None) -> Array:
        """[B, length, ...]. `wraps` is the runs [K] that go round a ring's end, and their rows."""
        if (
            len(first) > self.most_runs
        ):  # indexing holds the interpreter's lock, and `take` frees it
            rows = first[:, None] + np.arange(self.length, dtype=INT)
            if wraps is not None:
                rows[wraps[0]] = wraps[1][:, : self.length]
            return take_rows(self.array, rows)
        items = self.items[first]
        if wraps is not None:
            values = self.array.take(wraps[1][:, : self.length], 0)
            items[wraps[0]] = np.frombuffer(values, items.dtype)
        return np.frombuffer(items, self.dtype)
