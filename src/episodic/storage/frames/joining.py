"""The keys of several sources, one after another, as one run of keys."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from episodic.primitives.arrays import INT, Index, offsets_of
from episodic.storage.frames.errors import FrameError


class JoinedKeys:
    """Key k of part p is `shifts[p] + k` in the whole.

    >>> list(JoinedKeys([2, 5, 3]).by_part(np.array([1, 2, 9])))
    [(0, slice(0, 2, None), array([1, 2])), (2, slice(2, 3, None), array([2]))]
    """

    def __init__(self, counts: Sequence[int]) -> None:
        self.shifts = offsets_of(np.array(counts, INT))
        self.count = int(self.shifts[-1])

    def by_part(self, keys: Index) -> Iterator[tuple[int, slice, Index]]:
        """For each run of keys in one part: the part, the run's place, and the part's own keys."""
        parts = self.shifts.searchsorted(keys) - 1
        own_keys = keys - self.shifts[parts]
        return ((part, run, own_keys[run]) for part, run in equal_runs(parts))

    def blaming(self, part: int) -> contextlib.AbstractContextManager[None]:
        """Around a read of one part, so that its FrameError gives the key in the whole."""
        return translating_errors(lambda key: key + self.shifts[part])


def equal_runs(values: Index) -> Iterator[tuple[int, slice]]:
    """The value and the place of each run of equal neighbours."""
    if len(values) == 0:
        return iter(())
    starts = [0, *(np.flatnonzero(values[1:] != values[:-1]) + 1).tolist()]
    return zip(values[starts].tolist(), map(slice, starts, [*starts[1:], len(values)]))


@contextlib.contextmanager
def translating_errors(our_key: Callable[[int], int]) -> Iterator[None]:
    """Around a read of another source, whose keys differ from ours."""
    try:
        yield
    except FrameError as error:
        raise FrameError(our_key(error.key), error.cause) from error.__cause__
