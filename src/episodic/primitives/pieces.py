"""Arrays that are saved and loaded a piece at a time, so that they are never in memory twice."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from episodic.primitives.arrays import Array


class Pieces:
    """An array that is being saved. Its rows are those of `produce()`, one piece after another.

    The pieces are contiguous, and may be views that are valid only under their owner's lock.

    >>> Pieces((3,), np.dtype(int), lambda: [np.arange(2), np.arange(1)]).copy()
    array([0, 1, 0])
    """

    def __init__(
        self, shape: tuple[int, ...], dtype: np.dtype[Any], produce: Callable[[], Iterable[Array]]
    ) -> None:
        self.shape, self.dtype, self.produce = shape, dtype, produce

    def copy(self) -> Array:
        whole, filled = np.empty(self.shape, self.dtype), 0
        for piece in self.produce():
            whole[filled : filled + len(piece)] = piece
            filled += len(piece)
        return whole


class Unread:
    """An array that is being loaded, and is still in its file."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def read_rows(self, first: int, out: Array) -> None:
        """Fill the contiguous `out` with the rows from `first` on. It is quickest in order."""
        raise NotImplementedError
