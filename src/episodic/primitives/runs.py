"""Copying many stretches of consecutive rows at once."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import numpy as np

from episodic.primitives.arrays import (
    Array,
    Index,
    as_records,
    has_false,
    put_rows,
    ranges,
    row_bytes,
)
from episodic.primitives.pieces import Unread

_LONG = 48  # rows, above which one slice for each run beats one index for each row
_WIDE = 2048  # bytes in a row, above which it does so for runs of any length


def are_long(lengths: Index) -> bool:
    """Whether runs of these lengths are quicker to handle one at a time than all at once."""
    return int(lengths.sum()) > _LONG * len(lengths)


class Runs:
    """Run `i` is `lengths[i]` rows, from `sources[i]` on, which go to `targets[i]` on.

    In the source, the rows of a run lie `stride` apart, as an environment's do in a rollout.

    >>> Runs(np.array([7, 1]), np.array([0, 3]), np.array([2, 1])).gather(np.arange(10), 4)
    array([7, 8, 0, 1])
    """

    def __init__(self, sources: Index, targets: Index, lengths: Index, stride: int = 1) -> None:
        after = sources + (lengths if stride == 1 else lengths * stride)
        apart = (sources[1:] != after[:-1]) | (targets[1:] != (targets + lengths)[:-1])
        if has_false(apart):  # join the runs that follow on from each other
            firsts = np.append(True, apart).nonzero()[0]
            sources, targets = sources[firsts], targets[firsts]
            lengths = np.add.reduceat(lengths, firsts)
        self.sources, self.targets, self.lengths, self.stride = sources, targets, lengths, stride
        self._total = int(lengths.sum())
        self._long = self._total > _LONG * len(lengths)

    @functools.cached_property
    def _slices(self) -> list[tuple[slice, slice]]:
        runs = zip(self.sources.tolist(), self.targets.tolist(), self.lengths.tolist())
        stride = self.stride
        return [
            (slice(source, source + length * stride, stride), slice(target, target + length))
            for source, target, length in runs
            if length
        ]

    @functools.cached_property
    def _rows(self) -> tuple[Index, Index]:
        return ranges(self.sources, self.lengths, self.stride), ranges(self.targets, self.lengths)

    def copy(self, source: Array | Unread, target: Array) -> None:
        if isinstance(source, Unread):
            for here, there in self._slices:
                source.read_rows(here.start, target[there])
        elif self._long or row_bytes(target) > _WIDE:
            if self.stride > 1 and target.ndim > 1 and target.size:
                source, target = as_records(np.ascontiguousarray(source)), as_records(target)
            for here, there in self._slices:
                target[there] = source[here]
        else:
            put_rows(target, self._rows[1], source.take(self._rows[0], 0))

    def gather(self, source: Array, count: int) -> Array:
        """A new array of `count` rows: the runs, and zeros wherever there is none."""
        make = np.empty if count == self._total else np.zeros
        target: Array = make((count, *source.shape[1:]), source.dtype)
        self.copy(source, target)
        return target

    def pieces(self, source: Array) -> Iterator[Array]:
        """Views of the runs, in order."""
        return (source[here] for here, _ in self._slices)
