"""Array types, and the index arithmetic that every layer shares."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = "np.ndarray[Any, np.dtype[Any]]"
Index: TypeAlias = Array  # int64
INT, DOUBLE = np.dtype(np.int64), np.dtype(np.float64)


def constant(value: float, dtype: Any = INT) -> Array:
    """A 0-d array, which NumPy combines with a small array twice as fast as a Python number."""
    return np.array(value, dtype)


def true_before(mask: Array) -> Index:
    """For a mask [T, K], how many are true above each row, and in all: [T + 1, K].

    >>> true_before(np.array([[True, False], [True, True]])).tolist()
    [[0, 0], [1, 0], [2, 1]]
    """
    counts = np.zeros((len(mask) + 1, mask.shape[1]), INT)
    if mask.shape[1] < 256:
        mask.cumsum(0, out=counts[1:])
        return counts
    counts[1:] = mask
    for above, row in itertools.pairwise(counts):  # `cumsum` would walk down one column at a time
        row += above
    return counts


def offsets_of(lengths: Index) -> Index:
    """The offsets [E + 1] of rows with these lengths [E].

    >>> offsets_of(np.array([2, 3]))
    array([0, 2, 5])
    """
    offsets = np.zeros(len(lengths) + 1, INT)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def ranges(starts: Index, lengths: Index, step: int = 1) -> Index:
    """Every `start + step * arange(length)`, joined.

    >>> ranges(np.array([10, 0]), np.array([2, 3]))
    array([10, 11,  0,  1,  2])
    """
    before = lengths.cumsum(dtype=INT) - lengths
    flat: Index = (starts - (before if step == 1 else before * step)).repeat(lengths)
    flat += np.arange(0, len(flat) * step, step, dtype=INT)
    return flat


def along_rows(values: Array, ndim: int) -> Array:
    """`values` with axes added at the end, to broadcast against an array of `ndim` axes."""
    return values.reshape(values.shape + (1,) * (ndim - values.ndim))


def read_only(array: Array) -> Array:
    """A view that refuses writes."""
    view = array.view()
    view.flags.writeable = False
    return view


def row_bytes(array: Array) -> int:
    return math.prod(array.shape[1:]) * array.itemsize


def pieces(array: Array, nbytes: int = 1 << 21) -> Iterator[slice]:
    """Slices of about `nbytes` that cover the rows, so that temporaries stay small."""
    step = max(1, nbytes // max(1, row_bytes(array)))
    return (slice(at, min(at + step, len(array))) for at in range(0, len(array), step))


def has_true(flags: Array) -> bool:
    """`flags.any()`, but searching the bytes is twenty times as fast on a small array."""
    return 1 in flags.tobytes()


def has_false(flags: Array) -> bool:
    """`not flags.all()`, as fast as `has_true`."""
    return 0 in flags.tobytes()


def smallest(values: Array) -> Any:
    """`values.min()` without the overhead of a reduction. NaN if there is one."""
    return values.item(values.argmin())


def largest(values: Array) -> Any:
    """`values.max()` without the overhead of a reduction. NaN if there is one."""
    return values.item(values.argmax())


def as_records(array: Array) -> Array:
    """A view [N] of a contiguous array in which each row is one opaque item.

    NumPy moves such an item with one `memcpy`, twice as fast as it assigns to a row by index.
    """
    return np.ndarray(len(array), f"V{row_bytes(array)}", array)


def put_rows(array: Array, rows: Index, values: Array) -> None:
    """`array[rows] = values`, for a contiguous array and values of its dtype."""
    if values.size:
        as_records(array)[rows] = as_records(np.ascontiguousarray(values))


def copy_rows(array: Array, rows: int | Index, source: Array, source_rows: int | Index) -> None:
    """`array[rows] = source[source_rows]`, for one row or many."""
    if isinstance(rows, np.ndarray):
        put_rows(array, rows, source.take(source_rows, 0))
    else:
        array[rows] = source[source_rows]


def erase(values: Array, where: Array) -> None:
    """Set the rows of `values` [B, T, ...] to zero where the mask [B, T] is true."""
    if values.size:
        records = as_records(values.reshape(where.size, -1))
        records[where.ravel()] = np.zeros((), records.dtype)


def claim(counters: Index, lanes: Index, amounts: Index) -> Index:
    """Add each amount to its lane's counter in turn, and return the counts before each.

    >>> claim(np.array([0, 10]), np.array([1, 0, 1]), np.array([2, 3, 4]))
    array([10,  0, 12])
    """
    order = lanes.argsort(kind="stable")
    sorted_lanes, sorted_amounts = lanes[order], amounts[order]
    before = sorted_amounts.cumsum(dtype=INT) - sorted_amounts
    claimed: Index = np.empty(len(lanes), INT)
    claimed[order] = before - before[sorted_lanes.searchsorted(sorted_lanes)]
    claimed += counters[lanes]
    np.add.at(counters, lanes, amounts)
    return claimed


def singly(indices: int | Index) -> Sequence[int | Index]:
    """A few indices as integers, or many as one array: indexing by an integer is ten times as
    fast, and the code that follows can be the same for both."""
    if isinstance(indices, int) or len(indices) > 5:
        return [indices]
    singles: list[int] = indices.tolist()
    return singles
