"""The anchors that have never been handed out, oldest first."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from episodic.primitives.arrays import INT, Array, Index, has_false
from episodic.primitives.journal import Write, setting

Lookup = Callable[[Index], "tuple[Index, Array]"]  # ids to their rows, and which can be served


def first_servable(ids: Index, size: int, lookup: Lookup) -> tuple[Index, Index]:
    """The rows of the first `size` ids that can be served, and the ids that come after them."""
    rows, reach = ids[:0], size
    while len(rows) < size and len(ids):
        found, servable = lookup(ids[:reach])
        if len(found) == size and not len(rows) and not has_false(servable):  # as is usual
            return found, ids[size:]
        kept = servable.nonzero()[0][: size - len(rows)]
        rows = np.concatenate([rows, found[kept]])
        ids = ids[kept[-1] + 1 if len(rows) == size else reach :]
        reach *= 2
    return rows, ids


class FreshQueue:
    """Its methods change nothing. They return the writes that would, for the caller to commit."""

    def __init__(self, num_rows: int, lookup: Lookup) -> None:
        self.joined = np.zeros(num_rows, bool)  # by row: whether its step has entered the queue
        self._lookup = lookup
        self._queue: tuple[Index, int, int] = (np.zeros(0, INT), 0, 0)  # ids, first, stop

    def waiting(self) -> Index:
        """A view of the ids in the queue. Some may have been evicted since."""
        ids, first, stop = self._queue
        return ids[first:stop]

    def pushing(self, new_ids: Index) -> Write:
        ids, first, stop = self._queue
        if stop + len(new_ids) > len(ids):  # make room, and drop the ids that were evicted
            kept = self.waiting()[self._lookup(self.waiting())[1]]
            first, stop = 0, len(kept)
            ids = np.concatenate([kept, np.zeros(stop + len(new_ids) + 256, INT)])
        ids[stop : stop + len(new_ids)] = new_ids  # beyond the queue until the write is made
        return setting(self, "_queue", (ids, first, stop + len(new_ids)))

    def taking(self, size: int) -> tuple[Index, Write]:
        """The rows of the first `size` ids that can still be served, or of all if fewer."""
        ids, _, stop = self._queue
        rows, rest = first_servable(self.waiting(), size, self._lookup)
        return rows, setting(self, "_queue", (ids, stop - len(rest), stop))
