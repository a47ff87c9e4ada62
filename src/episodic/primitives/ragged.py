"""Rows of different lengths, as flat values and offsets."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from episodic.primitives.arrays import Array, Index, along_rows, offsets_of, ranges, read_only
from episodic.primitives.checks import as_array, as_integers, real_number, whole_number
from episodic.primitives.runs import Runs, are_long
from episodic.primitives.scan import discounted_scan


class Ragged(NDArrayOperatorsMixin):
    """Row `i` is `values[offsets[i]:offsets[i + 1]]`. `values` is shared, not copied.

    Arithmetic, comparisons and NumPy's ufuncs act on each element and keep the offsets.
    `values` may be a column of frames, of which indexing and iteration decode only their rows.

    >>> r = Ragged.from_list([[1.0, 2.0], [], [3.0]])
    >>> r.offsets, r.sum(), (r * 10 - 1)[0]
    (array([0, 2, 2, 3]), array([3., 0., 3.]), array([ 9., 19.]))
    """

    __slots__ = ("_offsets", "_values")

    def __init__(self, values: Any, offsets: Any) -> None:
        self._values = values if _is_lazy(values) else as_array("values", values)
        if self._values.ndim == 0:
            raise ValueError("values must have at least one axis, not be a scalar")
        self._offsets = checked_offsets(offsets, len(self._values))

    @classmethod
    def from_lengths(cls, values: Any, lengths: Any) -> Ragged:
        lengths = as_integers("lengths", lengths)
        if lengths.ndim != 1 or (lengths < 0).any():
            raise ValueError("lengths must be one axis of integers that are not negative")
        return cls(values, offsets_of(lengths))

    @classmethod
    def from_list(cls, arrays: Iterable[Any]) -> Ragged:
        """A copy of the rows, joined."""
        rows = [as_array("a row", row) for row in arrays]
        # An empty list has no dtype or shape of its own, so it has no say in them.
        filled = [row for row in rows if row.shape != (0,)] or rows[:1] or [np.zeros(0)]
        shapes = {row.shape[1:] if row.ndim else None for row in filled}
        if len(shapes) > 1 or None in shapes:
            raise ValueError(f"rows must be arrays that agree after their first axis, not {shapes}")
        return cls.from_lengths(np.concatenate(filled), [len(row) for row in rows])

    @classmethod
    def unchecked(cls, values: Array, offsets: Index) -> Ragged:
        """For read-only offsets that are already known to fit the values."""
        ragged = cls.__new__(cls)
        ragged._values, ragged._offsets = values, offsets
        return ragged

    @property
    def values(self) -> Array:
        return self._values

    @property
    def offsets(self) -> Index:
        return self._offsets

    @property
    def lengths(self) -> Index:
        return self._offsets[1:] - self._offsets[:-1]

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __iter__(self) -> Iterator[Array]:
        bounds = self._offsets.tolist()
        return (self._values[start:stop] for start, stop in pairwise(bounds))

    def __getitem__(self, key: Any) -> Any:
        """An integer gives a view of that row; a slice, indices or a mask give a new Ragged."""
        rows = chosen_rows(key, len(self))
        if isinstance(rows, int):
            return self._values[self._offsets[rows] : self._offsets[rows + 1]]
        runs, offsets = elements_of(self._offsets, rows)
        if _is_lazy(self._values):
            column: Any = self._values
            return Ragged.unchecked(column.chosen(ranges(runs.sources, runs.lengths)), offsets)
        return Ragged.unchecked(runs.gather(self._values, offsets[-1]), offsets)

    def __repr__(self) -> str:
        return f"Ragged({len(self)} rows, values {self._values.dtype}{list(self._values.shape)})"

    def __bool__(self) -> bool:
        raise ValueError("a Ragged is neither true nor false; use len(r), or r.values.all()")

    def __reduce__(self) -> tuple[Any, ...]:
        return Ragged, (self._values, self._offsets)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if method != "__call__" or ufunc.nout != 1:
            return NotImplemented
        if "out" in options:
            options["out"] = tuple(map(self._operand, options["out"]))
        values = ufunc(*map(self._operand, inputs), **options)
        if values.ndim != self._values.ndim or len(values) != len(self._values):
            raise ValueError(f"the result's shape {values.shape} is not one row for each element")
        return Ragged.unchecked(values, self._offsets)

    def _operand(self, other: Any) -> Any:
        if not isinstance(other, Ragged):
            return other
        if other._offsets is not self._offsets and not np.array_equal(other.offsets, self.offsets):
            raise ValueError("the two Raggeds have different offsets, so their rows do not match")
        return other._values

    def astype(self, dtype: Any) -> Ragged:
        """A copy of the values in another dtype, with the same offsets."""
        return Ragged.unchecked(self._values.astype(dtype), self._offsets)

    def sum(self) -> Array:
        """[E, ...]; 0 for an empty row. Floats add up in float64, integers in 64 bits."""
        return self._reduce(np.add, _accumulator(self._values.dtype), 0)

    def mean(self) -> Array:
        """[E, ...] in float64; NaN for an empty row."""
        sums = self._reduce(np.add, np.result_type(self._values, np.float64), np.nan)
        means: Array = sums / along_rows(np.maximum(self.lengths, 1), sums.ndim)
        return means

    def min(self, empty: float = np.nan) -> Array:
        """[E, ...]. An empty row gives `empty`, in a wider dtype if it needs one."""
        return self._reduce(np.minimum, self._values.dtype, empty)

    def max(self, empty: float = np.nan) -> Array:
        """[E, ...]. An empty row gives `empty`, in a wider dtype if it needs one."""
        return self._reduce(np.maximum, self._values.dtype, empty)

    def _reduce(self, ufunc: np.ufunc, dtype: np.dtype[Any], empty: float) -> Array:
        filled = self.lengths > 0
        if self._values.ndim > 1 and are_long(self.lengths):  # where `reduceat` is slow
            if ufunc is np.add and dtype == np.float64:
                return self._weighted_sums(np.ones(self.lengths.max()), empty)
            results = np.array([ufunc.reduce(row, 0, dtype) for row in self if len(row)])
        else:
            values = np.asarray(self._values)
            results = ufunc.reduceat(values, self._offsets[:-1][filled], axis=0, dtype=dtype)
        return _spread(results, filled, empty)

    def _weighted_sums(self, weights: Array, empty: float) -> Array:
        """A product with `weights` by timestep for each row, which is quickest for long rows."""
        rows = (row for row in self if len(row))
        if self._values.ndim > 2:
            rows = (row.reshape(len(row), -1) for row in rows)
        sums = [weights[: len(row)].dot(row.astype(weights.dtype)) for row in rows]
        return _spread(
            np.array(sums).reshape(len(sums), *self._values.shape[1:]), self.lengths > 0, empty
        )

    def to_go(self, gamma: float) -> Ragged:
        """At each element, the discounted sum from it to its row's end, in float64.

        >>> Ragged.from_list([[1, 1, 1], [4]]).to_go(0.5).values
        array([1.75, 1.5 , 1.  , 4.  ])
        """
        gamma = real_number("gamma", gamma, most=1)
        linked = np.ones(len(self._values), bool)
        linked[self._offsets[self._offsets > 0] - 1] = False
        sums = discounted_scan(np.asarray(self._values), linked, gamma)
        return Ragged.unchecked(sums, self._offsets)

    def discounted_sum(self, gamma: float) -> Array:
        """The sum of `gamma ** t * row[t]` for each row [E, ...], in float64."""
        if real_number("gamma", gamma, most=1) == 1:
            return self._reduce(np.add, np.result_type(self._values, np.float64), 0)
        if are_long(self.lengths):
            steps = np.arange(self.lengths.max(), dtype=np.result_type(self._values, np.float64))
            return self._weighted_sums(gamma**steps, 0)
        filled = self.lengths > 0
        return _spread(self.to_go(gamma).values[self._offsets[:-1][filled]], filled, 0)

    def pad(self, value: float = 0, length: int | None = None) -> tuple[Array, Array]:
        """The rows as [E, length, ...], filled up with `value`, and the mask [E, length].

        `length` is by default that of the longest row, and may not be less.
        """
        lengths = self.lengths
        longest = int(lengths.max(initial=0))
        width = longest if length is None else whole_number("length", length, longest)
        mask = _first_places(lengths, width)
        runs = Runs(self._offsets[:-1], np.arange(len(self)) * width, lengths)
        values = np.asarray(self._values, _holding(self._values.dtype, value))
        padded = runs.gather(values, mask.size)
        if value != 0:
            padded[~mask.ravel()] = value
        return padded.reshape(mask.shape + self._values.shape[1:]), mask


def _is_lazy(values: Any) -> bool:
    """Whether it is a column of frames, which chooses rows without reading them."""
    return hasattr(values, "chosen")


def _first_places(lengths: Index, width: int) -> Array:
    """The mask [E, width] of each row's first `lengths` places. Narrow integers compare faster."""
    narrow = np.min_scalar_type(width)
    return np.arange(width, dtype=narrow) < lengths.astype(narrow)[:, None]


def checked_offsets(offsets: Any, total: int) -> Index:
    """A read-only int64 copy of offsets that run from 0 to `total` and never go back."""
    checked = as_integers("offsets", offsets).copy()
    if checked.ndim != 1 or len(checked) == 0:
        raise ValueError(f"offsets must be one axis that starts with 0, not shape {checked.shape}")
    if checked[0] != 0 or checked[-1] != total:
        raise ValueError(
            f"offsets run from {checked[0]} to {checked[-1]}, "
            f"but must run from 0 to the number of values, {total}"
        )
    falls = np.flatnonzero(checked[1:] < checked[:-1])
    if len(falls):
        raise ValueError(f"offsets must not decrease, but do after index {falls[0]}")
    return read_only(checked)


def chosen_rows(key: Any, count: int) -> int | Index:
    """The row, or the rows [K], that an integer, a slice, indices or a mask pick from `count`."""
    if isinstance(key, slice):
        return np.arange(*key.indices(count))
    if type(key) is int and -count <= key < count:
        return key % count
    array = as_array("the index", key)
    if array.dtype == bool:
        if array.shape != (count,):
            raise IndexError(f"a mask of shape {array.shape} does not fit {count} rows")
        return np.flatnonzero(array)
    rows = as_integers("the index", array)
    if rows.ndim > 1:
        raise IndexError(f"indices must have one axis, not shape {rows.shape}")
    outside = (rows < -count) | (rows >= count)
    if outside.any():
        raise IndexError(f"index {rows[outside].flat[0]} is out of range for {count} rows")
    return rows % max(count, 1) if rows.ndim else int(rows) % count


def elements_of(offsets: Index, rows: Index) -> tuple[Runs, Index]:
    """The runs that join these rows, and their offsets once joined."""
    starts = offsets[rows]
    lengths = offsets[rows + 1] - starts
    joined = read_only(offsets_of(lengths))
    return Runs(starts, joined[:-1], lengths), joined


def _accumulator(dtype: np.dtype[Any]) -> np.dtype[Any]:
    widest = {"b": np.int64, "i": np.int64, "u": np.uint64}.get(dtype.kind, np.float64)
    return np.result_type(dtype, widest)


def _spread(results: Array, filled: Array, empty: float) -> Array:
    """`results` at the places where `filled` is true, and `empty` at the others."""
    if len(results) == len(filled):
        return results
    spread = np.full((len(filled), *results.shape[1:]), empty, _holding(results.dtype, empty))
    spread[filled] = results
    return spread


def _holding(dtype: np.dtype[Any], value: float) -> np.dtype[Any]:
    """`dtype`, or a wider one if it cannot hold `value`."""
    fill = np.asarray(value)
    with np.errstate(invalid="ignore", over="ignore"):
        fits = dtype.kind not in "biu" or fill.astype(dtype) == fill
    return dtype if fits else np.promote_types(dtype, fill.dtype)
