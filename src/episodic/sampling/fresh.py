"""The anchors that have never been handed out, oldest first."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable

import numpy as np

from episodic.primitives.arrays import INT, Array, Index

Lookup = Callable[[Index], "tuple[Index, Array]"]  # ids to their rows, and which can be served


def first_servable(ids: Index, size: int, lookup: Lookup) -> tuple[Index, Index]:
    """The rows of the first `size` ids that can be served, and the ids that come after them."""
    rows, reach = ids[:0], size
    while len(rows) < size and len(ids):
        found, servable = lookup(ids[:reach])
        kept = servable.nonzero()[0][: size - len(rows)]
        rows = np.concatenate([rows, found[kept]])
        ids = ids[kept[-1] + 1 if len(rows) == size else reach :]
        reach *= 2
    return rows, ids


class FreshQueue:
    def __init__(self, capacity: int) -> None:
        self.runs: deque[Index] = deque()
        self._capacity, self._pushed = capacity, 0

    def push(self, ids: Index, lookup: Lookup) -> None:
        if len(ids):
            self.runs.append(ids)
            self._pushed += len(ids) + 16  # an array costs about as much as 16 ids
        if self._pushed > self._capacity and self.runs:  # drop the evicted, if nobody is sampling
            waiting = self.ids()
            self.runs, self._pushed = deque([waiting[lookup(waiting)[1]]]), 0

    def take(self, size: int, lookup: Lookup) -> Index:
        """Remove up to `size` that can still be served, and return their rows."""
        parts = [np.zeros(0, INT)]
        while self.runs and size:
            rows, rest = first_servable(self.runs.popleft(), size, lookup)
            if len(rest):
                self.runs.appendleft(rest)
            parts.append(rows)
            size -= len(rows)
        return np.concatenate(parts)

    def ids(self) -> Index:
        return np.concatenate([np.zeros(0, INT), *self.runs])
