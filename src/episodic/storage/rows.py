"""The rows that a view has chosen, in the three forms that columns read.

`Rows` is any rows. `EqualRuns` and `EpisodeRuns` are runs of consecutive steps, which are copied
a run at a time. Each holds the marks of its rows, so that those are fetched once for all columns.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from episodic.primitives.arrays import INT, Array, Index, constant, offsets_of, ranges, singly
from episodic.primitives.runs import Runs
from episodic.storage import marks
from episodic.storage.sliding import Sliding
from episodic.storage.store import Store

# Indices into an array of a batch, each with the slots of the episodes whose final observations
# belong there. A few are listed one by one, in integers, and many at once, in arrays.
Ends: TypeAlias = Sequence[tuple[Any, Any]]


def ends_at(store: Store, rows: Index, places: Index) -> Ends:
    """The ends at these flat places of `rows`, which has any shape."""
    if rows.ndim == 1:
        return [(at, store.slots[rows[at]]) for at in singly(places)]
    at = np.unravel_index(places, rows.shape)
    return [(at, store.slots[rows[at]])]


class Rows:
    """The rows `index`, of any shape, each of which holds a step."""

    __slots__ = ("_ends", "index", "marks", "plain", "store")

    def __init__(self, store: Store, index: Index, row_marks: Array | None = None) -> None:
        self.store, self.index = store, index
        self.marks = row_marks = store.marks[index] if row_marks is None else row_marks
        self.plain = marks.all_plain(row_marks)
        self._ends: Ends | None = None

    def ends(self) -> Ends:
        """The steps that end their episodes."""
        if self._ends is None:
            places = marks.ends(self.marks).ravel().nonzero()[0]
            self._ends = ends_at(self.store, self.index, places)
        return self._ends


def steps_ahead(
    store: Store, anchors: Index, steps: Index, reads_next: bool
) -> tuple[Index, Array | None, Index | None, Rows]:
    """The steps of returns, which stop at an episode's end, its head or a `terminated` flag.

    It gives the rows [n, B] that are `steps` [n, 1] on from the anchors, the mask of those that
    are beyond their return, how far each return's last step is from its anchor, and those last
    steps. The middle two are None if every return has n steps and no flag.
    """
    rows = anchors + steps
    row_marks = store.marks.take(rows, None, None, "clip")
    if marks.all_plain(row_marks):
        return rows, None, None, Rows(store, rows[-1], row_marks[-1])
    wrapped = not marks.all_stored(row_marks)  # perhaps at the ring's end, and not at its head
    if wrapped:
        slots, positions = store.slots_and_positions(anchors)
        rows = store.rows_at(slots, positions + steps)
        row_marks = store.marks[rows]
    counted = (marks.has_next_obs if reads_next else marks.stored)(row_marks)
    counted[1:] &= marks.goes_on(row_marks[:-1])
    if len(steps) > 8:
        counted = np.logical_and.accumulate(counted)
    else:
        for step in range(2, len(steps)):  # faster than accumulating down so few rows
            counted[step] &= counted[step - 1]
    further = np.add.reduce(counted[1:].astype(INT))
    last = rows[further, np.arange(len(anchors))] if wrapped else anchors + further
    return rows, ~counted, further, Rows(store, last)


class EqualRuns:
    """Runs of `length` steps from the rows `first` [B], which give arrays [B, length, ...]."""

    __slots__ = ("first", "length", "marks", "plain", "starts", "wraps")

    def __init__(
        self,
        first: Index,
        starts: Index,
        run_marks: Array,
        plain: bool,
        wraps: tuple[Index, Index] | None = None,
    ) -> None:
        self.first, self.marks, self.plain, self.wraps = first, run_marks, plain, wraps
        self.starts = starts  # `first`, but moved back where a run would pass the arrays' end
        self.length = run_marks.shape[1]

    def resized(self, length: int) -> EqualRuns:
        """The same runs with fewer rows, or for observations with one more."""
        runs = EqualRuns(self.first, self.starts, self.marks[:, :length], self.plain, self.wraps)
        runs.length = length
        return runs

    def count_from(self, first_values: Index, step: int, blank: int) -> Index:
        """Numbers that grow by `step` along each run."""
        numbers: Index = first_values[:, None] + np.arange(0, self.length * step, step, dtype=INT)
        return numbers

    def ends(self) -> Ends:
        """None of these runs is read for its `next_obs` if it holds an end."""
        return ()


class RunFinder:
    """Makes `EqualRuns` of one length. `reads_next` says that the row after each is read too."""

    def __init__(self, store: Store, length: int, reads_next: bool) -> None:
        self.store, self.length, self.reads_next = store, length, reads_next
        self.last_start = constant(len(store.marks) - length - reads_next)
        self.fits = bool(self.last_start >= 0)  # if not, the store has too few rows to use it
        self._marks = Sliding(store.marks, length)

    def inside_episodes(self, first: Index) -> EqualRuns:
        """Runs that are known to lie inside their episodes. They may go round a ring's end."""
        store, wraps = self.store, None
        starts = first
        try:
            run_marks = self._marks.read(first)
        except IndexError:  # some go round the end of the last lane
            run_marks = self._marks.read(np.minimum(first, self.last_start))
        plain = marks.all_plain(run_marks)
        if not plain and not marks.all_stored(run_marks):  # the row after a lane's end
            which = (~marks.stored(run_marks)).ravel().nonzero()[0] // self.length
            wraps = which, store.rows_after(first[which], np.arange(self.length, dtype=INT))
            starts, run_marks[which] = np.minimum(first, self.last_start), store.marks[wraps[1]]
        return EqualRuns(first, starts, run_marks, plain, wraps)

    def around(self, anchors: Index, before: int) -> tuple[EqualRuns, Index]:
        """The runs that start `before` rows before the anchors, and the numbers of those that
        are not steps of one episode all along. What is read for those means nothing."""
        first = anchors - before
        starts = np.minimum(np.maximum(first, 0), self.last_start)
        run_marks = self._marks.read(starts)
        breaks = marks.ends(run_marks)
        if not self.reads_next:  # then the last row may be the episode's last
            breaks[:, -1] = ~marks.stored(run_marks[:, -1])
        broken = starts != first
        broken[breaks.ravel().nonzero()[0] // self.length] = True
        runs = EqualRuns(starts, starts, run_marks, marks.all_plain(run_marks))
        return runs, broken.nonzero()[0]


class EpisodeRuns:
    """The first `lengths` [B] steps of episodes, from their first rows `first`. They give arrays
    [B, longest, ...] that are padded with zeros, or if `ragged`, flat ones [sum(lengths), ...]."""

    plain = False

    def __init__(self, store: Store, first: Index, lengths: Index, ragged: bool) -> None:
        self.store, self.first, self.lengths = store, first, lengths
        self.shape: tuple[int, ...]
        if ragged:
            self.targets, self.shape = offsets_of(lengths)[:-1], (int(lengths.sum()),)
        else:
            longest = int(lengths.max(initial=0))
            self.targets = np.arange(len(first), dtype=INT) * longest
            self.shape = (len(first), longest)
        self.size = math.prod(self.shape)
        self.slots, self.positions = store.slots_and_positions(first)
        self.runs = store.runs(self.slots, self.positions, lengths, self.targets)
        self.marks = self.runs.gather(store.marks, self.size).reshape(self.shape)

    def gather(self, array: Array) -> Array:
        runs = self.runs
        if len(array) < len(self.store.marks):  # next observations, which lack the very last row
            lengths = np.minimum(runs.lengths, len(array) - runs.sources)
            runs = Runs(runs.sources, runs.targets, lengths)
        return runs.gather(array, self.size).reshape(self.shape + array.shape[1:])

    def count_from(self, first_values: Index, step: int, blank: int) -> Index:
        """Numbers that grow by `step` along each run, and `blank` on padding."""
        steps = ranges(np.zeros_like(self.lengths), self.lengths)
        numbers = np.full(self.size, blank, INT)
        places = self.targets.repeat(self.lengths) + steps
        numbers[places] = first_values.repeat(self.lengths) + steps * step
        return numbers.reshape(self.shape)

    def ends(self) -> Ends:
        whole = self.positions + self.lengths == self.store.stop[self.slots]
        places = (self.targets + self.lengths - 1)[whole]
        return [(np.unravel_index(places, self.shape), self.slots[whole])] if len(places) else ()


AnyRuns: TypeAlias = "EqualRuns | EpisodeRuns"
