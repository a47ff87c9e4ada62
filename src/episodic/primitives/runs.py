"""Copying many stretches of consecutive rows at once."""

from __future__ import annotations

import functools

import numpy as np

from episodic.primitives.arrays import Array, Index, has_false, put_rows, ranges

_LONG = 48  # rows, above which one slice for each run beats one index for each row


def are_long(lengths: Index) -> bool:
    return int(lengths.sum()) > _LONG * len(lengths)


class Runs:
    """Run `i` is `lengths[i]` rows, from `sources[i]` on, which go to `targets[i]` on.

    >>> Runs(np.array([7, 1]), np.array([0, 3]), np.array([2, 1])).gather(np.arange(10), 4)
    array([7, 8, 0, 1])
    """

    def __init__(self, sources: Index, targets: Index, lengths: Index) -> None:
        apart = (sources[1:] != (sources + lengths)[:-1]) | (
            targets[1:] != (targets + lengths)[:-1]
        )
        if has_false(apart):  # join the runs that follow on from each other
            firsts = np.append(True, apart).nonzero()[0]
            sources, targets = sources[firsts], targets[firsts]
            lengths = np.add.reduceat(lengths, firsts)
        self.sources, self.targets, self.lengths = sources, targets, lengths
        self._long, self._total = are_long(lengths), int(lengths.sum())

    def reversed(self) -> Runs:
        return Runs(self.targets, self.sources, self.lengths)

    @functools.cached_property
    def _slices(self) -> list[tuple[slice, slice]]:
        runs = zip(self.sources.tolist(), self.targets.tolist(), self.lengths.tolist())
        return [(slice(a, a + count), slice(b, b + count)) for a, b, count in runs]

    @functools.cached_property
    def _rows(self) -> tuple[Index, Index]:
        return ranges(self.sources, self.lengths), ranges(self.targets, self.lengths)

    def copy(self, source: Array, target: Array) -> None:
        if self._long:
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
