"""What every store of frames does, and the part of it that they all share."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from episodic.primitives.arrays import INT, Array, Index, pieces
from episodic.primitives.checks import whole_number
from episodic.primitives.memory import TooLargeError, describe_bytes
from episodic.primitives.state import Saveable
from episodic.storage.frames.workers import send_as_it_is, with_attributes, with_references

LARGEST_FRAME = 1 << 30  # bytes
_WORTH_A_LOOP = 2048  # bytes, from which frames are copied faster one by one than by index


class FrameStore(Saveable):
    """Frames of one `shape` and `dtype` that never change, with the keys 1 to `count`.

    Key 0 is a frame of zeros. A subclass writes `read_distinct`, which must be safe in any thread
    and in a forked child. If it holds its frames encoded, it also writes `stored_bytes`, and if it
    can save them so, `only`, `state` and `__setstate__`.
    """

    def __init__(self, shape: Iterable[int], dtype: Any, count: int) -> None:
        self.shape = tuple(whole_number("a frame's size", size, 0) for size in shape)
        self.dtype: np.dtype[Any] = np.dtype(dtype).newbyteorder("=")
        self.count = count
        send_as_it_is(type(self))
        self.frame_bytes: int = math.prod(self.shape) * self.dtype.itemsize
        if self.dtype.hasobject:
            raise ValueError("frames cannot hold Python objects")
        if self.frame_bytes > LARGEST_FRAME:
            raise TooLargeError(
                f"a frame of shape {self.shape} takes {describe_bytes(self.frame_bytes)}, "
                f"and the most is {describe_bytes(LARGEST_FRAME)}"
            )

    def read_distinct(self, keys: Index, out: Array, rows: Index) -> None:
        """Put the frame `keys[i]` in `out[rows[i]]`, or raise a FrameError with its key.

        There is at least one key. They are sorted, distinct and not 0. `out` is contiguous.
        """
        raise NotImplementedError

    def read_into(self, keys: Index, out: Array) -> None:
        """Fill the contiguous `out` [K, *shape] with the frames of `keys` [K], in any order."""
        distinct, first_rows, inverse = np.unique(keys, return_index=True, return_inverse=True)
        padding = int(len(distinct) > 0 and distinct[0] == 0)
        out[first_rows[:padding]] = np.zeros((), self.dtype)
        if len(distinct) > padding:
            self.read_distinct(distinct[padding:], out, first_rows[padding:])
        sources = first_rows[inverse]
        repeats = np.flatnonzero(sources != np.arange(len(keys)))
        if self.frame_bytes < _WORTH_A_LOOP:
            out[repeats] = out.take(sources[repeats], 0)
            return
        for row, source in zip(repeats.tolist(), sources[repeats].tolist()):
            out[row] = out[source]

    def read(self, keys: Index) -> Array:
        """The frames of `keys` [K], as a new array [K, *shape]."""
        out = np.empty((len(keys), *self.shape), self.dtype)
        self.read_into(keys, out)
        return out

    def stored_bytes(self, keys: Index) -> int:
        """What the frames of these distinct keys take, in memory or in files."""
        return len(keys) * self.frame_bytes

    def verify(self, keys: Index) -> None:
        """Compare any checksums that cover these distinct keys, before the frames are copied."""

    def only(self, keys: Index) -> tuple[FrameStore, Index]:
        """A store to save in place of this one, and the old keys of its frames, in order.

        It holds the sorted, distinct `keys`, and any frames that they need, and copies nothing
        until it is saved. Unless a subclass does better, its frames are saved decoded.
        """
        from episodic.storage.frames.column import FrameColumn
        from episodic.storage.frames.rows import RowStore

        return RowStore([FrameColumn(keys, self)]), keys

    def for_worker(self) -> tuple[Any, ...]:
        """`__reduce__` for `multiprocessing`: the attributes, which must all pickle."""
        return with_attributes, (type(self), with_references(vars(self)))

    def __deepcopy__(self, memo: object) -> FrameStore:
        return self


def distinct_keys(arrays: Iterable[Array]) -> Index:
    """The keys in arrays of any shape, sorted, without repeats and without 0.

    >>> distinct_keys([np.array([[3, 0], [3, 9]]), np.array([1])])
    array([1, 3, 9])
    """
    found = [_distinct(array[rows].ravel()) for array in arrays for rows in pieces(array)]
    return _distinct(np.concatenate([np.zeros(0, INT), *found]))


def _distinct(keys: Index) -> Index:
    keys = keys if keys.all() else keys[keys != 0]
    if len(keys) == 0:
        return keys
    low = int(keys.min())
    span = int(keys.max()) - low + 1
    if span > 16 * len(keys):
        keys = np.sort(keys)
        return keys.compress(np.append(True, keys[1:] != keys[:-1]))
    present = np.zeros(span, bool)  # for keys that lie close together, this beats sorting
    present[keys - low] = True
    return np.flatnonzero(present) + low


def renumbered(keys: Array, kept: Index) -> Array:
    """`keys` as they are in a store that holds only the sorted keys `kept`. 0 stays 0."""
    return kept.searchsorted(keys, "right").astype(INT, copy=False)
